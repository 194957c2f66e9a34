//! Failures that the model found, each cut down to its cause.

use gpugc::sim::Call;
use gpugc::{Backend, Error};

use crate::support::Rig;

#[test]
fn a_capture_ends_though_the_context_fails_once() {
    let rig = Rig::new(Backend::Sim, |builder| builder);
    let (simulator, stream) = (rig.simulator.as_ref().unwrap(), rig.stream());
    let graph = stream.capture(|| {
        simulator.fail_nth(Call::Enter, 1);
        Ok::<_, Error>(())
    });
    rig.check(&rig.filled(100, 1, &stream).unwrap(), 1, &stream);
    graph.unwrap().launch(&stream).unwrap();
}

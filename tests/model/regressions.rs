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

#[test]
fn a_guard_that_outlives_a_capture_follows_an_open_pin() {
    let rig = Rig::new(Backend::Sim, |builder| builder);
    let (pinning, capturing) = (rig.stream(), rig.stream());
    let array = rig.filled(100, 1, &capturing).unwrap();
    let pin = array.pin(&pinning).unwrap();
    // SAFETY: the pin names the stream and covers the array.
    unsafe { rig.step_pinned(&pin, array.len(), &pinning) }.unwrap();
    let mut guard = None;
    capturing.capture(|| array.write(&capturing).map(|opened| guard = Some(opened))).unwrap();
    rig.fill(&mut guard.unwrap(), 2, &capturing).unwrap();
    rig.check(&array, 2, &capturing);
}

//! A `tracing` subscriber is user code, so it runs under no lock and may call back in.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use gpugc::sim::Call;
use gpugc::{Array, Backend, Runtime};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::process::alone;
use crate::support::{Adopted, MIB, Rig, mib};

struct Inquisitive {
    rt: Runtime,
    array: Array<u32>,
    labels: Arc<Mutex<Vec<String>>>,
}

impl Subscriber for Inquisitive {
    fn event(&self, event: &Event) {
        assert!(self.rt.stats().live_bytes >= usize::from(self.array.is_resident()));
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                self.labels.lock().unwrap().push(format!("{value:?}"));
            }
        });
    }

    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_subscriber_may_call_the_runtime() {
    alone(|| {
        let rig = Rig::with_budget(Backend::Sim, 2 * MIB);
        let stream = rig.adopted(Adopted::New).unwrap();
        let (array, labels) = (rig.filled(mib(2), 1, &stream).unwrap(), Arc::default());
        let subscriber =
            Inquisitive { rt: rig.rt.clone(), array: array.clone(), labels: Arc::clone(&labels) };
        tracing::subscriber::with_default(subscriber, || {
            drop(rig.filled(mib(2), 2, &stream).unwrap());
            let guard = array.read(&stream).unwrap();
            rig.simulator.as_ref().unwrap().fail_nth(Call::Record, 1);
            drop(guard);
            rig.rt.purge_nursery().unwrap();
        });
        let (out, back) =
            (["evict", "malloc/borrow", "finalise/nursery"], ["malloc/nursery", "load"]);
        assert_eq!(
            *labels.lock().unwrap(),
            [&out[..], &back, &["cleanup/error", "purge"]].concat()
        );
    });
}

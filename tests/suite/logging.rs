//! A `tracing` subscriber is user code, so it runs under no lock and may call back in.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use gpugc::Backend;
use gpugc::sim::Call;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::process::alone;
use crate::support::{Adopted, MIB, Rig, mib};

/// Calls its closure with each event's label.
struct OnEvent<F>(F);

impl<F: Fn(String) + 'static> Subscriber for OnEvent<F> {
    fn event(&self, event: &Event) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                self.0(format!("{value:?}"));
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
        let array = rig.filled(mib(2), 1, &stream).unwrap();
        let labels = Arc::new(Mutex::new(Vec::new()));
        let (rt, watched, seen) = (rig.rt.clone(), array.clone(), Arc::clone(&labels));
        let subscriber = OnEvent(move |label| {
            assert!(rt.stats().live_bytes >= usize::from(watched.is_resident()));
            seen.lock().unwrap().push(label);
        });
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

#[test]
fn a_subscriber_may_evict_when_a_spill_goes_to_the_disk() {
    alone(|| {
        let disk = std::env::temp_dir();
        let rig = Rig::new(Backend::Sim, |it| it.spill_limit(0).disk(disk, 64 * MIB));
        let stream = rig.stream();
        // The first takes two chunks, so half of it is still on the host at the first event.
        let [first, second] = [16, 1].map(|len| rig.filled(mib(len), 1, &stream).unwrap());
        let evicted = second.clone();
        let subscriber = OnEvent(move |label| {
            assert!(label != "evict/disk" || evicted.evict().unwrap());
        });
        tracing::subscriber::with_default(subscriber, || assert!(first.evict().unwrap()));
        assert_eq!(rig.rt.stats().disk_bytes, 17 * MIB);
        rig.check(&first, 1, &stream);
        rig.check(&second, 1, &stream);
    });
}

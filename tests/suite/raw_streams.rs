//! Serving as another library's allocator: its raw streams, and pins that it orders itself.

use std::sync::Arc;

use gpugc::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use gpugc::sim::{Call, SimStream};
use gpugc::{Backend, Error, Runtime};

use crate::support::{self, Adopted, MIB, Rig, assert_words, mib, pattern};

cases! {
    a_recorded_streams_work_precedes_the_blocks_next_owner,
    a_raw_streams_owner_goes_with_its_last_pin_and_may_call_back_in,
    a_recorded_stream_that_is_then_added_waits,
    a_shared_hook_is_detached_on_another_thread,
}
cases! { [sim, cuda]
    a_stream_that_is_recorded_and_added_in_its_capture_hides_no_earlier_write,
    the_legacy_stream_is_left_alone_while_a_blocking_stream_captures,
}
cases! { [sim]
    pins_on_one_raw_stream_record_no_event_and_recording_a_stream_adds_no_wait,
    a_raw_stream_that_is_capturing_is_left_alone,
    other_streams_grow_and_evict_around_one_that_is_capturing,
    an_owner_goes_quietly_after_a_capture_a_fault_or_no_use,
}

fn a_recorded_streams_work_precedes_the_blocks_next_owner(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let [own, other] = [(); 2].map(|()| rig.adopted(Adopted::Raw).unwrap());
    for seed in 0..4 {
        let mut pin = rig.rt.alloc::<u32>(mib(2), &own).unwrap().pin(&own).unwrap();
        own.synchronize().unwrap();
        pin.record_stream(&other).unwrap();
        // SAFETY: the pin names the stream, and the host has waited for all earlier work.
        unsafe { rig.clone().slow(5000).step_pinned(&pin, mib(2), &other) }.unwrap();
        drop(pin);
        let next = rig.filled(mib(2), seed, &own).unwrap();
        other.synchronize().unwrap();
        rig.check(&next, seed, &own);
    }
    drop((own, other));
    rig.finish();
}

/// An owner that calls the runtime as it drops, and then panics.
struct Meddler(Runtime, #[expect(dead_code, reason = "only counted")] Arc<()>);

impl Drop for Meddler {
    fn drop(&mut self) {
        drop((self.0.stream(), self.0.perform_gc()));
        std::panic::resume_unwind(Box::new("in an owner's drop"));
    }
}

fn a_raw_streams_owner_goes_with_its_last_pin_and_may_call_back_in(backend: Backend) {
    let (rig, alive) = (Rig::with_budget(backend, 2 * MIB), Arc::new(()));
    let stream = rig.adopted_raw(Meddler(rig.rt.clone(), alive.clone())).unwrap();
    let pin = rig.rt.alloc::<u8>(1, &stream).unwrap().pin(&stream).unwrap();
    drop(stream);
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(pin);
    assert_eq!(Arc::strong_count(&alive), 1);
    let stats = rig.rt.stats();
    assert_eq!((stats.reserved_bytes, stats.cleanup_errors), (0, 1));
}

fn a_shared_hook_is_detached_on_another_thread(backend: Backend) {
    let (rig, alive) = (Rig::with_budget(backend, 2 * MIB), Arc::new(()));
    let held = alive.clone();
    let hook = rig.rt.attach_shared_hook(move |_| drop(held.clone()));
    std::thread::spawn(move || drop(hook)).join().unwrap();
    assert_eq!(Arc::strong_count(&alive), 1);
}

fn pins_on_one_raw_stream_record_no_event_and_recording_a_stream_adds_no_wait(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let [own, other] = [(); 2].map(|()| rig.adopted(Adopted::Raw).unwrap());
    let simulator = rig.simulator.as_ref().unwrap();
    let calls = || [Call::Record, Call::Wait].map(|call| simulator.calls(call));
    let before = calls();
    let pinned = || rig.filled(64, 0, &own).unwrap().pin(&own).unwrap();
    (0..100).for_each(|_| drop(pinned()));
    pinned().record_stream(&other).unwrap();
    assert_eq!(calls(), before);
}

fn a_raw_stream_that_is_capturing_is_left_alone(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let theirs = rig.simulator.as_ref().unwrap().stream(0).unwrap();
    // SAFETY: the owner is the stream itself.
    let raw = unsafe { rig.rt.adopt_raw_stream(theirs.handle(), theirs.clone()) }.unwrap();
    let (own, array) = (rig.stream(), rig.filled(mib(2), 1, &raw).unwrap());
    let pin = rig.rt.alloc::<u32>(mib(2), &raw).unwrap().pin(&raw).unwrap();
    theirs.begin_capture().unwrap();
    drop(pin);
    assert!(matches!(array.pin(&raw), Err(Error::Capture(_))));
    assert!(matches!(array.read(&own), Err(Error::Capture(_))));
    theirs.end_capture().unwrap();
    rig.check(&array, 1, &own);
    drop((array, raw, own, theirs));
    rig.finish();
}

fn a_recorded_stream_that_is_then_added_waits(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (own, other) = (rig.stream(), rig.stream());
    let array = rig.clone().slow(5000).filled(mib(2), 1, &own).unwrap();
    let mut pin = array.pin(&own).unwrap();
    pin.record_stream(&other).unwrap();
    pin.add_stream(&other).unwrap();
    // SAFETY: the pin names the stream, and has put it behind the other's work.
    unsafe { rig.step_pinned(&pin, mib(2), &other) }.unwrap();
    let mut expected = pattern(mib(2), 1);
    support::step(&mut expected);
    assert_words(&array.to_vec(&own).unwrap(), &expected);
}

fn a_stream_that_is_recorded_and_added_in_its_capture_hides_no_earlier_write(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let [pinner, writer, recorded, reader] = [(); 4].map(|()| rig.stream());
    let array = rig.filled(mib(2), 1, &pinner).unwrap();
    // The first read takes page-locked memory, which could wait for the writer by accident.
    rig.check(&array, 1, &reader);
    let mut pin = array.pin(&pinner).unwrap();
    rig.clone().slow(50_000).fill(&mut array.write(&writer).unwrap(), 2, &writer).unwrap();

    let waits = || rig.simulator.as_ref().map(|simulator| simulator.calls(Call::Wait));
    let before = waits();
    pin.record_stream(&recorded).unwrap();
    let _graph = recorded
        .capture(|| {
            // This ends the recorded borrow, whose stream has waited for nothing.
            pin.add_stream(&recorded).inspect(|()| assert_eq!(waits(), before))
        })
        .unwrap();
    rig.check(&array, 2, &reader);
}

/// Runs `inside` while the per-thread stream captures, which bars the legacy stream.
fn beside_a_blocking_capture(rig: &Rig, inside: impl FnOnce()) {
    if let Some(simulator) = &rig.simulator {
        let blocking = simulator.per_thread_stream(0).unwrap();
        blocking.begin_capture().unwrap();
        inside();
        blocking.end_capture().unwrap();
    } else {
        let blocking = rig.rt.cuda().unwrap().per_thread_stream();
        blocking.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
        inside();
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        blocking.end_capture(flags).unwrap();
    }
}

fn the_legacy_stream_is_left_alone_while_a_blocking_stream_captures(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    // SAFETY: the null handle is the legacy stream, which is never destroyed.
    let raw = unsafe { rig.rt.adopt_raw_stream(std::ptr::null_mut(), ()) }.unwrap();
    let (adopted, own) = (rig.adopted(Adopted::Legacy).unwrap(), rig.stream());
    let oldest = rig.filled(mib(4), 1, &raw).unwrap();
    let idle = rig.filled(mib(4), 2, &own).unwrap();
    beside_a_blocking_capture(&rig, || {
        assert!(matches!(idle.read(&adopted), Err(Error::Capture(_))));
        assert!(matches!(oldest.pin(&raw), Err(Error::Capture(_))));
        assert!(matches!(oldest.read(&own), Err(Error::Capture(_))));
        // Eviction passes over the array whose work it cannot wait for.
        rig.check(&rig.filled(mib(4), 3, &own).unwrap(), 3, &own);
        assert!(oldest.is_resident() && !idle.is_resident());
    });
    rig.check(&oldest, 1, &adopted);
    rig.check(&idle, 2, &raw);
    drop((oldest, idle, raw, adopted, own));
    rig.finish();
}

fn other_streams_grow_and_evict_around_one_that_is_capturing(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(12 * MIB).nursery_limit(MIB));
    let theirs = rig.simulator.as_ref().unwrap().stream(0).unwrap();
    // SAFETY: the owner is the stream itself.
    let raw = unsafe { rig.rt.adopt_raw_stream(theirs.handle(), theirs.clone()) }.unwrap();
    let (own, oldest) = (rig.stream(), rig.filled(mib(4), 1, &raw).unwrap());
    let dead = rig.filled(mib(4), 2, &raw).unwrap();
    theirs.begin_capture().unwrap();
    let arrays = [3, 4].map(|seed| rig.filled(mib(4), seed, &own).unwrap());
    assert!(oldest.is_resident() && !arrays[0].is_resident());
    drop(dead);
    rig.rt.set_budget(16 * MIB).unwrap();
    rig.check(&rig.filled(mib(4), 5, &own).unwrap(), 5, &own);
    theirs.end_capture().unwrap();
    rig.check(&oldest, 1, &own);
    assert_eq!(rig.rt.stats().cleanup_errors, 0);
}

fn an_owner_goes_quietly_after_a_capture_a_fault_or_no_use(backend: Backend) {
    let (rig, alive) = (Rig::with_budget(backend, 2 * MIB), Arc::new(()));
    let simulator = rig.simulator.as_ref().unwrap();
    let adopt = |theirs: &SimStream| {
        let owner = (theirs.clone(), Meddler(rig.rt.clone(), alive.clone()));
        // SAFETY: the owner holds the stream.
        unsafe { rig.rt.adopt_raw_stream(theirs.handle(), owner) }.unwrap()
    };
    drop(adopt(&simulator.per_thread_stream(0).unwrap()));
    assert_eq!(Arc::strong_count(&alive), 1);

    let theirs = simulator.stream(0).unwrap();
    let raw = adopt(&theirs);
    theirs.begin_capture().unwrap();
    drop(raw);
    theirs.end_capture().unwrap();
    assert_eq!(Arc::strong_count(&alive), 2);
    rig.rt.purge_nursery().unwrap();
    assert_eq!(Arc::strong_count(&alive), 1);

    let raw = adopt(&theirs);
    assert!(matches!(rig.fault(&raw).and_then(|()| raw.synchronize()), Err(Error::Fault(_))));
    drop(raw);
    assert_eq!(Arc::strong_count(&alive), 1);
}

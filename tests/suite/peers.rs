//! Copies between runtimes. Only the simulator has two devices here: on CUDA both share one GPU.

use std::time::Duration;

use gpugc::sim::{Call, Simulator, Usage};
use gpugc::{Array, Backend, Error, Output, Runtime};

use crate::large_arrays::evicted;
use crate::rectangles::{copy_rows, shape};
use crate::support::{self, MIB, Rig, assert_words, mib, pattern};

cases! {
    an_array_can_be_copied_to_another_device,
    a_copy_is_in_stream_order_on_both_sides,
    the_source_may_be_dropped_or_evicted_while_it_is_copied,
    arrays_above_both_budgets_and_rectangles_cross_too,
    a_staging_buffer_serves_another_runtime,
    a_copy_between_runtimes_refuses_what_any_copy_would,
    a_dropped_source_is_recomputed_by_its_own_runtime,
    an_array_and_a_buffer_serve_a_peer_after_their_runtime_is_dropped,
}

cases! { [sim, cuda] a_copy_between_peers_makes_no_host_wait }

cases! { [sim]
    a_fault_on_the_sources_device_spares_the_target,
    a_driver_call_that_fails_in_a_copy_breaks_neither_side,
}

/// Runs a case on pairs that can reach each other's memory, with virtual memory and with slabs.
fn for_peers(backend: Backend, mut case: impl FnMut(&Rig, &Rig)) {
    let devices: &[_] = if backend == Backend::Sim { &[[0, 1], [1, 0], [0, 0]] } else { &[[0, 0]] };
    for (seed, devices) in (0..).zip(devices) {
        for virtual_memory in [true, false] {
            let simulator = Simulator::builder().seed(seed).devices(2).build().unwrap();
            let simulator = (backend == Backend::Sim).then_some(simulator);
            let [first, second] = devices.map(|device| {
                let builder = Runtime::builder().environment(false).backend(backend);
                let builder = simulator.iter().fold(builder, gpugc::Builder::simulator);
                let builder = builder.device(device).virtual_memory(virtual_memory);
                let rt = builder.page_size(2 * MIB).budget(2 * MIB).build().unwrap();
                Rig::around(rt, simulator.clone())
            });
            case(&first, &second);
            // The simulator is empty only once both have gone.
            for mut rig in [first, second] {
                rig.simulator = None;
                rig.finish();
            }
            if let Some(simulator) = simulator {
                assert_eq!(simulator.violation(), None);
                assert_eq!([0, 1].map(|device| simulator.usage(device)), [Usage::default(); 2]);
            }
        }
    }
}

/// Also runs it on pairs that must go through the host: this back end and a simulator of its own.
fn for_all_pairs(backend: Backend, mut case: impl FnMut(&Rig, &Rig)) {
    for_peers(backend, &mut case);
    let [first, second] = [backend, Backend::Sim].map(|it| Rig::with_budget(it, 2 * MIB));
    case(&first, &second);
    case(&second, &first);
    first.finish();
    second.finish();
}

const LEN: usize = 30_001;

fn an_array_can_be_copied_to_another_device(backend: Backend) {
    for_all_pairs(backend, |source, target| {
        let (theirs, stream) = (source.stream(), target.stream());
        for len in [3, LEN] {
            let with_a_window = source.rt.array(pattern(len, 4)).unwrap();
            with_a_window.slice(..2).unwrap().copy_from(&pattern(2, 4), &theirs).unwrap();
            let sources = [
                source.filled(len, 1, &theirs).unwrap(),
                evicted(source, len, 2, &theirs),
                source.rt.array(pattern(len, 3)).unwrap(),
                with_a_window,
            ];
            let loaded = source.rt.stats().loaded_bytes;
            for (seed, from) in (1..).zip(&sources) {
                let to = target.rt.zeros::<u32>(len + 2, &stream).unwrap();
                to.slice(1..=len).unwrap().copy_from_array(from, &stream).unwrap();
                let expected = [&[0], &pattern(len, seed)[..], &[0]].concat();
                assert_words(&to.to_vec(&stream).unwrap(), &expected);
            }
            assert_eq!(source.rt.stats().loaded_bytes, loaded);
        }
    });
}

fn a_copy_is_in_stream_order_on_both_sides(backend: Backend) {
    for_all_pairs(backend, |source, target| {
        let (theirs, stream, later) = (source.stream(), target.stream(), target.stream());
        // Whichever side is slow, the other's work would overtake the copy.
        for (seed, [their_micros, micros]) in (1..).zip([[20_000, 0], [0, 20_000]]) {
            let from = source.clone().slow(their_micros).filled(LEN, seed, &theirs).unwrap();
            let to = target.clone().slow(micros).filled(LEN, 8, &later).unwrap();
            to.copy_from_array(&from, &stream).unwrap();
            source.fill(&mut from.overwrite(&theirs).unwrap(), 9, &theirs).unwrap();
            target.step(&mut to.write(&later).unwrap(), &later).unwrap();
            let mut expected = pattern(LEN, seed);
            support::step(&mut expected);
            source.check(&from, 9, &theirs);
            assert_words(&to.to_vec(&later).unwrap(), &expected);
        }
    });
}

fn the_source_may_be_dropped_or_evicted_while_it_is_copied(backend: Backend) {
    let endings: [fn(&Rig, Array<u32>); 3] = [
        |_, array| drop(array),
        |_, array| assert!(array.evict().unwrap()),
        |rig, array| {
            drop(array);
            rig.rt.perform_gc().unwrap();
        },
    ];
    for_peers(backend, |source, target| {
        let (theirs, stream) = (source.stream(), target.stream());
        for (seed, end) in (1..).zip(endings) {
            let from = source.filled(LEN, seed, &theirs).unwrap();
            let to = target.clone().slow(20_000).filled(LEN, 8, &stream).unwrap();
            to.copy_from_array(&from, &stream).unwrap();
            end(source, from);
            source.check(&source.filled(LEN, 9, &theirs).unwrap(), 9, &theirs);
            target.check(&to, seed, &stream);
        }
    });
}

fn a_copy_between_peers_makes_no_host_wait(backend: Backend) {
    for_peers(backend, |source, target| {
        let (theirs, stream) = (source.stream(), target.stream());
        let (from, to) =
            (source.rt.alloc(LEN, &theirs).unwrap(), target.rt.alloc(LEN, &stream).unwrap());
        source.simulator.iter().for_each(|simulator| simulator.pause(true));
        let waits = || {
            let seen = source.simulator.as_ref().map(|it| it.calls(Call::Synchronize));
            (source.rt.stats().host_waits, target.rt.stats().host_waits, seen)
        };
        // The first copy also makes what later ones reuse.
        for seed in [1, 2] {
            let (slow, before) = (source.clone().slow(100_000), waits());
            slow.fill(&mut from.overwrite(&theirs).unwrap(), seed, &theirs).unwrap();
            let written = theirs.ticket().unwrap();
            to.copy_from_array(&from, &stream).unwrap();
            source.fill(&mut from.overwrite(&theirs).unwrap(), 9, &theirs).unwrap();
            assert_eq!(waits(), before);
            // The simulator runs a peer's work as soon as a stream waits for it.
            assert!(backend == Backend::Sim || !written.is_done().unwrap(), "copy {seed}");
            let stats = [source, target].map(|rig| rig.rt.stats());
            assert!(seed > 1 || stats.iter().all(|it| it.pinned_host_bytes == 0), "{stats:?}");
            target.check(&to, seed, &stream);
        }
        source.simulator.iter().for_each(|simulator| simulator.pause(false));
    });
}

fn arrays_above_both_budgets_and_rectangles_cross_too(backend: Backend) {
    let (words, tile) = (pattern(mib(5) / 2, 1), shape(30, 20, 1000, 50));
    let mut expected = words.clone();
    copy_rows(&mut expected, &words[5..], tile);
    for_all_pairs(backend, |source, target| {
        let (theirs, stream) = (source.stream(), target.stream());
        let from = source.rt.alloc(words.len(), &theirs).unwrap();
        let to = target.rt.alloc(words.len(), &stream).unwrap();
        from.copy_from(&words, &theirs).unwrap();
        to.copy_from_array(&from, &stream).unwrap();
        to.copy_rectangle_from_array(&from.slice(5..).unwrap(), tile, &stream).unwrap();
        assert!(!from.is_resident() && !to.is_resident());
        drop(from);
        assert_words(&to.to_vec(&stream).unwrap(), &expected);
    });
}

fn a_staging_buffer_serves_another_runtime(backend: Backend) {
    for_all_pairs(backend, |owner, other| {
        let (owners, stream) = (owner.stream(), other.stream());
        let mut staging = owner.rt.staging::<u32>(LEN).unwrap();
        let from = owner.clone().slow(10_000).filled(LEN, 1, &owners).unwrap();
        let to = other.clone().slow(20_000).filled(LEN, 2, &stream).unwrap();
        from.download(&mut staging, &owners).unwrap();
        to.upload(&mut staging, &stream).unwrap();
        staging.host_mut().unwrap().fill(0);
        other.check(&to, 1, &stream);

        other.clone().slow(20_000).fill(&mut to.overwrite(&stream).unwrap(), 3, &stream).unwrap();
        to.download(&mut staging, &stream).unwrap();
        assert_words(staging.host().unwrap(), &pattern(LEN, 3));

        // The owner's pool must not hand the buffer out again while the other runtime reads it.
        other.clone().slow(20_000).fill(&mut to.overwrite(&stream).unwrap(), 4, &stream).unwrap();
        to.upload(&mut staging, &stream).unwrap();
        drop(staging);
        owner.rt.staging::<u32>(LEN).unwrap().host_mut().unwrap().fill(0);
        other.check(&to, 3, &stream);
    });
}

fn a_copy_between_runtimes_refuses_what_any_copy_would(backend: Backend) {
    for_all_pairs(backend, |source, target| {
        let (theirs, stream) = (source.stream(), target.stream());
        let (from, to) =
            (source.filled(9, 1, &theirs).unwrap(), target.filled(9, 2, &stream).unwrap());
        assert!(matches!(to.copy_from_array(&from, &theirs), Err(Error::Foreign("stream"))));
        let shorter = to.copy_from_array(&from.slice(1..).unwrap(), &stream);
        assert!(matches!(shorter, Err(Error::LengthMismatch { from: 8, to: 9, .. })));
        for (array, its_stream) in [(&from, &theirs), (&to, &stream)] {
            let _guard = array.write(its_stream).unwrap();
            assert!(matches!(to.copy_from_array(&from, &stream), Err(Error::Conflict)));
        }
        from.discard();
        assert!(matches!(to.copy_from_array(&from, &stream), Err(Error::Freed)));
        target.check(&to, 2, &stream);
    });
}

fn a_dropped_source_is_recomputed_by_its_own_runtime(backend: Backend) {
    for_all_pairs(backend, |source, target| {
        let (theirs, stream, kernels) = (source.stream(), target.stream(), source.clone());
        let (input, output) = (source.rt.array(pattern(LEN, 1)).unwrap(), Output::<u32>::new(LEN));
        let from = source.rt.compute_with_cost(
            input.reading(),
            output,
            Duration::ZERO,
            &theirs,
            move |from, mut to, on| kernels.copy(&mut to, &from, on),
        );
        let (from, to) = (from.unwrap(), target.rt.alloc(LEN, &stream).unwrap());
        let before = source.rt.stats().recomputed_bytes;
        assert!(from.evict().unwrap());
        to.copy_from_array(&from, &stream).unwrap();
        target.check(&to, 1, &stream);
        assert!(source.rt.stats().recomputed_bytes > before);
    });
}

fn an_array_and_a_buffer_serve_a_peer_after_their_runtime_is_dropped(backend: Backend) {
    let [source, target] = match backend {
        Backend::Sim => two_devices().1,
        _ => [(); 2].map(|()| Rig::with_budget(backend, 2 * MIB)),
    };
    let (from, stream) = (source.rt.alloc(LEN, &source.stream()).unwrap(), target.stream());
    from.copy_from(&pattern(LEN, 1), &source.stream()).unwrap();
    let (mut staging, to) =
        (source.rt.staging(LEN).unwrap(), target.rt.alloc(LEN, &stream).unwrap());
    drop(source);
    to.copy_from_array(&from, &stream).unwrap();
    drop(from);
    to.download(&mut staging, &stream).unwrap();
    assert_words(staging.host().unwrap(), &pattern(LEN, 1));
    drop((to, staging, stream));
    target.finish();
}

fn two_devices() -> (Simulator, [Rig; 2]) {
    let simulator = Simulator::builder().devices(2).build().unwrap();
    let rigs = [0, 1].map(|device| {
        let builder = Runtime::builder().environment(false).simulator(&simulator).device(device);
        Rig::around(builder.budget(2 * MIB).build().unwrap(), Some(simulator.clone()))
    });
    (simulator, rigs)
}

fn a_driver_call_that_fails_in_a_copy_breaks_neither_side(_: Backend) {
    let mut failures = 0;
    for nth in 1.. {
        let (simulator, [source, target]) = two_devices();
        let (theirs, stream) = (source.stream(), target.stream());
        let (from, to) =
            (source.filled(9, 1, &theirs).unwrap(), target.filled(9, 2, &stream).unwrap());
        let before = simulator.calls(Call::Any);
        simulator.fail_nth(Call::Any, nth);
        let outcome = to.copy_from_array(&from, &stream);
        if simulator.calls(Call::Any) - before < nth {
            break;
        }
        source.fill(&mut from.overwrite(&theirs).unwrap(), 3, &theirs).unwrap();
        source.check(&from, 3, &theirs);
        target.check(&to, if outcome.is_ok() { 1 } else { 2 }, &stream);
        assert_eq!(simulator.violation(), None);
        failures += usize::from(outcome.is_err());
    }
    assert!(failures > 0);
}

fn a_fault_on_the_sources_device_spares_the_target(_: Backend) {
    let (simulator, [source, target]) = two_devices();
    let (theirs, stream) = (source.stream(), target.stream());
    let (from, to) = (source.filled(9, 1, &theirs).unwrap(), target.filled(9, 2, &stream).unwrap());
    // The fault is still queued, so the copy is the first call to meet it.
    simulator.pause(true);
    let guard = from.write(&theirs).unwrap();
    source.fault(&theirs).unwrap();
    drop(guard);
    assert!(matches!(to.copy_from_array(&from, &stream), Err(Error::Fault(_))));
    target.check(&to, 2, &stream);
    assert_eq!(simulator.violation(), None);
}

//! CUDA graphs.

use std::thread;

use gpugc::sim::Call;
use gpugc::{Backend, Error, Heap};

use crate::support::{self, Adopted, MIB, Rig, assert_words, mib, pattern, tie};

cases! { [sim, cuda]
    a_graph_keeps_its_arrays_in_place_and_is_ordered_at_each_launch,
    pressure_on_any_thread_does_not_invalidate_a_capture,
    what_a_capture_cannot_do_is_an_error_that_leaves_it_intact,
    an_abandoned_capture_leaves_the_stream_usable,
    what_runs_under_a_budget_is_captured_under_it,
    a_capture_reuses_no_block_whose_contents_a_launch_needs,
    a_capture_sees_guards_that_were_opened_since_the_last_one,
}
cases! { [host] the_host_cannot_capture }

fn a_graph_keeps_its_arrays_in_place_and_is_ordered_at_each_launch(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB).slow(1000);
    let (stream, other) = (rig.stream(), rig.stream());
    let below = rig.filled(mib(1), 0, &stream).unwrap();
    let (sum, input) =
        (rig.filled(mib(1), 1, &other).unwrap(), rig.rt.array(pattern(mib(1), 2)).unwrap());
    let graph = stream.capture(|| {
        let scratch = rig.rt.zeros(mib(1), &stream)?;
        rig.mix(&mut scratch.write(&stream)?, &input.read(&stream)?, &stream)?;
        rig.mix(&mut sum.write(&stream)?, &scratch.read(&stream)?, &stream)?;
        scratch.unsafe_free();
        Ok::<_, Error>(())
    });
    let graph = graph.unwrap();
    drop(below);
    let report = rig.rt.release_all().unwrap();
    assert_eq!(
        (report.moved_bytes, report.evicted_bytes, rig.rt.stats().live_bytes),
        (0, 0, 3 * MIB)
    );
    let mut expected = pattern(mib(1), 1);
    for (seed, launcher) in [(2, &stream), (3, &other), (4, &stream)] {
        graph.launch(launcher).unwrap();
        support::mix(&mut expected, &pattern(mib(1), seed));
        rig.fill(&mut input.write(&other).unwrap(), seed + 1, &other).unwrap();
    }
    drop((graph, input));
    assert_eq!(rig.rt.stats().live_bytes, MIB);
    drop(rig.filled(mib(8), 9, &other).unwrap());
    assert_words(&sum.to_vec(&other).unwrap(), &expected);
    drop((sum, stream, other));
    rig.finish();
}

fn pressure_on_any_thread_does_not_invalidate_a_capture(backend: Backend) {
    let rig = Rig::with_budget(backend, 12 * MIB).slow(1000);
    let stream = rig.stream();
    let idle = [1, 2, 3].map(|seed| rig.filled(mib(2) + 1, seed, &stream).unwrap());
    let target = rig.filled(mib(1), 4, &stream).unwrap();
    drop(rig.filled(mib(2), 5, &stream).unwrap());
    let press = |stream: &gpugc::Stream| {
        let heap = Heap::new();
        let _attached = rig.rt.attach(&heap);
        [3, 8, 1, 7]
            .into_iter()
            .for_each(|size| drop(tie(&heap, rig.rt.alloc(mib(size), stream).unwrap())));
        rig.rt.perform_gc().unwrap();
    };
    let graph = stream.capture(|| {
        rig.step(&mut target.write(&stream)?, &stream)?;
        thread::scope(|scope| {
            scope.spawn(|| {
                let own = rig.stream();
                press(&own);
                (1..).zip(&idle).for_each(|(seed, array)| rig.check(array, seed, &own));
                assert!(matches!(idle[0].read(&stream), Err(Error::Capture(_))));
            });
        });
        press(&stream);
        let evicted = idle[0].slice(..mib(1))?;
        rig.mix(&mut target.write(&stream)?, &evicted.read(&stream)?, &stream)
    });
    graph.unwrap().launch(&stream).unwrap();
    let mut expected = pattern(mib(1), 4);
    support::step(&mut expected);
    support::mix(&mut expected, &pattern(mib(1), 1));
    assert_words(&target.to_vec(&stream).unwrap(), &expected);
    assert!(rig.rt.stats().evicted_bytes > 0);
    drop((idle, target, stream));
    rig.finish();
}

fn what_a_capture_cannot_do_is_an_error_that_leaves_it_intact(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let array = rig.filled(4, 1, &stream).unwrap();
    let nothing = || Ok::<_, Error>(());
    let guard = array.read(&stream).unwrap();
    assert!(matches!(stream.capture(nothing), Err(Error::Capture(_))));
    drop(guard);
    assert!(matches!(rig.adopted(Adopted::New).unwrap().capture(nothing), Err(Error::Capture(_))));
    let earlier = stream.capture(|| array.fill_zero(&stream)).unwrap();
    let graph = stream.capture(|| {
        for error in [
            array.to_vec(&stream).err(),
            array.copy_from(&[0; 4], &stream).err(),
            array.download(&mut rig.rt.staging(4)?, &stream).err(),
            stream.synchronize().err(),
            stream.capture(nothing).err(),
            earlier.launch(&stream).err(),
        ] {
            assert!(matches!(error, Some(Error::Capture(_))), "{error:?}");
        }
        rig.fill(&mut array.write(&stream)?, 2, &stream)
    });
    rig.check(&array, 1, &stream);
    graph.unwrap().launch(&stream).unwrap();
    rig.check(&array, 2, &stream);
}

fn an_abandoned_capture_leaves_the_stream_usable(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, other) = (rig.stream(), rig.stream());
    let array = rig.rt.array(pattern(64, 1)).unwrap();
    let failed = stream.capture(|| array.fill_zero(&stream).and(Err(Error::Freed)));
    assert!(matches!(failed, Err(Error::Freed)));
    let unwinding = || stream.capture::<Error>(|| std::panic::resume_unwind(Box::new(())));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(unwinding)).is_err());
    rig.check(&array, 1, &stream);

    // A guard that is carried out of a capture is ordered like any other.
    rig.clone().slow(5000).fill(&mut array.write(&other).unwrap(), 2, &other).unwrap();
    let mut carried = None;
    drop(stream.capture(|| array.write(&stream).map(|guard| carried = Some(guard))).unwrap());
    rig.fill(&mut carried.take().unwrap(), 3, &stream).unwrap();
    other.synchronize().unwrap();
    rig.check(&array, 3, &other);
    assert!(array.is_unique());
}

fn the_host_cannot_capture(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    assert!(matches!(stream.capture(|| Ok(())), Err(Error::Unsupported(_))));
    rig.check(&rig.filled(4, 1, &stream).unwrap(), 1, &stream);
}

#[test]
fn an_adopted_stream_that_starts_capturing_is_left_alone() {
    let rig = Rig::with_budget(Backend::Sim, 4 * MIB);
    let theirs = rig.simulator.as_ref().unwrap().stream(0).unwrap();
    let (adopted, own) = (rig.rt.adopt_sim_stream(&theirs).unwrap(), rig.stream());
    let array = rig.filled(mib(4), 1, &adopted).unwrap();
    theirs.begin_capture().unwrap();
    assert!(matches!(array.read(&adopted), Err(Error::Capture(_))));
    drop((adopted, rig.filled(mib(4), 2, &own).unwrap()));
    rig.check(&array, 1, &own);
    theirs.end_capture().unwrap();
    drop((array, own, theirs));
    rig.finish();
}

fn what_runs_under_a_budget_is_captured_under_it(backend: Backend) {
    let rig = Rig::with_budget(backend, 10 * MIB).slow(100);
    let (stream, other) = (rig.stream(), rig.stream());
    let sum = rig.filled(64, 0, &stream).unwrap();
    // Sizes that split and merge blocks. Some temporaries are dropped, and some freed.
    let rounds = || (1..).zip([mib(4), mib(1), mib(3), mib(2) + 7, mib(4)].repeat(4));
    let mut freed = Vec::new();
    let graph = stream.capture(|| {
        for (seed, len) in rounds() {
            let (first, second) = (rig.filled(len, seed, &stream)?, rig.rt.alloc(len, &stream)?);
            second.copy_from_array(&first, &stream)?;
            drop(first);
            rig.mix(&mut sum.write(&stream)?, &second.slice(..64)?.read(&stream)?, &stream)?;
            if seed % 2 == 0 {
                second.unsafe_free();
                freed.push(second);
            }
        }
        Ok::<_, Error>(())
    });
    let (graph, mut expected) = (graph.unwrap(), pattern(64, 0));
    assert_eq!(rig.rt.stats().live_bytes, 8 * MIB + 256);
    for launcher in [&stream, &other] {
        graph.launch(launcher).unwrap();
        rounds().for_each(|(seed, _)| support::mix(&mut expected, &pattern(64, seed)));
    }
    drop(graph);
    drop(rig.filled(mib(9), 0, &stream).unwrap());
    assert_words(&sum.to_vec(&stream).unwrap(), &expected);
    drop((sum, freed, stream, other));
    rig.finish();
}

fn a_capture_reuses_no_block_whose_contents_a_launch_needs(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let (sum, constant) =
        (rig.filled(64, 0, &stream).unwrap(), rig.filled(64, 1, &stream).unwrap());
    let add =
        |from: &gpugc::Array<u32>| rig.mix(&mut sum.write(&stream)?, &from.read(&stream)?, &stream);
    let mut inputs = Vec::new();
    let graph = stream.capture(|| {
        add(&constant)?;
        drop(constant);
        add(&rig.filled(64, 2, &stream)?)?;
        // These are filled from outside. An overwrite that fails does not make one a temporary.
        inputs = vec![rig.rt.alloc(64, &stream)?, rig.rt.alloc(64, &stream)?];
        assert!(stream.guards((inputs[1].overwriting(), inputs[1].reading())).is_err());
        inputs.iter().try_for_each(add)
    });
    let (graph, mut expected) = (graph.unwrap(), pattern(64, 0));
    (3..)
        .zip(&inputs)
        .for_each(|(seed, input)| input.copy_from(&pattern(64, seed), &stream).unwrap());
    for _ in 0..2 {
        graph.launch(&stream).unwrap();
        (1..=4).for_each(|seed| support::mix(&mut expected, &pattern(64, seed)));
    }
    assert_words(&sum.to_vec(&stream).unwrap(), &expected);
}

fn a_capture_sees_guards_that_were_opened_since_the_last_one(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, other) = (rig.stream(), rig.stream());
    let can_capture = |stream: &gpugc::Stream| stream.capture(|| Ok::<_, Error>(())).is_ok();
    let old = rig.filled(64, 0, &stream).unwrap();
    for _ in 0..3 {
        // The second has the header of a dead array, which the fast path has already checked.
        drop(rig.rt.alloc::<u32>(64, &stream).unwrap());
        for array in [&old, &rig.rt.alloc(64, &stream).unwrap()] {
            assert!(can_capture(&stream));
            let _guard = array.read(&stream).unwrap();
            assert!(can_capture(&other) && !can_capture(&stream) && !can_capture(&stream));
        }
    }
}

#[test]
fn a_write_that_the_driver_refuses_fails_the_capture_even_if_it_is_ignored() {
    let rig = Rig::with_budget(Backend::Sim, 8 * MIB);
    let (stream, simulator) = (rig.stream(), rig.simulator.clone().unwrap());
    let [from, to] = [1, 2].map(|seed| rig.filled(mib(1), seed, &stream).unwrap());
    for call in [Call::Zero, Call::Copy] {
        let write = || match call {
            Call::Zero => to.fill_zero(&stream),
            _ => to.copy_from_array(&from, &stream),
        };
        simulator.fail_nth(call, 1);
        let captured = stream.capture(|| {
            assert!(write().is_err());
            Ok(())
        });
        assert!(matches!(captured, Err(Error::Driver { .. })));
        rig.check(&to, 2, &stream);
        // A failure outside a capture is not held against the next one.
        simulator.fail_nth(call, 1);
        assert!(write().is_err() && stream.capture(write).is_ok());
    }
    drop((from, to, stream));
    rig.finish();
}

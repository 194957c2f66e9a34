//! Guards and copies that wait for other threads, and calls that only try.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use gpugc::{Array, Backend, Error, Result, Stream};

use crate::rectangles::shape;
use crate::support::{self, MIB, Rig, assert_words, mib, pattern};

cases! {
    sixteen_threads_accumulate_into_shared_arrays_exactly,
    a_guard_waits_up_to_its_deadline,
    a_guard_does_not_wait_for_its_own_thread,
    a_cycle_of_waiters_is_refused,
    a_cycle_through_two_runtimes_ends_by_the_deadline,
    readers_that_keep_coming_do_not_starve_a_writer,
    with_no_patience_a_call_only_tries,
    every_copy_waits_for_another_threads_guard,
    whole_copies_on_two_threads_do_not_conflict,
    opposite_copies_between_two_runtimes_do_not_deadlock,
}

/// Long enough that a test which waits it out is reported as hanging.
const FOR_EVER: Duration = Duration::from_secs(3600);

/// Long enough for another thread to reach a call that blocks.
const A_WHILE: Duration = Duration::from_millis(15);

fn sixteen_threads_accumulate_into_shared_arrays_exactly(backend: Backend) {
    // In the second case the totals are views of arrays above the budget.
    for whole in [1000, mib(3)] {
        let rig = Rig::with_budget(backend, 2 * MIB).slow(20);
        let stream = rig.stream();
        let totals = [(); 2].map(|()| rig.rt.zeros(whole, &stream).unwrap().slice(..1000).unwrap());
        let added = rig.filled(1000, 1, &stream).unwrap();
        let work = |index: usize| -> Result<()> {
            let stream = rig.stream().with_patience(FOR_EVER);
            // Half the threads name the totals in the opposite order.
            let (one, other) = (&totals[index % 2], &totals[1 - index % 2]);
            (0..25).try_for_each(|_| {
                let (mut one, mut other, added) =
                    stream.guards((one.writing(), other.writing(), added.reading()))?;
                rig.mix(&mut one, &added, &stream)?;
                thread::yield_now();
                rig.mix(&mut other, &added, &stream)
            })
        };
        let gate = totals[0].read(&stream).unwrap();
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..16).map(|index| scope.spawn(move || work(index))));
            thread::sleep(A_WHILE);
            assert!(threads.iter().all(|thread| !thread.is_finished()));
            drop(gate);
            threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
        });
        // Every update is the same, so their order does not matter but their number does.
        let mut expected = vec![0; 1000];
        (0..16 * 25).for_each(|_| support::mix(&mut expected, &pattern(1000, 1)));
        totals.iter().for_each(|total| assert_words(&total.to_vec(&stream).unwrap(), &expected));
        drop((totals, added, stream));
        rig.finish();
    }
}

fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn a_guard_waits_up_to_its_deadline(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(2 * MIB).patience(FOR_EVER));
    let stream = rig.stream();
    let array = rig.filled(1000, 1, &stream).unwrap();
    let mut guard = array.slice(..500).unwrap().write(&stream).unwrap();
    elsewhere(|| {
        // The runtime's patience is for copies and memory, not for guards.
        assert!(matches!(array.read(&stream), Err(Error::Conflict)));
        let (patient, began) = (stream.with_patience(A_WHILE), Instant::now());
        assert!(matches!(array.read(&patient), Err(Error::Conflict)));
        assert!(matches!(array.to_vec(&patient), Err(Error::Conflict)));
        assert!(began.elapsed() >= 2 * A_WHILE);
        array.slice(500..).unwrap().write(&stream.with_patience(FOR_EVER)).map(drop).unwrap();
    });
    let unlimited = rig.stream().with_patience(Duration::MAX);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| rig.step(&mut array.write(&unlimited)?, &unlimited));
        thread::sleep(A_WHILE);
        rig.clone().slow(5000).fill(&mut guard, 2, &stream).unwrap();
        drop(guard);
        waiter.join().unwrap().unwrap();
    });
    let mut expected = pattern(1000, 1);
    support::fill(&mut expected[..500], 2);
    support::step(&mut expected);
    assert_words(&array.to_vec(&stream).unwrap(), &expected);
    drop((array, stream, unlimited));
    rig.finish();
}

fn a_guard_does_not_wait_for_its_own_thread(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(2 * MIB).patience(FOR_EVER));
    let (stream, other) = (rig.stream().with_patience(FOR_EVER), rig.stream());
    let array = rig.filled(9, 1, &stream).unwrap();
    assert!(matches!(stream.guards((array.reading(), array.writing())), Err(Error::Conflict)));
    let guard = array.write(&other).unwrap();
    assert!(matches!(array.read(&stream), Err(Error::Conflict)));
    assert!(matches!(array.to_vec(&other), Err(Error::Conflict)));
    drop(guard);
    drop((array, stream, other));
    rig.finish();
}

fn a_cycle_of_waiters_is_refused(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    // With one array, two readers both try to become its writer.
    for (threads, arrays) in [(2, 2), (3, 3), (2, 1)] {
        let arrays = Vec::from_iter((0..arrays).map(|_| rig.rt.array(vec![0u32]).unwrap()));
        let all_hold = Barrier::new(threads);
        let work = |index: usize| {
            let stream = rig.stream().with_patience(FOR_EVER);
            let _held = arrays[index % arrays.len()].read(&stream).unwrap();
            all_hold.wait();
            arrays[(index + 1) % arrays.len()].write(&stream).map(drop)
        };
        let errors: Vec<_> = thread::scope(|scope| {
            let threads = Vec::from_iter((0..threads).map(|it| scope.spawn(move || work(it))));
            threads.into_iter().filter_map(|thread| thread.join().unwrap().err()).collect()
        });
        // One refusal breaks the cycle, but a reader that wants to write also blocks itself.
        let expected = if arrays.len() == 1 { 2 } else { 1 };
        assert!(errors.iter().all(|error| matches!(error, Error::Conflict)), "{errors:?}");
        assert_eq!(errors.len(), expected);
    }
    rig.finish();
}

fn a_cycle_through_two_runtimes_ends_by_the_deadline(backend: Backend) {
    let rigs = [(); 2].map(|()| Rig::with_budget(backend, 2 * MIB));
    let arrays = rigs.each_ref().map(|rig| rig.rt.array(vec![0u32]).unwrap());
    let all_hold = Barrier::new(2);
    let work = |own: usize| {
        let streams = rigs.each_ref().map(|rig| rig.stream().with_patience(A_WHILE));
        let _held = arrays[own].write(&streams[own]).unwrap();
        all_hold.wait();
        arrays[1 - own].write(&streams[1 - own]).map(drop)
    };
    let outcomes = thread::scope(|scope| {
        [0, 1].map(|own| scope.spawn(move || work(own))).map(|thread| thread.join().unwrap())
    });
    assert!(outcomes.iter().any(|it| matches!(it, Err(Error::Conflict))), "{outcomes:?}");
    drop(arrays);
    rigs.into_iter().for_each(Rig::finish);
}

fn readers_that_keep_coming_do_not_starve_a_writer(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, array) = (rig.stream(), rig.rt.array(vec![0u32]).unwrap());
    let first = array.read(&stream).unwrap();
    thread::scope(|scope| {
        let writer = scope.spawn(|| array.copy_from(&[1], &stream.with_patience(FOR_EVER)));
        // Once the writer is queued, a patient reader goes behind it for as long as it may.
        let is_held_back = || {
            let began = Instant::now();
            array.read(&stream.with_patience(10 * A_WHILE)).map(drop).unwrap();
            began.elapsed() >= 10 * A_WHILE
        };
        while !elsewhere(is_held_back) {
            assert!(!writer.is_finished());
        }
        let reader = scope.spawn(|| array.to_vec(&stream.with_patience(FOR_EVER)).unwrap());
        thread::sleep(A_WHILE);
        drop(first);
        assert_eq!(reader.join().unwrap(), [1]);
    });
    drop((array, stream));
    rig.finish();
}

fn with_no_patience_a_call_only_tries(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(2 * MIB).patience(FOR_EVER));
    let (stream, hasty) = (rig.stream(), rig.stream().with_patience(Duration::ZERO));
    let (held, absent) =
        (rig.filled(mib(2), 1, &stream).unwrap(), rig.rt.array(vec![7u32]).unwrap());
    let large = rig.rt.zeros::<u32>(mib(3), &stream).unwrap();
    let guard = held.write(&stream).unwrap();
    elsewhere(|| {
        assert!(matches!(held.read(&hasty), Err(Error::Conflict)));
        assert!(matches!(held.to_vec(&hasty), Err(Error::Conflict)));
        assert!(matches!(held.fill_zero(&hasty), Err(Error::Conflict)));
        let short_of_memory = [
            rig.rt.alloc::<u8>(1, &hasty).map(drop),
            rig.rt.alloc_immovable(1, &hasty).map(drop),
            absent.read(&hasty).map(drop),
            absent.pin(&hasty).map(drop),
            absent.clone().resize(9, &hasty),
            hasty.guards((absent.reading(), large.slice(..9).unwrap().writing())).map(drop),
            large.copy_from(&vec![0; mib(3)], &hasty),
        ];
        for outcome in short_of_memory {
            assert!(matches!(outcome, Err(Error::OutOfMemory(_))), "{outcome:?}");
        }
    });
    drop(guard);
    // It still evicts what is idle.
    rig.check(&rig.filled(mib(2), 2, &hasty).unwrap(), 2, &hasty);
    rig.check(&held, 1, &hasty);
    drop((held, absent, large, stream, hasty));
    rig.finish();
}

fn every_copy_waits_for_another_threads_guard(backend: Backend) {
    let [rig, peer] =
        [(); 2].map(|()| Rig::new(backend, |it| it.budget(2 * MIB).patience(FOR_EVER)));
    let (stream, rows) = (rig.stream(), shape(2, 2, 2, 2));
    let zeros = |rig: &Rig| rig.rt.zeros::<u32>(4, &rig.stream());
    let staging = || rig.rt.staging::<u32>(4);
    type Copy<'a> = &'a (dyn Fn(&Array<u32>, &Stream) -> Result<()> + Sync);
    let copies: [Copy; 13] = [
        &|array, on| array.to_vec(on).map(|words| assert_words(&words, &pattern(4, 1))),
        &|array, on| array.copy_from(&[0; 4], on),
        &|array, on| array.fill_zero(on),
        &|array, on| array.copy_from_array(&zeros(&rig)?, on),
        &|array, on| zeros(&rig)?.copy_from_array(array, on),
        &|array, on| array.copy_from_array(&zeros(&peer)?, on),
        &|array, _| zeros(&peer)?.copy_from_array(array, &peer.stream()),
        &|array, on| array.upload(&mut staging()?, on).map(drop),
        &|array, on| array.download(&mut staging()?, on).map(drop),
        &|array, on| array.copy_rectangle_from(&[0; 4], rows, on),
        &|array, on| array.copy_rectangle_to(&mut [0; 4], rows, on),
        &|array, on| array.copy_rectangle_from_array(&zeros(&rig)?, rows, on),
        &|array, on| array.clone().resize(9, on),
    ];
    for whole in [4, mib(3)] {
        let arrays = copies.map(|_| rig.rt.zeros(whole, &stream).unwrap().slice(..4).unwrap());
        let guards = arrays.each_ref().map(|array| array.write(&stream).unwrap());
        thread::scope(|scope| {
            let copiers = copies.iter().zip(&arrays);
            let copiers = copiers.map(|(copy, array)| scope.spawn(|| copy(array, &rig.stream())));
            let copiers: Vec<_> = copiers.collect();
            thread::sleep(2 * A_WHILE);
            for (index, (copier, mut guard)) in copiers.into_iter().zip(guards).enumerate() {
                let has_waited = !copier.is_finished();
                rig.fill(&mut guard, 1, &stream).unwrap();
                drop(guard);
                let outcome = copier.join().unwrap();
                assert!(has_waited && outcome.is_ok(), "copy {index} of {whole}: {outcome:?}");
            }
        });
    }
    drop(stream);
    rig.finish();
    peer.finish();
}

fn whole_copies_on_two_threads_do_not_conflict(backend: Backend) {
    // The larger frame is copied in bands. Copies wait for each other whatever the patience.
    for (len, rounds) in [(10_000, 300), (mib(5) / 2, 8)] {
        let rig = Rig::new(backend, |builder| builder.budget(2 * MIB).patience(Duration::ZERO));
        let (stream, start) = (rig.stream(), Barrier::new(2));
        let frame = rig.rt.zeros::<u32>(len, &stream).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                let (stream, _) = (rig.stream(), start.wait());
                for _ in 0..rounds {
                    let words = frame.to_vec(&stream).unwrap();
                    assert!(words.iter().all(|&word| word == words[0]), "a torn frame");
                }
            });
            start.wait();
            (1..=rounds).for_each(|it| frame.copy_from(&vec![it; len], &stream).unwrap());
        });
        assert_words(&frame.to_vec(&stream).unwrap(), &vec![rounds; len]);
        drop((frame, stream));
        rig.finish();
    }
}

fn opposite_copies_between_two_runtimes_do_not_deadlock(backend: Backend) {
    let rigs = [(); 2].map(|()| Rig::new(backend, |it| it.budget(2 * MIB).patience(FOR_EVER)));
    let arrays = rigs.each_ref().map(|rig| rig.filled(1000, 1, &rig.stream()).unwrap());
    let start = Barrier::new(2);
    let work = |own: usize| {
        let (stream, _) = (rigs[own].stream(), start.wait());
        (0..300).for_each(|_| arrays[own].copy_from_array(&arrays[1 - own], &stream).unwrap());
        rigs[own].check(&arrays[own], 1, &stream);
    };
    thread::scope(|scope| (0..2).for_each(|own| drop(scope.spawn(move || work(own)))));
    drop(arrays);
    rigs.into_iter().for_each(Rig::finish);
}

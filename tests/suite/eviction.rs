//! Idle arrays never cause an out-of-memory error.

use std::time::Duration;

use gpugc::sim::{Call, Simulator};
use gpugc::{Backend, Error, Runtime};

use crate::support::{self, MIB, Rig, assert_words, mib, pattern};

cases! {
    the_least_recently_used_go_first_and_come_back_whole,
    a_partial_write_after_eviction_keeps_the_rest,
    a_steady_sweep_asks_the_driver_for_nothing_and_does_not_wait,
    past_the_spill_limit_comes_an_error_and_every_array_is_intact,
    clean_arrays_go_when_there_is_no_room_to_spill,
    a_hopeless_request_or_budget_evicts_nothing,
    hints_move_an_array_ahead_of_need,
    the_budget_changes_or_stays_as_it_was,
    release_all_leaves_only_what_is_held,
    an_idle_runtime_returns_its_nursery,
}
cases! { [sim]
    clean_arrays_leave_and_overwritten_ones_return_without_a_copy,
    many_small_arrays_are_evicted_rather_than_moved_again_and_again,
}

fn the_least_recently_used_go_first_and_come_back_whole(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB).slow(500);
    let (stream, other) = (rig.stream(), rig.stream());
    let arrays = [0, 1, 2, 3].map(|seed| rig.filled(mib(2), seed, &stream).unwrap());
    drop(arrays[0].read(&other).unwrap());
    let held = arrays[1].read(&stream).unwrap();
    let _new = rig.filled(mib(2), 4, &other).unwrap();
    assert_eq!(arrays.each_ref().map(|array| array.is_resident()), [true, true, false, true]);
    drop((held, arrays[2].read(&other).unwrap()));
    assert_eq!(arrays.each_ref().map(|array| array.is_resident()), [true, true, true, false]);
    assert_eq!((rig.rt.stats().evicted_bytes, rig.rt.stats().host_waits), (4 * MIB, 0));
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
}

fn clean_arrays_leave_and_overwritten_ones_return_without_a_copy(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let copies = || rig.simulator.as_ref().unwrap().calls(Call::Copy);
    let (original, written) =
        (rig.rt.array(pattern(mib(2), 1)).unwrap(), rig.filled(mib(2), 2, &stream).unwrap());
    // The first round also takes `written` down once.
    for expected in [3, 5, 7] {
        [&original, &written].into_iter().for_each(|array| drop(array.read(&stream).unwrap()));
        assert_eq!(copies(), expected);
    }
    rig.fill(&mut original.overwrite(&stream).unwrap(), 3, &stream).unwrap();
    assert_eq!(copies(), 7);
    rig.check(&original, 3, &stream);
    rig.check(&written, 2, &stream);
}

fn a_partial_write_after_eviction_keeps_the_rest(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB).slow(500);
    let stream = rig.stream();
    let (array, mut expected) = (rig.filled(mib(3), 1, &stream).unwrap(), pattern(mib(3), 1));
    for (seed, part) in [(2, 5..9), (3, mib(2)..mib(3)), (4, 0..1)] {
        drop(rig.filled(mib(4), 0, &stream).unwrap());
        assert!(!array.is_resident());
        rig.fill(
            &mut array.slice(part.clone()).unwrap().overwrite(&stream).unwrap(),
            seed,
            &stream,
        )
        .unwrap();
        support::fill(&mut expected[part], seed);
    }
    assert_words(&array.to_vec(&stream).unwrap(), &expected);
}

fn a_steady_sweep_asks_the_driver_for_nothing_and_does_not_wait(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB).slow(200);
    let stream = rig.stream();
    let arrays: Vec<_> = (0..8).map(|_| rig.filled(mib(2), 1, &stream).unwrap()).collect();
    let mut expected = pattern(mib(2), 1);
    let mut sweep = || {
        arrays
            .iter()
            .for_each(|array| rig.step(&mut array.write(&stream).unwrap(), &stream).unwrap());
        support::step(&mut expected);
        rig.rt.stats()
    };
    let [_, warm, _, last] = [(); 4].map(|()| sweep());
    assert_eq!((last.driver_allocations, last.host_waits), (warm.driver_allocations, 0));
    arrays.iter().for_each(|array| assert_words(&array.to_vec(&stream).unwrap(), &expected));
}

fn past_the_spill_limit_comes_an_error_and_every_array_is_intact(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(4 * MIB).spill_limit(4 * MIB));
    let stream = rig.stream();
    let mut arrays = Vec::from([0, 1, 2, 3].map(|seed| rig.filled(mib(2), seed, &stream).unwrap()));
    let error = rig.rt.alloc::<u32>(mib(2), &stream).unwrap_err();
    assert!(
        matches!(error, Error::OutOfMemory(_)) && error.to_string().contains("spill limit"),
        "{error}"
    );
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
    // The host's copy of an array that is resident again makes way for a spill.
    arrays.pop();
    let held = arrays[0].read(&stream).unwrap();
    arrays.push(rig.filled(mib(2), 3, &stream).unwrap());
    drop(held);
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
    assert_eq!(rig.rt.stats().spilled_bytes, 4 * MIB);
}

fn clean_arrays_go_when_there_is_no_room_to_spill(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(14 * MIB).spill_limit(8 * MIB));
    let stream = rig.stream();
    let arrays =
        [(0, 6), (1, 4), (2, 4)].map(|(seed, size)| rig.filled(mib(size), seed, &stream).unwrap());
    for clean in &arrays[1..] {
        assert!(clean.evict().unwrap());
        drop(clean.read(&stream).unwrap());
    }
    let _new = rig.filled(mib(8), 3, &stream).unwrap();
    assert_eq!(arrays.each_ref().map(|array| array.is_resident()), [true, false, false]);
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
}

fn a_hopeless_request_or_budget_evicts_nothing(backend: Backend) {
    let rig = Rig::with_budget(backend, 20 * MIB);
    let stream = rig.stream();
    let pin_a_page = |_| {
        (
            rig.filled(64, 0, &stream).unwrap().pin(&stream).unwrap(),
            rig.filled(mib(2) - 64, 1, &stream).unwrap(),
        )
    };
    let _pages: Vec<_> = (0..10).map(pin_a_page).collect();
    let error = rig.rt.alloc::<u32>(mib(8), &stream).unwrap_err();
    assert!(error.to_string().contains("Try dropping pins"), "{error}");
    assert!(rig.rt.set_budget(8 * MIB).is_err());
    assert_eq!(rig.rt.stats().evicted_bytes, 0);
}

fn many_small_arrays_are_evicted_rather_than_moved_again_and_again(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB);
    let (stream, mut arrays, mut allocated) = (rig.stream(), Vec::new(), 0);
    for round in 0..8000usize {
        let random = round.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40;
        let len = 1 + random % 16_384;
        arrays.push(rig.rt.zeros::<u8>(len, &stream).unwrap());
        allocated += len;
        if arrays.len() > 2400 {
            arrays.swap_remove(random / 16_384 * 7 % 2400);
        }
    }
    let stats = rig.rt.stats();
    assert!(stats.evicted_bytes > 0 && stats.moved_bytes < 16 * allocated, "{allocated} {stats:?}");
}

fn hints_move_an_array_ahead_of_need(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.evict(false)).slow(500);
    let stream = rig.stream();
    let array = rig.filled(mib(1), 1, &stream).unwrap();
    let guard = array.read(&stream).unwrap();
    assert!(!array.evict().unwrap());
    drop(guard);
    assert!(array.evict().unwrap());
    assert_eq!((rig.rt.stats().live_bytes, rig.rt.stats().spilled_bytes), (0, MIB));
    array.prefetch(&stream).unwrap();
    assert_eq!(
        (array.is_resident(), rig.rt.stats().loaded_bytes, rig.rt.stats().host_waits),
        (true, MIB, 0)
    );
    rig.check(&array, 1, &rig.stream());
}

fn the_budget_changes_or_stays_as_it_was(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB);
    let stream = rig.stream();
    let arrays = [0, 1, 2, 3].map(|seed| rig.filled(mib(4), seed, &stream).unwrap());
    let (pin, before) = (arrays[2].pin(&stream).unwrap(), rig.rt.stats());
    for too_small in [0, 2 * MIB] {
        assert!(matches!(
            rig.rt.set_budget(too_small),
            Err(Error::BadSetting { name: "budget", .. })
        ));
        assert_eq!(rig.rt.stats(), before);
    }
    rig.rt.set_budget(8 * MIB).unwrap();
    assert_eq!((rig.rt.stats().reserved_bytes, rig.rt.stats().evicted_bytes), (8 * MIB, 8 * MIB));
    assert!(matches!(rig.rt.alloc::<u32>(mib(6), &stream), Err(Error::OutOfMemory(_))));
    rig.rt.set_budget(200 * MIB).unwrap();
    rig.check(&rig.filled(mib(20), 5, &stream).unwrap(), 5, &stream);
    assert_eq!(arrays[2].read(&stream).unwrap().address(), pin.address());
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
}

fn release_all_leaves_only_what_is_held(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB).slow(500);
    let stream = rig.stream();
    let arrays = [0, 1, 2].map(|seed| rig.filled(mib(4), seed, &stream).unwrap());
    let _pin = arrays[1].pin(&stream).unwrap();
    let report = rig.rt.release_all().unwrap();
    assert_eq!((report.evicted_bytes, report.returned_bytes), (8 * MIB, 8 * MIB));
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
}

fn an_idle_runtime_returns_its_nursery(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.idle_trim(Duration::from_millis(5)));
    let stream = rig.stream();
    let kept = rig.filled(mib(2), 1, &stream).unwrap();
    drop(rig.filled(mib(6), 2, &stream).unwrap());
    while rig.rt.stats().reserved_bytes > 2 * MIB {
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(kept.is_resident());
    rig.check(&kept, 1, &stream);
}

#[test]
fn headroom_is_left_to_others() {
    let simulator = Simulator::builder().memory(32 * MIB).build().unwrap();
    let builder = Runtime::builder().environment(false).simulator(&simulator).headroom(8 * MIB);
    let rig = Rig::around(builder.build().unwrap(), Some(simulator.clone()));
    let stream = rig.stream();
    simulator.set_foreign_memory(0, 12 * MIB);
    let arrays: Vec<_> = (0..10).map(|seed| rig.filled(mib(3), seed, &stream).unwrap()).collect();
    assert_eq!(rig.rt.stats().peak_reserved_bytes, 12 * MIB);
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
}

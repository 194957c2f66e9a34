//! Small arrays go to the host and come back in batches.

use gpugc::sim::Call;
use gpugc::{Array, Backend};

use crate::support::{KIB, MIB, Rig, mib};

cases! {
    small_arrays_leave_and_return_in_batches,
    a_block_or_a_spill_that_is_reused_within_a_batch_gets_the_later_contents,
}
cases! { [sim] a_batch_that_fails_is_sent_again }

const WORDS: usize = KIB / 4;

/// Zero where they cannot be counted.
fn copies_in(rig: &Rig, work: impl FnOnce()) -> u64 {
    let copies = || rig.simulator.as_ref().map_or(0, |simulator| simulator.calls(Call::Copy));
    let before = copies();
    work();
    copies() - before
}

fn small_arrays_leave_and_return_in_batches(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let arrays = Vec::from_iter((0..2048).map(|seed| rig.filled(WORDS, seed, &stream).unwrap()));
    let down = copies_in(&rig, || drop(rig.filled(mib(1), 0, &stream).unwrap()));
    assert!(rig.rt.stats().evicted_bytes >= MIB);
    let up = copies_in(&rig, || {
        stream.guards(Vec::from_iter(arrays.iter().map(Array::reading))).unwrap();
    });
    assert!(rig.rt.stats().loaded_bytes >= MIB);
    assert!(down <= 16 && up <= 16, "{down} copies down and {up} up");
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
}

fn a_block_or_a_spill_that_is_reused_within_a_batch_gets_the_later_contents(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let [dead, first, second] = [1, 2, 3].map(|seed| rig.filled(WORDS, seed, &stream).unwrap());
    dead.evict().unwrap();
    drop(dead);
    assert!(first.evict().unwrap() && second.evict().unwrap());
    // With room for one, both are loaded into the same block.
    let rest = rig.filled(mib(2) - WORDS, 4, &stream).unwrap();
    let _held = rest.read(&stream).unwrap();
    first.prefetch(&stream).unwrap();
    second.prefetch(&stream).unwrap();
    assert!(!first.is_resident());
    rig.check(&second, 3, &stream);
    rig.check(&first, 2, &stream);
}

fn a_batch_that_fails_is_sent_again(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, simulator) = (rig.stream(), rig.simulator.as_ref().unwrap());
    let arrays = [0, 1, 2].map(|seed| rig.filled(WORDS, seed, &stream).unwrap());
    assert_eq!(copies_in(&rig, || assert!(arrays.iter().all(|it| it.evict().unwrap()))), 0);
    simulator.fail_nth(Call::Copy, 1);
    assert!(arrays[0].read(&stream).is_err());
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
}

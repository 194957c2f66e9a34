//! Arrays that grow and shrink.

use std::sync::Arc;

use gpugc::sim::Call;
use gpugc::{Array, Backend, Error, Stream};

use crate::large_arrays::{evicted, seen_by_a_kernel};
use crate::support::{KIB, MIB, Rig, assert_words, mib, pattern};

cases! {
    appending_allocates_a_logarithmic_number_of_times,
    an_array_of_over_half_the_budget_can_grow,
    appending_past_the_budget_moves_each_byte_a_few_times,
    shrinking_gives_memory_back,
    shrinking_needs_no_room,
    what_was_cut_off_comes_back_as_zeros,
    clones_views_and_guards_keep_the_old_contents,
    a_resize_that_fails_changes_nothing,
}

cases! { [sim] a_driver_call_that_fails_in_a_resize_changes_nothing }

/// Grows the array in steps, until it holds `words`.
#[track_caller]
fn append(array: &mut Array<u32>, words: &[u32], step: usize, stream: &Stream) {
    for more in words[array.len()..].chunks(step) {
        let old = array.len();
        array.resize(old + more.len(), stream).unwrap();
        array.slice(old..).unwrap().copy_from(more, stream).unwrap();
    }
}

fn appending_allocates_a_logarithmic_number_of_times(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, words) = (rig.stream(), pattern(128 * KIB, 1));
    let mut array = rig.rt.alloc(0, &stream).unwrap();
    array.set_label("cache");
    append(&mut array, &words[..32 * KIB], 64, &stream);
    for len in [64 * KIB, 128 * KIB] {
        let before = rig.rt.stats().allocations;
        append(&mut array, &words[..len], 64, &stream);
        // Six steps of an eighth double the length.
        let allocations = rig.rt.stats().allocations - before;
        assert!((1..=7).contains(&allocations), "{allocations}");
    }
    rig.check(&array, 1, &stream);
    let report = rig.rt.report();
    assert!(report.stats.live_bytes <= 600 * KIB && report.stats.evicted_bytes == 0);
    assert_eq!(report.largest[0].label.as_deref(), Some("cache"));
    drop((array, stream));
    rig.finish();
}

fn an_array_of_over_half_the_budget_can_grow(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB).slow(2000);
    let (stream, words) = (rig.stream(), pattern(mib(4), 1));
    let mut array = rig.filled(mib(5) / 2, 1, &stream).unwrap();
    for len in (array.len()..=mib(4)).step_by(4 * KIB) {
        append(&mut array, &words[..len], 4 * KIB, &stream);
        drop(array.read(&stream).unwrap());
    }
    rig.check(&array, 1, &stream);
    // Of the 96 appends, only those that use up the spare storage go by the host.
    let stats = rig.rt.stats();
    assert!((2 * MIB..20 * MIB).contains(&stats.loaded_bytes), "{stats:?}");
    assert_eq!((array.len(), stats.peak_reserved_bytes), (mib(4), 4 * MIB));
    drop((array, stream));
    rig.finish();
}

fn appending_past_the_budget_moves_each_byte_a_few_times(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, words) = (rig.stream(), pattern(mib(8), 1));
    let mut array = rig.rt.alloc(0, &stream).unwrap();
    append(&mut array, &words, 10_000, &stream);
    let stats = rig.rt.stats();
    assert!((6 * MIB..24 * MIB).contains(&(stats.loaded_bytes + stats.written_back_bytes)));
    rig.check(&array, 1, &stream);
    drop((array, stream));
    rig.finish();
}

fn shrinking_gives_memory_back(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let stream = rig.stream();
    let mut array = rig.filled(mib(4), 1, &stream).unwrap();
    array.resize(mib(3), &stream).unwrap();
    assert_eq!((rig.rt.stats().allocations, rig.rt.stats().evicted_bytes), (1, 0));
    for len in [mib(1), 64, 0] {
        array.resize(len, &stream).unwrap();
        let stats = rig.rt.stats();
        assert_eq!((array.len(), stats.spilled_bytes), (len, 0));
        assert!(stats.live_bytes <= (4 * len).max(256), "{stats:?}");
        rig.check(&array, 1, &stream);
    }
    drop((array, stream));
    rig.finish();
}

fn shrinking_needs_no_room(backend: Backend) {
    for (evict, limit) in [(false, 64 * MIB), (true, 0)] {
        let rig = Rig::new(backend, |it| it.budget(4 * MIB).evict(evict).spill_limit(limit));
        let stream = rig.stream();
        let mut array = rig.filled(mib(4), 1, &stream).unwrap();
        array.resize(mib(1), &stream).unwrap();
        assert_words(&array.to_vec(&stream).unwrap(), &pattern(mib(1), 1));
        drop((array, stream));
        rig.finish();
    }
}

fn what_was_cut_off_comes_back_as_zeros(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, len) = (rig.stream(), 100_001);
    let shared = |len| rig.rt.shared_array(Arc::<[u32]>::from(pattern(len, 1))).unwrap();
    let makers: [&dyn Fn() -> Array<u32>; 5] = [
        &|| rig.filled(len, 1, &stream).unwrap(),
        &|| evicted(&rig, len, 1, &stream),
        &|| shared(len),
        &|| shared(33),
        &|| shared(mib(3)),
    ];
    for make in makers {
        // A small cut keeps the storage, and a large one replaces it.
        for (eighths, extra) in [(7, 0), (7, 50_000), (1, 0)] {
            let mut array = make();
            let (kept, len) = (array.len() * eighths / 8, array.len() + extra);
            array.resize(kept, &stream).unwrap();
            array.resize(len, &stream).unwrap();
            let mut expected = pattern(kept, 1);
            expected.resize(len, 0);
            assert_words(&array.to_vec(&stream).unwrap(), &expected);
            let around = kept - 2..kept + 2;
            let view = array.slice(around.clone()).unwrap();
            assert_words(&seen_by_a_kernel(&rig, &view, &stream), &expected[around]);
        }
    }
    drop(stream);
    rig.finish();
}

fn clones_views_and_guards_keep_the_old_contents(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let original = rig.filled(1000, 1, &stream).unwrap();
    for (mut array, len) in [(original.clone(), 999), (original.slice(..500).unwrap(), 600)] {
        let mut expected = pattern(len.min(array.len()), 1);
        expected.resize(len, 0);
        array.resize(len, &stream).unwrap();
        assert!(array.is_unique() && !array.shares_storage(&original));
        assert_words(&array.to_vec(&stream).unwrap(), &expected);
        array.fill_zero(&stream).unwrap();
        rig.check(&original, 1, &stream);
    }

    // A view that has outlived its array still starts at its own first element.
    let mut tail = rig.filled(1000, 1, &stream).unwrap().slice(998..).unwrap();
    tail.resize(3, &stream).unwrap();
    assert_eq!(tail.to_vec(&stream).unwrap(), [&pattern(1000, 1)[998..], &[0]].concat());

    let (mut array, guard) = (original.clone(), original.read(&stream).unwrap());
    drop(original);
    [600, 1000].into_iter().for_each(|len| array.resize(len, &stream).unwrap());
    rig.copy(&mut array.overwrite(&stream).unwrap(), &guard, &stream).unwrap();
    rig.check(&array, 1, &stream);
    drop(guard);
    drop((array, tail, stream));
    rig.finish();
}

fn a_resize_that_fails_changes_nothing(backend: Backend) {
    for (evict, limit) in [(false, 64 * MIB), (true, 0)] {
        let rig = Rig::new(backend, |it| it.budget(4 * MIB).evict(evict).spill_limit(limit));
        let stream = rig.stream();
        let mut array = rig.filled(mib(3), 1, &stream).unwrap();
        for len in [mib(4), mib(100), isize::MAX as usize / 4] {
            let outcome = array.resize(len, &stream);
            assert!(matches!(outcome, Err(Error::OutOfMemory(_))), "{len}: {outcome:?}");
        }
        assert!(matches!(array.resize(usize::MAX, &stream), Err(Error::SizeOverflow { .. })));
        assert_words(&array.to_vec(&stream).unwrap(), &pattern(mib(3), 1));
        array.discard();
        assert!(matches!(array.resize(1, &stream), Err(Error::Freed)));
        drop((array, stream));
        rig.finish();
    }
}

fn a_driver_call_that_fails_in_a_resize_changes_nothing(backend: Backend) {
    // These grow into new storage, grow by way of the host, and shrink.
    for (old, new) in [(20_000, 30_000), (270_000, 280_000), (30_000, 5)] {
        let (words, mut failures) = (pattern(old, 1), 0);
        for nth in 1.. {
            let rig = Rig::with_budget(backend, 2 * MIB);
            let (stream, simulator) = (rig.stream(), rig.simulator.as_ref().unwrap());
            let mut array = rig.filled(old, 1, &stream).unwrap();
            let before = simulator.calls(Call::Any);
            simulator.fail_nth(Call::Any, nth);
            let outcome = array.resize(new, &stream);
            if simulator.calls(Call::Any) - before < nth {
                break;
            }
            let mut expected = words.clone();
            expected.resize(if outcome.is_ok() { new } else { old }, 0);
            assert_words(&array.to_vec(&stream).unwrap(), &expected);
            assert_eq!(simulator.violation(), None);
            failures += usize::from(outcome.is_err());
        }
        assert!(failures > 0);
    }
}

//! Arrays that are on the device only in part, and may be larger than the budget.

use std::thread;
use std::time::Duration;

use gpugc::bytemuck::{cast_slice, cast_slice_mut};
use gpugc::{Array, Backend, Error, Output, Stream};

use crate::support::{self, KIB, MIB, Rig, assert_words, mib, pattern};

cases! {
    small_views_of_evicted_arrays_load_little,
    a_view_loads_its_range_once_and_an_overwrite_loads_nothing,
    an_array_whose_views_cost_as_much_as_itself_is_loaded_whole,
    zeros_above_the_budget_take_no_memory_until_they_are_used,
    an_array_that_no_tier_could_hold_is_refused,
    bands_with_halos_stay_coherent_over_sweeps,
    a_sweep_in_place_sees_what_the_band_before_it_wrote,
    guards_on_windows_conflict_as_they_would_on_a_resident_array,
    overlapping_windows_are_ordered_across_streams,
    a_whole_guard_gathers_what_windows_wrote,
    views_may_begin_and_end_at_any_byte,
    copies_do_not_load_an_array_that_is_on_the_host,
    whole_copies_work_above_the_budget,
    reports_and_snapshots_show_windows,
    threads_sweep_overlapping_bands_of_one_array,
    a_write_through_a_window_does_not_change_what_a_recipe_made,
}

cases! { [sim, cuda] a_graph_sees_what_windows_wrote }

/// What a kernel sees through a guard. `to_vec` would read the array where it is.
#[track_caller]
pub(crate) fn seen_by_a_kernel(rig: &Rig, view: &Array<u32>, stream: &Stream) -> Vec<u32> {
    let copy = rig.rt.alloc(view.len(), stream).unwrap();
    let (mut to, from) = stream.guards((copy.overwriting(), view.reading())).unwrap();
    rig.copy(&mut to, &from, stream).unwrap();
    drop((to, from));
    copy.to_vec(stream).unwrap()
}

/// An array of `pattern(len, seed)` whose only copy is a spill.
#[track_caller]
pub(crate) fn evicted(rig: &Rig, len: usize, seed: u32, stream: &Stream) -> Array<u32> {
    let array = rig.filled(len, seed, stream).unwrap();
    assert!(array.evict().unwrap());
    array
}

fn small_views_of_evicted_arrays_load_little(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let stream = rig.stream();
    let tables = [0, 1].map(|seed| rig.filled(mib(3), seed, &stream).unwrap());
    assert!(!tables[0].is_resident());
    let expected = [0, 1].map(|seed| pattern(20 * 256, seed));
    for i in 0..20 {
        let row = i * 256..(i + 1) * 256;
        let view = tables[i % 2].slice(row.clone()).unwrap();
        assert_words(&seen_by_a_kernel(&rig, &view, &stream), &expected[i % 2][row]);
    }
    let loaded = rig.rt.stats().loaded_bytes;
    assert!((10 * KIB..=20 * KIB).contains(&loaded), "{loaded}");
    drop((tables, stream));
    rig.finish();
}

fn a_view_loads_its_range_once_and_an_overwrite_loads_nothing(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let stream = rig.stream();
    let (array, mut expected) = (evicted(&rig, mib(4), 1, &stream), pattern(mib(4), 1));
    for range in [1001..26_001, 1001..26_001, 5000..6000] {
        let view = array.slice(range.clone()).unwrap();
        assert_words(&seen_by_a_kernel(&rig, &view, &stream), &expected[range]);
    }
    let loaded = rig.rt.stats().loaded_bytes;
    assert!((100_000..=100_512).contains(&loaded), "{loaded}");

    let view = array.slice(20_001..mib(3)).unwrap();
    rig.fill(&mut view.overwrite(&stream).unwrap(), 2, &stream).unwrap();
    support::fill(&mut expected[20_001..mib(3)], 2);
    assert_words(&array.to_vec(&stream).unwrap(), &expected);
    assert_eq!(rig.rt.stats().loaded_bytes, loaded);
    drop((array, view, stream));
    rig.finish();
}

fn an_array_whose_views_cost_as_much_as_itself_is_loaded_whole(backend: Backend) {
    for has_room in [true, false] {
        let rig = Rig::with_budget(backend, 4 * MIB);
        let stream = rig.stream();
        let array = evicted(&rig, mib(2), 1, &stream);
        let other = rig.filled(mib(if has_room { 1 } else { 3 }), 2, &stream).unwrap();
        let view = array.slice(..1000).unwrap();
        (0..1000).for_each(|_| drop(view.read(&stream).unwrap()));
        let stats = rig.rt.stats();
        assert_eq!((array.is_resident(), other.is_resident()), (has_room, true), "{stats:?}");
        rig.check(&array, 1, &stream);
        drop((array, other, view, stream));
        rig.finish();
    }
}

fn zeros_above_the_budget_take_no_memory_until_they_are_used(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(2 * MIB).spill_limit(256 * MIB));
    let stream = rig.stream();
    let array = rig.rt.zeros::<u32>(mib(256), &stream).unwrap();
    let stats = rig.rt.stats();
    assert_eq!((stats.reserved_bytes, stats.spilled_bytes, array.is_resident()), (0, 0, false));

    let middle = mib(100);
    let view = array.slice(middle..middle + 2).unwrap();
    rig.step(&mut view.write(&stream).unwrap(), &stream).unwrap();
    let around = array.slice(middle - 1..middle + 3).unwrap();
    assert_eq!(seen_by_a_kernel(&rig, &around, &stream), [0, 1, 1, 0]);

    let error = array.read(&stream).map(drop).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory(_)) && error.to_string().contains("views"));
    assert!(matches!(view.pin(&stream), Err(Error::OutOfMemory(_))));
    assert_eq!(around.to_vec(&stream).unwrap(), [0, 1, 1, 0]);
    drop((array, view, around, stream));
    rig.finish();
}

fn an_array_that_no_tier_could_hold_is_refused(backend: Backend) {
    for (evict, limit) in [(false, 64 * MIB), (true, 4 * MIB)] {
        let rig = Rig::new(backend, |it| it.budget(2 * MIB).evict(evict).spill_limit(limit));
        let outcome = rig.rt.alloc::<u32>(mib(8), &rig.stream());
        assert!(matches!(outcome, Err(Error::OutOfMemory(_))), "{outcome:?}");
        rig.finish();
    }
}

fn bands_with_halos_stay_coherent_over_sweeps(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, len, halo) = (rig.stream(), mib(3), 1001);
    let mut expected = [1, 2].map(|seed| pattern(len, seed));
    let mut arrays = expected.clone().map(|words| rig.rt.array(words).unwrap());
    // The bands differ between sweeps, so that each window spans several older ones.
    for band in [100_000, 65_536, 150_001, 100_000] {
        let ([to, from], [expected_to, expected_from]) = (&arrays, &mut expected);
        let before = rig.rt.stats().loaded_bytes;
        for start in (halo..len - halo).step_by(band) {
            let end = (start + band).min(len - halo);
            let (above, below) = (start - halo..end - halo, start + halo..end + halo);
            let views = [&above, &below].map(|range| from.slice(range.clone()).unwrap());
            let target = to.slice(start..end).unwrap();
            let (mut to, first, second) =
                stream.guards((target.writing(), views[0].reading(), views[1].reading())).unwrap();
            for (guard, range) in [(first, above), (second, below)] {
                rig.mix(&mut to, &guard, &stream).unwrap();
                support::mix(&mut expected_to[start..end], &expected_from[range]);
            }
        }
        // The two shifted views share a window, so each array comes up about once.
        let loaded = rig.rt.stats().loaded_bytes - before;
        assert!((4 * MIB..7 * MIB).contains(&loaded), "{loaded}");
        arrays.reverse();
        expected.reverse();
    }
    for (array, expected) in arrays.into_iter().zip(expected) {
        assert_words(&array.to_vec(&stream).unwrap(), &expected);
    }
    assert_eq!(rig.rt.stats().peak_reserved_bytes, 2 * MIB);
    drop(stream);
    rig.finish();
}

fn a_sweep_in_place_sees_what_the_band_before_it_wrote(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB).slow(200);
    let (streams, len, halo, band) = ([rig.stream(), rig.stream()], mib(5), 333, 90_000);
    let (array, mut expected) = (rig.rt.alloc(len, &streams[0]).unwrap(), pattern(len, 1));
    array.copy_from(&expected, &streams[0]).unwrap();
    for _ in 0..3 {
        for (start, stream) in (halo..len).step_by(band).zip(streams.iter().cycle()) {
            let end = (start + band).min(len);
            let scratch = rig.rt.alloc(end - start, stream).unwrap();
            let shifted = array.slice(start - halo..end - halo).unwrap();
            let (mut to, from) = stream.guards((scratch.overwriting(), shifted.reading())).unwrap();
            rig.copy(&mut to, &from, stream).unwrap();
            drop((to, from));
            let target = array.slice(start..end).unwrap();
            let (mut to, from) = stream.guards((target.writing(), scratch.reading())).unwrap();
            rig.mix(&mut to, &from, stream).unwrap();
            let shifted = expected[start - halo..end - halo].to_vec();
            support::mix(&mut expected[start..end], &shifted);
        }
        // Superseded windows must not pile up on the host.
        let spilled = rig.rt.stats().spilled_bytes;
        assert!((3 * MIB..7 * MIB).contains(&spilled), "{spilled}");
    }
    assert_words(&array.to_vec(&streams[0]).unwrap(), &expected);
    drop((array, streams));
    rig.finish();
}

fn guards_on_windows_conflict_as_they_would_on_a_resident_array(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let array = rig.rt.zeros::<u32>(mib(8), &stream).unwrap();
    let view = |range| array.slice(range).unwrap();
    let mut writer = view(10..20).write(&stream).unwrap();
    assert!(matches!(view(19..30).read(&stream), Err(Error::Conflict)));
    assert!(matches!(view(0..11).overwrite(&stream), Err(Error::Conflict)));
    assert!(matches!(view(0..30).to_vec(&stream), Err(Error::Conflict)));
    assert!(matches!(array.fill_zero(&stream), Err(Error::Conflict)));

    // A neighbour shares the writer's 256 bytes, and neither may undo the other.
    let mut neighbour = view(20..22).write(&stream).unwrap();
    rig.step(&mut neighbour, &stream).unwrap();
    (0..2).for_each(|_| rig.step(&mut writer, &stream).unwrap());
    drop((neighbour, writer));
    let readers = [0..21, 19..30].map(|range| view(range).read(&stream).unwrap());
    assert!(matches!(view(29..40).write(&stream), Err(Error::Conflict)));
    assert_eq!(seen_by_a_kernel(&rig, &view(18..23), &stream), [4, 4, 1, 1, 0]);
    drop(readers);
    drop((array, stream));
    rig.finish();
}

fn overlapping_windows_are_ordered_across_streams(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let streams = [rig.stream(), rig.stream(), rig.stream()];
    let mut expected = pattern(mib(3), 1);
    let array = rig.rt.array(expected.clone()).unwrap();
    // Each kernel is quicker than the one before, and would overtake it.
    for ((stream, micros), start) in streams.iter().zip([20_000, 5000, 0]).zip([0, 3000, 6000]) {
        let view = array.slice(start..start + 10_000).unwrap();
        rig.clone().slow(micros).step(&mut view.write(stream).unwrap(), stream).unwrap();
        support::step(&mut expected[start..start + 10_000]);
    }
    assert_words(&array.to_vec(&streams[0]).unwrap(), &expected);
    drop((array, streams));
    rig.finish();
}

fn a_whole_guard_gathers_what_windows_wrote(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, mut expected) = (rig.stream(), pattern(mib(3), 1));
    let array = rig.rt.array(expected.clone()).unwrap();
    for range in [5..mib(1), mib(1) - 77..mib(2), mib(2) + 9..mib(3) - 1] {
        let view = array.slice(range.clone()).unwrap();
        rig.step(&mut view.write(&stream).unwrap(), &stream).unwrap();
        support::step(&mut expected[range]);
    }
    assert!(rig.rt.stats().spilled_bytes > 0 && !array.is_resident());
    rig.rt.set_budget(8 * MIB).unwrap();
    assert_words(&seen_by_a_kernel(&rig, &array, &stream), &expected);
    assert!(array.is_resident());
    assert_eq!(rig.rt.stats().live_bytes, 3 * MIB);
    assert!(array.evict().unwrap());
    assert_words(&array.to_vec(&stream).unwrap(), &expected);
    drop((array, stream));
    rig.finish();
}

fn views_may_begin_and_end_at_any_byte(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, len) = (rig.stream(), 3 * MIB - 3);
    let mut expected = cast_slice::<_, u8>(&pattern(mib(3), 1))[..len].to_vec();
    let array = rig.rt.array(expected.clone()).unwrap();
    for (value, range) in (1..).zip([0..1, 255..257, 1..256, 256..70_001, 301..302, len - 1..len]) {
        let view = array.slice(range.clone()).unwrap();
        view.write(&stream).unwrap().copy_from(&vec![value; range.len()]).unwrap();
        expected[range].fill(value);
        if value % 2 == 0 {
            rig.rt.release_all().unwrap();
        }
    }
    assert!(array.to_vec(&stream).unwrap() == expected);
    let mut words = [0; 100];
    cast_slice_mut(&mut words).copy_from_slice(&expected[4..404]);
    let view = array.slice(4..404).unwrap().cast().unwrap();
    assert_eq!(seen_by_a_kernel(&rig, &view, &stream), words);
    drop((array, view, stream));
    rig.finish();
}

fn copies_do_not_load_an_array_that_is_on_the_host(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let (array, mut expected) = (evicted(&rig, mib(4), 1, &stream), pattern(mib(4), 1));
    let row = |index: usize| array.slice(index * 1000..(index + 1) * 1000).unwrap();
    let (small, mut staging) =
        (rig.filled(1000, 2, &stream).unwrap(), rig.rt.staging(1000).unwrap());

    row(1).copy_from(&pattern(1000, 3), &stream).unwrap();
    row(2).copy_from_array(&small, &stream).unwrap();
    row(3).fill_zero(&stream).unwrap();
    small.copy_from_array(&row(9), &stream).unwrap();
    row(8).download(&mut staging, &stream).unwrap();
    row(4).upload(&mut staging, &stream).unwrap();
    row(5).copy_from_array(&row(7), &stream).unwrap();
    support::fill(&mut expected[1000..2000], 3);
    support::fill(&mut expected[2000..3000], 2);
    expected[3000..4000].fill(0);
    expected.copy_within(8000..9000, 4000);
    expected.copy_within(7000..8000, 5000);

    assert_words(&small.to_vec(&stream).unwrap(), &expected[9000..10_000]);
    assert_words(&array.to_vec(&stream).unwrap(), &expected);
    let loaded = rig.rt.stats().loaded_bytes;
    assert!(loaded <= 16 * KIB && !array.is_resident(), "{loaded}");
    drop((array, small, staging, stream));
    rig.finish();
}

fn whole_copies_work_above_the_budget(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, len) = (rig.stream(), mib(5) + 1);
    let [first, second] = [(); 2].map(|()| rig.rt.alloc::<u32>(len, &stream).unwrap());
    first.copy_from(&pattern(len, 1), &stream).unwrap();
    second.copy_from_array(&first, &stream).unwrap();
    first.fill_zero(&stream).unwrap();
    assert_words(&first.to_vec(&stream).unwrap(), &vec![0; len]);
    let mut staging = rig.rt.staging(len).unwrap();
    second.download(&mut staging, &stream).unwrap();
    first.upload(&mut staging, &stream).unwrap();
    rig.check(&first, 1, &stream);

    let (low, high) = (first.slice(..len / 2).unwrap(), first.slice(len / 2 + 1..).unwrap());
    high.copy_from_array(&low, &stream).unwrap();
    rig.check(&high, 1, &stream);
    let overlapping = first.slice(1..len / 2 + 1).unwrap().copy_from_array(&low, &stream);
    assert!(matches!(overlapping, Err(Error::Conflict)), "{overlapping:?}");
    rig.check(&low, 1, &stream);
    assert_eq!(rig.rt.stats().peak_reserved_bytes, 2 * MIB);
    drop((first, second, low, high, staging, stream));
    rig.finish();
}

fn reports_and_snapshots_show_windows(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let (array, line) = (rig.rt.zeros::<u32>(mib(8), &stream).unwrap(), line!());
    array.set_label("volume");
    let guard = array.slice(mib(3)..mib(4)).unwrap().write(&stream).unwrap();

    let blocks = rig.rt.snapshot().segments.into_iter().flat_map(|segment| segment.blocks);
    let [window] = &blocks.filter_map(|block| block.array).collect::<Vec<_>>()[..] else {
        panic!("{:?}", rig.rt.snapshot())
    };
    assert!(window.window && window.resident && window.guarded, "{window:?}");
    assert_eq!((window.bytes, window.label.as_deref()), (MIB, Some("volume")));
    assert!(window.source.ends_with(&format!("large_arrays.rs:{line}")), "{window}");

    let report = rig.rt.report();
    assert_eq!((report.guarded_bytes, report.off_device_bytes), (MIB, 7 * MIB));
    let listed: Vec<_> = report.largest.iter().map(|it| (it.bytes, it.window)).collect();
    assert_eq!(listed, [(MIB, true), (8 * MIB, false)]);
    assert!(report.to_string().contains("a window"), "{report}");
    let error = rig.rt.alloc::<u32>(mib(2), &stream).unwrap_err().to_string();
    assert!(error.contains("volume") && error.contains("a window"), "{error}");

    drop(guard);
    rig.rt.release_all().unwrap();
    let report = rig.rt.report();
    assert_eq!((report.off_device_bytes, report.largest.len()), (8 * MIB, 1));
    drop((array, stream));
    rig.finish();
}

fn threads_sweep_overlapping_bands_of_one_array(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB).slow(50);
    let (len, mut expected) = (mib(3), pattern(mib(3), 1));
    let array = rig.rt.array(expected.clone()).unwrap();
    let sweep = |band: usize| {
        let stream = rig.stream().with_patience(Duration::from_secs(60));
        for start in (0..len).step_by(band) {
            let view = array.slice(start..len.min(start + band)).unwrap();
            rig.step(&mut view.write(&stream).unwrap(), &stream).unwrap();
        }
    };
    // The four bands would not fit together.
    let bands = [50_001, 131_072, 200_003, 250_000];
    thread::scope(|scope| bands.into_iter().for_each(|it| drop(scope.spawn(move || sweep(it)))));
    bands.iter().for_each(|_| support::step(&mut expected));
    assert_words(&array.to_vec(&rig.stream()).unwrap(), &expected);
    drop(array);
    rig.finish();
}

fn a_write_through_a_window_does_not_change_what_a_recipe_made(backend: Backend) {
    // The second input is read through a window, which leaves no recipe, so its output is spilled.
    for len in [mib(1), mib(9)] {
        let rig = Rig::with_budget(backend, 8 * MIB);
        let (stream, kernels) = (rig.stream(), rig.clone());
        let input = rig.rt.alloc(len, &stream).unwrap();
        input.slice(..mib(1)).unwrap().copy_from(&pattern(mib(1), 1), &stream).unwrap();
        let (view, output) = (input.slice(..mib(1) / 4).unwrap(), Output::<u32>::new(mib(1) / 4));
        let made = rig.rt.compute_with_cost(
            view.reading(),
            output,
            Duration::ZERO,
            &stream,
            move |from, mut to, on| kernels.copy(&mut to, &from, on),
        );
        let made = made.unwrap();
        assert!(made.evict().unwrap() && input.evict().unwrap());
        assert_eq!(rig.rt.report().dropped_bytes > 0, len == mib(1));
        view.slice(5..50).unwrap().fill_zero(&stream).unwrap();
        assert_words(&seen_by_a_kernel(&rig, &made.slice(..99).unwrap(), &stream), &pattern(99, 1));
        assert_eq!(view.slice(4..6).unwrap().to_vec(&stream).unwrap(), [pattern(5, 1)[4], 0]);
        drop((input, view, made, stream));
        rig.finish();
    }
}

fn a_graph_sees_what_windows_wrote(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let stream = rig.stream();
    let (array, mut expected) = (evicted(&rig, mib(1), 1, &stream), pattern(mib(1), 1));
    let view = array.slice(100..200).unwrap();
    let step = || rig.step(&mut view.write(&stream)?, &stream);
    step().unwrap();
    assert!(!array.is_resident());
    let graph = stream.capture(step).unwrap();
    rig.rt.release_all().unwrap();
    graph.launch(&stream).unwrap();
    (0..2).for_each(|_| support::step(&mut expected[100..200]));
    assert_words(&array.to_vec(&stream).unwrap(), &expected);
    drop((graph, array, view, stream));
    rig.finish();
}

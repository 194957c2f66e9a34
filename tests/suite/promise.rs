//! Corners of the promise: several guards at once, a full host, and a device that is shared.

use std::cell::Cell;
use std::rc::Rc;

use gpugc::sim::{Call, Simulator};
use gpugc::{Array, Backend, Builder, Depth, Error, Heap, Runtime};

use crate::support::{self, KIB, MIB, Rig, assert_words, mib, pattern, tie};

cases! {
    one_call_guards_scattered_small_arrays_and_a_larger_one_in_any_order,
    one_call_guards_arrays_that_fill_the_budget_exactly,
    loading_one_array_of_a_call_does_not_evict_another,
    arrays_that_were_all_made_can_all_be_used_at_the_spill_limit,
    a_fruitless_collector_is_not_run_at_every_reload,
    errors_name_their_array_and_advise_only_what_is_not_yet_done,
}

fn on(simulator: &Simulator, settings: impl FnOnce(Builder) -> Builder) -> Rig {
    let builder = Runtime::builder().environment(false).simulator(simulator).page_size(2 * MIB);
    Rig::around(settings(builder).build().unwrap(), Some(simulator.clone()))
}

fn one_call_guards_scattered_small_arrays_and_a_larger_one_in_any_order(backend: Backend) {
    for (evict, input_first) in [(true, false), (true, true), (false, false)] {
        let rig = Rig::new(backend, |builder| builder.budget(32 * MIB).evict(evict));
        let stream = rig.stream();
        let (biases, mut weights): (Vec<_>, Vec<_>) = (0..16)
            .map(|seed| {
                [256, mib(2) - 256].map(|len| rig.filled(len, seed, &stream).unwrap()).into()
            })
            .unzip();
        // Without eviction there is room, but only in scattered pieces.
        weights.retain(|_| evict);
        let input = rig.rt.array(pattern(mib(4), 7)).unwrap();
        let all: Vec<_> = biases.iter().map(Array::writing).collect();
        if input_first {
            stream.guards((input.reading(), all)).unwrap();
        } else {
            stream.guards((all, input.reading())).unwrap();
        }
        assert!(rig.rt.stats().evicted_bytes <= 8 * MIB, "{:?}", rig.rt.stats());
        rig.check(&input, 7, &stream);
        (0..).zip(&biases).for_each(|(seed, bias)| rig.check(bias, seed, &stream));
    }
}

fn one_call_guards_arrays_that_fill_the_budget_exactly(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let lens = [64, mib(3) + 64, mib(1) - 192, 64, mib(4)];
    let pairs = lens.map(|len| [1, 2].map(|seed| rig.filled(len, seed, &stream).unwrap()));
    for round in 0..12 {
        let side = |position: usize| (round >> (position % 3)) & 1;
        let mut chosen: Vec<_> =
            (0..).zip(&pairs).map(|(at, pair)| pair[side(at)].writing()).collect();
        chosen.rotate_left(round % lens.len());
        let _guards = stream.guards(chosen).unwrap();
        assert_eq!(rig.rt.stats().live_bytes, 8 * MIB);
    }
    pairs
        .iter()
        .for_each(|pair| (1..).zip(pair).for_each(|(seed, it)| rig.check(it, seed, &stream)));
}

fn loading_one_array_of_a_call_does_not_evict_another(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let stream = rig.stream();
    let [away, oldest, _newest] = [0, 1, 2].map(|seed| rig.filled(mib(2), seed, &stream).unwrap());
    stream.guards((away.reading(), oldest.reading())).unwrap();
    assert_eq!(rig.rt.stats().loaded_bytes, 2 * MIB);
}

fn arrays_that_were_all_made_can_all_be_used_at_the_spill_limit(backend: Backend) {
    const LIMIT: usize = 8 * MIB;
    for sizes in [&[MIB][..], &[3 * MIB, 300 * KIB, MIB + KIB, 40 * KIB]] {
        let rig = Rig::new(backend, |builder| builder.budget(8 * MIB).spill_limit(LIMIT));
        let stream = rig.stream();
        let make =
            |(seed, bytes): (u32, &usize)| Some((seed, rig.filled(bytes / 4, seed, &stream).ok()?));
        let arrays: Vec<_> = (0..40).zip(sizes.iter().cycle()).filter_map(make).collect();
        assert!(arrays.iter().map(|(_, array)| array.len() * 4).sum::<usize>() > 15 * MIB);
        for (_, array) in arrays.iter().chain(arrays.iter().rev()) {
            rig.step(&mut array.write(&stream).unwrap(), &stream).unwrap();
            let most = LIMIT + if sizes.len() == 1 { 0 } else { sizes[0] };
            assert!(rig.rt.stats().spilled_bytes <= most, "{:?}", rig.rt.stats());
        }
        stream.guards([arrays[0].1.reading(), arrays[1].1.reading()]).unwrap();
        for (seed, array) in &arrays {
            let mut expected = pattern(array.len(), *seed);
            (0..2).for_each(|_| support::step(&mut expected));
            assert_words(&array.to_vec(&stream).unwrap(), &expected);
        }
        drop((arrays, stream));
        rig.finish();
    }
}

fn a_fruitless_collector_is_not_run_at_every_reload(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let tiles: Vec<_> = (0..1024).map(|_| rig.rt.zeros::<u8>(16 * KIB, &stream).unwrap()).collect();
    let calls = Rc::new(Cell::new([0; 2]));
    let counter = Rc::clone(&calls);
    let _attached = rig.rt.attach_hook(move |pressure| {
        let mut counts = counter.get();
        counts[usize::from(pressure.depth == Depth::Full)] += 1;
        counter.set(counts);
    });
    tiles.iter().for_each(|tile| drop(tile.read(&stream).unwrap()));
    assert!(rig.rt.stats().loaded_bytes >= 8 * MIB);
    assert!(calls.get().iter().all(|count| (4..40).contains(count)), "{:?}", calls.get());
}

fn errors_name_their_array_and_advise_only_what_is_not_yet_done(backend: Backend) {
    for (evict, advice) in
        [(true, "Try raising the spill limit"), (false, "Try turning eviction on")]
    {
        let rig = Rig::new(backend, |builder| builder.budget(2 * MIB).spill_limit(0).evict(evict));
        let stream = rig.stream();
        let array = rig.filled(mib(2), 1, &stream).unwrap();
        let error = rig.filled(1, 2, &stream).unwrap_err().to_string();
        assert!(error.contains(advice) && error.contains("eviction on") != evict, "{error}");
        array.set_label("weights");
        let _guard = array.write(&stream).unwrap();
        let error = array.read(&stream).unwrap_err();
        assert!(
            matches!(error, Error::Conflict) && error.to_string().contains("2.00 MiB \"weights\"")
        );
    }
}

#[test]
fn another_runtime_on_the_device_gives_up_what_it_is_not_using() {
    let simulator = Simulator::builder().memory(32 * MIB).build().unwrap();
    let (first, second) = (on(&simulator, |it| it), on(&simulator, |it| it));
    let (its_stream, stream) = (first.stream(), second.stream());
    let fill_the_device = || (0..32).map(|seed| first.filled(mib(1), seed, &its_stream).unwrap());

    // Dead blocks go before the second runtime evicts anything of its own.
    let own = second.filled(mib(2), 1, &stream).unwrap();
    drop(fill_the_device().take(30).collect::<Vec<_>>());
    drop(second.filled(mib(16), 2, &stream).unwrap());
    assert_eq!((first.rt.stats().reserved_bytes, second.rt.stats().evicted_bytes), (0, 0));
    drop(own);

    // Then the gaps between its arrays, and its dead cycles.
    let heap = Heap::new();
    let _attached = first.rt.attach(&heap);
    let kept: Vec<_> = fill_the_device().collect::<Vec<_>>().into_iter().step_by(2).collect();
    drop(tie(&heap, first.filled(mib(8), 0, &its_stream).unwrap()));
    drop(second.filled(mib(16), 3, &stream).unwrap());
    assert_eq!(first.rt.stats().evicted_bytes, 0);

    // Last of all its idle arrays, but never one that is in use.
    let guard = kept[0].read(&its_stream).unwrap();
    second.check(&second.filled(mib(30), 4, &stream).unwrap(), 4, &stream);
    assert!(matches!(second.filled(mib(32), 5, &stream), Err(Error::OutOfMemory(_))));
    drop(guard);
    (0..).step_by(2).zip(&kept).for_each(|(seed, array)| first.check(array, seed, &its_stream));
}

#[test]
fn a_library_gets_another_runtimes_dead_blocks_and_a_budget_gets_none() {
    let simulator = Simulator::builder().memory(32 * MIB).build().unwrap();
    let (first, second) = (on(&simulator, |it| it), on(&simulator, |it| it.budget(4 * MIB)));
    drop(first.filled(mib(16), 1, &first.stream()).unwrap());
    let stream = second.stream();
    let _arrays = [0, 1, 2].map(|seed| second.filled(mib(2), seed, &stream).unwrap());
    assert_eq!(first.rt.stats().reserved_bytes, 16 * MIB);
    let call = || if simulator.usage(0).device_bytes <= 4 * MIB { Ok(()) } else { Err(()) };
    assert_eq!(second.rt.retry(call, |()| true), Ok(()));
}

#[test]
fn an_integrated_device_is_asked_for_pages_whatever_it_reports_as_free() {
    let simulator = Simulator::builder().memory(32 * MIB).integrated(true).build().unwrap();
    let rig = on(&simulator, |it| it);
    let stream = rig.stream();
    assert_eq!((rig.rt.stats().budget_bytes, rig.rt.report().foreign_bytes), (24 * MIB, None));
    let input = rig.rt.array(pattern(mib(8), 1)).unwrap();
    drop(input.read(&stream).unwrap());
    let arrays = [2, 3, 4].map(|seed| rig.filled(mib(8), seed, &stream).unwrap());
    // Dropping a clean array frees memory. Spilling would not, so it is not tried.
    assert!(matches!(rig.filled(mib(8), 5, &stream), Err(Error::OutOfMemory(_))));
    let stats = rig.rt.stats();
    assert_eq!((stats.evicted_bytes, stats.spilled_bytes), (8 * MIB, 0));
    assert_eq!(simulator.calls(Call::FreeMemory), 0);
    drop((arrays, input, stream, rig));

    // Under a smaller budget, spills get the rest of the default one.
    let rig = on(&simulator, |it| it.budget(8 * MIB));
    let stream = rig.stream();
    let made = (0..8).map_while(|seed| rig.filled(mib(4), seed, &stream).ok());
    assert_eq!(made.collect::<Vec<_>>().len(), 6);
}

#[test]
fn a_refused_page_shows_that_the_device_is_full_though_the_budget_is_nearly_so() {
    let simulator = Simulator::builder().memory(32 * MIB).integrated(true).build().unwrap();
    let (first, second) = (on(&simulator, |it| it), on(&simulator, |it| it.budget(16 * MIB)));
    let (its_stream, stream) = (first.stream(), second.stream());
    let other = first.filled(mib(20), 1, &its_stream).unwrap();
    let guard = other.read(&its_stream).unwrap();
    // The device now has nothing left, and the budget has room for less than the request.
    drop(second.filled(mib(12), 2, &stream).unwrap());
    let Err(Error::OutOfMemory(report)) = second.filled(mib(14), 3, &stream) else { panic!() };
    assert!(report.device_full, "{report}");

    drop(guard);
    drop(other);
    let array = second.filled(mib(14), 3, &stream).unwrap();
    second.check(&array, 3, &stream);
    // Now that the device has given more, only the budget is in the way.
    let _guard = array.read(&stream).unwrap();
    let Err(Error::OutOfMemory(report)) = second.filled(mib(4), 4, &stream) else { panic!() };
    assert!(!report.device_full, "{report}");
}

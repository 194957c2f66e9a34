//! What is dropped, spilled or kept, and how it comes back.

use std::thread;
use std::time::Duration;

use gpugc::{Backend, Eviction, Output, WriteGuard};

use super::{Maker, check};
use crate::support::{MIB, Rig, mib, pattern};

cases! {
    a_closure_that_uses_other_arrays_gives_no_recipe,
    a_recomputation_holds_only_what_it_still_needs,
    retained_inputs_leave_the_spill_limit_to_the_program,
    overwriting_a_dropped_input_recomputes_nothing,
    a_cache_with_no_inputs_is_dropped_and_never_spilled,
    a_dear_array_is_spilled_unless_the_host_is_full,
    cheap_arrays_go_before_dear_ones,
    dead_inputs_are_made_first_and_then_let_go,
    a_dead_input_is_retained_only_for_a_dropped_array,
    one_run_brings_back_all_its_outputs,
    an_array_whose_step_needs_much_of_the_budget_is_spilled,
    a_step_that_no_longer_fits_runs_in_host_memory,
    a_closure_can_upload_what_it_has_decoded,
    without_eviction_nothing_is_dropped,
    reports_and_the_page_show_what_was_recomputed,
}
cases! { [host, cuda] a_slow_closure_is_measured_and_then_spilled }

fn a_cache_with_no_inputs_is_dropped_and_never_spilled(backend: Backend) {
    for eviction in [Eviction::Predictive, Eviction::Lru] {
        let maker = Maker::new(Rig::new(backend, |it| it.budget(8 * MIB).eviction(eviction)));
        let stream = maker.rig.stream();
        let images: Vec<_> = (0..12).map(|seed| maker.generated(mib(2), seed, &stream)).collect();
        assert_eq!(maker.runs(), 12);
        (0..).zip(&images).for_each(|(seed, image)| check(image, seed, 0, &stream));
        let (stats, runs) = (maker.rig.rt.stats(), maker.runs());
        assert!((8..=12).contains(&runs), "{runs}");
        assert_eq!((stats.written_back_bytes, stats.recomputed_bytes), (0, runs * 2 * MIB));
        drop((images, stream));
        maker.finish();
    }
}

fn a_dear_array_is_spilled_unless_the_host_is_full(backend: Backend) {
    let rig = Rig::new(backend, |it| it.budget(8 * MIB).spill_limit(2 * MIB));
    let (stream, maker) = (rig.stream(), Maker::new(rig).costing(Duration::MAX));
    let [spilled, dropped] = [1, 2].map(|seed| maker.generated(mib(2), seed, &stream));
    assert!(spilled.evict().unwrap());
    assert_eq!(maker.rig.rt.stats().spilled_bytes, 2 * MIB);
    maker.drop_contents(&dropped);
    check(&spilled, 1, 0, &stream);
    check(&dropped, 2, 0, &stream);
    assert_eq!(maker.runs(), 3);
    drop((spilled, dropped, stream));
    maker.finish();
}

fn cheap_arrays_go_before_dear_ones(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let dear = maker.costing(Duration::from_secs(1)).generated(mib(4), 1, &stream);
    let cheap = [2, 3, 4, 5, 6].map(|seed| maker.generated(mib(4), seed, &stream));
    assert!(dear.is_resident() && !cheap[0].is_resident());
    assert_eq!(maker.rig.rt.stats().written_back_bytes, 0);
    drop((dear, cheap, stream));
    maker.finish();
}

fn a_slow_closure_is_measured_and_then_spilled(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB).slow(20_000);
    let stream = rig.stream();
    let make = |seed| {
        let own = rig.clone();
        let made = rig.rt.compute((), Output::new(mib(4)), &stream, move |(), mut to, stream| {
            if backend == Backend::Host {
                thread::sleep(Duration::from_millis(20));
            }
            own.fill(&mut to, seed, stream)
        });
        stream.synchronize().and(made).unwrap()
    };
    let arrays: Vec<_> = (0..12).map(make).collect();
    let report = rig.rt.report();
    assert!(report.dropped_bytes > 0, "the first guess is that it is cheap");
    assert!(report.stats.spilled_bytes >= 20 * MIB, "{report}");
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
    drop((arrays, stream));
    rig.finish();
}

fn dead_inputs_are_made_first_and_then_let_go(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 32);
    let last = (0..3).fold(maker.generated(mib(4), 1, &stream), |x, _| maker.stepped(&x, &stream));
    assert_eq!((maker.runs(), maker.rig.rt.stats().live_bytes), (4, 4 * MIB));
    maker.drop_contents(&last);
    assert_eq!(maker.rig.rt.stats().live_bytes, 0);
    check(&last, 1, 3, &stream);
    assert_eq!((maker.runs(), maker.rig.rt.stats().live_bytes), (4, 4 * MIB));
    drop((last, stream));
    maker.finish();
}

fn a_dead_input_is_retained_only_for_a_dropped_array(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let rt = maker.rig.rt.clone();
    let made = |is_dropped| {
        let input = maker.rig.filled(mib(2), 1, &stream).unwrap();
        let (output, weak) = (maker.stepped(&input, &stream), input.downgrade());
        if is_dropped {
            maker.drop_contents(&output);
        }
        drop(input);
        assert!(weak.upgrade().is_none());
        output
    };
    let resident = made(false);
    assert_eq!((rt.stats().live_bytes, rt.report().retained_bytes), (2 * MIB, 0));
    assert!(resident.evict().unwrap());
    assert_eq!(rt.stats().spilled_bytes, 2 * MIB, "its input is lost");
    drop(resident);

    let dropped = made(true);
    assert_eq!(rt.report().retained_bytes, 2 * MIB);
    rt.perform_gc().unwrap();
    assert_eq!((rt.stats().reserved_bytes, rt.stats().spilled_bytes), (0, 2 * MIB));
    check(&dropped, 1, 1, &stream);
    assert_eq!((rt.stats().live_bytes, rt.stats().spilled_bytes), (2 * MIB, 0));
    drop((dropped, made(true)));
    assert_eq!(rt.stats().live_bytes, 0);
    drop((rt, stream));
    maker.finish();
}

fn one_run_brings_back_all_its_outputs(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 32);
    let own = maker.clone();
    let outputs = (Output::new(mib(2)), vec![Output::new(mib(1)), Output::new(0)]);
    let (rt, free) = (maker.rig.rt.clone(), Duration::ZERO);
    let made =
        rt.compute_with_cost((), outputs, free, &stream, move |(), (first, rest), stream| {
            own.runs.fetch_add(1, super::Relaxed);
            let all = [first].into_iter().chain(rest).filter(|to: &WriteGuard<u32>| !to.is_empty());
            (1..).zip(all).try_for_each(|(seed, mut to)| own.rig.fill(&mut to, seed, stream))
        });
    let (first, rest) = made.unwrap();
    [&first, &rest[0]].into_iter().for_each(|array| maker.drop_contents(array));
    check(&rest[0], 2, 0, &stream);
    assert!(first.is_resident() && rest[1].is_empty());
    // A second run must leave alone an output that has been written since.
    maker.rig.step(&mut first.write(&stream).unwrap(), &stream).unwrap();
    maker.drop_contents(&rest[0]);
    check(&rest[0], 2, 0, &stream);
    check(&first, 1, 1, &stream);
    assert_eq!(maker.runs(), 3);
    drop((first, rest, stream, rt));
    maker.finish();
}

fn an_array_whose_step_needs_much_of_the_budget_is_spilled(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 8);
    let input = maker.generated(mib(4), 1, &stream);
    let output = maker.stepped(&input, &stream);
    assert!(output.evict().unwrap());
    assert_eq!(maker.rig.rt.stats().spilled_bytes, 4 * MIB);
    drop((input, output, stream));
    maker.finish();
}

fn a_step_that_no_longer_fits_runs_in_host_memory(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let input = maker.generated(mib(2), 1, &stream);
    let output = maker.stepped(&input.slice(1..).unwrap(), &stream);
    maker.step_in_place(&output, &stream);
    maker.drop_contents(&output);
    maker.rig.rt.set_budget(2 * MIB).unwrap();
    maker.runs();
    let guard = output.read(&stream).unwrap();
    assert!(maker.runs() >= 2 && maker.rig.rt.stats().reserved_bytes == 2 * MIB);
    drop(guard);
    assert!(output.to_vec(&stream).unwrap() == super::expected(mib(2), 1, 2)[1..]);
    output.unsafe_free();
    assert!(matches!(output.read(&stream), Err(gpugc::Error::Freed)));
    drop((input, output, stream));
    maker.finish();
}

/// The second time, only one of the two outputs fits.
fn a_closure_can_upload_what_it_has_decoded(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 8);
    let (rt, outputs) = (&maker.rig.rt, [Output::new(mib(2)); 2]);
    let planes = rt.compute_with_cost((), outputs, Duration::ZERO, &stream, |(), planes, _| {
        (1..).zip(planes).try_for_each(|(seed, mut to)| to.copy_from(&pattern(mib(2), seed)))
    });
    let planes = planes.unwrap();
    for budget in [8 * MIB, 2 * MIB] {
        planes.iter().for_each(|plane| maker.drop_contents(plane));
        rt.set_budget(budget).unwrap();
        (1..).zip(&planes).for_each(|(seed, plane)| check(plane, seed, 0, &stream));
    }
    assert_eq!(rt.stats().recomputed_bytes, 8 * MIB);
    drop((planes, stream));
    maker.finish();
}

fn without_eviction_nothing_is_dropped(backend: Backend) {
    let maker = Maker::new(Rig::new(backend, |it| it.budget(8 * MIB).evict(false)));
    let stream = maker.rig.stream();
    let arrays = [1, 2, 3, 4].map(|seed| maker.generated(mib(2), seed, &stream));
    assert!(matches!(maker.try_stepped(&arrays[0], &stream), Err(gpugc::Error::OutOfMemory(_))));
    assert!(arrays.iter().all(|array| array.is_resident()));
    drop((arrays, stream));
    maker.finish();
}

fn reports_and_the_page_show_what_was_recomputed(backend: Backend) {
    let maker = Maker::new(Rig::new(backend, |it| it.budget(8 * MIB).timeline(true)));
    let (stream, rt) = (maker.rig.stream(), &maker.rig.rt);
    let image = maker.generated(mib(2), 1, &stream);
    image.set_label("decoded");
    assert!(!rt.timeline().unwrap().to_html("before").contains("Recomputed"));
    for _ in 0..2 {
        maker.drop_contents(&image);
        image.prefetch(&stream).unwrap();
    }
    maker.drop_contents(&image);
    let report = rt.report();
    let [listed] = &report.most_recomputed[..] else { panic!("{report}") };
    assert_eq!((listed.recomputations, listed.dropped, report.dropped_bytes), (2, true, 2 * MIB));
    let text = report.to_string();
    assert!(text.contains("decoded") && text.contains("dropped, recomputed 2 times"), "{text}");
    assert!(rt.timeline().unwrap().to_html("after").contains("Recomputed"));
}

fn a_closure_that_uses_other_arrays_gives_no_recipe(backend: Backend) {
    type Use = fn(&Rig, &gpugc::Array<u32>, &gpugc::Stream) -> gpugc::Result<()>;
    let uses: [Use; 4] = [
        |rig, _, stream| rig.rt.zeros::<u8>(1, stream).map(drop),
        |_, owned, stream| owned.to_vec(stream).map(drop),
        |_, owned, stream| owned.pin(stream).map(drop),
        |_, owned, stream| owned.read(stream).map(drop),
    ];
    let (maker, stream) = Maker::with_budget(backend, 16);
    for other_use in uses {
        let (rig, rt) = (maker.rig.clone(), &maker.rig.rt);
        let (owned, output) = (rt.array(vec![0]).unwrap(), Output::new(mib(1)));
        let made = rt.compute_with_cost((), output, maker.cost, &stream, move |(), mut to, on| {
            other_use(&rig, &owned, on).and_then(|()| rig.fill(&mut to, 1, on))
        });
        assert!(made.as_ref().unwrap().evict().unwrap());
        assert_eq!(rt.stats().spilled_bytes, MIB);
    }
    drop(stream);
    maker.finish();
}

fn a_recomputation_holds_only_what_it_still_needs(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 8);
    let mut chain = vec![maker.generated(mib(1), 1, &stream)];
    (0..30).for_each(|link| chain.push(maker.stepped(&chain[link], &stream)));
    maker.rig.rt.release_all().unwrap();
    maker.runs();
    check(&chain[30], 1, 30, &stream);
    assert_eq!((maker.runs(), maker.rig.rt.stats().written_back_bytes), (31, 0));
    drop((chain, stream));
    maker.finish();
}

fn retained_inputs_leave_the_spill_limit_to_the_program(backend: Backend) {
    for spilled_first in [false, true] {
        let maker = Maker::new(Rig::new(backend, |it| it.budget(16 * MIB).spill_limit(4 * MIB)));
        let (stream, rig) = (maker.rig.stream(), &maker.rig);
        let input = rig.filled(mib(4), 1, &stream).unwrap();
        let made = maker.stepped(&input.slice(..mib(1)).unwrap(), &stream);
        maker.drop_contents(&made);
        assert!(!spilled_first || input.evict().unwrap());
        drop(input);
        rig.rt.perform_gc().unwrap();
        assert!(rig.filled(mib(4), 2, &stream).unwrap().evict().unwrap());
        check(&made, 1, 1, &stream);
        drop((made, stream));
        maker.finish();
    }
}

fn overwriting_a_dropped_input_recomputes_nothing(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let input = maker.generated(mib(1), 1, &stream);
    let made = maker.stepped(&input, &stream);
    [&made, &input].into_iter().for_each(|array| maker.drop_contents(array));
    maker.runs();
    input.fill_zero(&stream).unwrap();
    assert_eq!(maker.runs(), 0);
    check(&made, 1, 1, &stream);
    drop((input, made, stream));
    maker.finish();
}

//! A recipe changes no result.

use std::thread;

use gpugc::{Array, Backend, Error, Stream};

use super::{Maker, check, expected};
use crate::support::{Adopted, MIB, Rig, assert_words, mib, pattern};

cases! {
    changing_an_input_does_not_change_what_was_made_from_it,
    a_write_is_not_undone_by_the_recipe,
    an_update_in_place_is_made_again_and_keeps_the_old_value_for_others,
    a_freed_array_stays_freed,
    uniqueness_and_weak_handles_do_not_see_recipes,
    an_input_that_a_pin_may_write_gives_no_recipe,
    any_stream_can_bring_an_array_back,
    threads_recompute_and_rewrite_the_same_arrays,
    another_runtimes_arrays_and_streams_are_refused,
}
cases! { [sim, cuda] captures_record_no_recipe_and_no_recomputation }

fn changing_an_input_does_not_change_what_was_made_from_it(backend: Backend) {
    let changes: [fn(&Rig, &Array<u32>, &Stream); 8] = [
        |rig, input, on| rig.step(&mut input.write(on).unwrap(), on).unwrap(),
        |rig, input, on| rig.fill(&mut input.overwrite(on).unwrap(), 9, on).unwrap(),
        |_, input, on| input.slice(5..9).unwrap().fill_zero(on).unwrap(),
        |_, input, on| input.copy_from(&pattern(input.len(), 9), on).unwrap(),
        // SAFETY: the pin names the stream and covers the array.
        |rig, it, on| unsafe { rig.step_pinned(&it.pin(on).unwrap(), it.len(), on).unwrap() },
        |_, input, _| input.unsafe_free(),
        |_, input, _| input.discard(),
        |_, _, _| {},
    ];
    let (maker, stream) = Maker::with_budget(backend, 16);
    let other = maker.rig.stream();
    for (change, case) in changes.iter().flat_map(|it| (0..12).map(move |case| (it, case))) {
        let input = match case % 3 {
            0 => maker.rig.filled(mib(1), case, &stream).unwrap(),
            1 => maker.rig.rt.array(pattern(mib(1), case)).unwrap(),
            _ => maker.generated(mib(1), case, &stream),
        };
        let output = maker.stepped(&input, &stream);
        if case & 1 == 0 {
            maker.drop_contents(&output);
        }
        assert!(case < 6 || input.evict().unwrap());
        change(&maker.rig, &input, &other);
        drop(input);
        assert!(output.evict().unwrap());
        check(&output, case, 1, &stream);
    }
    drop((stream, other));
    maker.finish();
}

fn a_write_is_not_undone_by_the_recipe(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let [whole, part, replaced] = [1, 2, 3].map(|seed| maker.generated(mib(1), seed, &stream));
    [&part, &replaced].into_iter().for_each(|array| maker.drop_contents(array));
    maker.rig.step(&mut whole.write(&stream).unwrap(), &stream).unwrap();
    part.slice(..1).unwrap().fill_zero(&stream).unwrap();
    maker.rig.fill(&mut replaced.overwrite(&stream).unwrap(), 4, &stream).unwrap();
    assert_eq!(maker.runs(), 4, "an overwrite needs no old contents");
    maker.rig.rt.release_all().unwrap();
    assert_eq!(maker.rig.rt.stats().spilled_bytes, 3 * MIB);
    check(&whole, 1, 1, &stream);
    check(&replaced, 4, 0, &stream);
    assert_words(&part.to_vec(&stream).unwrap(), &[&[0], &pattern(mib(1), 2)[1..]].concat());
    drop((whole, part, replaced, stream));
    maker.finish();
}

fn an_update_in_place_is_made_again_and_keeps_the_old_value_for_others(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 32);
    let array = maker.generated(mib(4), 1, &stream);
    let from_old = maker.stepped(&array, &stream);
    maker.step_in_place(&array, &stream);
    maker.step_in_place(&array.slice(..7).unwrap(), &stream);
    [&from_old, &array].into_iter().for_each(|array| maker.drop_contents(array));
    let words = [&expected(7, 1, 2), &expected(mib(4), 1, 1)[7..]].concat();
    assert_words(&array.to_vec(&stream).unwrap(), &words);
    check(&from_old, 1, 1, &stream);
    assert_eq!(maker.rig.rt.stats().live_bytes, 8 * MIB);
    drop((array, from_old, stream));
    maker.finish();
}

fn a_freed_array_stays_freed(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let input = maker.rig.filled(mib(1), 1, &stream).unwrap();
    let [kept, resident, dropped] = [(); 3].map(|()| maker.stepped(&input, &stream));
    [&kept, &dropped].into_iter().for_each(|array| maker.drop_contents(array));
    for array in [&input, &resident, &dropped] {
        array.unsafe_free();
        assert!(!array.is_resident());
        assert!(matches!(array.to_vec(&stream), Err(Error::Freed)));
        assert!(matches!(array.overwrite(&stream), Err(Error::Freed)));
        assert!(matches!(maker.try_stepped(array, &stream), Err(Error::Freed)));
    }
    check(&kept, 1, 1, &stream);
    assert_eq!(maker.rig.rt.stats().live_bytes, MIB);
    drop((input, kept, resident, dropped, stream));
    maker.finish();
}

fn uniqueness_and_weak_handles_do_not_see_recipes(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let input = maker.rig.filled(mib(1), 1, &stream).unwrap();
    let output = maker.stepped(&input, &stream);
    maker.drop_contents(&output);
    assert!(input.is_unique() && output.is_unique());
    let (view, weak) = (output.slice(3..5).unwrap(), output.downgrade());
    drop(output);
    assert_eq!(view.to_vec(&stream).unwrap(), expected(5, 1, 1)[3..]);
    assert!(input.is_unique() && weak.upgrade().is_some_and(|it| it.shares_storage(&view)));
    drop((input, view, weak, stream));
    maker.finish();
}

fn an_input_that_a_pin_may_write_gives_no_recipe(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let input = maker.generated(mib(1), 1, &stream);
    maker.drop_contents(&input);
    let reading = input.pin_for_reading(&stream).unwrap();
    let early = maker.stepped(&input, &stream);
    maker.drop_contents(&early);
    let pin = input.pin(&stream).unwrap();
    let late = maker.stepped(&input, &stream);
    assert!(late.evict().unwrap() && maker.rig.rt.report().dropped_bytes == MIB);
    // SAFETY: the pin names the stream and covers the array.
    unsafe { maker.rig.step_pinned(&pin, input.len(), &stream) }.unwrap();
    [&early, &late].into_iter().for_each(|array| check(array, 1, 1, &stream));
    drop((reading, pin, input, early, late, stream));
    maker.finish();
}

fn any_stream_can_bring_an_array_back(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    for (seed, kind) in (0..).zip([Adopted::New, Adopted::Raw, Adopted::Legacy, Adopted::PerThread])
    {
        let (short_lived, adopted) = (maker.rig.stream(), maker.rig.adopted(kind).unwrap());
        let input = maker.rig.filled(mib(1), seed, &stream).unwrap();
        let output = maker.stepped(&input, &short_lived);
        drop(short_lived);
        maker.drop_contents(&output);
        drop(output.read(&adopted).unwrap());
        input.fill_zero(&stream).unwrap();
        check(&output, seed, 1, &stream);
        assert_eq!(maker.runs(), 2);
    }
    drop(stream);
    maker.finish();
}

fn threads_recompute_and_rewrite_the_same_arrays(backend: Backend) {
    let maker = Maker::new(Rig::with_budget(backend, 12 * MIB));
    let stream = maker.rig.stream();
    let inputs = [0, 1, 2, 3].map(|seed| maker.rig.filled(mib(1), seed, &stream).unwrap());
    let chain = |input| {
        let first = maker.stepped(input, &stream);
        [maker.stepped(&maker.stepped(&first, &stream), &stream), first]
    };
    let outputs = inputs.each_ref().map(chain);
    thread::scope(|scope| {
        for (own, input) in inputs.iter().enumerate() {
            let (maker, outputs) = (&maker, &outputs);
            scope.spawn(move || {
                let stream = maker.rig.stream();
                for round in 0..20 {
                    let seed = (own + round) % 4;
                    for (array, steps) in outputs[seed].iter().zip([3, 1]) {
                        check(array, seed as u32, steps, &stream);
                        array.evict().unwrap();
                    }
                    if round == 10 {
                        maker.rig.step(&mut input.write(&stream).unwrap(), &stream).unwrap();
                    }
                }
            });
        }
    });
    assert!(maker.rig.rt.stats().recomputed_bytes > 0);
    drop((inputs, outputs, stream));
    maker.finish();
}

fn another_runtimes_arrays_and_streams_are_refused(backend: Backend) {
    let [(maker, stream), (other, foreign)] = [(); 2].map(|()| Maker::with_budget(backend, 8));
    let (own, theirs) = (maker.generated(9, 1, &stream), other.generated(9, 1, &foreign));
    assert!(matches!(maker.try_stepped(&theirs, &stream), Err(Error::Foreign(_))));
    assert!(matches!(maker.try_stepped(&own, &foreign), Err(Error::Foreign(_))));
}

fn captures_record_no_recipe_and_no_recomputation(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let input = maker.generated(mib(1), 1, &stream);
    let before = maker.stepped(&input, &stream);
    [&before, &input].into_iter().for_each(|array| maker.drop_contents(array));
    let mut captured = None;
    let graph = stream.capture(|| {
        captured = Some(maker.try_stepped(&input, &stream)?);
        maker.rig.step(&mut input.write(&stream)?, &stream)
    });
    let (graph, captured) = (graph.unwrap(), captured.unwrap());
    check(&input, 1, 0, &stream);
    (0..2).for_each(|_| graph.launch(&stream).unwrap());
    drop(graph);
    maker.rig.rt.release_all().unwrap();
    for (array, steps) in [(&input, 2), (&captured, 2), (&before, 1)] {
        check(array, 1, steps, &stream);
    }
    drop((input, before, captured, stream));
    maker.finish();
}

cases!([host] a_pin_that_writes_waits_for_a_recomputation, a_thread_may_end_with_a_dropped_array);

fn a_pin_that_writes_waits_for_a_recomputation(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 16);
    let (rig, (begun, has_begun)) = (&maker.rig, std::sync::mpsc::channel());
    let (input, output) = (rig.filled(256, 1, &stream).unwrap(), gpugc::Output::new(256));
    let made = rig.rt.compute_with_cost(input.reading(), output, maker.cost, &stream, {
        move |from: gpugc::ReadGuard<u32>, mut to: gpugc::WriteGuard<u32>, _: &gpugc::Stream| {
            begun.send(()).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(50));
            to.copy_from(from.host()?)
        }
    });
    let made = made.unwrap();
    maker.drop_contents(&made);
    std::thread::scope(|scope| {
        scope.spawn(|| check(&made, 1, 0, &rig.stream()));
        assert_eq!(has_begun.iter().take(2).count(), 2);
        // SAFETY: the pin names the stream, and the program has no guard on the array.
        unsafe { rig.step_pinned(&input.pin(&stream).unwrap(), 256, &stream) }.unwrap();
    });
}

fn a_thread_may_end_with_a_dropped_array(backend: Backend) {
    thread_local!(static KEPT: std::cell::Cell<Option<gpugc::Array<u32>>> = None.into());
    let maker = Maker::new(crate::support::Rig::with_budget(backend, 16 * MIB));
    let own = maker.clone();
    let thread = std::thread::spawn(move || {
        // Being used first, it is dropped after the library's own.
        KEPT.set(None);
        let stream = own.rig.stream();
        drop(own.generated(1, 1, &stream));
        let input = own.rig.filled(mib(1), 1, &stream).unwrap();
        let made = own.stepped(&input, &stream);
        own.drop_contents(&made);
        KEPT.set(Some(made));
    });
    thread.join().unwrap();
    maker.finish();
}

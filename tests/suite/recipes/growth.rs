//! Recipes are no leak, and nothing recurses on a chain of them.

use std::thread;
use std::time::Duration;

use gpugc::{Array, Backend, Output, ReadGuard, Stream, WriteGuard};

use super::{Maker, check};
use crate::process::{Footprint, alone};
use crate::support::{KIB, MIB, Rig, mib};

cases! { [host]
    a_million_iterations_leave_memory_flat,
    long_chains_need_little_stack_and_no_long_replay,
    a_chain_is_cut_though_each_layers_input_outlives_its_readers,
    a_chain_is_cut_whatever_the_rhythm_of_other_deaths,
    a_dead_value_with_two_readers_counts_as_one_step,
}
cases! { a_chain_under_pressure_runs_each_step_a_few_times }

fn a_million_iterations_leave_memory_flat(backend: Backend) {
    alone(|| {
        let maker = Maker::new(Rig::new(backend, |it| it.budget(8 * MIB).spill_limit(KIB)));
        let stream = maker.rig.stream();
        let iterate = |x: Array<u32>, count| {
            (0..count / 2).fold(x, |x, _| {
                maker.step_in_place(&x, &stream);
                maker.stepped(&x, &stream)
            })
        };
        let x = iterate(maker.generated(4, 1, &stream), 10_000);
        let host = Footprint::now();
        let x = iterate(x, 1_000_000);
        host.assert_flat();
        assert!(maker.rig.rt.report().recipe_values <= 64);
        assert_eq!((maker.runs(), maker.rig.rt.stats().live_bytes), (1_010_001, 256));
        assert!(x.evict().unwrap());
        check(&x, 1, 1_010_000, &stream);
        assert!(maker.runs() <= 64);
    });
}

fn a_chain_is_cut_though_each_layers_input_outlives_its_readers(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 8);
    let layer = |input: &Array<u32>| {
        (0..4).fold(maker.stepped(input, &stream), |x, _| maker.stepped(&x, &stream))
    };
    let (mut x, mut most) = (maker.generated(4, 1, &stream), 0);
    for _ in 0..500 {
        x = layer(&x);
        most = most.max(maker.rig.rt.report().recipe_values);
    }
    assert!((60..128).contains(&most), "{most}");
    check(&x, 1, 2500, &stream);
}

fn a_chain_is_cut_whatever_the_rhythm_of_other_deaths(backend: Backend) {
    for others in 0..=24 {
        let (maker, stream) = Maker::with_budget(backend, 8);
        let mut x = maker.generated(4, 1, &stream);
        for _ in 0..400 {
            let first = maker.generated(4, 2, &stream);
            drop((0..others).fold(first, |it, _| maker.stepped(&it, &stream)));
            x = maker.stepped(&x, &stream);
        }
        let values = maker.rig.rt.report().recipe_values;
        assert!(values <= 64, "{values} beside {others} other deaths");
    }
}

fn a_dead_value_with_two_readers_counts_as_one_step(backend: Backend) {
    const DIAMONDS: usize = 15;
    let (maker, stream) = Maker::with_budget(backend, 8);
    let diamond = |x: Array<u32>, _| {
        let sides = [(); 2].map(|()| maker.stepped(&x, &stream));
        drop(x);
        let (inputs, output) = (sides.each_ref().map(Array::reading), Output::new(4));
        let work = |[left, _]: [ReadGuard<u32>; 2], mut to: WriteGuard<u32>, _: &Stream| {
            to.copy_from(left.host()?)
        };
        maker.rig.rt.compute_with_cost(inputs, output, Duration::ZERO, &stream, work).unwrap()
    };
    let last = (0..DIAMONDS).fold(maker.generated(4, 1, &stream), diamond);
    maker.drop_contents(&last);
    check(&last, 1, DIAMONDS, &stream);
}

fn long_chains_need_little_stack_and_no_long_replay(backend: Backend) {
    const LINKS: usize = 20_000;
    let case = move || {
        // With no room on the host, everything is dropped that can be.
        let maker = Maker::new(Rig::new(backend, |it| it.budget(64 * MIB).spill_limit(0)));
        let (stream, rt) = (maker.rig.stream(), maker.rig.rt.clone());
        for backwards in [false, true] {
            let mut chain = vec![maker.generated(4, 1, &stream)];
            (0..LINKS).for_each(|link| chain.push(maker.stepped(&chain[link], &stream)));
            let last = chain[LINKS].clone();
            if backwards {
                chain.reverse();
            }
            let dropped = chain.iter().filter(|link| link.evict().is_ok()).count();
            assert!(dropped > LINKS * 9 / 10, "{dropped}");
            drop(chain);
            assert!(rt.report().recipe_values < 2000);
            maker.runs();
            check(&last, 1, LINKS, &stream);
            assert!(maker.runs() <= 64);
        }
        // Each closure owns the array before, so dropping the last drops them all.
        let owning = |before: Array<u32>, stream: &Stream| {
            let made = rt.compute((), Output::new(4), stream, move |(), mut to, _| {
                to.copy_from(&[before.len() as u32; 4])
            });
            made.unwrap()
        };
        drop((0..LINKS).fold(maker.generated(4, 1, &stream), |x, _| owning(x, &stream)));
        drop((stream, rt));
        maker.finish();
    };
    thread::Builder::new().stack_size(256 * KIB).spawn(case).unwrap().join().unwrap();
}

/// The order of a backward pass, in which each link is needed after the one that was made from it.
fn a_chain_under_pressure_runs_each_step_a_few_times(backend: Backend) {
    const LINKS: usize = 100;
    let (maker, stream) = Maker::with_budget(backend, 24);
    let mut chain = vec![maker.generated(mib(1), 1, &stream)];
    (1..LINKS).for_each(|link| chain.push(maker.stepped(&chain[link - 1], &stream)));
    while let Some(link) = chain.pop() {
        check(&link.slice(..64).unwrap(), 1, chain.len(), &stream);
    }
    let runs = maker.runs();
    assert!((LINKS + 20..3 * LINKS).contains(&runs), "{runs}");
    drop(stream);
    maker.finish();
}

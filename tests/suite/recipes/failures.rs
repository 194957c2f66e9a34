//! Closures that fail, panic or break their rules.

use std::panic;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use gpugc::{Backend, Error, Output};

use super::{Maker, check};
use crate::support::{MIB, Rig, mib};

cases! {
    a_closure_that_fails_or_panics_loses_nothing,
    stress_catches_a_closure_that_is_not_deterministic,
    stress_drops_and_recomputes_at_once,
    a_closure_and_its_drop_may_call_back_in,
    a_panic_in_a_closures_drop_is_contained_after_the_runtime_has_gone,
}

fn a_closure_that_fails_or_panics_loses_nothing(backend: Backend) {
    let (maker, stream) = Maker::with_budget(backend, 32);
    let (input, mode) = (maker.generated(mib(4), 1, &stream), Arc::new(AtomicU32::new(0)));
    let make = || {
        let (rig, mode, output) = (maker.rig.clone(), Arc::clone(&mode), Output::new(input.len()));
        let (rt, cost) = (&maker.rig.rt, maker.cost);
        rt.compute_with_cost(input.reading(), output, cost, &stream, move |from, mut to, on| {
            rig.copy(&mut to, &from, on)?;
            match mode.load(Relaxed) {
                0 => Ok(()),
                1 => Err(Error::recipe("the file is gone")),
                _ => panic::resume_unwind(Box::new("a bug")),
            }
        })
    };
    let fragile = make().unwrap();
    let later = maker.stepped(&fragile, &stream);
    [&later, &fragile, &input].into_iter().for_each(|array| maker.drop_contents(array));
    for (failure, cause) in [(1, "the file is gone"), (2, "panicked: \"a bug\"")] {
        mode.store(failure, Relaxed);
        for error in [make().unwrap_err(), later.read(&stream).unwrap_err()] {
            assert!(matches!(error, Error::Recipe { .. }) && error.to_string().contains(cause));
        }
        check(&input, 1, 0, &stream);
        assert_eq!(maker.rig.rt.stats().live_bytes, 4 * MIB);
    }
    mode.store(0, Relaxed);
    check(&later, 1, 1, &stream);
    drop((input, fragile, later, stream));
    maker.finish();
}

fn stress_catches_a_closure_that_is_not_deterministic(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(8 * MIB).stress(true));
    let (stream, runs, own) = (rig.stream(), AtomicU32::new(0), rig.clone());
    let made = rig.rt.compute((), Output::new(100), &stream, move |(), mut to, stream| {
        own.fill(&mut to, runs.fetch_add(1, Relaxed), stream)
    });
    assert!(made.unwrap_err().to_string().contains("not deterministic"));
    drop(stream);
    rig.finish();
}

fn stress_drops_and_recomputes_at_once(backend: Backend) {
    let maker = Maker::new(Rig::new(backend, |builder| builder.budget(8 * MIB).stress(true)));
    let stream = maker.rig.stream();
    let first = maker.generated(100, 1, &stream);
    assert_eq!((maker.runs(), first.is_resident()), (2, false));
    let last = (0..100).fold(first, |x, _| {
        maker.step_in_place(&x, &stream);
        maker.stepped(&x, &stream)
    });
    check(&last, 1, 200, &stream);
    drop((last, stream));
    maker.finish();
}

fn a_closure_and_its_drop_may_call_back_in(backend: Backend) {
    struct Busy(Rig);
    impl Drop for Busy {
        fn drop(&mut self) {
            self.0.rt.perform_gc().unwrap();
            panic::resume_unwind(Box::new("in a drop"));
        }
    }
    let (maker, stream) = Maker::with_budget(backend, 16);
    let (busy, owned) = (Busy(maker.rig.clone()), maker.generated(mib(1), 5, &stream));
    let has_run = AtomicBool::new(false);
    maker.drop_contents(&owned);
    let (rt, output) = (&maker.rig.rt, Output::new(mib(1)));
    let made = rt.compute_with_cost((), output, maker.cost, &stream, move |(), mut to, stream| {
        // Using other arrays the first time would leave it with no recipe.
        if !has_run.swap(true, Relaxed) {
            return busy.0.fill(&mut to, 5, stream);
        }
        let scratch = busy.0.rt.zeros(mib(1), stream)?;
        scratch.copy_from_array(&owned, stream)?;
        busy.0.rt.release_all()?;
        to.copy_from(&scratch.to_vec(stream)?)
    });
    let made = made.unwrap();
    maker.drop_contents(&made);
    check(&made, 5, 0, &stream);
    assert_eq!(maker.runs(), 2);
    drop(made);
    let report = maker.rig.rt.report();
    assert_eq!((report.stats.live_bytes, report.stats.cleanup_errors), (0, 1));
    assert_eq!(report.recipe_values, 0);
}

fn a_panic_in_a_closures_drop_is_contained_after_the_runtime_has_gone(backend: Backend) {
    struct Panics(Arc<AtomicBool>);
    impl Drop for Panics {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
            panic::resume_unwind(Box::new("in a drop"));
        }
    }
    for is_dropped in [false, true] {
        let (maker, stream) = Maker::with_budget(backend, 16);
        let panicked = Arc::new(AtomicBool::new(false));
        let (rt, panics) = (&maker.rig.rt, Panics(Arc::clone(&panicked)));
        let output = Output::<u8>::new(1);
        let made = rt.compute_with_cost((), output, maker.cost, &stream, move |(), mut to, _| {
            to.copy_from(&[u8::from(panics.0.load(Relaxed))])
        });
        let made = made.unwrap();
        if is_dropped {
            assert!(made.evict().unwrap() && rt.report().dropped_bytes > 0);
        }
        drop((stream, maker));
        drop(made);
        assert!(panicked.load(Relaxed));
    }
}

//! Arrays that are dropped and made again. Each case counts the runs of its closures.

mod choice;
mod failures;
mod growth;
mod meaning;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use gpugc::{Array, Backend, Output, ReadGuard, Result, Stream, WriteGuard};

use crate::support::{self, MIB, Rig, assert_words, pattern};

/// Makes arrays from recipes that cost what it says.
#[derive(Clone)]
struct Maker {
    rig: Rig,
    cost: Duration,
    runs: Arc<AtomicUsize>,
}

impl Maker {
    fn new(rig: Rig) -> Self {
        Self { rig, cost: Duration::ZERO, runs: Arc::default() }
    }

    fn with_budget(backend: Backend, mebibytes: usize) -> (Self, Stream) {
        let rig = Rig::with_budget(backend, mebibytes * MIB).slow(100);
        let stream = rig.stream();
        (Self::new(rig), stream)
    }

    fn costing(&self, cost: Duration) -> Self {
        Self { cost, ..self.clone() }
    }

    /// The runs since the last call.
    fn runs(&self) -> usize {
        self.runs.swap(0, Relaxed)
    }

    /// `pattern(len, seed)`, from no input.
    fn generated(&self, len: usize, seed: u32, stream: &Stream) -> Array<u32> {
        let Self { rig, cost, runs } = self.clone();
        let work = move |(), mut to: WriteGuard<u32>, stream: &Stream| {
            runs.fetch_add(1, Relaxed);
            rig.fill(&mut to, seed, stream)
        };
        self.rig.rt.compute_with_cost((), Output::new(len), cost, stream, work).unwrap()
    }

    fn try_stepped(&self, from: &Array<u32>, stream: &Stream) -> Result<Array<u32>> {
        let (Self { rig, cost, runs }, output) = (self.clone(), Output::new(from.len()));
        let work = move |from: ReadGuard<u32>, mut to: WriteGuard<u32>, stream: &Stream| {
            runs.fetch_add(1, Relaxed);
            rig.copy(&mut to, &from, stream)?;
            rig.step(&mut to, stream)
        };
        self.rig.rt.compute_with_cost(from.reading(), output, cost, stream, work)
    }

    fn stepped(&self, from: &Array<u32>, stream: &Stream) -> Array<u32> {
        self.try_stepped(from, stream).unwrap()
    }

    fn step_in_place(&self, array: &Array<u32>, stream: &Stream) {
        let Self { rig, cost, runs } = self.clone();
        let work = move |mut to: WriteGuard<u32>, (), stream: &Stream| {
            runs.fetch_add(1, Relaxed);
            rig.step(&mut to, stream)
        };
        self.rig.rt.compute_with_cost(array.writing(), (), cost, stream, work).unwrap();
    }

    /// Evicts an array, which must take no copy.
    #[track_caller]
    fn drop_contents(&self, array: &Array<u32>) {
        let before = self.rig.rt.report();
        assert!(array.evict().unwrap());
        let after = self.rig.rt.report();
        assert_eq!(after.stats.written_back_bytes, before.stats.written_back_bytes);
        assert!(after.dropped_bytes > before.dropped_bytes);
    }

    /// Checks that everything comes back, closures included.
    #[track_caller]
    fn finish(self) {
        assert_eq!((self.rig.rt.report().recipe_values, Arc::strong_count(&self.runs)), (0, 1));
        self.rig.finish();
    }
}

fn expected(len: usize, seed: u32, steps: usize) -> Vec<u32> {
    let mut words = pattern(len, seed);
    (0..steps).for_each(|_| support::step(&mut words));
    words
}

#[track_caller]
fn check(array: &Array<u32>, seed: u32, steps: usize, stream: &Stream) {
    assert_words(&array.to_vec(stream).unwrap(), &expected(array.len(), seed, steps));
}

//! Runs cases until there have been enough, and checks that they reached the hard paths.

use std::cell::{Cell, RefCell};
use std::fmt::Debug;
use std::time::{Duration, Instant};

use gpugc::Backend;
use proptest::collection::vec;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, TestError, TestRng, TestRunner};

use crate::op::Op;
use crate::settings::Settings;
use crate::world::World;

const LONGEST_CASE: usize = 600;
/// A timed run goes on for this many operations, which reach every hard path many times over.
const FEWEST: u64 = 10_000;
const SHRINK_MILLIS: u32 = 10_000;

pub(crate) enum Length {
    Operations(u64),
    Time(Duration),
}

/// What a run did. Moves and evictions are in bytes.
#[derive(Debug, Default)]
pub(crate) struct Totals {
    pub(crate) cases: u64,
    pub(crate) operations: u64,
    pub(crate) moved_bytes: u64,
    pub(crate) overlapping_slides: u64,
    pub(crate) evicted_bytes: u64,
    pub(crate) evictions_under_pressure: u64,
    pub(crate) evicted_by_lru: u64,
    pub(crate) prefetched_bytes: u64,
    pub(crate) recomputed_bytes: u64,
    pub(crate) audits_with_retained_inputs: u64,
    pub(crate) false_announcements: u64,
    pub(crate) partial_writes_after_eviction: u64,
    pub(crate) cycles_collected_under_pressure: u64,
    pub(crate) graph_launches: u64,
    pub(crate) temporaries_reused: u64,
    pub(crate) pageable_spills: u64,
    pub(crate) shortages_of_several: u64,
    pub(crate) taken_from_the_neighbour: u64,
    pub(crate) raw_kernels: u64,
    pub(crate) freed_by_hooks: u64,
    pub(crate) freed_by_shared_hooks: u64,
    pub(crate) freed_by_polls: u64,
    pub(crate) retries_that_helped: u64,
    pub(crate) retries_exhausted: u64,
    pub(crate) cache_hits: u64,
    pub(crate) room_made_at_a_limit: u64,
    pub(crate) limits_reached: u64,
    pub(crate) resources_destroyed: u64,
    pub(crate) resources_dropped_after_work: u64,
    pub(crate) charges: u64,
    pub(crate) shortages_with_charges: u64,
    pub(crate) out_of_memory: u64,
    pub(crate) out_of_memory_under_the_promise: u64,
    pub(crate) predicted_errors: u64,
    pub(crate) injected_errors: u64,
}

pub(crate) fn run(backend: Backend, length: Length) {
    let cases = (Settings::strategy(), vec(Op::strategy(), 0..=LONGEST_CASE));
    let totals = play_cases(backend, length, cases, |settings, ops, totals: &mut Totals| {
        World::play(backend, settings, ops, totals);
        totals.operations
    });
    totals.assert_not_vacuous(backend);
}

/// `play` adds a case to the totals, and returns how many operations there have been.
pub(crate) fn play_cases<S: Debug, O: Debug, T: Debug + Default>(
    backend: Backend,
    default: Length,
    cases: impl Strategy<Value = (S, Vec<O>)>,
    play: impl Fn(S, &[O], &mut T) -> u64,
) -> T {
    let length = number("GPUGC_MODEL_OPERATIONS").map_or(default, Length::Operations);
    let seed = number("GPUGC_MODEL_SEED").unwrap_or(1);
    let config = Config {
        failure_persistence: None,
        max_shrink_iters: 1 << 20,
        max_shrink_time: SHRINK_MILLIS,
        ..Config::default()
    };
    let mut key = [backend as u8; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &key));

    let (totals, operations, start) = (RefCell::new(T::default()), Cell::new(0), Instant::now());
    while match length {
        Length::Operations(count) => operations.get() < count,
        Length::Time(time) => start.elapsed() < time || operations.get() < FEWEST,
    } {
        let case = cases.new_tree(&mut runner).unwrap();
        let outcome = runner.run_one(case, |(settings, ops)| {
            operations.set(play(settings, &ops, &mut totals.borrow_mut()));
            Ok(())
        });
        if let Err(TestError::Fail(cause, (settings, ops))) = outcome {
            let ops: String = ops.iter().map(|op| format!("\n    {op:?}")).collect();
            panic!("{backend}, seed {seed}: {cause}\nshrunk to {settings:?}{ops}");
        }
    }
    let totals = totals.into_inner();
    println!("{backend}, seed {seed}, {:.1?}: {totals:#?}", start.elapsed());
    totals
}

fn number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} is {text:?}, not a whole number")))
}

impl Totals {
    fn assert_not_vacuous(&self, backend: Backend) {
        let seen = [
            ("a move", self.moved_bytes > 0),
            ("an overlapping slide", self.overlapping_slides > 0),
            ("an eviction", self.evictions_under_pressure > 0),
            ("an eviction by LRU", self.evicted_by_lru > 0),
            ("a prefetch", self.prefetched_bytes > 0),
            ("a recomputation", self.recomputed_bytes > 0),
            ("a retained input", self.audits_with_retained_inputs > 0),
            ("a false announcement", self.false_announcements > 0),
            ("a partial write after eviction", self.partial_writes_after_eviction > 0),
            ("a collection", self.cycles_collected_under_pressure > 0),
            ("a graph's launch", self.graph_launches > 0 || backend == Backend::Host),
            ("a temporary reused", self.temporaries_reused > 0 || backend == Backend::Host),
            ("a spill to pageable memory", self.pageable_spills > 0 || backend != Backend::Sim),
            ("a shortage of several arrays", self.shortages_of_several > 0),
            (
                "memory from the neighbour",
                self.taken_from_the_neighbour > 0 || backend != Backend::Sim,
            ),
            ("a raw kernel", self.raw_kernels > 0),
            ("garbage freed by a hook", self.freed_by_hooks > 0),
            ("garbage freed by a shared hook", self.freed_by_shared_hooks > 0),
            ("garbage freed by a poll", self.freed_by_polls > 0),
            ("a retry that helped", self.retries_that_helped > 0),
            ("a retry that gave up", self.retries_exhausted > 0),
            ("a cache hit", self.cache_hits > 0),
            ("room made at a limit", self.room_made_at_a_limit > 0),
            ("a limit reached", self.limits_reached > 0),
            ("a resource destroyed on request", self.resources_destroyed > 0),
            ("a resource dropped after work", self.resources_dropped_after_work > 0),
            ("a charge", self.charges > 0),
            ("a shortage with charges", self.shortages_with_charges > 0),
            ("a test of the promise", self.out_of_memory_under_the_promise > 0),
            ("a predicted error", self.predicted_errors > 0),
            ("an injected error", self.injected_errors > 0 || backend != Backend::Sim),
        ];
        for (what, happened) in seen {
            assert!(happened, "the run ended without {what}");
        }
    }
}

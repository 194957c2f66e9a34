//! What a case fixes before its first operation. Sizes are in pages, to suit every back end.

use std::ops::Range;
use std::time::Duration;

use gpugc::sim::Simulator;
use gpugc::{Backend, Eviction, Runtime};
use proptest::bool::weighted;
use proptest::option;
use proptest::prelude::{Strategy, any};

use crate::support::{KIB, Rig};

pub(crate) const BUDGETS: Range<usize> = 6..40;
/// A simulated device's memory: above every budget until another process takes some.
pub(crate) const DEVICE_PAGES: usize = 48;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    /// Decides the simulator's order, the kernels' delays and the order of the last drops.
    pub(crate) seed: u64,
    pub(crate) budget: usize,
    pub(crate) no_eviction: bool,
    pub(crate) eviction: Eviction,
    /// Whether uses are logged, which takes guards off their fast path and records events.
    pub(crate) log_uses: bool,
    /// Whether arrays are made from recipes. The counters can be checked more exactly without.
    pub(crate) recipes: bool,
    pub(crate) slabs: bool,
    /// Whether the simulated device shares the host's memory, and so reports none as free.
    pub(crate) integrated: bool,
    /// Whether resources take from the budget. Most cases leave all of it to the arrays.
    pub(crate) charges: bool,
    pub(crate) nursery_limit: Option<usize>,
    pub(crate) spill_limit: Option<usize>,
    /// Reading the counters tidies the runtime's books, so most cases leave them alone for a while.
    pub(crate) audit_period: usize,
}

impl Settings {
    pub(crate) fn strategy() -> impl Strategy<Value = Self> {
        let limits = (option::weighted(0.4, 0..8usize), option::weighted(0.2, 0..40usize));
        let flags = (weighted(0.25), weighted(0.15), weighted(0.3), weighted(0.1));
        let features = (weighted(0.25), weighted(0.1), weighted(0.5));
        (any::<u64>(), BUDGETS, flags, limits, 1..8usize, features).prop_map(
            |(
                seed,
                budget,
                (no_eviction, slabs, charges, integrated),
                (nursery_limit, spill_limit),
                audit_period,
                (lru, log_uses, recipes),
            )| Self {
                seed,
                budget,
                no_eviction,
                eviction: if lru { Eviction::Lru } else { Eviction::Predictive },
                log_uses,
                recipes,
                slabs,
                integrated,
                charges,
                nursery_limit,
                spill_limit,
                audit_period,
            },
        )
    }

    /// A runtime whose pages are the device's smallest, so that they start at multiples of their
    /// size, and that size.
    pub(crate) fn build(&self, backend: Backend) -> (Rig, usize) {
        let smallest =
            |backend| Runtime::builder().environment(false).backend(backend).page_size(4 * KIB);
        let probe = if backend == Backend::Sim { Backend::Host } else { backend };
        let page = smallest(probe).build().unwrap().stats().page_bytes;
        let simulator = (backend == Backend::Sim).then(|| {
            let builder =
                Simulator::builder().seed(self.seed).granularity(page).integrated(self.integrated);
            builder.memory(DEVICE_PAGES * page).build().unwrap()
        });
        // There is no other thread to wait for.
        let mut builder = (smallest(backend).patience(Duration::ZERO))
            .budget(self.budget * page)
            .largest_loaded_whole(usize::MAX)
            .evict(!self.no_eviction)
            .eviction(self.eviction)
            .virtual_memory(!self.slabs);
        if self.log_uses {
            builder = builder.log_file("/dev/null").log_uses(true);
        }
        if let Some(simulator) = &simulator {
            builder = builder.simulator(simulator);
        }
        if let Some(pages) = self.nursery_limit {
            builder = builder.nursery_limit(pages * page);
        }
        builder = builder.spill_limit(self.spill_limit.map_or(1 << 40, |pages| pages * page));
        (Rig::around(builder.build().unwrap(), simulator), page)
    }
}

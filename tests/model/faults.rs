//! Injected failures and foreign memory, on the simulator.
//!
//! The simulator's counts of calls tell when a planned failure has fired, so that it excuses an
//! error in that operation and in no other.

use gpugc::sim::{Call, Simulator, Usage};

use crate::settings::DEVICE_PAGES;

struct Plan {
    call: Call,
    refusal: bool,
    /// The count of calls at which it fires.
    due: u64,
}

pub(crate) struct Faults {
    simulator: Option<Simulator>,
    plans: Vec<Plan>,
    ever_fired: bool,
    /// A graph's drop has one try at destroying it, so a failure there leaks the driver's object.
    leaked_graphs: usize,
    page: usize,
    foreign_pages: usize,
}

impl Faults {
    pub(crate) fn new(simulator: Option<Simulator>, page: usize) -> Self {
        let plans = Vec::new();
        Self { simulator, plans, ever_fired: false, leaked_graphs: 0, page, foreign_pages: 0 }
    }

    pub(crate) fn inject(&mut self, call: Call, nth: u64, refusal: bool) -> Option<()> {
        let simulator = self.simulator.as_ref()?;
        if refusal {
            simulator.refuse_nth(call, nth)
        } else {
            simulator.fail_nth(call, nth)
        }
        self.plans.push(Plan { call, refusal, due: self.count(call, refusal) + nth });
        Some(())
    }

    fn count(&self, call: Call, refusal: bool) -> u64 {
        let calls = |call| self.simulator.as_ref().map_or(0, |simulator| simulator.calls(call));
        if refusal && call == Call::Any {
            [Call::Reserve, Call::Map, Call::Allocate, Call::AllocatePinned].map(calls).iter().sum()
        } else {
            calls(call)
        }
    }

    fn has_fired(&self, plan: &Plan) -> bool {
        self.count(plan.call, plan.refusal) >= plan.due
    }

    /// Whether a call has failed during this operation.
    pub(crate) fn failed(&self) -> bool {
        self.plans.iter().any(|plan| !plan.refusal && self.has_fired(plan))
    }

    /// Whether device memory may have been refused during this operation. A refusal to page-lock
    /// excuses nothing.
    pub(crate) fn refused(&self) -> bool {
        self.plans
            .iter()
            .any(|plan| plan.refusal && plan.call != Call::AllocatePinned && self.has_fired(plan))
    }

    pub(crate) fn is_armed(&self) -> bool {
        !self.plans.is_empty()
    }

    pub(crate) fn ever_fired(&self) -> bool {
        self.ever_fired || self.failed()
    }

    /// Ends an operation, after which this many graphs are alive.
    pub(crate) fn retire(&mut self, graphs: usize) {
        if let Some(simulator) = self.simulator.as_ref().filter(|_| self.failed()) {
            let leaked = simulator.usage(0).graphs - graphs;
            assert!(leaked <= self.leaked_graphs + 1, "one operation drops at most one graph");
            self.leaked_graphs = leaked;
        }
        while let Some(fired) = self.plans.iter().position(|plan| self.has_fired(plan)) {
            self.ever_fired |= !self.plans.swap_remove(fired).refusal;
        }
    }

    pub(crate) fn clear(&mut self) {
        self.plans.clear();
        self.simulator.iter().for_each(Simulator::clear_failures);
    }

    pub(crate) fn set_foreign_memory(&mut self, pages: usize) -> Option<()> {
        let simulator = self.simulator.as_ref()?;
        self.foreign_pages = pages.min(DEVICE_PAGES - simulator.usage(0).device_bytes / self.page);
        simulator.set_foreign_memory(0, pages * self.page);
        Some(())
    }

    /// The pages that the device allows. A real one has far more than any budget here.
    pub(crate) fn device_pages(&self) -> usize {
        DEVICE_PAGES - self.foreign_pages
    }

    pub(crate) fn assert_all_returned(&self) {
        if let Some(simulator) = &self.simulator {
            let mut expected = Usage::default();
            expected.graphs = self.leaked_graphs;
            assert_eq!((simulator.violation(), simulator.usage(0)), (None, expected));
        }
    }
}

//! What must hold between operations. None of it waits for the device.

use gpugc::Stats;

use crate::model::{ALIGNMENT, Access, Span};
use crate::world::{Queue, World};

impl World<'_> {
    /// Notes which arrays are resident and which cycles are gone, and checks that both may be so.
    pub(crate) fn observe(&mut self) {
        if let Some(violation) = self.rig.simulator.as_ref().and_then(|sim| sim.violation()) {
            panic!("{violation}");
        }
        self.ledger.check(self.faults.failed());
        self.totals.cycles_collected_under_pressure += self.knots.sweep();
        let mut held = vec![false; self.model.stores.len()];
        self.claims().for_each(|span| held[span.store] = true);
        let mut seen = vec![None; held.len()];
        for view in self.arrays.iter().chain(&self.knots.views()) {
            seen[view.span.store] = Some(view.array.is_resident());
        }
        for (id, store) in self.model.stores.iter_mut().enumerate() {
            let resident = seen[id].unwrap_or(held[id]);
            assert!(resident || !held[id], "array {id} is held, but not resident");
            assert!(!resident || held[id] || !store.freed, "array {id} is freed, but resident");
            if store.resident && !resident && seen[id].is_some() && !store.dismissed {
                assert!(!self.settings.no_eviction, "array {id} was evicted with eviction off");
                self.totals.evictions_under_pressure += 1;
                store.evicted = true;
            }
            store.resident = resident;
            if !resident {
                (store.address, store.dismissed) = (None, false);
            }
        }
    }

    /// Checks the counters against each other, the model and the simulator.
    pub(crate) fn audit(&mut self) -> Stats {
        self.observe();
        let (stats, model) = (self.rig.rt.stats(), &self.model);
        let resident = (0..model.stores.len()).filter(|&store| model.stores[store].resident);
        let live: usize = resident.map(|store| model.block_bytes(store)).sum();
        let budget = self.budget * model.page;
        assert_eq!((stats.live_bytes, stats.budget_bytes), (live, budget), "{stats:?}");
        assert_eq!(live + stats.nursery_bytes + stats.free_bytes, stats.reserved_bytes);
        assert!(stats.reserved_bytes <= budget.min(stats.peak_reserved_bytes), "{stats:?}");
        assert!(stats.reserved_bytes + stats.resource_bytes <= budget, "{stats:?}");
        self.audit_resources(stats.resource_bytes);
        // A peak above the budget can only date from a higher one.
        assert!(stats.peak_reserved_bytes <= budget.max(self.peak), "{stats:?}");
        self.peak = stats.peak_reserved_bytes;

        let spill_limit = self.settings.spill_limit.map_or(usize::MAX, |pages| pages * model.page);
        let most_spilled = spill_limit.min(self.spillable()).min(stats.pinned_host_bytes);
        assert!(stats.spilled_bytes <= most_spilled, "{stats:?}");
        assert!(stats.nursery_hits <= stats.allocations, "{stats:?}");
        assert!(stats.cleanup_errors == 0 || self.faults.ever_fired(), "{stats:?}");
        if let Some(simulator) = &self.rig.simulator {
            let usage = simulator.usage(0);
            let counted = (stats.reserved_bytes, stats.pinned_host_bytes);
            assert_eq!(counted, (usage.device_bytes, usage.pinned_bytes));
        }
        stats
    }

    /// The bytes of all the arrays that could have a spill.
    pub(crate) fn spillable(&self) -> usize {
        let handles = self.arrays.iter().map(|view| view.span).chain(self.knots.spans());
        let mut stores: Vec<_> = handles.chain(self.claims()).map(|span| span.store).collect();
        stores.sort_unstable();
        stores.dedup();
        stores.retain(|&store| !self.model.stores[store].freed);
        stores.into_iter().map(|store| self.model.block_bytes(store)).sum()
    }

    /// Notes an access that the runtime has granted.
    pub(crate) fn granted(&mut self, access: Access, queue: &Queue) {
        if access.span.len == 0 {
            return;
        }
        let store = &mut self.model.stores[access.span.store];
        let partial = access.writes && access.span.len < store.cells.len();
        self.totals.partial_writes_after_eviction += u64::from(partial && store.evicted);
        store.evicted = false;
        store.original &= !access.writes;
        if let Some(script) = self.script_of(queue) {
            script.cover(access);
        }
    }

    /// Checks the addresses that one call has given out, before the model holds them: a held block
    /// has not moved, and overlaps no other.
    pub(crate) fn locate(&mut self, found: &[(Span, u64)]) {
        let mut held: Vec<_> = self.claims().map(|span| span.store).collect();
        for &(span, address) in found {
            if span.len == 0 {
                assert_eq!(address, 0);
                continue;
            }
            let (id, start) = (span.store, address as usize - self.model.bytes(span.start));
            let end = start + self.model.block_bytes(id);
            assert!(start.is_multiple_of(ALIGNMENT), "array {id} is at {start:#x}");
            if let Some(before) = self.model.stores[id].address.replace(start) {
                assert!(before == start || !held.contains(&id), "array {id} moved while held");
                let slid = start < before && before < end;
                self.totals.overlapping_slides += u64::from(slid);
            }
            for &other in held.iter().filter(|&&other| other != id) {
                let block = self.model.block(other);
                assert!(end <= block.start || block.end <= start, "{id} overlaps array {other}");
            }
            held.push(id);
        }
    }
}

//! What must hold between operations. None of it waits for the device.

use std::mem;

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
        for id in (0..held.len()).filter(|&id| held[id]) {
            self.model.stores[id].shares_block |= self.may_share_its_block(id);
        }
        // An overwrite that fails in a capture leaves an unused array without a block.
        let backed_out = mem::take(&mut self.failed_in_capture);
        for (id, store) in self.model.stores.iter_mut().enumerate() {
            // A capture may take the block of a temporary that was freed, and goes on holding it.
            let resident =
                seen[id].unwrap_or(held[id]) || store.freed && held[id] && store.shares_block;
            assert!(resident || !held[id], "array {id} is held, but not resident");
            assert!(!resident || held[id] || !store.freed, "array {id} is freed, but resident");
            if store.resident && !resident && seen[id].is_some() && !store.dismissed && !backed_out
            {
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
        let (dropped, retained) = self.dropped_and_retained_bytes();
        self.totals.audits_with_retained_inputs += u64::from(retained > 0);
        // A retained array that is still guarded is among the model's too.
        let live = stats.live_bytes.clamp(self.live_bytes(), self.live_bytes() + retained);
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
        // A reload may pass the limit by its own arrays, at most three here, and one victim.
        let largest = (0..model.stores.len()).map(|store| model.block_bytes(store)).max();
        let never_spills = self.settings.spill_limit == Some(0) && !self.settings.recipes;
        let overdraft = if never_spills { 0 } else { 4 * largest.unwrap_or(0) };
        let on_host = stats.pinned_host_bytes + stats.pageable_host_bytes;
        let most_spilled = spill_limit.saturating_add(overdraft).min(self.spillable()).min(on_host);
        self.totals.pageable_spills += u64::from(stats.spilled_bytes > stats.pinned_host_bytes);
        assert!(
            stats.spilled_bytes <= if dropped > 0 { on_host } else { most_spilled },
            "{stats:?}"
        );
        assert!(stats.nursery_hits <= stats.allocations, "{stats:?}");
        assert!(stats.cleanup_errors == 0 || self.faults.ever_fired(), "{stats:?}");
        if let Some(simulator) = &self.rig.simulator {
            let usage = simulator.usage(0);
            let beside = self.neighbour.as_ref().map_or(0, |(rt, _)| rt.stats().reserved_bytes);
            let counted =
                (stats.reserved_bytes + beside, stats.pinned_host_bytes, stats.pageable_host_bytes);
            assert_eq!(counted, (usage.device_bytes, usage.pinned_bytes, usage.pageable_bytes));
        }
        stats
    }

    /// Inputs are retained, on the device or the host, only while some array is dropped.
    pub(crate) fn dropped_and_retained_bytes(&self) -> (usize, usize) {
        let Some(report) = self.settings.recipes.then(|| self.rig.rt.report()) else {
            return (0, 0);
        };
        assert!(report.dropped_bytes > 0 || report.retained_bytes == 0, "{report}");
        (report.dropped_bytes, report.retained_bytes)
    }

    /// The bytes of the resident arrays' blocks, where those that share memory count it once.
    pub(crate) fn live_bytes(&self) -> usize {
        let model = &self.model;
        let resident = (0..model.stores.len()).filter(|&store| model.stores[store].resident);
        let (held, idle): (Vec<_>, Vec<_>) = resident.partition(|&store| self.is_held(store));
        let mut blocks: Vec<_> = held.into_iter().map(|store| model.block(store)).collect();
        blocks.sort_by_key(|block| block.start);
        let (mut bytes, mut end) =
            (idle.into_iter().map(|store| model.block_bytes(store)).sum(), 0);
        for block in blocks {
            bytes += block.end.saturating_sub(block.start.max(end));
            end = end.max(block.end);
        }
        bytes
    }

    /// Whether the program is done with an array, so that a capture may reuse its block. Whether the
    /// graph could do without its contents shows in the results of its launches.
    pub(crate) fn may_share_its_block(&self, store: usize) -> bool {
        let guarded = self
            .guards
            .iter()
            .any(|held| held.access.span.store == store && held.access.span.len > 0);
        let pinned = self.pins.iter().any(|pin| pin.span.store == store && pin.span.len > 0);
        (self.model.stores[store].freed || self.handles(store) == 0) && !guarded && !pinned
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
                if end > block.start && block.end > start {
                    // A collection inside this call may have ended the other array.
                    self.totals.cycles_collected_under_pressure += self.knots.sweep();
                    let shared =
                        self.may_share_its_block(other) || self.model.stores[id].shares_block;
                    assert!(shared, "{id} overlaps array {other}");
                    self.totals.temporaries_reused += 1;
                }
            }
            held.push(id);
        }
    }
}

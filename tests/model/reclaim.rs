//! Operations that ask for memory to be moved or given back.

use gpugc::Error;

use crate::handles::View;
use crate::op::Part;
use crate::verdict::Forecast;
use crate::world::{Queue, World};

impl World<'_> {
    pub(crate) fn evict(&mut self, array: u8) -> Option<()> {
        let View { array, span } = self.view(Part(array, None))?;
        let evicted = array.evict();
        if let (Err(Error::OutOfHostMemory { .. }), Some(pages)) =
            (&evicted, self.settings.spill_limit)
            && self.rig.rt.stats().spilled_bytes + self.model.block_bytes(span.store)
                > pages * self.model.page
        {
            self.totals.predicted_errors += 1;
            return Some(());
        }
        let forecast = Forecast::only(self.forecast_residency(span.store).refusal);
        if let Some(gone) = self.judge(evicted, forecast) {
            assert_eq!((gone, array.is_resident()), (!self.is_held(span.store), !gone));
            let store = &mut self.model.stores[span.store];
            store.dismissed |= gone;
            store.evicted |= gone;
        }
        Some(())
    }

    pub(crate) fn prefetch(&mut self, array: u8, queue: &Queue) -> Option<()> {
        let View { array, span } = self.view(Part(array, None))?;
        let forecast = self.forecast_residency(span.store);
        if self.judge(array.prefetch(&queue.stream), forecast).is_some() {
            assert_eq!(array.is_resident(), self.model.block_bytes(span.store) > 0);
        }
        Some(())
    }

    pub(crate) fn purge(&mut self) -> Option<()> {
        let before = self.audit();
        if let Some(returned) = self.judge(self.rig.rt.purge_nursery(), Forecast::SUCCESS) {
            let after = self.audit();
            assert_eq!(after.reserved_bytes + returned, before.reserved_bytes);
            assert_eq!((after.nursery_bytes, after.live_bytes), (0, before.live_bytes));
        }
        Some(())
    }

    pub(crate) fn reclaim(&mut self, evict_all: bool) -> Option<()> {
        let (dropped_before, _) = self.dropped_and_retained_bytes();
        let (before, rt) = (self.audit(), &self.rig.rt);
        let result = if evict_all { rt.release_all() } else { rt.perform_gc() };
        self.knots.assert_no_garbage();
        self.assert_no_unused_resources();
        if evict_all {
            let gone: Vec<_> = (self.arrays.iter().chain(&self.knots.views()))
                .filter_map(|view| (!view.array.is_resident()).then_some(view.span.store))
                .collect();
            gone.into_iter().for_each(|store| self.model.stores[store].dismissed = true);
        }
        let Some(report) = self.judge(result, Forecast::SUCCESS) else { return Some(()) };
        let after = self.audit();
        assert_eq!(after.nursery_bytes, 0);
        assert_eq!(
            report.returned_bytes,
            before.reserved_bytes.saturating_sub(after.reserved_bytes)
        );
        assert_eq!(report.moved_bytes, after.moved_bytes - before.moved_bytes);
        assert_eq!(report.evicted_bytes, after.evicted_bytes - before.evicted_bytes);
        assert_eq!(self.dropped_and_retained_bytes().1, 0);
        // The model does not know which inputs are retained for dropped arrays.
        if dropped_before == 0 {
            let gone = before.live_bytes - after.live_bytes;
            assert_eq!(report.collected_bytes + report.evicted_bytes, gone, "{report:?}");
            let model = &self.model;
            let away = (0..model.stores.len()).filter(|&store| !model.stores[store].resident);
            assert!(after.spilled_bytes <= away.map(|store| model.block_bytes(store)).sum());
            assert!(evict_all || report.evicted_bytes == 0);
        }
        if self.settings.slabs || self.faults.refused() {
            return Some(());
        }
        if evict_all && self.has_room_to_spill() {
            assert_eq!(after.reserved_bytes, self.touched_pages() * self.model.page);
        }
        Some(())
    }

    pub(crate) fn set_budget(&mut self, pages: usize) -> Option<()> {
        let before = self.audit();
        match self.rig.rt.set_budget(pages * self.model.page) {
            Err(error @ Error::BadSetting { .. }) => {
                assert!(
                    before.reserved_bytes + before.resource_bytes > pages * self.model.page,
                    "{error}"
                );
                if self.is_promised() && !self.faults.refused() {
                    let charged = self.held_charges().div_ceil(self.model.page);
                    assert!(self.touched_pages() + charged > pages, "{error}");
                }
                self.totals.predicted_errors += 1;
            }
            result => {
                // Packing may map pages under the old budget on its way to the new.
                self.peak =
                    self.peak.max(self.rig.rt.stats().peak_reserved_bytes.min(before.budget_bytes));
                if self.judge(result, Forecast::SUCCESS).is_some() {
                    self.budget = pages;
                }
            }
        }
        self.audit();
        Some(())
    }
}

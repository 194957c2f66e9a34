//! The counters and the map of the address space, which are worked out on demand.

use std::sync::atomic::Ordering::Relaxed;

use super::DeviceState;
use crate::info::{ArrayInfo, Block, BlockState, Segment, Snapshot, Stats};

impl DeviceState {
    pub(crate) fn stats(&self) -> Stats {
        let driver = self.driver();
        if driver.forked() {
            return Stats::default();
        }
        let mut pool = self.pool();
        let nurseries = self.nurseries.totals();
        let live_bytes = pool.live_bytes(self, nurseries.bytes);
        let (pages, host) = (&pool.pages, self.host_usage());
        let nursery_bytes = nurseries.bytes.min(pages.reserved() - live_bytes);
        let working_set = self.reloads.lock().working_set();
        Stats {
            live_bytes,
            nursery_bytes,
            free_bytes: pages.reserved() - live_bytes - nursery_bytes,
            reserved_bytes: pages.reserved(),
            peak_reserved_bytes: pages.peak_reserved,
            returned_bytes: pages.returned,
            budget_bytes: pages.limits.budget,
            resource_bytes: pages.charges.now(),
            page_bytes: pages.limits.page,
            spilled_bytes: self.spills.host_usage().used,
            pinned_host_bytes: host.page_locked,
            pageable_host_bytes: host.pageable,
            host_data_bytes: self.traffic.host_data.now.load(Relaxed),
            moved_bytes: self.traffic.moved.load(Relaxed) as usize,
            evicted_bytes: self.traffic.evicted.load(Relaxed) as usize,
            loaded_bytes: self.traffic.loaded.load(Relaxed) as usize,
            prefetched_bytes: self.traffic.prefetched.load(Relaxed) as usize,
            written_back_bytes: self.traffic.written_back.load(Relaxed) as usize,
            recomputed_bytes: self.traffic.recomputed.load(Relaxed) as usize,
            disk_bytes: self.spills.disk_bytes(),
            thrashing: working_set.is_some(),
            working_set_bytes: working_set
                .map_or(0, |bytes| bytes.next_multiple_of(pages.limits.page) + pages.charges.now()),
            allocations: nurseries.hits + pool.taken,
            nursery_hits: nurseries.hits,
            driver_allocations: driver.allocations.get(),
            host_waits: driver.host_waits.get(),
            young_collections: self.traffic.young_collections.load(Relaxed),
            full_collections: self.traffic.full_collections.load(Relaxed),
            cleanup_errors: driver.cleanup_errors.get(),
        }
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let mut segments = Vec::<Segment>::new();
        if self.driver().forked() {
            return Snapshot::default();
        }
        let mut pool = self.pool();
        pool.free_deferred(self, None);
        for (range, occupant) in pool.pages.space.mapped_spans() {
            let array = occupant.and_then(|occupant| {
                self.with_header(&occupant, |header, state| {
                    header.holds_data(state).then(|| header.describe(state))
                })?
            });
            let state = match &array {
                Some(ArrayInfo { pinned: true, .. }) => BlockState::Pinned,
                Some(ArrayInfo { guarded: true, .. }) => BlockState::Guarded,
                Some(_) => BlockState::Idle,
                None if occupant.is_some() => BlockState::Nursery,
                None => BlockState::Free,
            };
            let (address, block) = (range.start as u64, Block { bytes: range.len(), state, array });
            match segments.last_mut().filter(|last| last.address + last.bytes as u64 == address) {
                Some(last) => {
                    last.bytes += block.bytes;
                    last.blocks.push(block);
                }
                None => segments.push(Segment { address, bytes: block.bytes, blocks: vec![block] }),
            }
        }
        Snapshot { segments }
    }

    /// Adds a sample to the timeline, if there is one. The caller holds no lock.
    #[inline]
    pub(crate) fn sample(&self) {
        if let Some(timeline) = self.timeline.as_ref().filter(|_| !self.driver().forked()) {
            timeline.sample(|| self.stats(), || self.snapshot());
        }
    }
}

//! The end of a case.

use std::any::Any;

use gpugc::Eviction;

use crate::op::{Collector, Mode, Part};
use crate::world::{World, scramble};

impl World<'_> {
    /// Checks all contents, then drops everything in a seeded order and looks for leaks.
    pub(crate) fn finish(mut self) {
        self.faults.clear();
        let stats = self.audit();
        self.totals.cases += 1;
        self.totals.moved_bytes += stats.moved_bytes as u64;
        self.totals.evicted_bytes += stats.evicted_bytes as u64;
        self.totals.prefetched_bytes += stats.prefetched_bytes as u64;
        self.totals.recomputed_bytes += stats.recomputed_bytes as u64;
        if self.settings.eviction == Eviction::Lru {
            assert_eq!(stats.prefetched_bytes, 0);
            self.totals.evicted_by_lru += stats.evicted_bytes as u64;
        }
        self.totals.freed_by_hooks += self.knots.foreign.freed(Collector::Hook);
        self.totals.freed_by_shared_hooks += self.knots.foreign.freed(Collector::Shared);
        self.totals.freed_by_polls += self.knots.foreign.freed(Collector::Polled);
        // Half the cases keep their guards, and so leave some cells unread, to drop them late.
        if self.settings.seed & 1 == 0 {
            self.guards.clear();
        }
        // A check may collect, so the model must know of these handles to garbage.
        let kept = self.arrays.len();
        self.arrays.extend(self.knots.views());
        for view in self.arrays.clone() {
            self.check(&view, &self.queue(0));
        }
        self.arrays.truncate(kept);
        for buffer in 0..self.buffers.len() {
            self.check_buffer(buffer as u8);
        }
        // The checks have drained the streams, and the drops should meet work in flight.
        for array in 0..self.arrays.len().min(4) as u8 {
            self.kernel(Part(array, None), Mode::Write, &self.queue(array));
            self.observe();
        }
        for resource in 0..self.resources.len().min(2) as u8 {
            self.use_resource(resource, Part(resource, None), &self.queue(resource), None);
            self.observe();
        }

        fn boxed<T: Any>(list: Vec<T>) -> impl Iterator<Item = Box<dyn Any>> {
            list.into_iter().map(|member| Box::new(member) as _)
        }
        let mut things: Vec<_> = (boxed(self.arrays).chain(boxed(self.weak)))
            .chain(boxed(self.guards).chain(boxed(self.pins)).chain(boxed(self.graphs)))
            .chain(boxed(self.buffers).chain(boxed(self.streams)).chain(boxed(vec![self.knots])))
            .chain(boxed(self.resources).chain(boxed(self.kinds)))
            .chain(boxed(Vec::from_iter(self.neighbour)))
            .collect();
        // The runtime's handle either drops among the rest or stays to report.
        let mut rig = Some(self.rig);
        things.extend(boxed(Vec::from_iter(rig.take_if(|_| self.settings.seed & 2 != 0))));
        while !things.is_empty() {
            things.swap_remove(scramble(self.settings.seed, things.len()) as usize % things.len());
        }
        if let Some(rig) = rig {
            rig.rt.perform_gc().unwrap();
            let stats = rig.rt.stats();
            assert_eq!((stats.reserved_bytes, stats.pinned_host_bytes), (0, 0), "{stats:?}");
            assert_eq!(rig.rt.report().recipe_values, 0);
            assert_eq!(stats.resource_bytes, 0, "{stats:?}");
            assert_eq!((stats.pageable_host_bytes, stats.host_data_bytes), (0, 0), "{stats:?}");
            assert!(stats.cleanup_errors == 0 || self.faults.ever_fired(), "{stats:?}");
        }
        self.ledger.check(false);
        assert_eq!(self.ledger.count(|entry| !entry.dropped), 0, "resources leaked");
        self.totals.resources_dropped_after_work += self.ledger.book().dropped_after_work;
        self.faults.assert_all_returned();
    }
}

//! The demands of a new resource: a slot under its kind's limit, and its charge to the budget.

use std::mem;
use std::sync::Arc;

use super::Ladder;
use super::census::Census;
use super::ladder::{Attempt, Demand, Remedy};
use crate::error::Result;
use crate::resource::{Limit, Reclaimer, Resources};
use crate::tuning::RESOURCE_CACHE_SHARE;

/// Held by the runtime's handles and its resource kinds, but not by streams. A dead resource may
/// own a stream, so waiting for the last stream before destroying it would wait for ever.
pub(crate) struct ResourceOwner(pub(crate) Arc<Ladder>);

impl Drop for ResourceOwner {
    fn drop(&mut self) {
        self.0.resources.close();
    }
}

impl Reclaimer for ResourceOwner {
    fn resources(&self) -> &Arc<Resources> {
        &self.0.resources
    }

    fn take_slot(&self, limit: &dyn Limit) -> Result<bool> {
        let mut demand = SlotDemand { ladder: &self.0, limit };
        Ok(self.0.walk(&mut demand, &mut Attempt::new(usize::MAX))?.is_some())
    }

    fn charge(&self, bytes: usize) -> Result<()> {
        let (ladder, mut attempt) = (&*self.0, Attempt::new(bytes));
        let budget = ladder.memory.pool().pages.limits.budget;
        let mut demand = ChargeDemand { ladder, bytes, budget, waited: false };
        if ladder.walk(&mut demand, &mut attempt)?.is_some() {
            return Ok(());
        }
        attempt.report.silent_threads = attempt.silent_threads();
        let pool = ladder.memory.pool();
        ladder.explain(&Census::take(&ladder.memory, &pool.pages), &pool, &mut attempt)?;
        drop(pool);
        Err(ladder.out_of_memory(attempt))
    }
}

struct SlotDemand<'d> {
    ladder: &'d Ladder,
    limit: &'d dyn Limit,
}

impl Demand for SlotDemand<'_> {
    type Granted = ();

    /// Unused resources of other kinds count, since one may own a resource of this kind.
    fn can_use(&self, remedy: Remedy) -> bool {
        use Remedy::{CachedResource, FullCollection, UnusedResources, YoungCollection};
        matches!(remedy, YoungCollection | CachedResource | FullCollection | UnusedResources)
    }

    fn try_after(&mut self, remedy: Remedy, attempt: &mut Attempt) -> Result<Option<()>> {
        self.ladder.memory.driver().check()?;
        if remedy == Remedy::FullCollection {
            self.ladder.await_answers(attempt, &|| self.limit.has_room());
        }
        while !self.limit.try_take_slot() {
            // The collection may have freed the last other handle to a cache entry.
            if !(remedy >= Remedy::FullCollection && self.drop_cached()) {
                return Ok(None);
            }
        }
        Ok(Some(()))
    }

    fn drop_cached(&self) -> bool {
        self.limit.drop_oldest_unused()
    }
}

/// A library allocates a resource's memory itself, so making room means giving pages to the driver.
struct ChargeDemand<'d> {
    ladder: &'d Ladder,
    bytes: usize,
    budget: usize,
    waited: bool,
}

impl Demand for ChargeDemand<'_> {
    type Granted = ();

    fn can_use(&self, remedy: Remedy) -> bool {
        let hopeless = self.bytes > self.budget && remedy > Remedy::DeadResources;
        use Remedy::{DoublingEviction, OtherNurseries, OtherRuntimes, PostponedCollection};
        !(hopeless
            || matches!(
                remedy,
                OtherNurseries | PostponedCollection | DoublingEviction | OtherRuntimes
            ))
    }

    fn try_after(&mut self, remedy: Remedy, attempt: &mut Attempt) -> Result<Option<()>> {
        let (ladder, memory) = (self.ladder, &*self.ladder.memory);
        if remedy > Remedy::DeadResources {
            ladder.resources.finish_dead();
        }
        if remedy >= Remedy::CompactOrEvict && ladder.settings.evict {
            let left = memory.budget().saturating_sub(ladder.resources.charges.now() + self.bytes);
            ladder.evict_through_disk(left, attempt)?;
        }
        let mut pool = memory.pool();
        let Some(allowed) = pool.pages.allowed_under(pool.pages.limits.budget, self.bytes) else {
            return Ok(None);
        };
        let fits = pool.pages.reserved() <= allowed || {
            let _bypass = memory.nurseries.bypass();
            pool.drain_all(memory);
            if remedy >= Remedy::CompactOrEvict {
                ladder.free_a_few_pages(&mut pool, allowed, attempt)?
                    || ladder.shrink(&mut pool, allowed, attempt)?
            } else {
                pool.pages.trim_to(allowed, &memory.order)?
            }
        };
        Ok(fits.then(|| pool.pages.charges.add(self.bytes)))
    }

    fn drop_cached(&self) -> bool {
        let resources = &self.ladder.resources;
        resources.charges.now() > self.budget / RESOURCE_CACHE_SHARE && resources.drop_one_unused()
    }

    fn wait(&mut self, attempt: &Attempt) -> bool {
        let first_time = !mem::replace(&mut self.waited, true);
        if first_time {
            self.ladder.await_answers(attempt, &|| false);
        }
        first_time
    }
}

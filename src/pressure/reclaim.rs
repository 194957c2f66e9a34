//! Giving memory back on request.

use super::Ladder;
use super::census::Census;
use super::collect::Extent;
use super::evict::Search;
use super::ladder::Attempt;
use crate::error::{Error, Result};
use crate::log::event;
use crate::memory::{Detour, DeviceState, Pool};
use crate::size::Bytes;

/// What [`Runtime::perform_gc`](crate::Runtime::perform_gc) or
/// [`Runtime::release_all`](crate::Runtime::release_all) did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GcReport {
    /// The objects that this thread's heaps freed.
    pub freed_objects: usize,
    /// The device bytes of the arrays that died with them.
    pub collected_bytes: usize,
    /// The bytes that compaction moved.
    pub moved_bytes: usize,
    /// The bytes of the arrays that were sent to the host, or dropped.
    pub evicted_bytes: usize,
    /// The device bytes that went back to the driver.
    pub returned_bytes: usize,
}

/// Returns dead blocks to the driver, as far as they make up whole pages.
pub(super) fn purge(memory: &DeviceState) -> Result<usize> {
    memory.driver().check()?;
    memory.order.stop_closed();
    let mut pool = memory.pool();
    pool.drain_all(memory);
    let returned = pool.pages.trim(usize::MAX, &memory.order)?;
    event!(DEBUG, "purge", bytes = returned);
    Ok(returned)
}

impl Ladder {
    pub(crate) fn purge(&self) -> Result<usize> {
        purge(&self.memory)
    }

    /// Collects, evicts every idle array if `evict_all`, compacts and purges.
    pub(crate) fn reclaim(&self, evict_all: bool) -> Result<GcReport> {
        let (memory, order) = (&*self.memory, &self.memory.order);
        memory.driver().check()?;
        let mut attempt = Attempt::new(usize::MAX);
        let collected = self.collect(Extent::Complete, &mut attempt);
        self.resources.drop_all_unused();
        order.stop_closed();
        let mut evicted_bytes = memory.evict_retained()?;
        if evict_all {
            evicted_bytes += self.evict_through_disk(0, &mut attempt)?;
        }
        let mut pool = memory.pool();
        let before = pool.pages.reserved();
        let bypass = memory.nurseries.bypass();
        pool.drain_all(memory);
        if evict_all {
            evicted_bytes += self.evict_down_to(&mut pool, 0, &mut attempt)?;
        }
        let moved_bytes = self.pack(&mut pool)?;
        pool.pages.trim(usize::MAX, order)?;
        pool.drop_spares();
        let returned_bytes = before.saturating_sub(pool.pages.reserved());
        drop((bypass, pool));
        memory.reclaim_host()?;
        event!(DEBUG, "purge", bytes = returned_bytes);
        let (freed_objects, collected_bytes) = (collected.objects, collected.array_bytes);
        Ok(GcReport { freed_objects, collected_bytes, moved_bytes, evicted_bytes, returned_bytes })
    }

    /// Returns the bytes evicted.
    pub(super) fn evict_down_to(
        &self,
        pool: &mut Pool,
        used: usize,
        attempt: &mut Attempt,
    ) -> Result<usize> {
        let (mut search, mut evicted) = (Search::default(), 0);
        while pool.pages.space.used_bytes() > used
            && let Some((len, _)) = self.evict_one(
                pool,
                &mut search,
                pool.pages.space.used_bytes() - used,
                &mut attempt.report,
            )?
        {
            evicted += len;
        }
        Ok(evicted)
    }

    pub(crate) fn set_budget(&self, budget: usize) -> Result<()> {
        let memory = &*self.memory;
        memory.driver().check()?;
        let limits = memory.pool().pages.limits.with_budget(budget)?;
        let needed = memory.pool().pages.reserved() + self.resources.charges.now();
        let mut attempt = Attempt::new(needed.saturating_sub(limits.usable_budget()));
        if attempt.report.requested > 0 {
            self.collect(Extent::Complete, &mut attempt);
            self.resources.drop_all_unused();
            if self.settings.evict {
                let allowed = limits.usable_budget().saturating_sub(self.resources.charges.now());
                self.evict_through_disk(allowed, &mut attempt)?;
            }
        }
        let mut pool = memory.pool();
        let _bypass = memory.nurseries.bypass();
        let fits = match pool.pages.allowed_under(limits.budget, 0) {
            Some(allowed) if pool.pages.reserved() > allowed => {
                self.shrink(&mut pool, allowed, &mut attempt)?
            }
            allowed => allowed.is_some(),
        };
        if !fits {
            let (budget, reserved) = (Bytes(budget), Bytes(pool.pages.reserved()));
            let cause =
                format!("{budget} is too little for what must stay; {reserved} is reserved");
            return Err(Error::bad_setting("budget", cause));
        }
        if limits.usable_budget() > pool.pages.limits.usable_budget() {
            // The policy would go on writing back the arrays that no longer need to leave.
            *self.victims.lock() = self.settings.eviction.policy();
            memory.detours().set(Detour::Learning, false);
        }
        pool.pages.limits = limits;
        memory.budget.store(limits.usable_budget(), std::sync::atomic::Ordering::Relaxed);
        memory.lineage.set_budget(limits.budget);
        memory.reloads.lock().restart();
        Ok(())
    }

    /// Brings reserved memory down to `allowed`, by the cheapest means that will.
    pub(super) fn shrink(
        &self,
        pool: &mut Pool,
        allowed: usize,
        attempt: &mut Attempt,
    ) -> Result<bool> {
        let memory = &*self.memory;
        pool.drain_all(memory);
        let census = Census::take(memory, &pool.pages);
        if census.held_pages > allowed
            || !self.settings.evict && census.held() + census.idle > allowed
        {
            return Ok(false);
        }
        let trim = |pool: &mut Pool| pool.pages.trim_to(allowed, &memory.order);
        if trim(pool)? {
            return Ok(true);
        }
        // Pages that blocks share may keep it too high even after packing: then evict the rest.
        for used in [allowed, 0] {
            if self.settings.evict {
                self.evict_down_to(pool, used, attempt)?;
            }
            if trim(pool)? || self.pack(pool).and_then(|_| trim(pool))? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

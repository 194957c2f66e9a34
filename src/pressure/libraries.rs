//! Making room for memory that libraries take: resources' charges, and calls that allocate behind
//! the runtime's back. Unlike an array's, their room has to go back to the driver.

use std::sync::Arc;
use std::time::Instant;

use gpugc_collector::Depth;

use super::census::Census;
use super::{Attempt, Ladder};
use crate::error::Result;
use crate::resource::{Reclaimer, Resources};
use crate::shim::sleep;
use crate::tuning::{COLLECTOR_NAP, FIRST_LIBRARY_EVICTION, RESOURCE_CACHE_SHARE};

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

    fn collect(&self, depth: Depth, enough: &dyn Fn() -> bool) {
        let mut attempt = Attempt::new(usize::MAX);
        self.0.collect(depth, &mut attempt);
        self.0.await_answers(&attempt, enough);
    }

    fn charge(&self, bytes: usize) -> Result<()> {
        let (ladder, mut attempt) = (&*self.0, Attempt::new(bytes));
        ladder.collect_if_due(&mut attempt);
        if ladder.make_room_to_charge(bytes, &mut attempt)? {
            return Ok(());
        }
        attempt.report.silent_threads = attempt.silent_threads();
        let pool = ladder.memory.pool();
        ladder.explain(&Census::take(&ladder.memory, &pool.pages), &pool, &mut attempt)?;
        drop(pool);
        Err(ladder.out_of_memory(attempt))
    }
}

impl Ladder {
    /// Tries each way to make room for a charge, the cheapest first. Returns whether one did.
    fn make_room_to_charge(&self, bytes: usize, attempt: &mut Attempt) -> Result<bool> {
        let after_reaping = || {
            self.resources.finish_dead();
            self.try_charge(bytes, None)
        };
        if self.try_charge(bytes, None)? || after_reaping()? {
            return Ok(true);
        }
        let budget = self.memory.pool().pages.limits.budget;
        if bytes > budget {
            return Ok(false);
        }

        self.collect(Depth::Young, attempt);
        let caches_are_large = || self.resources.charges.now() > budget / RESOURCE_CACHE_SHARE;
        loop {
            if after_reaping()? {
                return Ok(true);
            }
            if !(caches_are_large() && self.resources.drop_one_unused()) {
                break;
            }
        }

        self.collect(Depth::Full, attempt);
        if after_reaping()? || self.try_charge(bytes, Some(attempt))? {
            return Ok(true);
        }

        self.resources.drop_all_unused();
        if self.try_charge(bytes, Some(attempt))? {
            return Ok(true);
        }

        self.await_answers(attempt, &|| false);
        Ok(after_reaping()? || self.try_charge(bytes, Some(attempt))?)
    }

    /// Waits for the threads that were asked to collect, until they have or there is `enough`.
    fn await_answers(&self, attempt: &Attempt, enough: &dyn Fn() -> bool) {
        let start = Instant::now();
        while !attempt.silent_threads().is_empty()
            && start.elapsed() < self.settings.patience
            && !enough()
        {
            self.collectors.answer(self.memory.driver());
            sleep(COLLECTOR_NAP);
        }
    }

    /// Charges the budget if it has room once free pages are given back or, given a climb, once
    /// arrays are moved and evicted.
    fn try_charge(&self, bytes: usize, attempt: Option<&mut Attempt>) -> Result<bool> {
        let mut pool = self.memory.pool();
        let Some(allowed) = pool.pages.allowed_under(pool.pages.limits.budget, bytes) else {
            return Ok(false);
        };
        let fits = pool.pages.reserved() <= allowed || {
            let _bypass = self.memory.nurseries.bypass();
            pool.drain_all(&self.memory);
            match attempt {
                Some(attempt) => self.shrink(&mut pool, allowed, attempt)?,
                None => pool.pages.trim_to(allowed, &self.memory.order)?,
            }
        };
        if fits {
            pool.pages.charges.add(bytes);
        }
        Ok(fits)
    }

    pub(crate) fn retry<T, E>(
        &self,
        mut call: impl FnMut() -> Result<T, E>,
        is_exhaustion: impl Fn(&E) -> bool,
    ) -> Result<T, E> {
        let mut rung = 0;
        // Every rung gets its try: a collection may have freed memory that is not the runtime's.
        loop {
            match call() {
                Err(error) if is_exhaustion(&error) => {
                    if self.memory.driver().in_cleanup(self.give_back(rung)) != Some(true) {
                        return Err(error);
                    }
                }
                settled => return settled,
            }
            rung += 1;
        }
    }

    /// Climbs one rung for a library. Returns false past the last.
    fn give_back(&self, rung: u32) -> Result<bool> {
        let (memory, mut attempt) = (&*self.memory, Attempt::new(usize::MAX));
        memory.driver().check()?;
        match rung {
            0 => {}
            1 => _ = self.collect(Depth::Young, &mut attempt),
            2 => _ = self.collect(Depth::Full, &mut attempt),
            _ => _ = self.resources.drop_all_unused(),
        }
        // With eviction on, the garbage of a thread that does not answer can be spilled.
        if !self.settings.evict {
            self.await_answers(&attempt, &|| false);
        }
        self.resources.finish_dead();
        let mut pool = memory.pool();
        let _bypass = memory.nurseries.bypass();
        pool.drain_all(memory);
        if let Some(round) = rung.checked_sub(4) {
            let wanted = FIRST_LIBRARY_EVICTION.saturating_mul(2usize.saturating_pow(round));
            let used = pool.pages.space.used_bytes().saturating_sub(wanted);
            // Other threads could bring arrays back for ever, so the doubling also ends it.
            let may_evict = self.settings.evict
                && wanted / 4 < pool.pages.peak_reserved.max(FIRST_LIBRARY_EVICTION);
            if !may_evict || self.evict_down_to(&mut pool, used, &mut attempt)? == 0 {
                return Ok(false);
            }
        }
        if rung >= 3 {
            self.pack(&mut pool)?;
        }
        pool.pages.trim(usize::MAX, &memory.order)?;
        Ok(true)
    }
}

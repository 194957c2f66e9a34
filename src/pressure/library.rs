//! The demand of a call that takes device memory behind the runtime's back.
//!
//! Such a call does not say how much it needs, so after each remedy all free pages go back to the
//! driver and the call is simply made again.

use super::Ladder;
use super::ladder::{Attempt, Demand, Remedy};
use crate::error::Result;
use crate::tuning::FIRST_LIBRARY_EVICTION;

impl Ladder {
    pub(crate) fn retry<T, E>(
        &self,
        mut call: impl FnMut() -> Result<T, E>,
        is_exhaustion: impl Fn(&E) -> bool,
    ) -> Result<T, E> {
        let is_final = |result: &Result<T, E>| !result.as_ref().is_err_and(&is_exhaustion);
        let mut last = Some(call());
        if !last.as_ref().is_some_and(is_final) {
            let call_again = &mut || {
                // The last error goes first, since it may own something that the call needs.
                last = None;
                is_final(last.insert(call()))
            };
            self.give_back_until(call_again, true);
        }
        last.unwrap_or_else(call)
    }

    /// Gives ever more memory back to the driver, until there is `enough` or nothing is left.
    pub(super) fn give_back_until(&self, enough: &mut dyn FnMut() -> bool, asks_others: bool) {
        let next_eviction = FIRST_LIBRARY_EVICTION;
        let mut demand = LibraryDemand { ladder: self, enough, asks_others, next_eviction };
        let driver = self.memory.driver();
        let walk = |()| self.walk(&mut demand, &mut Attempt::new(usize::MAX));
        driver.in_cleanup(driver.check().and_then(walk));
    }
}

struct LibraryDemand<'d> {
    ladder: &'d Ladder,
    enough: &'d mut dyn FnMut() -> bool,
    /// False when another runtime is the one that asks, so that the two do not ask each other.
    asks_others: bool,
    next_eviction: usize,
}

impl Demand for LibraryDemand<'_> {
    type Granted = ();

    fn can_use(&self, remedy: Remedy) -> bool {
        match remedy {
            Remedy::SpareMemory | Remedy::YoungCollection | Remedy::FullCollection => true,
            Remedy::UnusedResources | Remedy::DoublingEviction => true,
            Remedy::OtherNurseries | Remedy::OtherRuntimes => self.asks_others,
            _ => false,
        }
    }

    /// It tries even after a collection that freed no array, since that may have freed memory which
    /// is not the runtime's.
    fn try_after(&mut self, remedy: Remedy, attempt: &mut Attempt) -> Result<Option<()>> {
        let (ladder, memory) = (self.ladder, &*self.ladder.memory);
        memory.driver().check()?;
        // With eviction on, the garbage of a thread that does not answer can be spilled instead.
        // Another runtime's thread does not wait, since the silent thread may be waiting for it in
        // turn.
        if remedy == Remedy::FullCollection && !ladder.settings.evict && self.asks_others {
            ladder.await_answers(attempt, &|| false);
        }
        if remedy != Remedy::DoublingEviction {
            ladder.resources.finish_dead();
            let mut pool = memory.pool();
            let _bypass = memory.nurseries.bypass();
            pool.drain_all(memory);
            if remedy == Remedy::UnusedResources {
                ladder.pack(&mut pool)?;
            }
            pool.pages.trim(usize::MAX, &memory.order)?;
        }
        Ok((self.enough)().then_some(()))
    }

    fn evict_more(&mut self, attempt: &mut Attempt) -> Result<bool> {
        let (ladder, memory) = (self.ladder, &*self.ladder.memory);
        let wanted = self.next_eviction;
        self.next_eviction = wanted.saturating_mul(2);
        // The failed call may have cached more resources.
        ladder.resources.drop_all_unused();
        memory.driver().in_cleanup(memory.demote_spills());
        let mut pool = memory.pool();
        let _bypass = memory.nurseries.bypass();
        pool.drain_all(memory);
        let used = pool.pages.space.used_bytes().saturating_sub(wanted);
        // Other threads could bring arrays back for ever, so it stops once it has asked for all.
        let asked_for_all = wanted / 4 >= pool.pages.peak_reserved.max(FIRST_LIBRARY_EVICTION);
        if !ladder.settings.evict
            || asked_for_all
            || ladder.evict_down_to(&mut pool, used, attempt)? == 0
        {
            return Ok(false);
        }
        ladder.pack(&mut pool)?;
        pool.pages.trim(usize::MAX, &memory.order)?;
        Ok(true)
    }
}

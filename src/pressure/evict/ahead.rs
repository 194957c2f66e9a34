//! Copies ahead of need, so that both directions of the link overlap kernels.
//!
//! After each call for guards, the policy says what to write back and what to prefetch. The
//! calling thread queues those copies, and may have to page-lock memory for them, but never waits for
//! the device. If another thread is making room, the work is left for the next call.

use std::mem;

use super::policy::{EvictionPolicy, Learner, Prefetch};
use crate::error::{Error, OutOfMemory, Result};
use crate::memory::{ArrayState, Detour, Pool, Uses};
use crate::pressure::Ladder;
use crate::space::{ArrayIndex, SpanId};

impl Ladder {
    pub(in crate::pressure) fn learn_from(&self, uses: Uses) {
        self.launches.lock().push(uses);
        if let Some(mut victims) = self.victims.try_lock()
            && let Some(learner) = victims.as_learner()
        {
            self.catch_up(learner);
        }
    }

    pub(super) fn catch_up(&self, learner: &mut dyn Learner) {
        let launches = mem::take(&mut *self.launches.lock());
        if !launches.iter().all(|uses| learner.note_launch(uses, &self.memory)) {
            self.memory.detours().set(Detour::Learning, false);
        }
    }

    pub(in crate::pressure) fn copy_ahead(&self) -> Result<()> {
        let memory = &*self.memory;
        // A copy with pageable memory would make this thread wait for the device.
        if memory.spills.host_usage().pageable > 0 {
            return Ok(());
        }
        let Some(mut pool) = memory.pool_if_free() else { return Ok(()) };
        let Some(mut victims) = self.victims.try_lock() else { return Ok(()) };
        let Some(learner) = victims.as_learner() else { return Ok(()) };
        let copied = (self.write_back_early(learner))
            .and_then(|()| self.prefetch(&mut pool, &mut **victims))
            .and_then(|()| memory.end_batches());
        match copied {
            // The copies are made later if they turn out to be needed.
            Err(Error::OutOfHostMemory { .. } | Error::Capture(_)) => Ok(()),
            copied => copied,
        }
    }

    fn write_back_early(&self, learner: &mut dyn Learner) -> Result<()> {
        let memory = &*self.memory;
        while let Some(index) = learner.take_write_back() {
            if let Some(header) = memory.table.get(index) {
                header.lock().write_back(0, memory)?;
            }
        }
        Ok(())
    }

    fn prefetch(&self, pool: &mut Pool, victims: &mut dyn EvictionPolicy) -> Result<()> {
        while let Some((index, len)) = victims.as_learner().and_then(Learner::next_prefetch) {
            let started = self.prefetch_one(pool, victims, index, len);
            let outcome = *started.as_ref().unwrap_or(&Prefetch::NoRoom);
            victims.as_learner().into_iter().for_each(|learner| learner.end_prefetch(outcome));
            started?;
        }
        Ok(())
    }

    fn prefetch_one(
        &self,
        pool: &mut Pool,
        victims: &mut dyn EvictionPolicy,
        index: ArrayIndex,
        len: usize,
    ) -> Result<Prefetch> {
        let memory = &*self.memory;
        // Only a shortage's victims are brought back, and not what the program has sent away
        // itself.
        let is_wanted = |state: &ArrayState| {
            state.is_quick_to_load()
                && state.capacity == len
                && state.extras.as_ref().is_some_and(|extras| extras.evicted_in.is_some())
        };
        let Some(header) = memory.table.get(index).filter(|header| is_wanted(&header.lock()))
        else {
            return Ok(Prefetch::Unneeded);
        };
        let Some(span) = self.room_for_prefetch(pool, victims, len)? else {
            return Ok(Prefetch::NoRoom);
        };
        let (fenced, mut state) = (pool.take(span, len, index), header.lock());
        if !is_wanted(&state) {
            memory.give_up(fenced, None);
            return Ok(Prefetch::Unneeded);
        }
        state.prefetch(fenced, memory).map(|()| Prefetch::Started)
    }

    /// A free span, if one can be had without causing any further load.
    fn room_for_prefetch(
        &self,
        pool: &mut Pool,
        victims: &mut dyn EvictionPolicy,
        len: usize,
    ) -> Result<Option<SpanId>> {
        let memory = &*self.memory;
        loop {
            if let Some(span) = pool.drain_until_fit(memory, len) {
                return Ok(Some(span));
            }
            // The shortage has passed, or memory was given back on purpose. A guard can take more.
            if pool.pages.has_unused_region() || pool.pages.room(&memory.order)? >= len {
                return Ok(None);
            }
            let Some(learner) = victims.as_learner() else { break };
            let abandoned = learner.take_abandoned(len, memory);
            let may_be_dirty = abandoned.is_some();
            let victim = abandoned.or_else(|| learner.take_victim_for_prefetch(memory));
            let Some(header) = victim else { break };
            let mut state = header.lock();
            let evicted = if !header.is_owned(&state) || state.is_dirty() && !may_be_dirty {
                None
            } else {
                state.evict(0, memory)?
            };
            match evicted {
                Some(fenced) => {
                    self.note_eviction(victims, header.index, &mut state, pool);
                    pool.pages.space.release(fenced, &memory.order);
                }
                None => pool.newly_resident.add(header.index),
            }
        }
        if pool.pages.space.free_bytes() < len {
            return Ok(None);
        }
        let _bypass = memory.nurseries.bypass();
        self.slide_to_fit(pool, len, true, &mut OutOfMemory::default())
    }
}

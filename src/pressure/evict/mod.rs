//! Eviction: sending idle arrays off the device, in the order that a policy chooses.
//!
//! A program that fits never tells the policy anything. When victims are first needed, the policy
//! is given every resident array, and it then serves many evictions, with the arrays that have been
//! given blocks since. It starts afresh once as many have been added as it began with. Before any
//! request gives up, there is one last pass over all resident arrays.

mod ahead;
mod candidates;
mod history;
mod lru;
mod policy;
mod predictive;
mod prefetch_queue;
mod schedule;

use std::mem;

pub use self::policy::Eviction;
pub(crate) use self::policy::EvictionPolicy;
use self::policy::Shortage;
use super::Ladder;
use crate::error::{Error, OutOfMemory, Result};
use crate::memory::{ArrayState, Detour, DeviceState, Pool, Residency};
use crate::space::ArrayIndex;
use crate::tuning::{EVICTION_SURPLUS_SHARE, MOST_PASSED_OVER};

/// Returns how many it added.
fn add_candidates(
    policy: &mut dyn EvictionPolicy,
    memory: &DeviceState,
    owners: impl IntoIterator<Item = ArrayIndex>,
) -> usize {
    let headers = owners.into_iter().filter_map(|owner| memory.table.get(owner));
    headers.inspect(|header| policy.add(header)).count()
}

/// One request's progress through the victims.
#[derive(Default)]
pub(crate) struct Search {
    /// The program ran short, rather than asked for memory to be given back.
    for_shortage: bool,
    /// The length of the block that is wanted, or zero.
    block: usize,
    rounds: u32,
    /// The request can still slide further if nothing is evicted.
    pub(crate) may_slide_instead: bool,
    /// The next victim would only save a slide, which is not worth a search through arrays that have
    /// no room to spill.
    is_optional: bool,
    begun: bool,
    last_pass: bool,
    dropped_clean_copies: bool,
    /// Arrays for which there was no room to spill.
    passed_over: Vec<ArrayIndex>,
    /// The bytes of the spills that the request will bring back, and so can release. Victims may
    /// overdraw the spill limit by that much, since otherwise a full host and a full device could
    /// not swap.
    returning: usize,
    /// No victim fits in that overdraft, so one may begin in it and end beyond it.
    may_cross_limit: bool,
}

impl Search {
    pub(crate) fn for_shortage(returning: usize) -> Self {
        Self { for_shortage: true, returning, ..Self::default() }
    }

    fn overdraft(&self, victim_len: usize) -> usize {
        let crosses = self.returning > 0
            && (self.may_cross_limit || self.passed_over.len() > MOST_PASSED_OVER);
        // This admits a victim only while at least one byte of `returning` is unused.
        if crosses { self.returning + victim_len - 1 } else { self.returning }
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.begun
    }
}

impl Ladder {
    /// Evicts until a free span holds `len`, or until compaction could make one out of what is
    /// `available`. Each further round evicts more. Returns whether anything was evicted.
    pub(crate) fn evict(
        &self,
        pool: &mut Pool,
        search: &mut Search,
        (len, available): (usize, usize),
        report: &mut OutOfMemory,
    ) -> Result<bool> {
        let surplus = len.min(pool.pages.limits.budget / EVICTION_SURPLUS_SHARE).max(1);
        let surplus = surplus.saturating_mul(2usize.saturating_pow(search.rounds));
        let wanted = len.saturating_sub(available).saturating_add(surplus);
        (search.block, search.rounds) = (len, search.rounds + 1);
        let mut evicted = 0;
        while evicted < wanted {
            let short = len.saturating_sub(available + evicted);
            search.is_optional = short == 0 && (evicted > 0 || search.may_slide_instead);
            let Some((block_len, free_span)) = self.evict_one(pool, search, short, report)? else {
                break;
            };
            evicted += block_len;
            if free_span >= len {
                break;
            }
        }
        report.evicted += evicted;
        self.pacer.lock().evicting |= evicted > 0;
        Ok(evicted > 0)
    }

    /// Evicts an array, when `short` more bytes are wanted. Returns the block's length, and that of
    /// the free span that it joined.
    pub(crate) fn evict_one(
        &self,
        pool: &mut Pool,
        search: &mut Search,
        short: usize,
        report: &mut OutOfMemory,
    ) -> Result<Option<(usize, usize)>> {
        let memory = &*self.memory;
        let mut victims = self.victims.lock();
        let victims = &mut **victims;
        let shortage =
            Shortage { len: short, block: search.block, capacity: pool.pages.reserved() };
        if !mem::replace(&mut search.begun, true) {
            memory.lineage.read_timers(memory.driver());
            if let Some(learner) = victims.as_learner().filter(|_| search.for_shortage) {
                self.catch_up(learner);
                memory.detours().set(Detour::Learning, true);
            }
            match pool.newly_resident.take() {
                Some(newly_resident) => _ = add_candidates(victims, memory, newly_resident),
                None => victims.clear(),
            }
        }
        loop {
            if search.is_optional && !search.passed_over.is_empty() {
                return Ok(None);
            }
            let Some(header) = victims.take_victim(memory, shortage, search.last_pass) else {
                if self.refill(pool, victims, search) {
                    continue;
                }
                return Ok(None);
            };
            let owner = header.index;
            // Only the last resort is worth waiting for another thread's upload.
            let mut state = if search.last_pass { header.lock_settled() } else { header.lock() };
            if matches!(state.residency, Residency::InTransit) {
                pool.newly_resident.add(owner);
            }
            if !header.is_owned(&state) || state.block().is_none() {
                continue;
            }
            let overdraft = search.overdraft(state.capacity);
            match state.evict(overdraft, memory) {
                Ok(Some(fenced)) => {
                    let len = fenced.block.len;
                    if search.for_shortage {
                        self.note_eviction(victims, owner, &mut state, pool);
                    }
                    return Ok(Some((len, pool.pages.space.release(fenced, &memory.order))));
                }
                // A pinned array stops being a candidate, since it could be in the way at every
                // eviction. A guarded one is in use, and stays a candidate for later.
                Ok(None) if state.is_pinned() => {}
                Ok(None) => {
                    header.touch();
                    pool.newly_resident.add(owner);
                }
                // Arrays that need no copy, or that no capturing stream has written, can still go.
                // This one is a candidate again when the policy starts afresh.
                Err(error @ (Error::OutOfHostMemory { .. } | Error::Capture(_))) => {
                    report.eviction_stopped.get_or_insert_with(|| error.to_string());
                    search.passed_over.push(owner);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Records that a shortage has evicted an array.
    fn note_eviction(
        &self,
        victims: &mut dyn EvictionPolicy,
        index: ArrayIndex,
        state: &mut ArrayState,
        pool: &Pool,
    ) {
        victims.note_eviction(index, state.is_dropped());
        let interval =
            self.memory.reloads.lock().note_eviction(state.capacity, pool.pages.reserved());
        state.extras.get_or_insert_default().evicted_in = Some(interval);
    }

    /// Finds more victims once the policy has none. Returns false when there is nothing left to
    /// try.
    fn refill(
        &self,
        pool: &mut Pool,
        victims: &mut dyn EvictionPolicy,
        search: &mut Search,
    ) -> bool {
        let memory = &*self.memory;
        if !mem::replace(&mut search.last_pass, true) {
            let resident = pool.pages.space.occupants().map(|occupant| occupant.owner);
            let count = add_candidates(victims, memory, resident);
            victims.note_all_added();
            pool.newly_resident.restart(count);
            return true;
        }
        if search.passed_over.is_empty() {
            return false;
        }
        if !mem::replace(&mut search.dropped_clean_copies, true) {
            // The clean arrays that are still resident are borrowed and cannot be evicted, so their
            // spills are of no use. Releasing those makes room for the arrays that were passed
            // over.
            memory.drop_clean_spills(pool);
        } else if search.returning == 0 || mem::replace(&mut search.may_cross_limit, true) {
            return false;
        }
        add_candidates(victims, memory, search.passed_over.drain(..));
        true
    }
}

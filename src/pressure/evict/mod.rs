//! Eviction: sending the least recently used arrays to the host.
//!
//! Using an array only stamps it. When victims are first needed, all resident arrays go into a heap
//! by their stamps, and it then serves many evictions: an array whose stamp has changed goes back
//! in, and arrays that have been given blocks since are added. It is built again once as many have
//! been added as it began with, and before any request gives up.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;

use super::Ladder;
use crate::error::{Error, OutOfMemory, Result};
use crate::memory::{Backing, Contents, DeviceState, Holder, Pool, Residency};
use crate::space::Owner;
use crate::tuning::EVICTION_SURPLUS_SHARE;

/// Arrays with their recency when they were entered, the oldest first.
#[derive(Default)]
pub(crate) struct Victims(BinaryHeap<Reverse<(u64, Owner)>>);

impl Victims {
    fn add(&mut self, memory: &DeviceState, owners: impl IntoIterator<Item = Owner>) {
        let entry = |owner| Some(Reverse((memory.table.get(owner)?.recency(), owner)));
        self.0.extend(owners.into_iter().filter_map(entry));
    }
}

/// One request's progress through the victims.
#[derive(Default)]
pub(crate) struct Eviction {
    rounds: u32,
    begun: bool,
    rebuilt: bool,
    dropped_clean_copies: bool,
    /// Arrays for which there was no room to spill.
    passed_over: Vec<Owner>,
}

impl Eviction {
    pub(crate) fn has_begun(&self) -> bool {
        self.begun
    }
}

impl Ladder {
    /// Evicts until `len` fits or, counting what is `available`, is worth compacting for. Each
    /// further round evicts more. Returns whether anything was evicted.
    pub(crate) fn evict(
        &self,
        pool: &mut Pool,
        eviction: &mut Eviction,
        (len, available): (usize, usize),
        report: &mut OutOfMemory,
    ) -> Result<bool> {
        let surplus = len.min(pool.pages.limits.budget / EVICTION_SURPLUS_SHARE).max(1);
        let surplus = surplus.saturating_mul(2usize.saturating_pow(eviction.rounds));
        let wanted = len.saturating_sub(available).saturating_add(surplus);
        eviction.rounds += 1;
        let mut evicted = 0;
        while evicted < wanted
            && let Some((block_len, free_span)) = self.evict_oldest(pool, eviction, report)?
        {
            evicted += block_len;
            if free_span >= len {
                break;
            }
        }
        report.evicted += evicted;
        self.pacer.lock().evicting |= evicted > 0;
        Ok(evicted > 0)
    }

    /// Returns the block's length, and that of the free span that it joined.
    pub(crate) fn evict_oldest(
        &self,
        pool: &mut Pool,
        eviction: &mut Eviction,
        report: &mut OutOfMemory,
    ) -> Result<Option<(usize, usize)>> {
        let memory = &*self.memory;
        let mut victims = self.victims.lock();
        if !mem::replace(&mut eviction.begun, true) {
            match pool.newly_resident.take() {
                Some(newly_resident) => victims.add(memory, newly_resident),
                None => victims.0.clear(),
            }
        }
        loop {
            let Some(Reverse((recency, owner))) = victims.0.pop() else {
                if self.refill(pool, &mut victims, eviction) {
                    continue;
                }
                return Ok(None);
            };
            let Some(header) = memory.table.get(owner) else { continue };
            // Only the last resort is worth waiting for another thread's upload.
            let mut state = if eviction.rebuilt { header.lock_settled() } else { header.lock() };
            if header.handles() == 0 || state.block().is_none() {
                continue;
            }
            if header.recency() != recency && !eviction.rebuilt {
                victims.0.push(Reverse((header.recency(), owner)));
                continue;
            }
            match state.evict(memory) {
                Ok(Some(fenced)) => {
                    let len = fenced.block.len;
                    return Ok(Some((len, pool.pages.space.release(fenced, &memory.order))));
                }
                // A guard will soon end, but a pin may be there at every eviction.
                Ok(None) if state.borrows.iter().all(|c| matches!(c.holder, Holder::Guard(_))) => {
                    pool.newly_resident.add(owner);
                }
                Ok(None) => {}
                // Arrays that need no copy, or that no capturing stream has written, can still go.
                Err(error @ (Error::OutOfHostMemory { .. } | Error::Capture(_))) => {
                    report.eviction_stopped.get_or_insert_with(|| error.to_string());
                    eviction.passed_over.push(owner);
                    pool.newly_resident.add(owner);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Finds more victims once the heap is empty. Returns false when there is nothing left to try.
    fn refill(&self, pool: &mut Pool, victims: &mut Victims, eviction: &mut Eviction) -> bool {
        let memory = &*self.memory;
        if !mem::replace(&mut eviction.rebuilt, true) {
            victims.add(memory, pool.pages.space.occupants().map(|occupant| occupant.owner));
            pool.newly_resident.restart(victims.0.len());
            return true;
        }
        if eviction.passed_over.is_empty() || mem::replace(&mut eviction.dropped_clean_copies, true)
        {
            return false;
        }
        // The clean arrays that are left are held, so their copies can make room for spills.
        for occupant in pool.pages.space.occupants() {
            memory.with_header(&occupant, |_, state| {
                if let Residency::Device(_, Contents::Clean(Backing::Spill(_))) = state.residency {
                    state.residency.drop_backing(&memory.spills);
                }
            });
        }
        victims.add(memory, eviction.passed_over.drain(..));
        true
    }
}

//! Eviction: sending the least recently used arrays to the host.
//!
//! Using an array only stamps it. The stamps are sorted when victims are first needed, and the
//! list is then used up over many evictions: an array whose stamp has changed since is newer than
//! all that are left, and is passed over.

use std::cmp::Reverse;

use super::Ladder;
use super::census::with_holder;
use crate::array::{HostCopy, Pool};
use crate::error::{Error, OutOfMemory, Result};
use crate::space::Owner;

/// Evicting just enough would have compaction gather every free byte, moving nearly all the rest.
/// So unless the request fits at once, up to this share of the budget more is evicted.
const SURPLUS_DIVISOR: usize = 64;

/// Arrays with their recency when sorted, the oldest last.
#[derive(Default)]
pub(super) struct Victims(Vec<(u64, Owner)>);

/// One request's progress through the victims.
pub(super) struct Eviction {
    len: usize,
    rounds: u32,
    sorted: bool,
    dropped_clean_copies: bool,
}

impl Eviction {
    pub(super) fn new(len: usize) -> Self {
        Self { len, rounds: 0, sorted: false, dropped_clean_copies: false }
    }
}

impl Ladder {
    /// Evicts until the request fits or, counting what is `available`, is worth compacting for.
    /// Each further round evicts more. Returns whether anything was evicted.
    pub(super) fn evict(
        &self,
        pool: &mut Pool,
        eviction: &mut Eviction,
        available: usize,
        report: &mut OutOfMemory,
    ) -> Result<bool> {
        let surplus = eviction.len.min(pool.pages.limits.budget / SURPLUS_DIVISOR).max(1);
        let surplus = surplus.saturating_mul(2usize.saturating_pow(eviction.rounds));
        let wanted = eviction.len.saturating_sub(available).saturating_add(surplus);
        eviction.rounds += 1;
        let mut evicted = 0;
        while evicted < wanted
            && let Some((len, free_span)) = self.evict_oldest(pool, eviction, report)?
        {
            evicted += len;
            if free_span >= eviction.len {
                break;
            }
        }
        report.evicted += evicted;
        self.pacer.lock().evicting |= evicted > 0;
        Ok(evicted > 0)
    }

    /// Returns the block's length, and that of the free span that it joined.
    pub(super) fn evict_oldest(
        &self,
        pool: &mut Pool,
        eviction: &mut Eviction,
        report: &mut OutOfMemory,
    ) -> Result<Option<(usize, usize)>> {
        let memory = &*self.memory;
        let mut victims = self.victims.lock();
        loop {
            let Some((recency, owner)) = victims.0.pop() else {
                if std::mem::replace(&mut eviction.sorted, true) {
                    return Ok(None);
                }
                let owners = pool.pages.space.occupants().map(|occupant| occupant.owner);
                victims
                    .0
                    .extend(owners.filter_map(|at| Some((memory.table.get(at)?.recency(), at))));
                victims.0.sort_unstable_by_key(|&victim| Reverse(victim));
                continue;
            };
            let Some(storage) = memory.table.get(owner) else { continue };
            let mut state = storage.lock();
            if storage.handles() == 0 || storage.recency() != recency && !eviction.sorted {
                continue;
            }
            match state.evict(memory) {
                Ok(Some(fenced)) => {
                    let len = fenced.block.len;
                    return Ok(Some((len, pool.pages.space.release(fenced, &memory.order))));
                }
                Ok(None) => {}
                Err(Error::OutOfHostMemory { .. }) if !eviction.dropped_clean_copies => {
                    drop(state);
                    eviction.dropped_clean_copies = true;
                    self.drop_clean_copies(pool);
                    victims.0.push((recency, owner));
                }
                // Arrays that need no copy can still go.
                Err(error @ Error::OutOfHostMemory { .. }) => {
                    report.eviction_stopped.get_or_insert_with(|| error.to_string());
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Makes room for spills by dropping those of arrays that are resident again.
    fn drop_clean_copies(&self, pool: &Pool) {
        for occupant in pool.pages.space.occupants() {
            with_holder(&self.memory, &occupant, |_, state| {
                if !state.unloaded && matches!(state.host, Some(HostCopy::Spill(_))) {
                    state.drop_host_copy(&self.memory);
                }
            });
        }
    }
}

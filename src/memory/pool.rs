//! The free space, and the way that dead blocks take into it.
//!
//! A block that another stream has not finished with stays apart for as long as it can. Merged at
//! once, it would pass its fences to all its free neighbours, and unrelated streams would wait.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;

use super::header::Storage;
use super::request::Request;
use super::{Dead, Memory};
use crate::log::event;
use crate::order::{Fences, Lane, Poller, Stamp};
use crate::space::{Fenced, Owner, Pages, SpanId};

/// Past this many blocks set apart, the oldest is merged with its fences.
const MOST_APART: usize = 256;
/// Once this many streams are found to be busy with their dead blocks, the rest are taken to be.
const MOST_BUSY_LANES: usize = 16;
const MOST_PREFETCHED: usize = 32;
const MOST_SPARES: usize = 1 << 14;

/// The arrays that have been given blocks since eviction last looked. It gives up noting them when
/// looking at all arrays again would cost no more.
#[derive(Default)]
pub(crate) struct Newcomers {
    owners: Vec<Owner>,
    credit: usize,
}

impl Newcomers {
    pub(crate) fn restart(&mut self, credit: usize) {
        *self = Self { owners: Vec::new(), credit };
    }

    pub(crate) fn add(&mut self, owner: Owner) {
        if self.credit > 0 {
            self.credit -= 1;
            self.owners.push(owner);
        }
    }

    /// `None` if it has given up.
    pub(crate) fn take(&mut self) -> Option<Vec<Owner>> {
        Some(mem::take(&mut self.owners)).filter(|_| self.credit > 0)
    }
}

pub(crate) struct Pool {
    pub(crate) newcomers: Newcomers,
    pub(crate) pages: Pages,
    apart: VecDeque<Fenced>,
    apart_bytes: usize,
    /// Headers whose blocks went to the free space.
    spares: Vec<Arc<Storage>>,
    /// Kept empty, for its capacity.
    dead: Vec<Dead>,
    /// The blocks taken from the free space, and their bytes.
    pub(crate) taken: u64,
    pub(crate) taken_bytes: u64,
}

impl Pool {
    pub(crate) fn new(pages: Pages) -> Self {
        Self {
            newcomers: Newcomers::default(),
            pages,
            apart: VecDeque::new(),
            apart_bytes: 0,
            spares: Vec::new(),
            dead: Vec::new(),
            taken: 0,
            taken_bytes: 0,
        }
    }

    pub(crate) fn live_bytes(&mut self, memory: &Memory, nursery_bytes: usize) -> usize {
        self.collect_mail(memory, None);
        self.pages.space.used_bytes().saturating_sub(self.apart_bytes + nursery_bytes)
    }

    #[inline(always)]
    pub(crate) fn take(&mut self, free: SpanId, len: usize, owner: Owner) -> Fenced {
        self.newcomers.add(owner);
        self.taken += 1;
        self.taken_bytes += len as u64;
        self.pages.space.take(free, len, owner)
    }

    /// Gives a block from a nursery to another owner.
    pub(crate) fn reassign(&mut self, dead: Dead, owner: Owner) -> Option<Fenced> {
        self.newcomers.add(owner);
        let fenced = self.strip(dead)?;
        event!(TRACE, "malloc/nursery", bytes = fenced.block.len);
        self.pages.space.set_owner(&fenced.block, owner);
        Some(fenced)
    }

    /// A spare header, with more for the lane's next allocations.
    pub(crate) fn spare(&mut self, memory: &Memory, lane: Lane) -> Option<Arc<Storage>> {
        let spare = self.spares.pop()?;
        memory.nurseries.keep_spares(lane, &mut self.spares);
        Some(spare)
    }

    pub(crate) fn drop_spares(&mut self) {
        self.spares = Vec::new();
    }

    /// Empties the inbox. Blocks that `lane` would have to wait for are set apart.
    #[inline]
    pub(crate) fn collect_mail(&mut self, memory: &Memory, lane: Option<Lane>) {
        memory.nurseries.collect_mail(&mut self.dead);
        if !self.dead.is_empty() {
            let lane = lane.unwrap_or(memory.lanes.moves);
            self.sort_dead(memory, |fences| memory.order.is_clear(fences, lane));
        }
    }

    /// Frees up to `most` of a lane's oldest dead blocks. Returns whether it freed any.
    pub(crate) fn drain_lane(&mut self, memory: &Memory, lane: Lane, most: usize) -> bool {
        memory.nurseries.drain(lane, most, &mut self.dead);
        let any = !self.dead.is_empty();
        if any {
            self.sort_dead(memory, |_| true);
        }
        any
    }

    /// Frees the dead blocks that other streams have finished with, until the request fits.
    /// Returns the bytes that they were found not to have finished with.
    pub(crate) fn drain_finished(
        &mut self,
        memory: &Memory,
        &Request { len, lane: own, fit, .. }: &Request,
        poller: &mut Poller,
    ) -> usize {
        for _ in 0..self.apart.len() {
            let Some(fenced) = self.pop_apart() else { break };
            let finished = poller.is_clear(&fenced.fences);
            self.place(memory, fenced, finished);
        }
        let (lanes, mut busy_lanes, mut unfinished) = (memory.nurseries.stocked_count(), 0, 0);
        for visited in 0..lanes {
            if busy_lanes == MOST_BUSY_LANES {
                unfinished = (unfinished / visited).saturating_mul(lanes);
                break;
            }
            if self.pages.fit(len, fit, |f| memory.order.is_clear(f, own)).is_some() {
                break;
            }
            let finished = |work: Stamp| work.lane() != own && poller.is_past(work);
            if let Some((lane, left @ 1..)) = memory.nurseries.drain_next(finished, &mut self.dead)
                && lane != own
            {
                (busy_lanes, unfinished) = (busy_lanes + 1, unfinished + left);
            }
            self.sort_dead(memory, |_| true);
        }
        unfinished.saturating_add(self.apart_bytes)
    }

    /// Frees dead blocks, finished with or not, until `len` fits. Those set apart go first, from
    /// the oldest, since they have the least left to wait for.
    pub(crate) fn drain_until_fit(&mut self, memory: &Memory, len: usize) -> Option<SpanId> {
        self.collect_mail(memory, None);
        // Other threads may fill a nursery again, so each is visited once.
        let mut lanes = memory.nurseries.stocked_count();
        loop {
            if let Some(span) = self.pages.space.fits(len).next() {
                return Some(span);
            }
            match self.pop_apart() {
                Some(fenced) => self.place(memory, fenced, true),
                None => {
                    lanes = lanes.checked_sub(1)?;
                    memory.nurseries.drain_next(|_| true, &mut self.dead);
                    self.sort_dead(memory, |_| true);
                    // The nursery may have shed blocks just before the visit.
                    self.collect_mail(memory, None);
                }
            }
        }
    }

    /// Frees every dead block.
    pub(crate) fn drain_all(&mut self, memory: &Memory) {
        self.drain_until_fit(memory, usize::MAX);
    }

    #[inline(never)]
    fn sort_dead(&mut self, memory: &Memory, merge_now: impl Fn(&Fences) -> bool) {
        let mut dead = mem::take(&mut self.dead);
        if self.pages.space.outgrows_the_cache() && dead.len() <= MOST_PREFETCHED {
            self.prefetch(&dead);
        }
        for dead in dead.drain(..) {
            if let Some(fenced) = self.strip(dead) {
                let merge = merge_now(&fenced.fences);
                self.place(memory, fenced, merge);
            }
        }
        self.dead = dead;
    }

    /// Fetches what freeing a few blocks will touch side by side, rather than each in its turn.
    #[inline(never)]
    fn prefetch(&self, dead: &[Dead]) {
        let space = &self.pages.space;
        let spans: SmallVec<[SpanId; MOST_PREFETCHED]> = dead.iter().map(Dead::span).collect();
        spans.iter().for_each(|&span| space.prefetch(span));
        spans.iter().for_each(|&span| space.prefetch_neighbours(span));
    }

    #[inline(always)]
    fn place(&mut self, memory: &Memory, fenced: Fenced, merge: bool) {
        let merged = if merge {
            Some(fenced)
        } else {
            self.apart_bytes += fenced.block.len;
            self.apart.push_back(fenced);
            if self.apart.len() > MOST_APART { self.pop_apart() } else { None }
        };
        if let Some(fenced) = merged {
            self.pages.space.release(fenced, &memory.order);
        }
    }

    fn pop_apart(&mut self) -> Option<Fenced> {
        self.apart.pop_front().inspect(|fenced| self.apart_bytes -= fenced.block.len)
    }

    #[inline(always)]
    fn strip(&mut self, dead: Dead) -> Option<Fenced> {
        match dead {
            Dead::Bare(fenced) => Some(*fenced),
            Dead::Whole(storage) => {
                let fenced = storage.lock_silently().take_block();
                if self.spares.len() < MOST_SPARES {
                    self.spares.push(storage);
                }
                fenced
            }
        }
    }
}

//! The free space, and how dead blocks return to it.
//!
//! A block that another stream is still using is kept *pending*, unmerged, for as long as possible.
//! Merging it at once would pass its fences to all its free neighbours, and unrelated streams would
//! then wait for its work.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;

use super::header::ArrayHeader;
use super::request::Request;
use super::{DeadBlock, DeviceState};
use crate::log::event;
use crate::order::{Fences, Poller, Stamp, StreamId};
use crate::space::{ArrayIndex, Block, Fenced, Pages, SpanId};
use crate::tuning::{MOST_BUSY_STREAMS, MOST_PENDING, MOST_PREFETCHED, MOST_SPARES_IN_THE_POOL};

/// The arrays that have been given blocks since eviction last looked. It notes only `credit` of
/// them, since beyond that it is as cheap for eviction to visit every array again.
#[derive(Default)]
pub(crate) struct NewlyResident {
    owners: Vec<ArrayIndex>,
    credit: usize,
}

impl NewlyResident {
    pub(crate) fn restart(&mut self, credit: usize) {
        *self = Self { owners: Vec::new(), credit };
    }

    pub(crate) fn add(&mut self, owner: ArrayIndex) {
        if self.credit > 0 {
            self.credit -= 1;
            self.owners.push(owner);
        }
    }

    /// `None` if some were not noted.
    pub(crate) fn take(&mut self) -> Option<Vec<ArrayIndex>> {
        Some(mem::take(&mut self.owners)).filter(|_| self.credit > 0)
    }
}

pub(crate) struct Pool {
    pub(crate) newly_resident: NewlyResident,
    pub(crate) pages: Pages,
    pending: VecDeque<Fenced>,
    pub(super) pending_bytes: usize,
    /// Headers whose blocks went to the free space.
    spares: Vec<Arc<ArrayHeader>>,
    /// A buffer for draining, which is empty between calls.
    dead: Vec<DeadBlock>,
    /// The blocks taken from the free space, and their bytes.
    pub(crate) taken: u64,
    pub(crate) taken_bytes: u64,
}

impl Pool {
    pub(crate) fn new(pages: Pages) -> Self {
        Self {
            newly_resident: NewlyResident::default(),
            pages,
            pending: VecDeque::new(),
            pending_bytes: 0,
            spares: Vec::new(),
            dead: Vec::new(),
            taken: 0,
            taken_bytes: 0,
        }
    }

    pub(crate) fn live_bytes(&mut self, memory: &DeviceState, nursery_bytes: usize) -> usize {
        self.free_deferred(memory, None);
        self.pages.space.used_bytes().saturating_sub(self.pending_bytes + nursery_bytes)
    }

    #[inline(always)]
    pub(crate) fn take(&mut self, free: SpanId, len: usize, owner: ArrayIndex) -> Fenced {
        self.newly_resident.add(owner);
        self.taken += 1;
        self.taken_bytes += len as u64;
        self.pages.space.take(free, len, owner)
    }

    /// Gives a block from a nursery to another owner.
    pub(crate) fn reassign(&mut self, dead: DeadBlock, owner: ArrayIndex) -> Option<Fenced> {
        let fenced = self.strip(dead)?;
        event!(TRACE, "malloc/nursery", bytes = fenced.block.len);
        self.set_owner(&fenced.block, owner);
        Some(fenced)
    }

    pub(crate) fn set_owner(&mut self, block: &Block, owner: ArrayIndex) {
        self.newly_resident.add(owner);
        self.pages.space.set_owner(block, owner);
    }

    /// The header that was spared last, which is the likeliest to be cached.
    #[inline]
    pub(crate) fn spare(&mut self) -> Option<Arc<ArrayHeader>> {
        self.spares.pop()
    }

    pub(crate) fn drop_spares(&mut self) {
        self.spares = Vec::new();
    }

    /// Frees a block that the caller's stream need not wait for.
    #[inline(always)]
    pub(crate) fn free(&mut self, memory: &DeviceState, dead: Option<DeadBlock>) {
        if let Some(dead) = dead
            && let Some(fenced) = self.strip(dead)
        {
            self.place(memory, fenced, true);
        }
    }

    /// Frees the deferred blocks. Those that `stream` would have to wait for become pending.
    #[inline]
    pub(crate) fn free_deferred(&mut self, memory: &DeviceState, stream: Option<StreamId>) {
        memory.nurseries.take_deferred(&mut self.dead);
        if !self.dead.is_empty() {
            let stream = stream.unwrap_or(memory.own_streams.moves);
            self.free_drained(memory, |fences| memory.order.is_clear(fences, stream));
        }
    }

    /// Frees up to `most` of a stream's oldest dead blocks. Returns whether it freed any.
    pub(crate) fn drain_stream(
        &mut self,
        memory: &DeviceState,
        stream: StreamId,
        most: usize,
    ) -> bool {
        memory.nurseries.drain(stream, most, &mut self.dead);
        let any = !self.dead.is_empty();
        if any {
            self.free_drained(memory, |_| true);
        }
        any
    }

    /// Frees the dead blocks that other streams have finished with, until the request fits.
    /// Returns how many dead bytes they are still using.
    pub(crate) fn drain_finished(
        &mut self,
        memory: &DeviceState,
        &Request { len, stream: own, fit, .. }: &Request,
        poller: &mut Poller,
    ) -> usize {
        for _ in 0..self.pending.len() {
            let Some(fenced) = self.pop_pending() else { break };
            let finished = poller.is_clear(&fenced.fences);
            self.place(memory, fenced, finished);
        }
        let (streams, mut busy_streams, mut unfinished) = (memory.nurseries.listed_count(), 0, 0);
        for visited in 0..streams {
            if busy_streams == MOST_BUSY_STREAMS {
                unfinished = (unfinished / visited).saturating_mul(streams);
                break;
            }
            if self.pages.fit(len, fit, |f| memory.order.is_clear(f, own)).is_some() {
                break;
            }
            let finished = |work: Stamp| work.stream() != own && poller.is_past(work);
            if let Some((stream, left @ 1..)) =
                memory.nurseries.drain_next(finished, &mut self.dead)
                && stream != own
            {
                (busy_streams, unfinished) = (busy_streams + 1, unfinished + left);
            }
            self.free_drained(memory, |_| true);
        }
        unfinished.saturating_add(self.pending_bytes)
    }

    /// Frees dead blocks, even those that are still in use, until `len` fits. Pending blocks go
    /// first, from the oldest, since they have the least left to wait for.
    pub(crate) fn drain_until_fit(&mut self, memory: &DeviceState, len: usize) -> Option<SpanId> {
        self.free_deferred(memory, None);
        // Other threads may fill a nursery again, so each is visited once.
        let mut streams = memory.nurseries.listed_count();
        loop {
            if let Some(span) = self.pages.space.fits(len).next() {
                return Some(span);
            }
            match self.pop_pending() {
                Some(fenced) => self.place(memory, fenced, true),
                None => {
                    streams = streams.checked_sub(1)?;
                    memory.nurseries.drain_next(|_| true, &mut self.dead);
                    self.free_drained(memory, |_| true);
                    // The nursery may have shed blocks just before the visit.
                    self.free_deferred(memory, None);
                }
            }
        }
    }

    /// Frees every dead block.
    pub(crate) fn drain_all(&mut self, memory: &DeviceState) {
        self.drain_until_fit(memory, usize::MAX);
    }

    #[inline(never)]
    fn free_drained(&mut self, memory: &DeviceState, merge_now: impl Fn(&Fences) -> bool) {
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

    /// Prefetches the spans of a few blocks, so that their cache misses overlap.
    #[inline(never)]
    fn prefetch(&self, dead: &[DeadBlock]) {
        let space = &self.pages.space;
        let spans: SmallVec<[SpanId; MOST_PREFETCHED]> = dead.iter().map(DeadBlock::span).collect();
        spans.iter().for_each(|&span| space.prefetch(span));
        spans.iter().for_each(|&span| space.prefetch_neighbours(span));
    }

    #[inline(always)]
    fn place(&mut self, memory: &DeviceState, fenced: Fenced, merge: bool) {
        let merged = if merge {
            Some(fenced)
        } else {
            self.pending_bytes += fenced.block.len;
            self.pending.push_back(fenced);
            if self.pending.len() > MOST_PENDING { self.pop_pending() } else { None }
        };
        if let Some(fenced) = merged {
            self.pages.space.release(fenced, &memory.order);
        }
    }

    fn pop_pending(&mut self) -> Option<Fenced> {
        self.pending.pop_front().inspect(|fenced| self.pending_bytes -= fenced.block.len)
    }

    #[inline(always)]
    fn strip(&mut self, dead: DeadBlock) -> Option<Fenced> {
        match dead {
            DeadBlock::Alone(fenced) => Some(*fenced),
            DeadBlock::WithHeader(header) => {
                let fenced = header.lock_silently().take_block();
                if self.spares.len() < MOST_SPARES_IN_THE_POOL {
                    self.spares.push(header);
                }
                fenced
            }
        }
    }
}

//! The free space, and the way that dead blocks take into it.
//!
//! A block that another stream has not finished with stays apart for as long as it can. Merged at
//! once, it would pass its fences to all its free neighbours, and unrelated streams would wait.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::memory::{Dead, Memory};
use super::storage::Storage;
use crate::log::event;
use crate::order::{Fences, Lane, Poller};
use crate::space::{Fenced, Owner, Pages, SpanId};

/// Past this many blocks set apart, the oldest is merged with its fences.
const MOST_APART: usize = 256;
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
    /// Kept empty, for their capacity.
    dead: Vec<Dead>,
    lanes: Vec<Lane>,
    /// The blocks taken from the free space, and their bytes.
    pub(crate) taken: u64,
    pub(crate) taken_bytes: u64,
}

impl Pool {
    pub(super) fn new(pages: Pages) -> Self {
        Self {
            newcomers: Newcomers::default(),
            pages,
            apart: VecDeque::new(),
            apart_bytes: 0,
            spares: Vec::new(),
            dead: Vec::new(),
            lanes: Vec::new(),
            taken: 0,
            taken_bytes: 0,
        }
    }

    pub(crate) fn live_bytes(&mut self, memory: &Memory, nursery_bytes: usize) -> usize {
        self.collect_mail(memory, None);
        self.pages.space.used_bytes().saturating_sub(self.apart_bytes + nursery_bytes)
    }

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
    pub(super) fn spare(&mut self, memory: &Memory, lane: Lane) -> Option<Arc<Storage>> {
        let spare = self.spares.pop()?;
        memory.nurseries.keep_spares(lane, &mut std::iter::from_fn(|| self.spares.pop()));
        Some(spare)
    }

    pub(crate) fn drop_spares(&mut self) {
        self.spares = Vec::new();
    }

    /// Empties the inbox. Blocks that `lane` would have to wait for are set apart.
    pub(crate) fn collect_mail(&mut self, memory: &Memory, lane: Option<Lane>) {
        memory.nurseries.collect_mail(&mut self.dead);
        if !self.dead.is_empty() {
            let lane = lane.unwrap_or(memory.lanes.moves);
            self.sort_dead(memory, |fences| memory.order.is_clear(fences, lane));
        }
    }

    /// Frees a lane's whole nursery.
    pub(crate) fn drain_lane(&mut self, memory: &Memory, lane: Lane) {
        memory.nurseries.drain(lane, |_| true, &mut self.dead);
        self.sort_dead(memory, |_| true);
    }

    /// Frees the dead blocks that streams other than `own` have finished with, until `len` fits.
    /// Returns the bytes that they were found not to have finished with.
    pub(crate) fn drain_finished(
        &mut self,
        memory: &Memory,
        own: Lane,
        len: usize,
        poller: &mut Poller,
    ) -> usize {
        for _ in 0..self.apart.len() {
            let Some(fenced) = self.pop_apart() else { break };
            let finished = poller.is_clear(&fenced.fences);
            self.place(memory, fenced, finished);
        }
        let mut unfinished = self.apart_bytes;
        memory.nurseries.stocked_lanes(&mut self.lanes);
        while let Some(lane) = self.lanes.pop() {
            if lane != own && self.clear_fit(len, |f| memory.order.is_clear(f, own)).is_none() {
                unfinished += memory.nurseries.drain(lane, |at| poller.is_past(at), &mut self.dead);
                self.sort_dead(memory, |_| true);
            }
        }
        unfinished
    }

    /// Frees dead blocks, finished with or not, until `len` fits. Those set apart go first, from
    /// the oldest, since they have the least left to wait for.
    pub(crate) fn drain_until_fit(&mut self, memory: &Memory, len: usize) -> Option<SpanId> {
        self.collect_mail(memory, None);
        memory.nurseries.stocked_lanes(&mut self.lanes);
        loop {
            if let Some(span) = self.pages.space.fits(len).next() {
                return Some(span);
            }
            match self.pop_apart() {
                Some(fenced) => self.place(memory, fenced, true),
                None => {
                    let lane = self.lanes.pop()?;
                    self.drain_lane(memory, lane);
                }
            }
        }
    }

    /// Frees every dead block.
    pub(crate) fn drain_all(&mut self, memory: &Memory) {
        self.drain_until_fit(memory, usize::MAX);
    }

    /// The first of a few free spans that fit whose fences are `clear`.
    pub(crate) fn clear_fit(
        &self,
        len: usize,
        mut clear: impl FnMut(&Fences) -> bool,
    ) -> Option<SpanId> {
        const TRIED: usize = 16;
        let space = &self.pages.space;
        space.fits(len).take(TRIED).find(|&span| clear(space.fences(span)))
    }

    fn sort_dead(&mut self, memory: &Memory, merge_now: impl Fn(&Fences) -> bool) {
        let mut dead = mem::take(&mut self.dead);
        for dead in dead.drain(..) {
            if let Some(fenced) = self.strip(dead) {
                let merge = merge_now(&fenced.fences);
                self.place(memory, fenced, merge);
            }
        }
        self.dead = dead;
    }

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

    fn strip(&mut self, dead: Dead) -> Option<Fenced> {
        match dead {
            Dead::Bare(fenced) => Some(*fenced),
            Dead::Whole(storage) => {
                let fenced = storage.lock().take_block();
                if self.spares.len() < MOST_SPARES {
                    self.spares.push(storage);
                }
                fenced
            }
        }
    }
}

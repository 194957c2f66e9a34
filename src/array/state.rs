//! What an array's lock protects: where its data is, who holds it, and what work it awaits.
//!
//! This one state arbitrates guard, move, evict and free. A block moves or leaves only under the
//! lock and with no claim on it; a claim is made only under the lock and with a block.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::memory::Memory;
use super::stream::LaneRef;
use crate::order::{Fences, Lane, Stamp};
use crate::space::{Block, Fenced, Owner};
use crate::thread::ThreadId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    /// Never seen by anyone, so there is nothing to preserve.
    Blank,
    Set,
    Freed,
}

/// A copy on the host. While there is one, the device's copy is the same, or absent.
pub(crate) enum HostCopy {
    /// The data that the array was made from.
    Original(Box<dyn AsRef<[u8]> + Send>),
    /// Pieces of pinned memory, in order.
    Spill(Vec<Fenced>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    Guard(ThreadId),
    Pin,
    Graph,
}

/// Keeps the block in place.
pub(crate) struct Claim {
    pub(super) ticket: u64,
    pub(super) range: Range<usize>,
    pub(super) writes: bool,
    pub(crate) holder: Holder,
    pub(super) lane: LaneRef,
    /// The count of stamps when the lane was put behind them, if it was.
    pub(super) ordered_at: Option<u32>,
}

pub(crate) struct State {
    /// The length of its block, when it has one.
    pub(crate) capacity: usize,
    pub(crate) block: Option<Block>,
    pub(crate) host: Option<HostCopy>,
    pub(super) contents: Contents,
    /// The block was left unloaded for an overwrite that has not been committed.
    pub(crate) unloaded: bool,
    /// The block is to go as soon as no claim is left.
    pub(super) unwanted: bool,
    pub(crate) claims: SmallVec<[Claim; 1]>,
    pub(super) last_ticket: u64,
    /// The lane that used it last, whose nursery gets the block.
    pub(super) home: Lane,
    pub(super) usage: Usage,
    /// Tells the array from others that have had this header.
    pub(crate) generation: u64,
    pub(super) label: Option<Box<str>>,
    /// Shared with each weak handle, to count them.
    pub(super) watchers: Option<Arc<()>>,
}

/// The work on a block that later work must follow.
#[derive(Default)]
pub(super) struct Usage {
    pub(super) writes: Fences,
    pub(super) reads: Fences,
    /// Some read is known to follow all the writes.
    reads_cover_writes: bool,
    /// Counts stamps, so that a claim can tell whether it saw them all.
    pub(super) stamps: u32,
}

impl Usage {
    /// Work that follows all earlier work on the block.
    #[inline]
    pub(super) fn supersede(&mut self, stamp: Stamp) {
        self.reads.clear();
        self.writes.clear();
        self.write(stamp);
    }

    #[inline]
    pub(super) fn write(&mut self, stamp: Stamp) {
        self.writes.add(stamp);
        self.reads_cover_writes = false;
        self.stamps = self.stamps.wrapping_add(1);
    }

    #[inline]
    pub(super) fn read(&mut self, stamp: Stamp, follows_writes: bool) {
        self.reads.add(stamp);
        self.reads_cover_writes |= follows_writes;
        self.stamps = self.stamps.wrapping_add(1);
    }

    /// Leaves in `writes` alone what the block's next owner must follow.
    #[inline]
    fn collapse(&mut self) {
        if mem::take(&mut self.reads_cover_writes) {
            self.writes.clear();
        }
        self.writes.merge(&self.reads);
        self.reads.clear();
    }

    pub(super) fn all(&self) -> Fences {
        let mut all = self.reads.clone();
        all.merge(&self.writes);
        all
    }
}

impl State {
    pub(super) fn new(generation: u64, home: Lane) -> Self {
        Self {
            capacity: 0,
            block: None,
            host: None,
            contents: Contents::Blank,
            unloaded: false,
            unwanted: false,
            claims: SmallVec::new(),
            last_ticket: 0,
            home,
            usage: Usage::default(),
            generation,
            label: None,
            watchers: None,
        }
    }

    /// Whether a pin or a graph holds it.
    pub(crate) fn is_pinned(&self) -> bool {
        self.claims.iter().any(|claim| !matches!(claim.holder, Holder::Guard(_)))
    }

    /// Whatever comes first on the block inherits its fences.
    pub(super) fn set_block(&mut self, Fenced { block, fences }: Fenced) {
        self.capacity = block.len;
        self.block = Some(block);
        self.usage.writes = fences;
    }

    pub(super) fn take_block(&mut self) -> Option<Fenced> {
        (self.unloaded, self.unwanted) = (false, false);
        self.usage.collapse();
        let fences = mem::take(&mut self.usage.writes);
        Some(Fenced { block: self.block.take()?, fences })
    }

    #[inline]
    pub(crate) fn drop_host_copy(&mut self, memory: &Memory) {
        if self.host.is_some()
            && let Some(HostCopy::Spill(pieces)) = self.host.take()
        {
            pieces.into_iter().for_each(|piece| memory.spills.give(piece));
        }
    }

    /// Makes the block the only copy, as a write is about to.
    #[inline]
    pub(super) fn mark_written(&mut self, memory: &Memory) {
        self.drop_host_copy(memory);
        self.unloaded = false;
        self.unwanted = self.contents == Contents::Freed;
    }

    /// Gives up a block that is unwanted or holds nothing, once no claim is left.
    #[inline]
    pub(super) fn settle(&mut self, owner: Owner, memory: &Memory) {
        if (self.unwanted || self.unloaded) && self.claims.is_empty() {
            if self.unwanted {
                memory.record(|recorder, driver| recorder.freed(owner, driver));
            }
            if let Some(fenced) = self.take_block() {
                memory.give_up(fenced, Some(self.home));
            }
        }
    }

    /// Leaves a dead array's header as a new array's should be, block and all.
    #[inline]
    pub(super) fn reset(&mut self, memory: &Memory) {
        self.drop_host_copy(memory);
        self.usage.collapse();
        self.contents = Contents::Blank;
        (self.unloaded, self.unwanted) = (false, false);
        self.generation += 1;
        if self.watchers.is_some() || self.label.is_some() {
            (self.watchers, self.label) = (None, None);
        }
    }
}

//! What an array's lock protects: where its data is, who holds it, and what work it awaits.
//!
//! This one state arbitrates guard, move, evict and free. A block moves or leaves only under the
//! lock and with no claim on it; a claim is made only under the lock and with a block.

use std::mem;
use std::sync::Arc;

use super::DeviceState;
use super::borrows::{BorrowRecord, Borrows, Holder, Place};
use super::fast_path::FastPathState;
use super::usage::Usage;
use crate::order::StreamId;
use crate::space::{Block, Fenced, Owner};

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

/// In this order, so that what an array's birth and death touch comes first.
#[repr(C)]
pub(crate) struct ArrayState {
    pub(crate) contents: Contents,
    /// The block was left unloaded for an overwrite that has not been committed.
    pub(crate) unloaded: bool,
    /// The block is to go as soon as no claim is left.
    pub(crate) unwanted: bool,
    /// The lane that used it last, whose nursery gets the block.
    pub(crate) home: StreamId,
    /// What the short paths have found out. Any other taker of the lock resets it.
    pub(crate) fast_path: FastPathState,
    /// The length of its block, when it has one.
    pub(crate) capacity: usize,
    pub(crate) block: Option<Block>,
    pub(crate) usage: Usage,
    /// Tells the array from others that have had this header.
    pub(crate) generation: u64,
    pub(crate) host: Option<HostCopy>,
    pub(crate) notes: Option<Box<Notes>>,
    pub(crate) borrows: Borrows,
}

/// What few arrays have.
#[derive(Default)]
pub(crate) struct Notes {
    pub(crate) label: Option<Box<str>>,
    /// Shared with each weak handle, to count them.
    pub(crate) watchers: Arc<()>,
}

impl ArrayState {
    pub(crate) fn new(generation: u64, home: StreamId) -> Self {
        Self {
            capacity: 0,
            block: None,
            host: None,
            contents: Contents::Blank,
            unloaded: false,
            unwanted: false,
            borrows: Borrows::default(),
            home,
            fast_path: FastPathState::UNCHECKED,
            usage: Usage::default(),
            generation,
            notes: None,
        }
    }

    #[inline(always)]
    pub(crate) fn add_borrow(&mut self, record: BorrowRecord) -> Place {
        if self.contents == Contents::Blank {
            self.contents = Contents::Set;
        }
        self.borrows.add(record)
    }

    /// Whether a pin or a graph holds it.
    pub(crate) fn is_pinned(&self) -> bool {
        self.borrows.iter().any(|record| !matches!(record.holder, Holder::Guard(_)))
    }

    /// Whatever comes first on the block inherits its fences.
    #[inline]
    pub(crate) fn set_block(&mut self, Fenced { block, fences }: Fenced) {
        self.capacity = block.len;
        self.block = Some(block);
        self.usage.writes = fences;
    }

    #[inline(always)]
    pub(crate) fn take_block(&mut self) -> Option<Fenced> {
        (self.unloaded, self.unwanted) = (false, false);
        self.usage.collapse();
        let fences = mem::take(&mut self.usage.writes);
        Some(Fenced { block: self.block.take()?, fences })
    }

    pub(crate) fn drop_host_copy(&mut self, memory: &DeviceState) {
        if let Some(HostCopy::Spill(pieces)) = self.host.take() {
            pieces.into_iter().for_each(|piece| memory.spills.give(piece));
        }
    }

    /// Makes the block the only copy, as a write is about to.
    #[inline]
    pub(crate) fn mark_written(&mut self, memory: &DeviceState) {
        self.drop_host_copy(memory);
        self.unloaded = false;
        self.unwanted = self.contents == Contents::Freed;
    }

    /// Gives up a block that is unwanted or holds nothing, once no claim is left.
    #[inline(always)]
    pub(crate) fn settle(&mut self, owner: Owner, memory: &DeviceState) {
        if (self.unwanted || self.unloaded) && self.borrows.is_empty() {
            self.give_up_block(owner, memory);
        }
    }

    #[cold]
    fn give_up_block(&mut self, owner: Owner, memory: &DeviceState) {
        if self.unwanted {
            memory.record(|log, driver| log.freed(owner, driver));
        }
        if let Some(fenced) = self.take_block() {
            memory.give_up(fenced, Some(self.home));
        }
    }

    /// Leaves a dead array's header as a new array's should be, block and all.
    pub(crate) fn reset(&mut self, memory: &DeviceState) {
        self.usage.collapse();
        self.drop_host_copy(memory);
        self.notes = None;
        (self.unloaded, self.unwanted) = (false, false);
        self.renew();
    }

    #[inline(always)]
    pub(crate) fn needs_reset(&self) -> bool {
        self.host.is_some() || self.notes.is_some()
    }

    #[inline(always)]
    pub(crate) fn renew(&mut self) {
        self.contents = Contents::Blank;
        self.generation += 1;
    }
}

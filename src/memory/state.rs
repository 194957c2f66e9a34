//! What an array's lock protects: where its contents are, who has borrowed it, and what work is
//! queued on it.
//!
//! This one state arbitrates between guards, moves, evictions and frees. A block moves or leaves
//! only under the lock and with no borrow; a borrow begins only under the lock and with a block,
//! unless it only locks a range.

use std::mem;
use std::sync::{Arc, Weak};

use super::DeviceState;
use super::borrows::{BorrowRecord, Borrows, RecordIndex};
use super::residency::{Backing, Contents, Residency};
use super::usage::Usage;
use crate::lineage::ValueId;
use crate::order::StreamId;
use crate::space::{ArrayIndex, Block, Fenced};
use crate::sync::Mutex;
use crate::tuning::COPY_OVERHEAD;

/// The fields that allocating and dropping touch come first, to share few cache lines.
#[repr(C)]
pub(crate) struct ArrayState {
    /// The stream that used it last, whose nursery gets the block.
    pub(crate) home: StreamId,
    pub(crate) fast_path: FastPathState,
    /// The next capture will check it for open guards: see `guarded`.
    pub(crate) listed_as_guarded: bool,
    /// The length of its block, whether or not it has one now.
    pub(crate) capacity: usize,
    /// Its contents in the lineage, if a recipe made or read them.
    pub(crate) value: Option<ValueId>,
    /// Its header's.
    pub(super) index: ArrayIndex,
    pub(crate) residency: Residency,
    pub(crate) usage: Usage,
    /// Tells the array from earlier and later ones that have this header.
    pub(crate) generation: u64,
    pub(crate) extras: Option<Box<Extras>>,
    pub(crate) borrows: Borrows,
}

/// What only a few arrays have.
#[derive(Default)]
pub(crate) struct Extras {
    pub(crate) label: Option<Box<str>>,
    /// Each weak handle has a clone, so that they can be counted.
    pub(crate) watchers: Arc<()>,
    /// Where to report that a capture could reuse its block.
    pub(crate) dead_temporaries: Weak<Mutex<Vec<ArrayIndex>>>,
    pub(crate) announcement: Option<Announcement>,
    /// When a shortage evicted it, as [`Reloads`](super::Reloads) counts time, until it comes back.
    pub(crate) evicted_in: Option<u64>,
    /// How often it has come back after that.
    pub(crate) reloads: u64,
    /// How often a recipe has made it again.
    pub(crate) recomputations: u64,
    pub(super) is_retained: bool,
    pub(super) recomputations_using: usize,
    /// The value that its latest write took from it, and [`Usage::stamps`] at that moment.
    pub(super) replaced: Option<(ValueId, u32)>,
    pub(super) is_window: bool,
    /// The ranges of a window that later ones have taken over.
    pub(super) superseded: rangemap::RangeSet<usize>,
    /// What using it in parts has cost since it was last resident, as bytes over the link.
    pub(crate) spent_on_parts: usize,
}

/// What the program has said about an array's coming uses.
#[derive(Clone)]
pub(crate) struct Announcement {
    /// Steps of the program's own schedule, in rising order.
    pub(crate) steps: Arc<[u64]>,
    /// The policy has been learning since it was made, and has seen no use. So the next use is at
    /// the first step.
    pub(crate) is_fresh: bool,
}

/// Caches the fast path's checks, since instruction count dominates there.
///
/// It names the stream, if any, for which the array is *ready*: it is resident and wanted, that
/// stream is its home and already follows all work on it, and its only borrow, if it has one, was
/// made by the fast path. Any other code that takes the array's lock resets it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FastPathState(pub(crate) StreamId);

impl FastPathState {
    /// The first stream is the runtime's own and takes no guards, so its id can mean "none".
    pub(crate) const UNCHECKED: Self = Self(StreamId(0));
}

impl ArrayState {
    pub(super) fn new(
        index: ArrayIndex,
        generation: u64,
        home: StreamId,
        listed_as_guarded: bool,
    ) -> Self {
        Self {
            home,
            fast_path: FastPathState::UNCHECKED,
            listed_as_guarded,
            capacity: 0,
            value: None,
            index,
            residency: Residency::Blank,
            usage: Usage::default(),
            generation,
            extras: None,
            borrows: Borrows::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn block(&self) -> Option<&Block> {
        self.residency.block()
    }

    /// The bytes that loading it would bring back from spills, or for one with windows, at most.
    pub(crate) fn spilled_bytes(&self) -> usize {
        match &self.residency {
            Residency::Elsewhere(Backing::Spill(_) | Backing::Windows(_)) => self.capacity,
            _ => 0,
        }
    }

    /// Whether it is off the device, and loading it only takes queueing copies.
    pub(crate) fn is_quick_to_load(&self) -> bool {
        matches!(&self.residency, Residency::Elsewhere(Backing::Spill(it)) if it.is_all_on_host())
    }

    /// Whether it holds data in the host's memory that the caller gave.
    pub(crate) fn is_host_data(&self) -> bool {
        self.residency.backing().is_some_and(Backing::has_host_data)
    }

    /// Whether it is off the device, and can be read there.
    pub(crate) fn is_stored(&self, memory: &DeviceState) -> bool {
        matches!(self.residency, Residency::Elsewhere(_)) && !self.is_dropped()
            || self.is_usable_in_parts(memory)
    }

    /// Whether it is off the device, and large enough to be used there in parts.
    pub(crate) fn is_usable_in_parts(&self, memory: &DeviceState) -> bool {
        matches!(self.residency, Residency::Elsewhere(_) | Residency::Blank)
            && self.capacity > memory.largest_loaded_whole
            && !self.is_dropped()
            && !self.is_retained()
    }

    /// Counts a use of `len` bytes while it is off the device. Returns whether such uses have now
    /// cost as much as loading it whole, and then starts again.
    pub(crate) fn spend_on_part(&mut self, len: usize) -> bool {
        let (capacity, extras) = (self.capacity, self.extras.get_or_insert_default());
        let is_due = extras.spent_on_parts >= capacity;
        extras.spent_on_parts =
            if is_due { 0 } else { extras.spent_on_parts + len + COPY_OVERHEAD };
        is_due
    }

    /// The host memory that its backing takes.
    pub(crate) fn host_bytes(&self) -> usize {
        self.residency.backing().map_or(0, Backing::host_bytes)
    }

    /// Whether the array has no borrow, and is [ready](FastPathState) for the stream.
    #[inline(always)]
    pub(crate) fn is_idle_and_ready(&mut self, stream: StreamId, for_guard: bool) -> bool {
        use Contents::{Blank, Clean, Dirty};
        if !self.borrows.is_empty() || FastPathState(stream) == FastPathState::UNCHECKED {
            return false;
        }
        if self.fast_path != FastPathState(stream) {
            let wanted = matches!(self.residency, Residency::Device(_, Blank | Dirty | Clean(_)));
            if !(wanted && !self.is_retained() && self.usage.is_ordered_for(stream))
                || for_guard && !self.listed_as_guarded
            {
                return false;
            }
            (self.fast_path, self.home) = (FastPathState(stream), stream);
        }
        true
    }

    /// Even a reader may look at a blank array, so its contents must be preserved from then on.
    pub(crate) fn add_borrow(&mut self, record: BorrowRecord) -> RecordIndex {
        if let Residency::Device(_, contents @ Contents::Blank) = &mut self.residency {
            *contents = Contents::Dirty;
        }
        self.borrows.add(record)
    }

    /// Whether evicting it would take a copy.
    pub(crate) fn is_dirty(&self) -> bool {
        matches!(self.residency, Residency::Device(_, Contents::Dirty))
    }

    pub(crate) fn announcement(&self) -> Option<&Announcement> {
        self.extras.as_ref()?.announcement.as_ref()
    }

    /// Whether `unsafe_free` or `discard` has given up its contents, as far as the program can tell.
    pub(crate) fn is_freed(&self) -> bool {
        self.residency.is_freed() || self.is_retained()
    }

    /// Whether a pin or a graph holds it.
    pub(crate) fn is_pinned(&self) -> bool {
        self.borrows.has_pin_or_graph()
    }

    /// Takes a block without filling it. The first work on the array will follow the block's
    /// fences.
    #[inline(always)]
    pub(crate) fn set_block(&mut self, Fenced { block, fences }: Fenced) {
        self.capacity = block.len;
        self.residency.set_block(block);
        self.usage.writes = fences;
    }

    #[inline(always)]
    pub(crate) fn take_block(&mut self) -> Option<Fenced> {
        let block = self.residency.take_block()?;
        self.usage.collapse();
        Some(Fenced { block, fences: mem::take(&mut self.usage.writes) })
    }

    /// Carries out `unsafe_free` or, without `keep_original`, `discard`.
    pub(crate) fn free(&mut self, keep_original: bool, owner: ArrayIndex, memory: &DeviceState) {
        // A recomputation on the host leaves data that the program never gave.
        let keep_original = keep_original
            && self.residency.backing().is_some_and(Backing::is_original)
            && self.extras.as_ref().is_none_or(|it| it.recomputations == 0 && !it.is_retained);
        if !keep_original && self.retain_if_needed(owner, memory) {
            return;
        }
        self.residency.free(keep_original, memory);
        if self.block().is_none() {
            memory.with_log(|log, driver| log.freed(owner, driver));
        }
        self.release_unneeded_block(owner, memory);
    }

    /// Gives up a block that only borrows were keeping, if none is left.
    pub(crate) fn release_unneeded_block(&mut self, owner: ArrayIndex, memory: &DeviceState) {
        match &self.residency {
            freed if !self.borrows.is_empty() && freed.is_freed() => {
                return self.offer_to_capture(owner);
            }
            _ if !self.borrows.is_empty() => return,
            Residency::Device(_, Contents::Unloaded(_)) => {}
            Residency::Device(_, Contents::Unwanted(_) | Contents::Freed) => {
                memory.with_log(|log, driver| log.freed(owner, driver));
            }
            _ => return,
        }
        if let Some(fenced) = self.take_block() {
            memory.give_up(fenced, Some(self.home));
        }
    }

    /// Tells the capture that holds it, if there is one, that the program is done with the array.
    pub(crate) fn offer_to_capture(&self, owner: ArrayIndex) {
        if let Some(dead) = self.extras.as_ref().and_then(|it| it.dead_temporaries.upgrade()) {
            dead.lock().push(owner);
        }
    }

    /// Makes a dead array's state that of a new array, which keeps the block.
    pub(super) fn reset(&mut self, memory: &DeviceState) {
        self.usage.collapse();
        self.residency.forget(Contents::Blank, Residency::Blank, memory);
        self.extras = None;
        self.generation += 1;
    }
}

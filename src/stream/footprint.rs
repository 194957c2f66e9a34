//! What a capture has used, and the reuse of its dead temporaries.
//!
//! A graph holds every block that its work touches, but two arrays can share one if the first is
//! dead before the second is used. That is invisible only if neither needs what the block held
//! before a launch. So both must be *temporaries*: arrays whose first use in the capture overwrites
//! all of them.
//!
//! The block of a dead temporary becomes a *spare*. Spares merge with their neighbours, and each is
//! held by a nameless array in the footprint, so that the graph keeps it and orders its launches on
//! it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::borrow::{Borrow, BorrowRequest, Purpose};
use super::state::StreamState;
use crate::backend::Address;
use crate::error::{Error, Result};
use crate::memory::{Access, ArrayHeader, ArrayState, Contents, Pool, Residency};
use crate::space::{ArrayIndex, Block, Fenced, SpanId};
use crate::sync::{Mutex, Rank};
use crate::thread;

/// One range of an array, which covers all the capture's guards on it.
pub(super) struct FootprintEntry {
    pub(super) borrow: Borrow,
    pub(super) range: Range<usize>,
    pub(super) access: Access,
    is_temporary: bool,
}

pub(crate) struct Footprint {
    entries: BTreeMap<ArrayIndex, FootprintEntry>,
    spares: BTreeMap<Address, Spare>,
    spares_by_len: BTreeSet<(usize, Address)>,
    /// Temporaries report here once they have been dropped or freed.
    dead: Arc<Mutex<Vec<ArrayIndex>>>,
    /// Why the graph lacks a write that an entry stands for.
    pub(super) failure: Option<Error>,
}

#[derive(Clone, Copy)]
struct Spare {
    holder: ArrayIndex,
    span: SpanId,
}

impl Default for Footprint {
    fn default() -> Self {
        let (entries, spares, spares_by_len) = Default::default();
        Self {
            entries,
            spares,
            spares_by_len,
            dead: Arc::new(Mutex::with_default(Rank::DeadTemporaries)),
            failure: None,
        }
    }
}

impl StreamState {
    fn is_captured_here(&self) -> bool {
        self.capturer.load(Relaxed) == thread::id()
    }

    /// Runs `open`, which opens these borrows. If this thread is capturing, new temporaries are
    /// given spares beforehand, and the borrows join the footprint afterwards.
    pub(super) fn with_capture<R>(
        &self,
        wants: &[BorrowRequest],
        open: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        if !self.is_captured_here() {
            return open();
        }
        let (mut pool, mut footprint) = (self.memory.pool(), self.footprint.lock());
        footprint.take_in_dead(&mut pool, self);
        let given: Vec<_> =
            wants.iter().filter(|want| footprint.give_spare(want, &mut pool, self)).collect();
        drop((footprint, pool));
        let opened = open();
        if opened.is_ok() {
            self.add_to_footprint(wants);
        } else {
            // The arrays that got spares were not overwritten after all, so the graph would spoil
            // what they come to hold. Each gives its spare back, unless another stream has used it
            // since.
            let (mut pool, mut footprint) = (self.memory.pool(), self.footprint.lock());
            for want in given {
                footprint.make_spare(want.header.index, &mut pool, self, |_, state| {
                    state.home == self.id()
                });
            }
        }
        opened
    }

    /// Adds open borrows to the footprint, if this thread is capturing.
    pub(super) fn add_to_footprint(&self, wants: &[BorrowRequest]) {
        if self.is_captured_here() {
            let mut footprint = self.footprint.lock();
            for want in wants.iter().filter(|want| !want.range.is_empty()) {
                footprint.add(want, &mut want.header.lock(), self);
            }
        }
    }

    /// Fails this thread's capture, if any, after a write could not be queued under its guard. A
    /// launch would count the array as written, and a temporary may have another's contents.
    pub(crate) fn fail_capture(&self, error: &Error) {
        if self.is_captured_here() && !self.memory.driver().forked() {
            self.footprint.lock().failure.get_or_insert_with(|| error.clone());
        }
    }

    /// Whether this thread is capturing, and has a spare of at least `len`.
    pub(crate) fn has_spare_temporary(&self, len: usize) -> bool {
        self.is_captured_here() && {
            let (mut pool, mut footprint) = (self.memory.pool(), self.footprint.lock());
            footprint.take_in_dead(&mut pool, self);
            footprint.best_spare(len).is_some()
        }
    }
}

impl Footprint {
    pub(super) fn into_entries(self) -> Vec<FootprintEntry> {
        self.entries.into_values().collect()
    }

    /// The array is resident, and `state` is its own.
    fn add(&mut self, want: &BorrowRequest, state: &mut ArrayState, stream: &StreamState) {
        let entry = self.entries.entry(want.header.index).or_insert_with(|| {
            let is_temporary = want.access == Access::Overwrite;
            if is_temporary {
                state.extras.get_or_insert_default().dead_temporaries = Arc::downgrade(&self.dead);
            }
            let borrow = Borrow::for_graph(state, want, stream.reference);
            FootprintEntry { borrow, range: want.range.clone(), access: Access::Read, is_temporary }
        });
        entry.range = entry.range.start.min(want.range.start)..entry.range.end.max(want.range.end);
        if want.access != Access::Read {
            entry.access = Access::Write;
        }
    }

    fn best_spare(&self, len: usize) -> Option<Address> {
        self.spares_by_len.range((len, 0)..).next().map(|&(_, address)| address)
    }

    /// Gives a spare to an array that was never used and is about to be overwritten, in place of
    /// any block that it has. Returns whether it did.
    fn give_spare(&mut self, want: &BorrowRequest, pool: &mut Pool, stream: &StreamState) -> bool {
        let is_unused = |state: &ArrayState| {
            matches!(state.residency, Residency::Blank | Residency::Device(_, Contents::Blank))
        };
        if want.access != Access::Overwrite || want.range.is_empty() {
            return false;
        }
        let len =
            Some(want.header.lock()).filter(|state| is_unused(state)).map(|state| state.capacity);
        let Some((len, address)) = len.and_then(|len| Some((len, self.best_spare(len)?))) else {
            return false;
        };
        let Some(mut spare) = self.take_spare(address) else { return false };
        let mut state = want.header.lock();
        // Another thread may have used it since the first check.
        let (given, left_over) = if is_unused(&state) {
            let rest = pool.pages.space.split_block(&mut spare, len);
            state
                .take_block()
                .into_iter()
                .for_each(|own| stream.memory.give_up(own, Some(stream.id())));
            pool.set_owner(&spare.block, want.header.index);
            state.set_block(spare);
            state.home = stream.id();
            self.add(want, &mut state, stream);
            (true, rest)
        } else {
            (false, Some(spare))
        };
        drop(state);
        left_over.into_iter().for_each(|spare| self.add_spare(spare, pool, stream));
        given
    }

    fn take_in_dead(&mut self, pool: &mut Pool, stream: &StreamState) {
        let dead = mem::take(&mut *self.dead.lock());
        for index in dead {
            self.make_spare(index, pool, stream, |header, state| {
                header.handles() == 0 || state.residency.is_freed()
            });
        }
    }

    /// Makes a spare of a temporary's block, if only this capture holds it and it is `unneeded`.
    fn make_spare(
        &mut self,
        index: ArrayIndex,
        pool: &mut Pool,
        stream: &StreamState,
        unneeded: impl FnOnce(&ArrayHeader, &ArrayState) -> bool,
    ) {
        let Some(entry) = self.entries.get(&index).filter(|entry| entry.is_temporary) else {
            return;
        };
        let header = &entry.borrow.header;
        let mut state = header.lock();
        if state.borrows.count() > 1 || !unneeded(header, &state) {
            return;
        }
        if state.residency.is_freed() {
            stream.memory.with_log(|log, driver| log.freed(index, driver));
        }
        let block = state.take_block();
        drop(state);
        self.entries.remove(&index);
        block.into_iter().for_each(|block| self.add_spare(block, pool, stream));
    }

    fn add_spare(&mut self, mut fenced: Fenced, pool: &mut Pool, stream: &StreamState) {
        let (space, Block { span, address, len }) = (&mut pool.pages.space, &fenced.block);
        let (span, address, end) = (*span, *address, address + len);
        if self.spares.get(&end).is_some_and(|next| space.are_neighbours(span, next.span))
            && let Some(next) = self.take_spare(end)
        {
            space.join_blocks(&mut fenced, next);
        }
        if let Some((&start, previous)) = self.spares.range(..address).next_back()
            && space.are_neighbours(previous.span, span)
            && let Some(mut previous) = self.take_spare(start)
        {
            space.join_blocks(&mut previous, fenced);
            fenced = previous;
        }
        let (header, Block { span, address, len }) =
            (ArrayHeader::new(&stream.memory), fenced.block);
        let block = Block { span, address, len };
        pool.set_owner(&block, header.index);
        self.spares.insert(address, Spare { holder: header.index, span });
        self.spares_by_len.insert((len, address));
        let mut state = header.lock();
        state.set_block(Fenced { block, fences: fenced.fences });
        state.home = stream.id();
        state.extras.get_or_insert_default().label = Some("temporaries of a graph".into());
        let want = BorrowRequest::new(&header, 0..len, Access::Write, Purpose::Launch);
        self.add(&want, &mut state, stream);
        drop(state);
        // This becomes the strong reference that a live array's handles and borrows share.
        mem::forget(header);
    }

    fn take_spare(&mut self, address: Address) -> Option<Fenced> {
        let entry = self.entries.remove(&self.spares.remove(&address)?.holder)?;
        let fenced = entry.borrow.header.lock().take_block()?;
        self.spares_by_len.remove(&(fenced.block.len, address));
        Some(fenced)
    }
}

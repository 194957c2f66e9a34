//! Borrows an array's block for a guard, a pin or a graph, and orders the work around the borrow.
//!
//! Opening a borrow makes the array resident and makes the stream wait for earlier work on it.
//! Getting a block may run a collection, so that is done without the array's lock, and everything
//! is checked again afterwards. A write loses nothing until it is committed, so a call that takes
//! several borrows can still back out. Ending a borrow stamps the array with the stream's work.

use std::ops::Range;
use std::sync::Arc;

use super::load::UnusedBlock;
use super::state::{StreamState, StreamUse, ThreadStream};
use super::{Stream, fast_path};
use crate::backend::Address;
use crate::error::{Error, Result};
use crate::log;
use crate::memory::{
    Access, ArrayHeader, ArrayState, BorrowRecord, Detour, Effort, Group, HeaderRef, Holder,
    RecordIndex, Request, WaitState,
};
use crate::order::StreamRef;
use crate::space::Fenced;
use crate::thread;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Guard,
    /// A guard for one of the runtime's own copies.
    Copy,
    /// The same, for one band of a copy that does not fit at once. The copy has locked its whole
    /// range, so this skips the check for conflicts, which would find that lock.
    Band,
    Pin,
    /// A further stream of a pin, which the pin's holder orders itself.
    PinWithoutWaiting,
    /// A guard for a graph's launch, which goes ahead even if the array has been freed since.
    Launch,
    /// A guard for a step of a recomputation, which may read an array that is retained.
    Recompute,
}

pub(crate) struct BorrowRequest<'a> {
    pub(crate) header: &'a Arc<ArrayHeader>,
    /// In bytes.
    pub(crate) range: Range<usize>,
    pub(crate) access: Access,
    /// For a view that is not all of its array, what was asked for. Overwriting it only writes the
    /// array, but may overwrite a window.
    pub(crate) view_access: Option<Access>,
    pub(crate) purpose: Purpose,
}

impl<'a> BorrowRequest<'a> {
    pub(crate) fn new(
        header: &'a Arc<ArrayHeader>,
        range: Range<usize>,
        access: Access,
        purpose: Purpose,
    ) -> Self {
        Self { header, range, access, view_access: None, purpose }
    }

    /// The same request for a part of its range.
    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        let asked = self.view_access.unwrap_or(self.access);
        let access = if asked == Access::Read { asked } else { Access::Write };
        Self { range, access, view_access: Some(asked), ..*self }
    }

    pub(super) fn is_pin(&self) -> bool {
        matches!(self.purpose, Purpose::Pin | Purpose::PinWithoutWaiting)
    }

    fn holder(&self) -> Holder {
        match self.purpose {
            Purpose::Pin | Purpose::PinWithoutWaiting => Holder::Pin,
            Purpose::Copy | Purpose::Band | Purpose::Recompute => Holder::Internal(thread::id()),
            Purpose::Guard | Purpose::Launch => Holder::Guard(thread::id()),
        }
    }

    pub(super) fn finds_freed(&self, state: &ArrayState) -> bool {
        match self.purpose {
            Purpose::Guard | Purpose::Copy | Purpose::Band | Purpose::Pin => state.is_freed(),
            Purpose::Recompute => state.residency.is_freed(),
            Purpose::PinWithoutWaiting | Purpose::Launch => false,
        }
    }

    /// Whether an array that is off the device must be brought back for this. A graph may never run,
    /// so its overwrite must not lose the contents.
    pub(super) fn needs_contents(&self, state: &mut ArrayState, capturing: bool) -> bool {
        self.access != Access::Overwrite
            || capturing
            || !state.may_skip_loading(&self.header.memory)
    }

    fn clashing(&self, state: &ArrayState) -> impl Iterator<Item = Group> {
        state.borrows.clashing(self.range.clone(), self.access != Access::Read)
    }
}

/// Keeps a block in place until it drops. Its stream must stay open until then, unless it belongs
/// to a graph.
pub(crate) struct Borrow {
    pub(crate) header: HeaderRef,
    /// The address of the range's start, or zero for an empty range.
    pub(crate) address: Address,
    /// `NOWHERE` if it keeps no block in place, as for an empty range. It then has no record, and so
    /// holds a strong reference of its own.
    place: RecordIndex,
    commit: Commit,
}

/// It is a whole word, since a guard with no padding takes fewer instructions to move.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum Commit {
    Done,
    Due,
}

impl Borrow {
    /// Opens a guard's borrow, if that needs nothing but a record.
    #[inline(always)]
    pub(crate) fn try_fast(want: &BorrowRequest, stream: &StreamState) -> Option<Self> {
        let address = fast_path::begin_borrow(
            want.header,
            want.range.clone(),
            want.access != Access::Read,
            stream,
        )?
        .get();
        // SAFETY: the record has been added, and only this borrow's drop removes it.
        let header = unsafe { HeaderRef::of(want.header) };
        Some(Self { header, address, place: RecordIndex::FIRST, commit: Commit::Done })
    }

    /// If the array has no block, it takes `granted`, or else asks for one with that `effort`.
    pub(super) fn open(
        want: &BorrowRequest,
        stream: &Arc<StreamState>,
        wait: &mut WaitState,
        effort: Effort,
        granted: Option<Fenced>,
    ) -> Result<Self> {
        let (header, memory) = (want.header, &*stream.memory);
        let mut granted = UnusedBlock { memory, block: granted };
        loop {
            let mut state = header.lock_settled();
            if want.finds_freed(&state) {
                return Err(Error::Freed);
            }
            if want.range.is_empty() {
                return Ok(Self::unrecorded(header, 0));
            }
            memory.guarded.list(&mut state, header.index);
            // This is read under the lock, so that a capture that is starting either sees this
            // borrow or is seen here.
            let capturing = stream.is_capturing()?;
            let loading = state.block().is_none();
            // Loading the array would miss what is being written through its windows.
            if conflicts(&state, want) || loading && state.borrows.may_write() {
                return Err(Error::conflict(header.describe(&state)));
            }
            let mut _upload = None;
            if loading {
                let needs_contents = want.needs_contents(&mut state, capturing);
                if needs_contents && state.is_dropped() {
                    return Err(Error::dropped());
                }
                if !capturing && granted.block.is_some() {
                    // Loading releases the lock, so this keeps a capture from beginning until the
                    // borrow is recorded.
                    _upload = Some(StreamUse::begin(ThreadStream::Borrowed(stream))?);
                }
                let Some(fenced) = granted.block.take() else {
                    let (len, returning) = (state.capacity, state.spilled_bytes());
                    drop(state);
                    let request = Request::new(len, header.index, stream, wait);
                    let request = &mut Request { for_guard: true, effort, returning, ..request };
                    granted.block = Some(stream.obtain(request)?);
                    continue;
                };
                if !needs_contents {
                    state.set_block(fenced);
                } else {
                    state = header.load(state, fenced, (!capturing).then_some(stream.reference))?;
                    // A capture that began on another stream meanwhile may have taken it off the
                    // list.
                    memory.guarded.list(&mut state, header.index);
                }
            }
            if want.access != Access::Read
                && state.value.is_some()
                && !state.residency.is_unloaded()
            {
                header.prepare_to_write(&mut state)?;
            }
            // A capture cannot wait for outside work: its graph does, at each launch.
            let waits = !capturing && want.purpose != Purpose::PinWithoutWaiting;
            let ordered = if waits { order_after(&state, want, stream) } else { Ok(()) };
            ordered.inspect_err(|_| state.release_unneeded_block(header.index, memory))?;
            let borrow = Self::new(&mut state, want, want.holder(), stream.reference, waits);
            drop(state);
            if loading {
                memory.sample();
            }
            return Ok(borrow);
        }
    }

    pub(super) fn unrecorded(header: &Arc<ArrayHeader>, address: Address) -> Self {
        let header = HeaderRef::owning(Arc::clone(header));
        Self { header, address, place: RecordIndex::NOWHERE, commit: Commit::Done }
    }

    /// A record that needs no block, and orders no work.
    pub(super) fn range_lock(want: &BorrowRequest, state: &mut ArrayState) -> Result<Self> {
        if want.finds_freed(state) {
            return Err(Error::Freed);
        }
        if want.purpose != Purpose::Band && conflicts(state, want) {
            return Err(Error::conflict(want.header.describe(state)));
        }
        if state.is_usable_in_parts(&want.header.memory) && state.residency.backing().is_none() {
            // What a reader sees of a blank array must stay the same.
            state.split();
        }
        let mut borrow = Self::new(state, want, want.holder(), StreamRef::NONE, false);
        borrow.commit = Commit::Done;
        Ok(borrow)
    }

    /// A graph's borrow of a resident array.
    pub(super) fn for_graph(
        state: &mut ArrayState,
        want: &BorrowRequest,
        stream: StreamRef,
    ) -> Self {
        Self::new(state, want, Holder::Graph, stream, false)
    }

    /// A pin's borrow, which the caller commits.
    pub(crate) fn for_pin(want: &BorrowRequest, on: &Stream) -> Result<Self> {
        thread::note_use();
        let (wants, stream) = (std::slice::from_ref(want), &*on.state(&want.header.memory)?);
        let open = || Self::open(want, stream, &mut on.wait_state(), Effort::Full, None);
        let borrow = if want.purpose == Purpose::Pin {
            on.with_waiting(wants, || {
                stream.with_uses_noted(wants, || on.with_recomputed(wants, open))
            })
        } else {
            open()
        }?;
        stream.add_to_footprint(wants);
        Ok(borrow)
    }

    /// The array is alive: the caller has a handle or another borrow.
    fn new(
        state: &mut ArrayState,
        want: &BorrowRequest,
        holder: Holder,
        stream: StreamRef,
        ordered: bool,
    ) -> Self {
        let (writes, range) = (want.access != Access::Read, want.range.clone());
        let address = state.block().map_or(0, |block| block.address + range.start);
        let ordered_at = ordered.then_some(state.usage.stamps);
        let place = state.add_borrow(BorrowRecord { range, writes, holder, stream, ordered_at });
        // SAFETY: the record has been added, and only this borrow's drop removes it.
        let header = unsafe { HeaderRef::of(want.header) };
        let commit =
            if writes && state.residency.backing().is_some() { Commit::Due } else { Commit::Done };
        Self { header, address, place, commit }
    }

    /// Releases the array's backing, if this borrow writes. The caller does so while the borrow is
    /// still open, so nobody can see a backing that differs from the block.
    #[inline]
    pub(crate) fn commit(&mut self) {
        if std::mem::replace(&mut self.commit, Commit::Done) == Commit::Due {
            self.drop_backing();
        }
    }

    #[cold]
    fn drop_backing(&self) {
        let (header, mut state) = (&self.header, self.header.lock());
        state.residency.drop_backing(&header.memory);
        // An overwrite that loaded nothing has kept the value so far, and nothing needs that.
        state.try_lose_value(header.index, &header.memory);
    }
}

impl Drop for Borrow {
    #[inline]
    fn drop(&mut self) {
        if self.place == RecordIndex::NOWHERE || !fast_path::end_borrow(&self.header) {
            self.end();
        }
    }
}

impl Borrow {
    /// The general path of `drop`.
    #[cold]
    fn end(&mut self) {
        let header = &**self.header;
        let memory = &*header.memory;
        if self.place == RecordIndex::NOWHERE {
            // SAFETY: the strong reference is this borrow's own, and the borrow is being dropped.
            return drop(unsafe { self.header.take_strong() });
        }
        if memory.driver().forked() {
            return;
        }
        header.touch();
        let mut state = header.lock();
        // The array may die below, or once its lock is released.
        let waiting = memory.has_waiters().then(|| Arc::clone(&header.memory));
        let Some(BorrowRecord { writes, holder, stream, ordered_at, .. }) =
            state.borrows.remove(self.place)
        else {
            return;
        };
        if let Some(memory) = waiting.filter(|_| holder.is_guard()) {
            log::emit(move || memory.wake_waiters());
        }
        let has_work = stream != StreamRef::NONE;
        if holder.is_guard()
            && has_work
            && memory.detours().has(Detour::Logging)
            && !thread::is_recomputing()
        {
            memory.with_log(|log, _| log.unguarded(stream.id, &memory.order));
        }
        // A graph's launches take guards of their own.
        if holder != Holder::Graph && has_work {
            let stamp = stream.stamp(&memory.order);
            let saw_all = ordered_at == Some(state.usage.stamps);
            match (writes, saw_all) {
                (true, true) => state.usage.supersede(stamp),
                (true, false) => state.usage.write(stamp),
                (false, _) => state.usage.read(stamp, saw_all),
            }
            state.home = stamp.stream();
        }
        if header.handles() == 0 && !state.borrows.is_empty() {
            return state.offer_to_capture(header.index);
        }
        if header.handles() > 0 {
            return state.release_unneeded_block(header.index, memory);
        }
        // SAFETY: this was the last borrow, there is no handle, and the borrow is being dropped.
        unsafe { self.header.recycle(state) };
    }
}

fn conflicts(state: &ArrayState, want: &BorrowRequest) -> bool {
    match want.purpose {
        Purpose::PinWithoutWaiting => state.residency.is_unloaded(),
        // The pin's holder cannot order its work against the runtime's own on another thread.
        Purpose::Pin => {
            state.residency.is_unloaded()
                || want.clashing(state).any(|group| group.holder.is_foreign_work())
        }
        _ => want.clashing(state).any(|group| group.holder.is_guard()),
    }
}

/// Puts the stream behind the work that this access must follow.
#[inline]
fn order_after(state: &ArrayState, want: &BorrowRequest, stream: &StreamState) -> Result<()> {
    let order = &stream.memory.order;
    order.wait_all(stream.id(), &state.usage.writes)?;
    if want.access != Access::Read {
        order.wait_all(stream.id(), &state.usage.reads)?;
    }
    // Pins may overlap guards and each other. An open borrow has not stamped the array yet, so the
    // stream waits for everything that the borrow's stream has queued.
    let mut others = want.clashing(state).filter(|group| group.stream != StreamRef::NONE);
    others.try_for_each(|group| order.wait(stream.id(), order.stamp(group.stream.id)))
}

//! Chooses between loading an array whole and guarding its views through windows.
//!
//! A call's views of an array that is not resident get windows if they cover at most half of it, or
//! if it could not be loaded. Guards on windows are slower, so once they have cost as much as loading
//! the array would, it is loaded whole, provided that this evicts nothing. If the call does not fit
//! one way, it tries the other.

use std::mem::replace;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::borrow::{Borrow, BorrowRequest, Purpose};
use super::state::StreamState;
use crate::error::{Error, Result};
use crate::memory::{Access, ArrayHeader, ArrayState, RangeLocks, Request, WaitState, Window};
use crate::space::ALIGNMENT;
use crate::thread::ThreadHold;
use crate::tuning::TRIES_WITHOUT_WAITING;

/// Keeps conflicting guards off a range of an array, without making it resident.
pub(crate) struct RangeLock {
    borrow: Borrow,
    _hold: ThreadHold,
}

impl RangeLock {
    /// The range is not empty.
    pub(crate) fn new(want: &BorrowRequest) -> Result<Self> {
        Self::under_lock(want, &mut want.header.lock_settled())
    }

    /// A lock for a write through windows. `None` if the array must be guarded whole.
    pub(crate) fn for_windows(want: &BorrowRequest) -> Result<Option<Self>> {
        let state = &mut *want.header.lock_settled();
        if !can_split(want.header, state, true) {
            return Ok(None);
        }
        // A plain spill could be prefetched under the lock.
        state.split();
        Self::under_lock(want, state).map(Some)
    }

    fn under_lock(want: &BorrowRequest, state: &mut ArrayState) -> Result<Self> {
        let borrow = Borrow::range_lock(want, state)?;
        Ok(Self { borrow, _hold: ThreadHold::new() })
    }

    /// Sets a range that was locked [for windows](Self::for_windows) to zeros.
    pub(crate) fn fill_zero(&self, range: Range<usize>) {
        let (header, mut state) = (&self.borrow.header, self.borrow.header.lock());
        state.note_write(range, None, &header.memory);
    }
}

/// What a guard on a window holds, besides its borrow of that window.
pub(super) struct WindowUse {
    window: Arc<Window>,
    lock: RangeLock,
    /// Its range of the array, if it writes.
    written: Option<Range<usize>>,
    is_new_replica: bool,
}

impl WindowUse {
    pub(super) fn commit(&mut self) {
        if let Some(range) = self.written.take() {
            let header = &self.lock.borrow.header;
            header.lock().note_write(range, Some(&self.window), &header.memory);
        }
    }
}

/// One for each request, or none at all if no request has a window.
pub(super) type WindowUses = Vec<Option<WindowUse>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Plan {
    Cheapest,
    /// Each of the least size.
    AllWindows,
    NoWindows,
}

impl StreamState {
    /// Runs `open` on these requests, with those that get windows replaced.
    #[inline]
    pub(super) fn with_windows<R>(
        &self,
        wants: &[BorrowRequest],
        wait: &mut WaitState,
        mut open: impl FnMut(&[BorrowRequest], &mut WaitState) -> Result<R>,
    ) -> Result<(R, WindowUses)> {
        let has_views = wants.iter().any(|want| want.view_access.is_some());
        let (opened, had_windows) = match has_views && self.may_use_windows(wants) {
            true => self.open_by_plan(wants, Plan::Cheapest, wait, &mut open),
            false => (open(wants, wait).map(|opened| (opened, Vec::new())), false),
        };
        match opened {
            Err(error @ Error::OutOfMemory(_)) if self.may_use_windows(wants) => {
                self.try_other_plans(wants, had_windows, error, wait, &mut open)
            }
            opened => opened,
        }
    }

    /// A pin, a graph or a step needs the array in one piece, and windows need eviction.
    fn may_use_windows(&self, wants: &[BorrowRequest]) -> bool {
        wants.iter().all(|it| matches!(it.purpose, Purpose::Guard | Purpose::Copy | Purpose::Band))
            && self.is_free_of_captures()
            && self.allocator.may_evict()
    }

    #[cold]
    fn try_other_plans<R>(
        &self,
        wants: &[BorrowRequest],
        had_windows: bool,
        error: Error,
        wait: &mut WaitState,
        open: &mut impl FnMut(&[BorrowRequest], &mut WaitState) -> Result<R>,
    ) -> Result<(R, WindowUses)> {
        let mut has_parts = false;
        for group in by_array(wants) {
            let header = wants[group[0]].header;
            let (capacity, is_resident) =
                header.with_state_unchanged(|it| (it.capacity, it.block().is_some()));
            if capacity > self.memory.largest_loaded_whole
                && is_partial(covered(wants, &group), capacity)
            {
                // Even a resident array may take the room that the call needs.
                has_parts |= !is_resident || self.memory.evict(header).unwrap_or(false);
            }
        }
        let plans = [(Plan::AllWindows, has_parts), (Plan::NoWindows, had_windows)];
        for (plan, _) in plans.into_iter().filter(|&(_, may_differ)| may_differ) {
            match self.open_by_plan(wants, plan, wait, open).0 {
                Err(Error::OutOfMemory(_)) => {}
                opened => return opened,
            }
        }
        Err(error)
    }

    /// Also returns whether the plan had any windows.
    ///
    /// A call that must wait for memory unlocks its ranges, waits until it could have the block that it
    /// lacked, and starts again. Only if that keeps failing does it wait with them locked.
    fn open_by_plan<R>(
        &self,
        wants: &[BorrowRequest],
        plan: Plan,
        wait: &mut WaitState,
        open: &mut impl FnMut(&[BorrowRequest], &mut WaitState) -> Result<R>,
    ) -> (Result<(R, WindowUses)>, bool) {
        for _ in 0..TRIES_WITHOUT_WAITING {
            let opened = self.open_once(wants, plan, RangeLocks::Held, wait, open);
            let locks = replace(&mut wait.range_locks, RangeLocks::None);
            let (RangeLocks::InTheWay { len, returning }, Err(Error::OutOfMemory(_))) =
                (locks, &opened.0)
            else {
                return opened;
            };
            let request = Request::new(len, wants[0].header.index, self, wait);
            match self.allocator.obtain(&mut Request { for_guard: true, returning, ..request }) {
                Ok(block) => self.memory.give_up(block, None),
                Err(_) => break,
            }
        }
        self.open_once(wants, plan, RangeLocks::None, wait, open)
    }

    /// `locks` is what the wait state is told, if there are windows.
    fn open_once<R>(
        &self,
        wants: &[BorrowRequest],
        plan: Plan,
        locks: RangeLocks,
        wait: &mut WaitState,
        open: &mut impl FnMut(&[BorrowRequest], &mut WaitState) -> Result<R>,
    ) -> (Result<(R, WindowUses)>, bool) {
        let mut uses = WindowUses::new();
        for group in by_array(wants) {
            if let Err(error) = self.give_windows(wants, &group, plan, &mut uses) {
                return (Err(error), false);
            }
        }
        if uses.is_empty() {
            return (open(wants, wait).map(|opened| (opened, uses)), false);
        }
        let replaced = wants.iter().zip(&uses).map(|(want, used)| match used {
            None => BorrowRequest { range: want.range.clone(), ..*want },
            Some(WindowUse { window, .. }) => {
                // Only a new window has nothing that an overwrite of the view must keep.
                let access = match want.view_access.unwrap_or(want.access) {
                    Access::Overwrite if window.is_unwritten() => Access::Overwrite,
                    Access::Overwrite => Access::Write,
                    other => other,
                };
                BorrowRequest::new(
                    &window.header,
                    window.place_of(&want.range),
                    access,
                    want.purpose,
                )
            }
        });
        wait.range_locks = locks;
        let opened = open(&replaced.collect::<SmallVec<[_; 4]>>(), wait);
        for used in uses.iter().flatten().filter(|it| it.is_new_replica && opened.is_ok()) {
            used.lock.borrow.header.lock().keep_replica(&used.window);
        }
        (opened.map(|opened| (opened, uses)), true)
    }

    /// Gives windows to one array's requests, if the plan says so.
    fn give_windows(
        &self,
        wants: &[BorrowRequest],
        group: &[usize],
        plan: Plan,
        uses: &mut WindowUses,
    ) -> Result<()> {
        let (header, covered) = (wants[group[0]].header, covered(wants, group));
        let requests = || group.iter().map(|&position| &wants[position]);
        let mut state = header.lock_settled();
        let capacity = state.capacity;
        if !state.is_usable_in_parts(&header.memory)
            || !is_partial(covered, capacity) && !state.borrows.may_write()
        {
            return Ok(());
        }
        let overwrites = requests().all(|want| want.view_access == Some(Access::Overwrite));
        let mut is_cheaper = match plan {
            Plan::Cheapest => 2 * covered <= capacity || overwrites,
            plan => plan == Plan::AllWindows,
        };
        let writes = requests().any(|want| want.access != Access::Read);
        // A write guard on a window keeps pins and captures off the rest of the array. A program
        // that has never evicted is spared that. Host data is all that it can have off the device,
        // apart from files and arrays over the budget.
        let is_in_a_program_that_fits = writes
            && wants[group[0]].purpose == Purpose::Guard
            && state.is_host_data()
            && self.memory.traffic.evicted.load(Relaxed) == 0;
        if is_cheaper
            && plan == Plan::Cheapest
            && (state.spend_on_part(covered) || is_in_a_program_that_fits)
        {
            drop(state);
            is_cheaper = !self.memory.has_room_for(capacity)?;
            state = header.lock_settled();
        }
        let must = capacity > self.memory.budget() || state.borrows.may_write();
        if !(is_cheaper || must) || !can_split(header, &mut state, writes) {
            return Ok(());
        }
        // Ending a lock takes the array's, so all must outlive this guard of it.
        let mut locks = SmallVec::<[_; 4]>::new();
        let locked = requests().try_for_each(|want| {
            RangeLock::under_lock(want, &mut state).map(|lock| locks.push(lock))
        });
        if let Err(error) = locked {
            drop(state);
            return Err(error);
        }
        uses.resize_with(wants.len(), || None);
        let mut locks = locks.into_iter();
        for (range, members) in overlapping_runs(wants, group) {
            let first = &wants[members[0]];
            let access = first.view_access.unwrap_or(first.access);
            let (window, is_new) =
                state.window_for(header, &range, access, plan == Plan::AllWindows);
            for (&position, lock) in members.iter().zip(&mut locks) {
                let written = (access != Access::Read).then(|| range.clone());
                let is_new_replica = is_new && access == Access::Read && position == members[0];
                let window = Arc::clone(&window);
                uses[position] = Some(WindowUse { window, lock, written, is_new_replica });
            }
        }
        Ok(())
    }
}

/// A write through a window cannot keep the old value for a dropped array that needs it.
fn can_split(header: &ArrayHeader, state: &mut ArrayState, writes: bool) -> bool {
    state.is_usable_in_parts(&header.memory)
        && (!writes || state.try_lose_value(header.index, &header.memory))
}

fn is_partial(covered: usize, capacity: usize) -> bool {
    covered + ALIGNMENT <= capacity
}

/// The positions of each array's requests that are not empty, in the order of their ranges.
fn by_array(wants: &[BorrowRequest]) -> SmallVec<[SmallVec<[usize; 2]>; 4]> {
    let used = (0..wants.len()).filter(|&position| !wants[position].range.is_empty());
    let mut used: SmallVec<[_; 8]> = used.collect();
    used.sort_unstable_by_key(|&it| (wants[it].header.index, wants[it].range.start));
    let groups = used.chunk_by(|&a, &b| wants[a].header.index == wants[b].header.index);
    groups.map(SmallVec::from).collect()
}

/// Joins the requests that overlap, as the shifted views of a stencil do.
fn overlapping_runs<'g>(
    wants: &'g [BorrowRequest],
    mut group: &'g [usize],
) -> impl Iterator<Item = (Range<usize>, &'g [usize])> {
    std::iter::from_fn(move || {
        let (mut range, mut count) = (wants[*group.first()?].range.clone(), 1);
        while let Some(next) = group.get(count).filter(|&&it| wants[it].range.start < range.end) {
            (range.end, count) = (range.end.max(wants[*next].range.end), count + 1);
        }
        Some((range, group.split_off(..count)?))
    })
}

fn covered(wants: &[BorrowRequest], group: &[usize]) -> usize {
    overlapping_runs(wants, group).map(|(range, _)| range.len()).sum()
}

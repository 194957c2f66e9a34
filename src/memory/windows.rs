//! Arrays that are on the device only in part.
//!
//! A guard on a view of an array that is not resident gets a *window*: a hidden array for that range,
//! which is loaded, moved and evicted like any other. The array's backing is then [`Windows`], which
//! says where each byte is.
//!
//! - A window that has been written *owns* its range. Each byte has one owner, or else is still in the
//!   *base*, the backing that the array had before. A later write takes the range over, and the
//!   storage that it supersedes is released.
//! - A window that has only been read is a *replica*. Replicas may overlap, as bands with a halo do.
//!   A write forgets those that it overlaps, and evicting one copies nothing.
//!
//! A new window is gathered from the owners and the base. While one is in use its range is locked in
//! the array, so guards conflict as they would if it were resident, and the range keeps its owners.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use iset::IntervalMap;
use rangemap::{RangeMap, RangeSet};
use smallvec::SmallVec;

use super::DeviceState;
use super::borrows::Access;
use super::header::ArrayHeader;
use super::residency::{Backing, Residency};
use super::state::ArrayState;
use crate::space::ALIGNMENT;
use crate::sync::Rank;
use crate::tuning::{MOST_OVERLAPPING_REPLICAS, SMALLEST_GAP_SHARE};

/// A hidden array for a range of another. Dropping it frees its block.
pub(crate) struct Window {
    pub(crate) header: Arc<ArrayHeader>,
    range: Range<usize>,
}

impl Window {
    /// It gets a block and its contents at its first guard.
    fn new(array: &ArrayHeader, label: Option<Box<str>>, range: Range<usize>) -> Arc<Self> {
        let origin = range.start / ALIGNMENT * ALIGNMENT;
        let header = ArrayHeader::ranked(&array.memory, Rank::Window, |state| {
            state.capacity = (range.end - origin).next_multiple_of(ALIGNMENT);
            let source = Box::new((array.index, range.clone()));
            state.residency = Residency::Elsewhere(Backing::Array(source));
            let extras = state.extras.get_or_insert_default();
            (extras.is_window, extras.label) = (true, label);
        });
        array.source().into_iter().for_each(|source| header.set_source(source));
        header.handles.store(1, Release);
        header.touch();
        Arc::new(Self { header, range })
    }

    /// Where a range of the array lies in the window, which keeps the array's alignment.
    pub(crate) fn place_of(&self, range: &Range<usize>) -> Range<usize> {
        let origin = self.range.start / ALIGNMENT * ALIGNMENT;
        range.start - origin..range.end - origin
    }

    /// Whether it has no bytes of its own.
    pub(crate) fn is_unwritten(&self) -> bool {
        matches!(self.header.lock().residency.backing(), Some(Backing::Array(_)))
    }

    fn is_resident(&self) -> bool {
        self.header.lock().block().is_some()
    }
}

impl Drop for Window {
    /// Each of its borrows has a reference to it, so there are none.
    fn drop(&mut self) {
        let (header, memory) = (&self.header, &*self.header.memory);
        let Some(mut state) = header.lock_unless_forked() else { return };
        header.handles.store(0, Release);
        state.reset(memory);
        memory.with_log(|log, driver| log.freed(header.index, driver));
        if let Some(fenced) = state.take_block() {
            memory.give_up(fenced, Some(state.home));
        }
    }
}

#[derive(Clone)]
pub(super) enum Owner {
    Window(Arc<Window>),
    Zeros,
}

impl PartialEq for Owner {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Window(own), Self::Window(other)) => Arc::ptr_eq(own, other),
            (own, other) => matches!((own, other), (Self::Zeros, Self::Zeros)),
        }
    }
}

impl Eq for Owner {}

#[derive(Default)]
pub(crate) struct Windows {
    /// With none, the bytes that have no owner are zeros.
    pub(super) base: Option<Backing>,
    pub(super) owners: RangeMap<usize, Owner>,
    replicas: IntervalMap<usize, Arc<Window>>,
    /// How many replicas were left when the evicted ones were last forgotten.
    replicas_kept: usize,
    /// The ranges that have owners.
    superseded: RangeSet<usize>,
    /// A call that backs out may leave owners, whose bytes are then the same as the base's.
    is_written: bool,
}

impl Windows {
    /// Whether the base is the caller's data, and nothing has changed it.
    pub(super) fn is_original(&self) -> bool {
        !self.is_written && matches!(self.base, Some(Backing::Original(_)))
    }

    /// Forgets every window, and gives the base if that has all the contents.
    pub(super) fn into_base(mut self, memory: &DeviceState) -> Option<Backing> {
        let is_whole = !self.is_written && self.owners.is_empty() || self.is_original();
        self.base.take_if(|_| !is_whole).into_iter().for_each(|base| base.release(memory));
        self.base
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Window>> {
        let owners = self.owners.iter().filter_map(|(_, owner)| match owner {
            Owner::Window(window) => Some(window),
            Owner::Zeros => None,
        });
        owners.chain(self.replicas.unsorted_values())
    }

    /// The window that owns all of a range.
    fn sole_owner(&self, range: &Range<usize>) -> Option<&Arc<Window>> {
        match self.owners.get_key_value(&range.start)? {
            (owned, Owner::Window(it)) if range.end <= owned.end => Some(it),
            _ => None,
        }
    }

    fn resident_replica(&self, range: &Range<usize>) -> Option<Arc<Window>> {
        let mut around = self.replicas.values_overlap(range.start);
        around.find(|it| range.end <= it.range.end && it.is_resident()).cloned()
    }

    fn forget_replicas(&mut self, range: &Range<usize>) {
        let stale: SmallVec<[_; 4]> = self.replicas.intervals(range.clone()).collect();
        stale.into_iter().for_each(|range| drop(self.replicas.remove(range)));
    }

    fn add_replica(&mut self, window: &Arc<Window>) {
        let range = window.range.clone();
        if self.replicas.intervals(range.clone()).nth(MOST_OVERLAPPING_REPLICAS).is_some() {
            self.forget_replicas(&range);
        }
        if self.replicas.len() > 2 * self.replicas_kept {
            let all = std::mem::take(&mut self.replicas).into_iter(..);
            self.replicas = IntervalMap::from_sorted(all.filter(|(_, it)| it.is_resident()));
            self.replicas_kept = self.replicas.len();
        }
        self.replicas.insert(range, Arc::clone(window));
    }

    /// Gives a range to an owner, and releases what that supersedes.
    fn take_over(&mut self, range: Range<usize>, new: Owner, capacity: usize, at: &DeviceState) {
        if let Owner::Window(window) = &new {
            window.header.lock().residency.drop_backing(at);
        }
        for (owned, old) in self.owners.overlapping(&range).filter(|(_, old)| **old != new) {
            if let Owner::Window(old) = old {
                let lost = owned.start.max(range.start)..owned.end.min(range.end);
                let state = &mut *old.header.lock();
                let superseded = &mut state.extras.get_or_insert_default().superseded;
                let gap = supersede(superseded, old.place_of(&lost), state.capacity);
                if let Some((gap, spill)) = gap.zip(state.residency.spill_mut()) {
                    at.spills.release_range(spill, gap);
                }
            }
        }
        self.forget_replicas(&range);
        self.owners.insert(range.clone(), new);
        let gap = supersede(&mut self.superseded, range, capacity);
        if let (Some(gap), Some(Backing::Spill(spill))) = (gap, &mut self.base) {
            at.spills.release_range(spill, gap);
        }
        if let Some(Backing::Original(data)) = &self.base
            && self.is_written
            && self.superseded.get(&0).is_some_and(|first| first.end >= data.len())
        {
            self.base.take().into_iter().for_each(|base| base.release(at));
        }
    }
}

/// Adds a range to those that an array has no use for, and returns the gap that it is now part of.
fn supersede(
    superseded: &mut RangeSet<usize>,
    range: Range<usize>,
    capacity: usize,
) -> Option<Range<usize>> {
    superseded.insert(range.clone());
    gap_in(superseded.get(&range.start)?, capacity)
}

/// The aligned part of a superseded range, if that is worth leaving out of a spill.
fn gap_in(superseded: &Range<usize>, capacity: usize) -> Option<Range<usize>> {
    let gap = superseded.start.next_multiple_of(ALIGNMENT)..superseded.end / ALIGNMENT * ALIGNMENT;
    (gap.len() > capacity / SMALLEST_GAP_SHARE).then_some(gap)
}

impl ArrayState {
    pub(crate) fn is_window(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.is_window)
    }

    /// The device memory and the host memory that it takes, with its windows.
    pub(crate) fn footprint(&self) -> (usize, usize) {
        let own = (self.block().map_or(0, |block| block.len), self.host_bytes());
        self.windows().iter().fold(own, |sum, window| {
            let (on_device, on_host) = window.header.lock().footprint();
            (sum.0 + on_device, sum.1 + on_host)
        })
    }

    /// Its windows, each once.
    pub(crate) fn windows(&self) -> Vec<Arc<Window>> {
        let Residency::Elsewhere(Backing::Windows(all)) = &self.residency else { return vec![] };
        let mut windows: Vec<_> = all.all().cloned().collect();
        windows.sort_unstable_by_key(|window| window.header.index);
        windows.dedup_by_key(|window| window.header.index);
        windows
    }

    /// The ranges of its block that a spill must keep.
    pub(super) fn ranges_to_spill(&self) -> SmallVec<[Range<usize>; 1]> {
        let superseded = self.extras.iter().flat_map(|extras| extras.superseded.iter());
        let gaps = superseded.filter_map(|range| gap_in(range, self.capacity));
        let mut start = 0;
        let gaps = gaps.chain(std::iter::once(self.capacity..self.capacity));
        let kept = gaps.map(|gap| std::mem::replace(&mut start, gap.end)..gap.start);
        kept.filter(|range| !range.is_empty()).collect()
    }

    fn windows_mut(&mut self) -> Option<&mut Windows> {
        match &mut self.residency {
            Residency::Elsewhere(Backing::Windows(windows)) => Some(windows),
            _ => None,
        }
    }

    /// Makes [`Windows`] the backing of an array that is off the device and not dropped.
    pub(crate) fn split(&mut self) {
        self.residency = match std::mem::replace(&mut self.residency, Residency::Blank) {
            Residency::Blank => Residency::Elsewhere(Backing::Windows(Box::default())),
            Residency::Elsewhere(base @ (Backing::Original(_) | Backing::Spill(_))) => {
                let windows = Windows { base: Some(base), ..Windows::default() };
                Residency::Elsewhere(Backing::Windows(Box::new(windows)))
            }
            other => other,
        };
    }

    /// A window for a range that the caller has locked, and whether it is new. A new one belongs to
    /// the array only once it has been [filled](Self::keep_replica) or [written](Self::note_write).
    ///
    /// An old window may cover more than the range, unless `exact`.
    pub(crate) fn window_for(
        &mut self,
        array: &ArrayHeader,
        range: &Range<usize>,
        access: Access,
        exact: bool,
    ) -> (Arc<Window>, bool) {
        self.split();
        match self.reuse_window(range, access, exact, &array.memory) {
            Some(known) => (known, false),
            None => {
                let label = self.extras.as_ref().and_then(|extras| extras.label.clone());
                (Window::new(array, label, range.clone()), true)
            }
        }
    }

    /// An old window that will do. A replica that is to be written becomes the owner of all its range,
    /// which changes no byte, and so does no harm if the call then backs out.
    fn reuse_window(
        &mut self,
        range: &Range<usize>,
        access: Access,
        exact: bool,
        memory: &DeviceState,
    ) -> Option<Arc<Window>> {
        let Self { residency, borrows, capacity, .. } = self;
        let Residency::Elsewhere(Backing::Windows(windows)) = residency else { return None };
        let suits = |window: &Window| !exact || window.range == *range;
        let owner = windows
            .sole_owner(range)
            .filter(|it| suits(it))
            .map(|it| (it.clone(), it.is_resident()));
        let replica = windows.resident_replica(range).filter(|it| suits(it));
        if access != Access::Read {
            windows.forget_replicas(range);
        }
        let is_locked =
            |part: Range<usize>| !part.is_empty() && borrows.clashing(part, true).next().is_some();
        match (owner, replica) {
            (Some((owner, true)), _) => return Some(owner),
            (_, Some(replica)) if access == Access::Read => return Some(replica),
            (_, Some(replica))
                if !is_locked(replica.range.start..range.start)
                    && !is_locked(range.end..replica.range.end) =>
            {
                // Once it is dirty it keeps its bytes, even if it is evicted before it is guarded.
                let mut state = replica.header.lock();
                state.residency.drop_backing(memory);
                if state.is_dirty() {
                    drop(state);
                    let owner = Owner::Window(Arc::clone(&replica));
                    windows.take_over(replica.range.clone(), owner, *capacity, memory);
                    return Some(replica);
                }
            }
            (Some((owner, _)), _) if access != Access::Overwrite => {
                return (2 * range.len() >= owner.range.len()).then_some(owner);
            }
            _ => {}
        }
        None
    }

    /// Keeps a new window that has been loaded for reading. Its range is still locked.
    pub(crate) fn keep_replica(&mut self, window: &Arc<Window>) {
        self.windows_mut().into_iter().for_each(|windows| windows.add_replica(window));
    }

    /// Commits a write to a locked range: through a window that is guarded, or else of zeros.
    pub(crate) fn note_write(
        &mut self,
        range: Range<usize>,
        window: Option<&Arc<Window>>,
        memory: &DeviceState,
    ) {
        let (capacity, owner) =
            (self.capacity, window.cloned().map_or(Owner::Zeros, Owner::Window));
        // `unsafe_free` may have made it forget its windows since the range was locked.
        self.split();
        if let Some(windows) = self.windows_mut() {
            windows.is_written = true;
            windows.take_over(range, owner, capacity, memory);
        }
    }
}

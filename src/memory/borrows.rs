//! The record of the guards, pins and graphs that keep one array's block in place.
//!
//! Nearly every array has at most one, which is stored inline. Further ones are also entered in
//! interval trees, one for each [`Group`], so that thousands of guards on the rows of one array
//! stay cheap.

use std::ops::Range;

use crate::order::StreamRef;
use crate::thread::ThreadId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    /// A write that replaces all of an array or a window, so that nothing is uploaded.
    Overwrite,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    Guard(ThreadId),
    /// A guard that the runtime took for a copy or a recomputation. It ends soon, and the program cannot know of
    /// it, so other threads wait for it.
    Internal(ThreadId),
    Pin,
    Graph,
}

impl Holder {
    /// The thread of a guard of either kind.
    pub(crate) fn thread(self) -> Option<ThreadId> {
        match self {
            Self::Guard(thread) | Self::Internal(thread) => Some(thread),
            Self::Pin | Self::Graph => None,
        }
    }

    /// Whether it is the runtime's own guard on another thread.
    pub(crate) fn is_foreign_work(self) -> bool {
        matches!(self, Self::Internal(by) if by != crate::thread::id())
    }

    pub(crate) fn is_guard(self) -> bool {
        self.thread().is_some()
    }
}

pub(crate) struct BorrowRecord {
    pub(crate) range: Range<usize>,
    pub(crate) writes: bool,
    pub(crate) holder: Holder,
    pub(crate) stream: StreamRef,
    /// [`Usage::stamps`](super::usage::Usage::stamps) at the moment when the stream was made to
    /// wait for the array's work. `None` if it was not made to.
    pub(crate) ordered_at: Option<u32>,
}

/// What some guards or pins have in common. Graphs are in no group, since they order no work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Group {
    pub(crate) holder: Holder,
    pub(crate) writes: bool,
    pub(crate) stream: StreamRef,
}

impl BorrowRecord {
    fn group(&self) -> Option<Group> {
        let Self { writes, stream, holder, .. } = *self;
        (holder != Holder::Graph).then_some(Group { holder, writes, stream })
    }

    fn is_guard(&self) -> bool {
        self.holder.is_guard()
    }
}

/// The index of a record, which does not change until it is removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RecordIndex(usize);

impl RecordIndex {
    /// Where a borrow goes if there is no other.
    pub(crate) const FIRST: Self = Self(0);
    pub(crate) const NOWHERE: Self = Self(usize::MAX);
}

/// The count comes first, since it is the only field that dropping an array reads.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Borrows {
    count: usize,
    first: Option<BorrowRecord>,
    more: Option<Box<More>>,
}

#[derive(Default)]
struct More {
    places: Vec<Option<BorrowRecord>>,
    vacant: Vec<usize>,
    /// How many records of each group cover each range.
    ranges: Vec<(Group, iset::IntervalMap<usize, usize>)>,
    pins_and_graphs: usize,
}

impl Borrows {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn has_pin_or_graph(&self) -> bool {
        self.first.as_ref().is_some_and(|record| !record.is_guard())
            || self.more.as_ref().is_some_and(|more| more.pins_and_graphs > 0)
    }

    /// Whether any of them could write. A graph's record does not say.
    pub(crate) fn may_write(&self) -> bool {
        self.groups().any(|group| group.writes)
            || self.has_pin_or_graph() && self.iter().any(|it| it.holder == Holder::Graph)
    }

    /// The groups of the open guards and pins. One may come twice.
    pub(crate) fn groups(&self) -> impl Iterator<Item = Group> {
        self.clashing(0..usize::MAX, true)
    }

    /// The groups that overlap a range, where either they or the caller write.
    pub(crate) fn clashing(
        &self,
        range: Range<usize>,
        writes: bool,
    ) -> impl Iterator<Item = Group> {
        let overlaps =
            |first: &&BorrowRecord| first.range.start < range.end && range.start < first.range.end;
        let first = self.first.as_ref().filter(overlaps).and_then(BorrowRecord::group);
        let more = self.more.iter().flat_map(|more| &more.ranges);
        let more =
            more.filter(move |(_, tree)| tree.has_overlap(range.clone())).map(|&(group, _)| group);
        first.into_iter().chain(more).filter(move |group| writes || group.writes)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &BorrowRecord> {
        self.first.iter().chain(self.more.iter().flat_map(|more| more.places.iter().flatten()))
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, record: BorrowRecord) -> RecordIndex {
        self.count += 1;
        if self.count > 1 && self.first.is_some() {
            return self.add_another(record);
        }
        self.first = Some(record);
        RecordIndex::FIRST
    }

    #[cold]
    fn add_another(&mut self, record: BorrowRecord) -> RecordIndex {
        let More { places, vacant, ranges, pins_and_graphs } =
            &mut **self.more.get_or_insert_default();
        *pins_and_graphs += usize::from(!record.is_guard());
        if let Some(group) = record.group() {
            let known = ranges.iter().position(|&(other, _)| other == group);
            let position = known.unwrap_or(ranges.len());
            ranges.extend(known.is_none().then(|| (group, iset::IntervalMap::new())));
            *ranges[position].1.entry(record.range.clone()).or_insert(0) += 1;
        }
        let index = vacant.pop().unwrap_or(places.len());
        places.resize_with(places.len().max(index + 1), || None);
        places[index] = Some(record);
        RecordIndex(index + 1)
    }

    /// Removes the one borrow that there is, and says whether it wrote.
    #[inline(always)]
    pub(crate) fn remove_sole(&mut self) -> bool {
        debug_assert!(self.count == 1 && self.first.is_some());
        self.count = 0;
        self.first.take().is_none_or(|record| record.writes)
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, place: RecordIndex) -> Option<BorrowRecord> {
        let record = match place.0.checked_sub(1) {
            None => self.first.take(),
            Some(index) => self.remove_another(index),
        }?;
        self.count -= 1;
        Some(record)
    }

    #[cold]
    fn remove_another(&mut self, index: usize) -> Option<BorrowRecord> {
        let More { places, vacant, ranges, pins_and_graphs } = &mut **self.more.as_mut()?;
        let record = places[index].take()?;
        *pins_and_graphs -= usize::from(!record.is_guard());
        if let Some(position) = ranges.iter().position(|&(group, _)| Some(group) == record.group())
        {
            let tree = &mut ranges[position].1;
            match tree.get_mut(record.range.clone()) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = tree.remove(record.range.clone()),
            }
            if tree.is_empty() {
                ranges.swap_remove(position);
            }
        }
        vacant.push(index);
        if vacant.len() == places.len() {
            places.clear();
            vacant.clear();
        }
        Some(record)
    }
}

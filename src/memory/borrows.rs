//! The record of the guards, pins and graphs that keep one array's block in place.

use std::ops::Range;

use crate::order::StreamRef;
use crate::thread::ThreadId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    Guard(ThreadId),
    Pin,
    Graph,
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
}

impl Borrows {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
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
        let More { places, vacant } = &mut **self.more.get_or_insert_default();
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
        let More { places, vacant } = &mut **self.more.as_mut()?;
        let record = places[index].take();
        vacant.push(index);
        if vacant.len() == places.len() {
            places.clear();
            vacant.clear();
        }
        record
    }
}

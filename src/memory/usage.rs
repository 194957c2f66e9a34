//! The work on an array's block that later work must follow.

use std::mem;

use crate::order::{Fences, Stamp, StreamId};

/// The work on a block that later work must follow.
#[derive(Default)]
pub(crate) struct Usage {
    pub(crate) writes: Fences,
    pub(crate) reads: Fences,
    /// Some read is known to follow all the writes.
    reads_cover_writes: bool,
    /// Counts the stamps added, so that a borrow can tell whether any came after it began.
    pub(crate) stamps: u32,
}

impl Usage {
    /// Notes a write that follows all earlier work on the block, and so replaces its stamps.
    #[inline(always)]
    pub(crate) fn supersede(&mut self, stamp: Stamp) {
        self.reads.clear();
        self.writes.clear();
        self.write(stamp);
    }

    #[inline(always)]
    pub(crate) fn write(&mut self, stamp: Stamp) {
        self.writes.add(stamp);
        self.reads_cover_writes = false;
        self.stamps = self.stamps.wrapping_add(1);
    }

    #[inline]
    pub(crate) fn read(&mut self, stamp: Stamp, follows_writes: bool) {
        self.reads.add(stamp);
        self.reads_cover_writes |= follows_writes;
        self.stamps = self.stamps.wrapping_add(1);
    }

    /// Whether new work on the stream is known to follow all of this, and there is at most one
    /// stamp for reads and one for writes.
    #[inline(always)]
    pub(super) fn is_ordered_for(&self, stream: StreamId) -> bool {
        let covered = self.reads_cover_writes && self.writes.is_at_most_one();
        self.reads.is_only(stream) && (covered || self.writes.is_only(stream))
    }

    /// Notes more work, given that the usage [is ordered for](Self::is_ordered_for) its stream.
    #[inline(always)]
    pub(crate) fn add_in_order(&mut self, stamp: Stamp, writes: bool) {
        debug_assert!(self.is_ordered_for(stamp.stream()));
        if writes {
            (*self.reads.sole(), *self.writes.sole()) = (Stamp::default(), stamp);
        } else {
            *self.reads.sole() = stamp;
        }
        self.reads_cover_writes = !writes;
        self.stamps = self.stamps.wrapping_add(1);
    }

    /// As [`collapse`](Self::collapse), given that the usage is ordered for the stream. Returns
    /// that stream's last work.
    #[inline(always)]
    pub(crate) fn collapse_in_order(&mut self, stream: StreamId) -> Stamp {
        debug_assert!(self.is_ordered_for(stream));
        let mut last = mem::take(self.reads.sole()).max(Stamp::new(stream, 0));
        if !mem::take(&mut self.reads_cover_writes) {
            last = last.max(*self.writes.sole());
        }
        *self.writes.sole() = last;
        last
    }

    /// Moves into `writes` all that the block's next owner must follow, and empties `reads`.
    #[inline(always)]
    pub(super) fn collapse(&mut self) {
        if !self.reads.is_empty() {
            if mem::take(&mut self.reads_cover_writes) {
                self.writes.clear();
            }
            self.writes.merge(&self.reads);
            self.reads.clear();
        }
    }

    pub(crate) fn all(&self) -> Fences {
        let mut all = self.reads.clone();
        all.merge(&self.writes);
        all
    }
}

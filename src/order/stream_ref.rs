//! Names a stream for as long as it is open.

use super::Order;
use super::clock::Recording;
use super::stamp::{Stamp, StreamId};

/// A stream's id, with what a borrow needs to know to stamp its work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamRef {
    pub(crate) id: StreamId,
    /// Tells this stream from earlier ones with the same id, whose forgotten guards may remain.
    pub(crate) life: u32,
    /// `None` for a stream that the runtime made.
    pub(crate) adopted: Option<Recording>,
}

impl StreamRef {
    /// For a range lock, which orders no work. The first stream is the runtime's own, and takes no
    /// guards.
    pub(crate) const NONE: Self = Self::own(StreamId(0));

    /// One of the streams that the runtime keeps for itself.
    pub(crate) const fn own(id: StreamId) -> Self {
        Self { id, life: 0, adopted: None }
    }

    /// Covers the work queued so far.
    #[inline]
    pub(crate) fn stamp(self, order: &Order) -> Stamp {
        match self.adopted {
            Some(Recording::Eager) => order.stamp_eagerly(self.id),
            _ => order.stamp(self.id),
        }
    }
}

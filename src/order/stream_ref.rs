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
    /// Covers the work queued so far.
    #[inline]
    pub(crate) fn stamp(self, order: &Order) -> Stamp {
        match self.adopted {
            Some(Recording::Eager) => order.stamp_eagerly(self.id),
            _ => order.stamp(self.id),
        }
    }
}

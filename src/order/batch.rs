//! Small copies that wait to be queued together, since a call costs more than such a copy.
//!
//! Other streams and the host can follow a stream's work only through its events. So a copy may wait
//! until the stream's next event, or its next work of another kind.

use crate::backend::{Device, RawStream, Transfer};
use crate::error::Result;
use crate::tuning::MOST_BATCHED_COPIES;

#[derive(Default)]
pub(super) struct Batch(Vec<Transfer>);

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The copies of a batch run in no order, so one may not join another with the same target.
    pub(super) fn can_take(&self, copy: &Transfer) -> bool {
        let is_apart = |it: &Transfer| it.to + it.len <= copy.to || copy.to + copy.len <= it.to;
        self.0.len() < MOST_BATCHED_COPIES && self.0.iter().all(is_apart)
    }

    /// # Safety
    ///
    /// The batch [can take](Self::can_take) the copy, which meets the other rules of
    /// [`Device::copy_many`].
    pub(super) unsafe fn push(&mut self, copy: Transfer) {
        self.0.push(copy);
    }

    /// After an error the copies still wait. Repeating some does no harm, since nothing can have
    /// followed them.
    pub(super) fn queue(&mut self, device: &dyn Device, stream: RawStream) -> Result<()> {
        if !self.is_empty() {
            // SAFETY: the callers of `push` vouched for the copies, and no event has covered them.
            unsafe { device.copy_many(&self.0, stream) }?;
            self.0.clear();
        }
        Ok(())
    }
}

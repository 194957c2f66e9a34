//! Gets a block for an array that has none.

use super::state::StreamState;
use crate::error::Result;
use crate::memory::{DeviceState, Effort, Request, WaitState};
use crate::nursery::Offer;
use crate::space::{ArrayIndex, Fenced, Fit};

impl<'a, 'm> Request<'a, 'm> {
    /// A request for a block that no guard will hold.
    #[inline]
    pub(crate) fn new(
        len: usize,
        owner: ArrayIndex,
        stream: &StreamState,
        wait: &'a mut WaitState<'m>,
    ) -> Self {
        let (stream, fit, effort) = (stream.id(), Fit::Quick, Effort::Full);
        Self { len, stream, owner, fit, for_guard: false, wait, effort, returning: 0 }
    }
}

impl StreamState {
    /// A block for a request, from this stream's nursery or else from the allocator.
    pub(crate) fn obtain(&self, request: &mut Request) -> Result<Fenced> {
        let memory = &*self.memory;
        let reused = match memory.nurseries.take(self.id(), request.len, false) {
            Offer::Block(dead) => memory.pool().reassign(dead, request.owner),
            _ => None,
        };
        let obtained = reused.map_or_else(|| self.allocator.obtain(request), Ok);
        memory.with_log(|log, driver| match obtained {
            Ok(_) => log.allocated(request.owner, request.len, self.id(), driver),
            Err(_) if request.effort == Effort::Brief => {}
            Err(_) => log.failed(request.len, self.id(), driver),
        });
        obtained
    }
}

/// A block that goes back if it turns out not to be needed.
pub(crate) struct UnusedBlock<'m> {
    pub(crate) memory: &'m DeviceState,
    pub(crate) block: Option<Fenced>,
}

impl Drop for UnusedBlock<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(unused) = self.block.take() {
            self.memory.give_up(unused, None);
        }
    }
}

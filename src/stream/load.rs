//! Gets a block for an array that has none.

use super::state::StreamState;
use crate::error::Result;
use crate::memory::{DeviceState, Request, WaitState};
use crate::nursery::Offer;
use crate::space::{ArrayIndex, Fenced, Fit};

impl Request<'_, '_> {
    /// Runs `obtain` on a request for a block that no guard will hold.
    #[inline]
    pub(crate) fn unguarded<R>(
        len: usize,
        fit: Fit,
        stream: &StreamState,
        owner: ArrayIndex,
        obtain: impl FnOnce(&mut Request) -> R,
    ) -> R {
        let (wait, release_guards) = (&mut WaitState::new(&stream.memory), &mut || ());
        obtain(&mut Request {
            len,
            stream: stream.id(),
            owner,
            fit,
            for_guard: false,
            wait,
            release_guards,
        })
    }
}

/// A block for a request, from the stream's nursery or else from the allocator.
pub(crate) fn obtain(stream: &StreamState, request: &mut Request) -> Result<Fenced> {
    let reused = match stream.memory.nurseries.take(stream.id(), request.len, false) {
        Offer::Block(dead) => stream.memory.pool().reassign(dead, request.owner),
        _ => None,
    };
    let obtained = reused.map_or_else(|| stream.allocator.obtain(request), Ok);
    stream.memory.with_log(|log, driver| match obtained {
        Ok(_) => log.allocated(request.owner, request.len, stream.id(), driver),
        Err(_) => log.failed(request.len, stream.id(), driver),
    });
    obtained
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

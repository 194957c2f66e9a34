//! Gets a block for an array that has none.

use super::state::StreamState;
use crate::error::{Error, Result};
use crate::memory::{ArrayHeader, DeviceState, Effort, Request, WaitState};
use crate::space::{ArrayIndex, Fenced, Fit};
use crate::thread;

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
    /// Starts loading an array that is not resident, and holds nothing.
    pub(crate) fn make_resident(
        &self,
        header: &ArrayHeader,
        wait: &mut WaitState,
        effort: Effort,
    ) -> Result<()> {
        let memory = &*self.memory;
        let mut granted = UnusedBlock { memory, block: None };
        header.touch();
        loop {
            let state = header.lock_settled();
            if state.is_freed() {
                return Err(Error::Freed);
            }
            if state.is_dropped() {
                return Err(Error::dropped());
            }
            // A guard on a window would hold the whole block in place, or write behind its back.
            if state.block().is_some() || state.capacity == 0 || !state.borrows.is_empty() {
                return Ok(());
            }
            if let Some(fenced) = granted.block.take() {
                drop(header.load(state, fenced, None)?);
                memory.sample();
                return Ok(());
            }
            let (len, returning) = (state.capacity, state.spilled_bytes());
            drop(state);
            let request = Request::new(len, header.index, self, wait);
            granted.block = Some(self.obtain(&mut Request { returning, effort, ..request })?);
        }
    }

    /// A block for a request, from this stream's nursery or else from the allocator.
    pub(crate) fn obtain(&self, request: &mut Request) -> Result<Fenced> {
        let memory = &*self.memory;
        let dead = memory.nurseries.take(self.id(), request.len);
        let reused = dead.and_then(|dead| memory.pool().reassign(dead, request.owner));
        let obtained = reused.map_or_else(|| self.allocator.obtain(request), Ok);
        memory.with_log(|log, driver| match obtained {
            _ if thread::is_recomputing() => {}
            Ok(_) => log.allocated(request.owner, request.len, self.id(), driver),
            Err(_) if request.is_tentative() => {}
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

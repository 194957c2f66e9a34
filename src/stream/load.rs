//! Gets a block for an array that has none.

use super::state::OpenLane;
use crate::error::Result;
use crate::memory::{Memory, Patience, Request};
use crate::nursery::Offer;
use crate::space::{Fenced, Fit, Owner};

impl Request<'_, '_> {
    /// Runs `obtain` on a request for a block that no guard will hold.
    #[inline]
    pub(crate) fn unguarded<R>(
        len: usize,
        fit: Fit,
        lane: &OpenLane,
        owner: Owner,
        obtain: impl FnOnce(&mut Request) -> R,
    ) -> R {
        let (patience, let_go) = (&mut Patience::new(&lane.memory), &mut || ());
        obtain(&mut Request {
            len,
            lane: lane.id(),
            owner,
            fit,
            for_guard: false,
            patience,
            let_go,
        })
    }
}

/// A block for a request, from the lane's nursery or else from the supply.
pub(crate) fn obtain(lane: &OpenLane, request: &mut Request) -> Result<Fenced> {
    let reused = match lane.memory.nurseries.take(lane.id(), request.len, false) {
        Offer::Block(dead) => lane.memory.pool().reassign(dead, request.owner),
        _ => None,
    };
    let obtained = reused.map_or_else(|| lane.supply.obtain(request), Ok);
    lane.memory.record(|log, driver| match obtained {
        Ok(_) => log.allocated(request.owner, request.len, lane.id(), driver),
        Err(_) => log.failed(request.len, lane.id(), driver),
    });
    obtained
}

/// A block that goes back if it turns out not to be needed.
pub(crate) struct Granted<'m> {
    pub(crate) memory: &'m Memory,
    pub(crate) block: Option<Fenced>,
}

impl Drop for Granted<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(unused) = self.block.take() {
            self.memory.give_up(unused, None);
        }
    }
}

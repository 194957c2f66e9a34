//! Events and copies between simulated devices.
//!
//! Each device has its own queue and its own record of accesses, so work cannot wait in one queue for
//! another's. Waiting for a peer's event runs the peer's work up to it. A copy with a peer's memory
//! runs at once too, but the peer records it as a *loan*: an access on a stream of its own, which
//! counts as unfinished until the copy is known to have finished. So a missing wait on either side is
//! still a violation.

use super::gpu::Gpu;
use super::simulator::State;
use super::work::Work;
use super::{Call, Checked};
use crate::backend::{Direction, RawEvent, RawStream, Transfer};
use crate::error::Result;

/// For the lender and then the device that copies, its ordinal and an event after its half.
pub(super) struct Loan([(usize, RawEvent); 2]);

impl Gpu {
    fn submit_with_event(&mut self, work: Work, stream: RawStream) -> Checked<RawEvent> {
        self.submit(work, stream)?;
        let event = self.streams.create_event();
        self.streams.record(event, stream).map(|()| event)
    }
}

impl State {
    /// Copies on a stream of the device `own`, to or from the memory of `peer`.
    pub(super) fn copy_with_peer(
        &mut self,
        copy: Transfer,
        stream: RawStream,
        [own, peer]: [usize; 2],
    ) -> Result<()> {
        let writes_peer = copy.direction == Direction::Down;
        let lent = self.perform(peer, Call::Copy, |gpu| {
            let hidden = gpu.streams.create_stream();
            let half = Work::Half { copy, is_target: writes_peer, runs: false };
            let lent = gpu.submit_with_event(half, hidden);
            gpu.streams.destroy_stream(hidden, true).and(lent)
        })?;
        let copied = self.perform(own, Call::Copy, |gpu| {
            let half = Work::Half { copy, is_target: !writes_peer, runs: true };
            let copied = gpu.submit_with_event(half, stream)?;
            gpu.streams.run_up_to(copied).map(|()| copied)
        });
        match copied {
            Ok(copied) => self.loans.push(Loan([(peer, lent), (own, copied)])),
            Err(_) => _ = self.gpus[peer].streams.destroy_event(lent),
        }
        copied.map(drop)
    }

    /// Ends the loans whose copies are known to have finished.
    pub(super) fn end_loans(&mut self) {
        let gpus = &mut self.gpus;
        self.loans.retain(|&Loan([(peer, lent), (own, copied)])| {
            if gpus[own].fault().is_none() && !gpus[own].streams.is_known(copied) {
                return true;
            }
            // The loan's job follows no other and runs nothing, so this cannot fail.
            _ = gpus[peer].streams.synchronize(lent);
            _ = (gpus[peer].streams.destroy_event(lent), gpus[own].streams.destroy_event(copied));
            false
        });
    }
}

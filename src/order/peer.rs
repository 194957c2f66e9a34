//! Orders copies whose two sides belong to different runtimes.
//!
//! A stamp means something only to its own runtime, but a stream can wait for any peer's event. So
//! the stream that copies waits for the other side's events. That side then has a stream of its own
//! wait for the copy, and stamps its memory with that stream.

use super::{Fences, Order, Stamp, StreamId, StreamRef};
use crate::backend::Transfer;
use crate::error::Result;

impl Order {
    /// Whether the two can wait for each other's events, and reach each other's memory.
    pub(crate) fn is_peer_of(&self, other: &Self) -> bool {
        self.driver.info().family == other.driver.info().family
    }

    /// Opens the stream that stands for peers' work, unless it is open. The caller holds no lock.
    pub(crate) fn prepare_for_peers(&self) -> Result<StreamId> {
        if let Some(&open) = self.for_peers.get() {
            return Ok(open);
        }
        let new = self.open_owned()?;
        let kept = *self.for_peers.get_or_init(|| new);
        if kept != new {
            self.close(new);
        }
        Ok(kept)
    }

    fn wait_for_peer(&self, stream: StreamId, peer: &Self, stamp: Stamp) -> Result<()> {
        let Some(recorded) = peer.event_for(stamp)? else { return Ok(()) };
        let (stream, peer) = (self.raw_stream(stream), peer.driver.raw());
        self.driver.call_with_peer(|device| device.wait_for_peer(stream, recorded.event, peer))
    }

    /// Queues a copy to or from memory that `owner` orders, behind that memory's fences. Returns the
    /// owner's stamp for the copy.
    ///
    /// # Safety
    ///
    /// 1. The owner is `self`, or a peer that has been [prepared](Self::prepare_for_peers).
    /// 2. Its memory is the host's side of the copy, or else the source. That is valid, the fences
    ///    cover all work that the copy must follow there, and the caller stamps it with the result.
    /// 3. The other side is valid, `stream` is behind all work on it, and the caller stamps it too.
    pub(crate) unsafe fn copy_behind(
        &self,
        copy: Transfer,
        stream: StreamRef,
        owner: &Self,
        fences: &Fences,
    ) -> Result<Stamp> {
        let raw = self.raw_stream(stream.id);
        self.end_batch(stream.id)?;
        if std::ptr::eq(self, owner) {
            self.wait_all(stream.id, fences)?;
            // SAFETY: the caller vouches for both ranges, and the stream is behind the fences.
            self.driver.call(|device| unsafe { device.copy(copy, raw) })?;
            return Ok(stream.stamp(self));
        }
        let (for_peers, peer) = (owner.prepare_for_peers()?, owner.driver.raw());
        owner.driver.check()?;
        fences.iter().try_for_each(|stamp| self.wait_for_peer(stream.id, owner, stamp))?;
        // SAFETY: the same.
        self.driver.call_with_peer(|device| unsafe { device.copy_with_peer(copy, peer, raw) })?;
        let copied = self.stamp_eagerly(stream.id);
        // The copy is queued, so the owner must not go on without it.
        if owner.driver.in_cleanup(owner.wait_for_peer(for_peers, self, copied)).is_none() {
            (0..crate::tuning::LAST_TRIES)
                .any(|_| self.driver.in_cleanup(self.finish(copied)).is_some());
        }
        Ok(owner.stamp_eagerly(for_peers))
    }
}

//! How blocks get from the nurseries to the free space: as deferred frees, or by draining.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use super::Nurseries;
use crate::order::{Stamp, StreamId};
use crate::shim::AtomicBool;

impl<D, S> Nurseries<D, S> {
    /// Sends a block towards the free space.
    pub(crate) fn defer(&self, dead: D) {
        self.defer_all(std::iter::once(dead));
    }

    #[inline(always)]
    pub(super) fn defer_all(&self, dead: impl Iterator<Item = D>) {
        if let Some(deferred) = &mut *self.shared.0.deferred.lock_silently() {
            dead.for_each(|dead| deferred.push(dead));
            self.shared.0.has_deferred.store(true, Relaxed);
        }
    }

    /// Swaps the deferred frees with an empty vector.
    #[inline]
    pub(crate) fn take_deferred(&self, empty: &mut Vec<D>) {
        if self.shared.0.has_deferred.load(Relaxed)
            && let Some(deferred) = &mut *self.shared.0.deferred.lock_silently()
        {
            mem::swap(deferred, empty);
            self.shared.0.has_deferred.store(false, Relaxed);
        }
    }

    /// Drops the deferred frees, and any that come later.
    pub(crate) fn shut_down(&self) {
        let _dropped_after_the_lock = self.shared.0.deferred.lock().take();
    }

    /// How many streams [`drain_next`](Self::drain_next) would visit before it came round again.
    pub(crate) fn listed_count(&self) -> usize {
        self.shared.0.listed.lock().len()
    }

    pub(crate) fn others_are_empty(&self, own: StreamId) -> bool {
        self.shared.0.listed.lock().iter().all(|&stream| stream == own)
    }

    /// Takes up to `most` of a stream's oldest blocks.
    pub(crate) fn drain(&self, stream: StreamId, most: usize, drained: &mut Vec<D>) {
        let blocks = &mut self.lock_with_remote_frees(self.by_stream.get(stream)).blocks;
        drained.extend(std::iter::from_fn(|| blocks.pop_oldest()).take(most));
    }

    /// Visits the next listed stream, and takes its blocks from the oldest on, while `wanted`
    /// accepts their last work. Returns the stream and the bytes that stay. The caller holds the
    /// pool's lock, so no other thread looks at the list while the stream is off it.
    pub(crate) fn drain_next(
        &self,
        mut wanted: impl FnMut(Stamp) -> bool,
        drained: &mut Vec<D>,
    ) -> Option<(StreamId, usize)> {
        let stream = self.shared.0.listed.lock().pop_front()?;
        let mut nursery = self.lock_with_remote_frees(self.by_stream.get(stream));
        while nursery.blocks.oldest_work().is_some_and(&mut wanted) {
            drained.extend(nursery.blocks.pop_oldest());
        }
        nursery.listed = false;
        if nursery.blocks.count() > 0 {
            self.list(stream, &mut nursery);
        }
        Some((stream, nursery.blocks.bytes()))
    }

    /// Until the result drops, dead blocks are deferred rather than kept. The caller holds the
    /// pool's lock, and drains the nurseries next.
    pub(crate) fn bypass(&self) -> Bypass<'_> {
        self.bypassed.store(true, Relaxed);
        Bypass(&self.bypassed)
    }
}

pub(crate) struct Bypass<'a>(&'a AtomicBool);

impl Drop for Bypass<'_> {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

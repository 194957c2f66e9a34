//! The counted handle: how an array is born, and how its last handle ends it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::at_once;
use crate::error::Result;
use crate::log::event;
use crate::memory::{Contents, Dead, HostCopy, Memory, Remains, Request, Share, Storage};
use crate::nursery::Offer;
use crate::space::{ALIGNMENT, Fit};
use crate::stream::{OpenLane, Stream};

pub(crate) struct Handle(Share);

impl Handle {
    /// An array with a block for `bytes`, unless that is zero.
    #[inline(always)]
    pub(crate) fn allocate(
        memory: &Arc<Memory>,
        bytes: usize,
        fit: Fit,
        stream: &Stream,
    ) -> Result<Self> {
        match stream.sole_lane(memory) {
            Some(lane) => Self::allocate_on(memory, bytes, fit, lane),
            None => Self::allocate_on_this_threads_lane(memory, bytes, fit, stream),
        }
    }

    #[cold]
    fn allocate_on_this_threads_lane(
        memory: &Arc<Memory>,
        bytes: usize,
        fit: Fit,
        stream: &Stream,
    ) -> Result<Self> {
        Self::allocate_on(memory, bytes, fit, &*stream.lane(memory)?)
    }

    #[inline(always)]
    fn allocate_on(memory: &Arc<Memory>, bytes: usize, fit: Fit, lane: &OpenLane) -> Result<Self> {
        let len = (bytes + (ALIGNMENT - 1)) & !(ALIGNMENT - 1);
        // With one stream at work there are no fences to keep apart, so a tight fit comes first.
        let offer = if fit == Fit::Tight && memory.nurseries.others_are_empty(lane.id()) {
            Offer::Nothing
        } else {
            memory.nurseries.take(lane.id(), len, bytes > 0)
        };
        let storage = match offer {
            Offer::Block(Dead::Whole(storage)) => {
                event!(TRACE, "malloc/nursery", bytes = len);
                storage
            }
            Offer::Spare(spare) if fit == Fit::Quick && at_once::fill(&spare, len, lane) => spare,
            offer => return Self::allocate_slowly(bytes, fit, lane, offer),
        };
        memory.record(|log, driver| log.allocated(storage.index, bytes, lane.id(), driver));
        Ok(Self::first(storage))
    }

    #[inline(never)]
    fn allocate_slowly(
        bytes: usize,
        fit: Fit,
        lane: &OpenLane,
        offer: Offer<Dead, Arc<Storage>>,
    ) -> Result<Self> {
        let (memory, len) = (&lane.memory, bytes.next_multiple_of(ALIGNMENT));
        if bytes == 0 {
            return Ok(Self::first(Storage::new(memory)));
        }
        let (spare, bare) = match offer {
            Offer::Spare(spare) => (Some(spare), None),
            Offer::Block(bare) => (memory.nurseries.take_spare(lane.id()), Some(bare)),
            Offer::Nothing if fit == Fit::Tight => (memory.nurseries.take_spare(lane.id()), None),
            Offer::Nothing => (None, None),
        };
        let spare = spare.or_else(|| memory.pool().spare(memory, lane.id()));
        let storage = spare.unwrap_or_else(|| Storage::new(memory));
        let fenced = match bare.and_then(|bare| memory.pool().reassign(bare, storage.index)) {
            Some(fenced) => fenced,
            None => Request::unguarded(len, fit, lane, storage.index, |request| {
                lane.supply.obtain(request)
            })
            .inspect_err(|_| memory.record(|log, driver| log.failed(bytes, lane.id(), driver)))?,
        };
        let mut state = storage.lock();
        state.set_block(fenced);
        state.home = lane.id();
        drop(state);
        memory.record(|log, driver| log.allocated(storage.index, bytes, lane.id(), driver));
        Ok(Self::first(storage))
    }

    /// An array with no block yet.
    pub(crate) fn on_host(memory: &Arc<Memory>, data: Box<dyn AsRef<[u8]> + Send>) -> Self {
        let storage = Storage::new(memory);
        let mut state = storage.lock();
        state.capacity = (*data).as_ref().len().next_multiple_of(ALIGNMENT);
        (state.host, state.contents) = (Some(HostCopy::Original(data)), Contents::Set);
        drop(state);
        Self::first(storage)
    }

    #[inline]
    fn first(storage: Arc<Storage>) -> Self {
        storage.touch();
        storage.handles.store(1, Release);
        Self(Share::owning(storage))
    }

    /// Another handle, if the array of that generation still has one.
    pub(crate) fn revive(storage: Arc<Storage>, generation: u64) -> Option<Self> {
        let state = storage.lock();
        if state.generation != generation || storage.handles() == 0 {
            return None;
        }
        storage.handles.fetch_add(1, Relaxed);
        drop(state);
        // SAFETY: the handle was counted while the array was alive.
        Some(Self(unsafe { Share::of(&storage) }))
    }
}

impl Deref for Handle {
    type Target = Arc<Storage>;

    #[inline]
    fn deref(&self) -> &Arc<Storage> {
        &self.0
    }
}

impl Clone for Handle {
    #[inline]
    fn clone(&self) -> Self {
        // Only forgotten handles can count this high, and wrapping round would free the header.
        if self.handles.fetch_add(1, Relaxed) > isize::MAX as usize {
            std::process::abort();
        }
        // SAFETY: the handle was counted while `self` kept the array alive.
        Self(unsafe { Share::of(self) })
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        self.prefetch();
        match at_once::die(self) {
            // SAFETY: this handle saw the death, and is being dropped.
            Some((work, len)) => unsafe { self.0.inherit() }.bury(Remains::ForNursery(work, len)),
            None => self.end(),
        }
    }
}

impl Handle {
    /// Only its drop calls this.
    #[inline(never)]
    fn end(&mut self) {
        let storage = &**self.0;
        let handles = &storage.handles;
        let leave_others =
            || handles.fetch_update(AcqRel, Acquire, |n| (n > 1).then(|| n - 1)).is_ok();
        if leave_others() || storage.memory.driver().forked() {
            return;
        }
        let state = storage.lock();
        // A weak handle may have been upgraded before the lock was ours.
        if leave_others() {
            return;
        }
        handles.store(0, Release);
        if state.claims.is_empty() {
            // SAFETY: this was the last handle, there is no claim, and the handle is being dropped.
            unsafe { self.0.bury(state) };
        }
    }
}

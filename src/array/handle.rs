//! The counted handle: how an array is allocated, and how its last handle ends it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::fast_path;
use crate::error::Error;
use crate::log::event;
use crate::memory::{ArrayHeader, DeadBlock, DeviceState, Disposal, HeaderRef, Request, Residency};
use crate::nursery::{Miss, Offer};
use crate::space::{ALIGNMENT, Fit};
use crate::spill::Stored;
use crate::stream::{Stream, StreamState};
use crate::trace::AllocationLog;

pub(crate) struct Handle(HeaderRef);

/// The error is boxed, so that this is returned in registers.
pub(crate) type Allocated = Result<Handle, Box<Error>>;

impl Handle {
    /// An array with a block for `bytes`, unless that is zero.
    #[inline(always)]
    pub(crate) fn allocate(
        memory: &Arc<DeviceState>,
        bytes: usize,
        fit: Fit,
        stream: &Stream,
    ) -> Allocated {
        match stream.usable_state(memory) {
            Some(state) => Self::allocate_on(memory, bytes, fit, (state, stream)),
            None => Self::allocate_on_per_thread_stream(memory, bytes, fit, stream),
        }
    }

    #[cold]
    fn allocate_on_per_thread_stream(
        memory: &Arc<DeviceState>,
        bytes: usize,
        fit: Fit,
        stream: &Stream,
    ) -> Allocated {
        Self::allocate_on(memory, bytes, fit, (&*stream.state(memory)?, stream))
    }

    #[inline(always)]
    fn allocate_on(
        memory: &Arc<DeviceState>,
        bytes: usize,
        fit: Fit,
        (stream, handle): (&StreamState, &Stream),
    ) -> Allocated {
        let len = (bytes + (ALIGNMENT - 1)) & !(ALIGNMENT - 1);
        // Nurseries keep streams from waiting for each other. With only one stream at work, an
        // immovable block gains more from being placed well.
        if fit == Fit::Tight && memory.nurseries.others_are_empty(stream.id()) {
            return Self::allocate_slowly(bytes, fit, (stream, handle), None, None);
        }
        match memory.nurseries.look_up(stream.id(), len) {
            Ok(dead) => Self::reuse(dead, bytes, fit, (stream, handle)),
            Err(miss) => Self::allocate_after_a_miss(miss, bytes, fit, (stream, handle)),
        }
    }

    #[inline(always)]
    fn reuse(dead: DeadBlock, bytes: usize, fit: Fit, on: (&StreamState, &Stream)) -> Allocated {
        let DeadBlock::WithHeader(header) = dead else {
            return Self::allocate_slowly(bytes, fit, on, None, Some(dead));
        };
        event!(TRACE, "malloc/nursery", bytes = bytes.next_multiple_of(ALIGNMENT));
        Ok(Self::logged(header, bytes, on.0))
    }

    #[inline(never)]
    fn allocate_after_a_miss(
        miss: Miss<DeadBlock, Arc<ArrayHeader>>,
        bytes: usize,
        fit: Fit,
        on @ (stream, _): (&StreamState, &Stream),
    ) -> Allocated {
        let (memory, len) = (&*stream.memory, bytes.next_multiple_of(ALIGNMENT));
        // Shed blocks leave the nursery only under the pool's lock, or a thread that is making room
        // could find them in neither.
        let pool = if bytes > 0 && fit == Fit::Quick { memory.try_pool() } else { None };
        let (mut spare, shed) =
            match memory.nurseries.missed(miss, stream.id(), len, pool.is_some()) {
                Offer::Block(dead) => {
                    drop(pool);
                    return Self::reuse(dead, bytes, fit, on);
                }
                Offer::Shed(oldest, next) => (None, (Some(oldest), next)),
                Offer::Spare(spare) => (Some(spare), (None, None)),
                Offer::Nothing => (None, (None, None)),
            };
        if let Some(pool) = pool
            && let Some(header) = fast_path::fill(pool, &mut spare, shed, len, stream)
        {
            return Ok(Self::logged(header, bytes, stream));
        }
        Self::allocate_slowly(bytes, fit, on, spare, None)
    }

    #[inline(always)]
    fn logged(header: Arc<ArrayHeader>, bytes: usize, stream: &StreamState) -> Self {
        stream
            .memory
            .with_log(|log, driver| log.allocated(header.index, bytes, stream.id(), driver));
        Self::first(header)
    }

    #[inline(never)]
    fn allocate_slowly(
        bytes: usize,
        fit: Fit,
        (stream, handle): (&StreamState, &Stream),
        spare: Option<Arc<ArrayHeader>>,
        block: Option<DeadBlock>,
    ) -> Allocated {
        let (memory, len) = (&stream.memory, bytes.next_multiple_of(ALIGNMENT));
        if bytes == 0 {
            return Ok(Self::first(ArrayHeader::new(memory)));
        }
        let spare = spare
            .or_else(|| memory.nurseries.take_spare(stream.id()))
            .or_else(|| memory.pool().spare());
        let header = spare.unwrap_or_else(|| ArrayHeader::new(memory));
        let fenced = match block.and_then(|block| memory.pool().reassign(block, header.index)) {
            Some(fenced) => Some(fenced),
            // Its first use will most likely give it the block of one of the capture's dead
            // temporaries.
            None if fit == Fit::Quick && stream.has_spare_temporary(len) => None,
            None if fit == Fit::Quick && is_for_views(len, stream) => None,
            None => {
                let wait = &mut handle.wait_state();
                let request = &mut Request { fit, ..Request::new(len, header.index, stream, wait) };
                let failed =
                    |log: &AllocationLog, driver: &_| log.failed(bytes, stream.id(), driver);
                Some(stream.allocator.obtain(request).inspect_err(|_| memory.with_log(failed))?)
            }
        };
        let mut state = header.lock();
        state.capacity = len;
        fenced.into_iter().for_each(|fenced| state.set_block(fenced));
        state.home = stream.id();
        drop(state);
        if len <= memory.budget() {
            memory.with_log(|log, driver| log.allocated(header.index, bytes, stream.id(), driver));
        }
        Ok(Self::first(header))
    }

    /// An array with no block yet.
    pub(crate) fn on_host(memory: &Arc<DeviceState>, data: Stored) -> Self {
        let header = ArrayHeader::new(memory);
        let mut state = header.lock();
        state.capacity = data.len().next_multiple_of(ALIGNMENT);
        state.residency = Residency::Elsewhere(memory.adopt_host_data(data));
        drop(state);
        Self::first(header)
    }

    #[inline]
    fn first(header: Arc<ArrayHeader>) -> Self {
        header.touch();
        header.handles.store(1, Release);
        Self(HeaderRef::owning(header))
    }

    /// Another handle, if the array of that generation still has one.
    pub(super) fn revive(header: Arc<ArrayHeader>, generation: u64) -> Option<Self> {
        let state = header.lock();
        if state.generation != generation || header.handles() == state.recomputations_using() {
            return None;
        }
        header.handles.fetch_add(1, Relaxed);
        drop(state);
        // SAFETY: the handle was counted while the array was alive.
        Some(Self(unsafe { HeaderRef::of(&header) }))
    }
}

/// Whether an array is too large for the device, but can be kept off it and used through views.
fn is_for_views(len: usize, stream: &StreamState) -> bool {
    let (budget, spills) = (stream.memory.budget(), &stream.memory.spills);
    len > budget.max(stream.memory.largest_loaded_whole)
        && len <= spills.capacity()
        && stream.allocator.may_evict()
}

impl Deref for Handle {
    type Target = Arc<ArrayHeader>;

    #[inline]
    fn deref(&self) -> &Arc<ArrayHeader> {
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
        Self(unsafe { HeaderRef::of(self) })
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        self.prefetch();
        match fast_path::die(self) {
            Some((work, len)) => {
                // SAFETY: this handle saw the death, and is being dropped.
                unsafe { self.0.take_strong() }.recycle(Disposal::Nursery(work, len))
            }
            None => self.end(),
        }
    }
}

impl Handle {
    /// The general path of `drop`.
    #[inline(never)]
    fn end(&mut self) {
        let header = &**self.0;
        let handles = &header.handles;
        let leave_others =
            || handles.fetch_update(AcqRel, Acquire, |n| (n > 1).then(|| n - 1)).is_ok();
        if leave_others() || header.memory.driver().forked() {
            return;
        }
        let state = header.lock();
        // A weak handle may have been upgraded before the lock was ours.
        if leave_others() {
            return;
        }
        handles.store(0, Release);
        if state.borrows.is_empty() {
            // SAFETY: this was the last handle, there is no borrow, and the handle is being
            // dropped.
            unsafe { self.0.recycle(state) };
        } else {
            state.offer_to_capture(header.index);
        }
    }
}

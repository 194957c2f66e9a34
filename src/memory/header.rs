//! An array's header, and where it goes when the array dies.
//!
//! An array lives while it has a handle or a borrow, or is retained for a recipe; the header's `Arc`
//! only keeps the header's memory. Handles and borrows share one strong reference, a [`HeaderRef`],
//! and the last of them releases it. The count of handles reaches zero only under the array's lock,
//! so exactly one thread sees the death.
//!
//! A dead array's header goes to the nursery together with its block, so that reusing both takes
//! one lock and no host allocation.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::Location;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use super::residency::Residency;
use super::state::{ArrayState, FastPathState};
use super::{DeadBlock, DeviceState};
use crate::backend::os;
use crate::lineage::{Detached, Releaser};
use crate::log::{self, DeferredLogs, event};
use crate::order::{Stamp, StreamId};
use crate::shim::{AtomicU64, AtomicUsize, sleep};
use crate::space::{ArrayIndex, Block, SpanId};
use crate::sync::{Mutex, MutexGuard, Rank, Ranked, SilentGuard};
use crate::tuning::SHORTEST_NAP;

pub(crate) type Source = &'static Location<'static>;

/// How many of a header's cache lines allocating and dropping touch.
const HOT_LINES: usize = 3;

/// Aligned so that two threads' arrays share no cache line.
#[repr(C, align(64))]
pub(crate) struct ArrayHeader {
    pub(crate) memory: Arc<DeviceState>,
    pub(crate) index: ArrayIndex,
    /// The span of its block when its last array died, so that freeing can prefetch without the
    /// lock.
    last_span: AtomicU32,
    pub(crate) handles: AtomicUsize,
    recency: AtomicU64,
    /// The call that made the array, or null.
    source: AtomicPtr<Location<'static>>,
    state: Mutex<ArrayState>,
}

impl ArrayHeader {
    pub(crate) fn new(memory: &Arc<DeviceState>) -> Arc<Self> {
        Self::with_state(memory, |_| ())
    }

    /// A new header, whose state is prepared before any other thread can find it.
    pub(super) fn with_state(
        memory: &Arc<DeviceState>,
        prepare: impl FnOnce(&mut ArrayState),
    ) -> Arc<Self> {
        Self::ranked(memory, Rank::Array, prepare)
    }

    pub(super) fn ranked(
        memory: &Arc<DeviceState>,
        rank: Rank,
        prepare: impl FnOnce(&mut ArrayState),
    ) -> Arc<Self> {
        memory.table.insert(|index, generation| {
            let (home, is_listed) = (memory.own_streams.moves, memory.guarded.lists_all());
            let mut state = ArrayState::new(index, generation, home, is_listed);
            prepare(&mut state);
            Self {
                memory: Arc::clone(memory),
                index,
                last_span: AtomicU32::new(0),
                handles: AtomicUsize::new(0),
                recency: AtomicU64::new(0),
                source: AtomicPtr::default(),
                state: Mutex::new(rank, state),
            }
        })
    }

    /// Runs `visit` under the lock. It logs nothing, and changes nothing that the fast path caches.
    #[inline]
    pub(crate) fn with_state_unchanged<R>(&self, visit: impl FnOnce(&mut ArrayState) -> R) -> R {
        visit(&mut self.state.lock_silently())
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, ArrayState> {
        let mut state = self.state.lock();
        state.fast_path = FastPathState::UNCHECKED;
        state
    }

    /// As [`lock`](Self::lock), once the array is not in transit.
    pub(crate) fn lock_settled(&self) -> MutexGuard<'_, ArrayState> {
        drop(Ranked::new(Rank::Transit).enter());
        self.lock_as_source()
    }

    /// As [`lock_settled`](Self::lock_settled), for a thread that may be loading another array from
    /// this one. A new window waits for its array, and that for the windows that own its bytes, which
    /// wait for nothing.
    pub(super) fn lock_as_source(&self) -> MutexGuard<'_, ArrayState> {
        loop {
            let state = self.lock();
            if !matches!(state.residency, Residency::InTransit) {
                return state;
            }
            drop(state);
            sleep(SHORTEST_NAP);
        }
    }

    #[inline(always)]
    pub(crate) fn lock_silently(&self) -> SilentGuard<'_, ArrayState> {
        let mut state = self.state.lock_silently();
        state.fast_path = FastPathState::UNCHECKED;
        state
    }

    /// Locks without resetting [`ArrayState::fast_path`], which the caller must keep true.
    #[inline(always)]
    pub(crate) fn try_lock_fast(&self) -> Option<SilentGuard<'_, ArrayState>> {
        self.state.try_lock_silently()
    }

    /// Among very many arrays the header is seldom cached. Its lock is a barrier, after which its
    /// lines would be fetched one by one, so this fetches them together first.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        (0..HOT_LINES).for_each(|line| os::prefetch(ptr::from_ref(self).addr() + line * 64));
    }

    pub(crate) fn lock_unless_forked(&self) -> Option<MutexGuard<'_, ArrayState>> {
        (!self.memory.driver().forked()).then(|| self.lock())
    }

    #[inline]
    pub(crate) fn handles(&self) -> usize {
        self.handles.load(Acquire)
    }

    /// The caller holds the lock, and has given up the last handle or borrow.
    #[inline(always)]
    pub(crate) fn note_death(&self, span: SpanId) {
        self.handles.store(0, Release);
        self.last_span.store(span, Relaxed);
    }

    pub(super) fn last_span(&self) -> SpanId {
        self.prefetch();
        self.last_span.load(Relaxed)
    }

    pub(crate) fn recency(&self) -> u64 {
        self.recency.load(Relaxed)
    }

    #[inline]
    pub(crate) fn touch(&self) {
        self.recency.store(self.memory.recency(), Relaxed);
    }

    #[inline]
    pub(crate) fn set_source(&self, source: Source) {
        self.source.store(ptr::from_ref(source).cast_mut(), Relaxed);
    }

    pub(crate) fn source(&self) -> Option<Source> {
        // SAFETY: it is null, or was a static reference.
        unsafe { self.source.load(Relaxed).as_ref() }
    }

    /// Resets the header of an array that has just died, and says where it should go.
    fn die(&self, state: &mut ArrayState) -> Disposal {
        state.reset(&self.memory);
        self.memory.with_log(|log, driver| log.freed(self.index, driver));
        let Some(&Block { span, len, .. }) = state.block() else {
            return Disposal::Spare(state.home);
        };
        self.note_death(span);
        match self.memory.nursery_stamp(&state.usage.writes, state.home) {
            Some(last_work) => Disposal::Nursery(last_work, len),
            None => Disposal::Deferred,
        }
    }

    #[inline(always)]
    pub(crate) fn recycle(self: Arc<Self>, disposal: Disposal) {
        // Cloning the `Arc` instead would write a counter that every thread shares.
        // SAFETY: `self` keeps the memory alive until a nursery has taken it. A nursery takes
        // things only while its stream is open, and that stream holds the memory until it has
        // closed the nursery, which needs the lock that `keep` returns. The reference is not used
        // after that.
        let memory = unsafe { &*Arc::as_ptr(&self.memory) };
        match disposal {
            Disposal::Spare(home) => drop(memory.nurseries.keep_spare(home, self)),
            Disposal::Nursery(last_work, len) => {
                match memory.nurseries.keep(last_work, len, self).map(drop) {
                    Ok(()) => event!(TRACE, "finalise/nursery", bytes = len),
                    Err(unkept) => unkept.defer(),
                }
            }
            Disposal::Deferred => self.defer(),
        }
    }

    #[cold]
    fn defer(self: Arc<Self>) {
        event!(TRACE, "finalise/free");
        Arc::clone(&self.memory).nurseries.defer(DeadBlock::WithHeader(self));
    }
}

impl Drop for ArrayHeader {
    fn drop(&mut self) {
        if !self.memory.driver().forked() {
            let next_generation = self.state.get_mut().generation + 1;
            self.memory.table.remove(self.index, next_generation);
        }
    }
}

/// Where a dead array's header goes.
pub(crate) enum Disposal {
    /// It has no block, and becomes one of that stream's spares.
    Spare(StreamId),
    /// With the last work on its block, and the block's length.
    Nursery(Stamp, usize),
    /// Another stream may still be using its block.
    Deferred,
}

/// The one strong reference that a live array's handles and borrows share. Each of them has a copy,
/// which does not drop it.
pub(crate) struct HeaderRef(ManuallyDrop<Arc<ArrayHeader>>);

impl HeaderRef {
    /// # Safety
    ///
    /// The caller has just added a handle or a borrow to the live array. It uses the result only
    /// until it has removed that and released the lock, or else to [`recycle`](Self::recycle) the
    /// array.
    #[inline(always)]
    pub(crate) unsafe fn of(header: &Arc<ArrayHeader>) -> Self {
        // SAFETY: the copy is never dropped, and the live array's strong reference keeps it valid.
        Self(ManuallyDrop::new(unsafe { ptr::read(header) }))
    }

    /// Takes over a strong reference, which only [`take_strong`](Self::take_strong) releases.
    #[inline(always)]
    pub(crate) fn owning(header: Arc<ArrayHeader>) -> Self {
        Self(ManuallyDrop::new(header))
    }

    /// Takes the strong reference back.
    ///
    /// # Safety
    ///
    /// No other copy of it will be used, and `self` is not used again.
    #[inline(always)]
    pub(crate) unsafe fn take_strong(&self) -> Arc<ArrayHeader> {
        // SAFETY: the original is never dropped, nor used again.
        unsafe { ptr::read(&*self.0) }
    }

    /// # Safety
    ///
    /// The caller has held this lock, the array's own, since it gave up the array's last handle or
    /// borrow, or found it retained with neither. It does not use `self` again.
    pub(crate) unsafe fn recycle(&self, mut state: MutexGuard<ArrayState>) {
        let memory = &self.memory;
        // This thread drops the closures that the death releases only once the block can be reused.
        // The header may be gone by then, so a clone keeps the memory alive. `retain_if_needed` can
        // release some too.
        let mut releaser = None;
        if let Some(value) = state.value {
            let detached = memory.lineage.detach_if_unneeded(value, self.index);
            if detached != Detached::WithNoReleases {
                releaser = Some((Arc::clone(memory), DeferredLogs::new()));
            }
            if detached != Detached::No {
                state.value = None;
            } else if state.retain_if_needed(self.index, memory) {
                return;
            }
        }
        let disposal = self.die(&mut state);
        drop(state);
        // SAFETY: the thread that sees the death takes over the array's strong reference.
        unsafe { self.take_strong() }.recycle(disposal);
        if let Some((memory, deferral)) = releaser {
            drop(deferral);
            log::emit(move || memory.release());
        }
    }
}

impl Deref for HeaderRef {
    type Target = Arc<ArrayHeader>;

    #[inline(always)]
    fn deref(&self) -> &Arc<ArrayHeader> {
        &self.0
    }
}

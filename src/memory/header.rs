//! An array's header, and where it goes when the array dies.
//!
//! The `Arc` keeps only the header's memory; the array lives while it has a handle or a claim.
//! All of those have one count of the `Arc` between them, a [`HeaderRef`], which passes to
//! whichever is last. The count of handles reaches zero only under the array's lock, which makes
//! exactly one thread, the last handle's or the last claim's, see the death. A dead array's header
//! goes to the nursery with its block, so that reusing both takes one lock and no host allocation.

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
use crate::log::event;
use crate::order::{Stamp, StreamId};
use crate::shim::{AtomicU64, AtomicUsize, sleep};
use crate::space::{Block, Owner, SpanId};
use crate::sync::{Mutex, MutexGuard, Rank, Ranked, SilentGuard};
use crate::tuning::SHORTEST_NAP;

pub(crate) type Source = &'static Location<'static>;

/// The cache lines of a header that its array's birth and death touch.
const HOT_LINES: usize = 3;

/// Aligned so that two threads' arrays share no cache line.
#[repr(C, align(64))]
pub(crate) struct ArrayHeader {
    pub(crate) memory: Arc<DeviceState>,
    pub(crate) index: Owner,
    /// Where its block was when it last died.
    last_span: AtomicU32,
    pub(crate) handles: AtomicUsize,
    recency: AtomicU64,
    /// The call that made the array, or null.
    source: AtomicPtr<Location<'static>>,
    state: Mutex<ArrayState>,
}

impl ArrayHeader {
    pub(crate) fn new(memory: &Arc<DeviceState>) -> Arc<Self> {
        memory.table.insert(|index, generation| Self {
            memory: Arc::clone(memory),
            index,
            last_span: AtomicU32::new(0),
            handles: AtomicUsize::new(0),
            recency: AtomicU64::new(0),
            source: AtomicPtr::default(),
            state: Mutex::new(Rank::Array, ArrayState::new(generation, memory.own_streams.moves)),
        })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, ArrayState> {
        let mut state = self.state.lock();
        state.fast_path = FastPathState::UNCHECKED;
        state
    }

    /// As [`lock`](Self::lock), once the array is not in transit.
    pub(crate) fn lock_settled(&self) -> MutexGuard<'_, ArrayState> {
        loop {
            let _order_check = Ranked::new(Rank::Transit).enter();
            let state = self.lock();
            if !matches!(state.residency, Residency::InTransit) {
                return state;
            }
            drop((_order_check, state));
            sleep(SHORTEST_NAP);
        }
    }

    #[inline(always)]
    pub(crate) fn lock_silently(&self) -> SilentGuard<'_, ArrayState> {
        let mut state = self.state.lock_silently();
        state.fast_path = FastPathState::UNCHECKED;
        state
    }

    /// For the short paths, which alone keep [`ArrayState::fast_path`] true.
    #[inline(always)]
    pub(crate) fn try_lock_fast(&self) -> Option<SilentGuard<'_, ArrayState>> {
        self.state.try_lock_silently()
    }

    /// Among very many arrays the header is seldom in the cache, and taking its lock would keep the
    /// processor from fetching its lines side by side.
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

    /// The caller holds the lock, and has given up the last handle or claim.
    #[inline(always)]
    pub(crate) fn note_death(&self, span: SpanId) {
        self.handles.store(0, Release);
        self.last_span.store(span, Relaxed);
    }

    pub(crate) fn last_span(&self) -> SpanId {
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
        self.memory.record(|log, driver| log.freed(self.index, driver));
        let Some(&Block { span, len, .. }) = state.block() else {
            return Disposal::Header(state.home);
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
        // SAFETY: `self` keeps the memory alive until a nursery has it. A nursery keeps things only
        // while open, and its stream holds the memory until it has closed it, under the lock that
        // the keeping call returns. The reference is not used once that is released.
        let memory = unsafe { &*Arc::as_ptr(&self.memory) };
        match disposal {
            Disposal::Header(home) => drop(memory.nurseries.keep_spare(home, self)),
            Disposal::Nursery(last_work, len) => {
                match memory.nurseries.keep(last_work, len, DeadBlock::WithHeader(self)).map(drop) {
                    Ok(()) => event!(TRACE, "finalise/nursery", bytes = len),
                    Err(DeadBlock::WithHeader(unkept)) => unkept.defer(),
                    Err(DeadBlock::Alone(_)) => {}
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

pub(crate) enum Disposal {
    Header(StreamId),
    Nursery(Stamp, usize),
    Deferred,
}

/// A live array's header, as one of its handles or claims holds it.
pub(crate) struct HeaderRef(ManuallyDrop<Arc<ArrayHeader>>);

impl HeaderRef {
    /// # Safety
    ///
    /// The caller counts a handle or makes a claim on the live array, and uses the result only
    /// until it has given that up and released the lock, or else to [`recycle`](Self::recycle) the
    /// array.
    #[inline(always)]
    pub(crate) unsafe fn of(header: &Arc<ArrayHeader>) -> Self {
        // SAFETY: the copy is never dropped, and the live array's own count keeps it valid.
        Self(ManuallyDrop::new(unsafe { ptr::read(header) }))
    }

    /// With a count of its own, which only [`inherit`](Self::inherit) gives up.
    #[inline(always)]
    pub(crate) fn owning(header: Arc<ArrayHeader>) -> Self {
        Self(ManuallyDrop::new(header))
    }

    /// # Safety
    ///
    /// The count is the caller's alone, and `self` is not used again.
    #[inline(always)]
    pub(crate) unsafe fn inherit(&self) -> Arc<ArrayHeader> {
        // SAFETY: the original is never dropped, nor used again.
        unsafe { ptr::read(&*self.0) }
    }

    /// # Safety
    ///
    /// The caller has held this lock, the array's own, since it gave up the array's last handle or
    /// claim. It does not use `self` again.
    pub(crate) unsafe fn recycle(&self, mut state: MutexGuard<ArrayState>) {
        let disposal = self.die(&mut state);
        drop(state);
        // SAFETY: whoever sees the death inherits the array's count.
        unsafe { self.inherit() }.recycle(disposal);
    }
}

impl Deref for HeaderRef {
    type Target = Arc<ArrayHeader>;

    #[inline(always)]
    fn deref(&self) -> &Arc<ArrayHeader> {
        &self.0
    }
}

//! One device's memory, and the header of each array in it.
//!
//! [`DeviceState`] is what all of a runtime's arrays share. It lives until the last handle of any
//! kind is gone. [`Rank`] gives the order in which locks are taken.

mod admission;
mod borrows;
mod demote;
mod describe;
mod detours;
mod gather;
mod guarded;
mod header;
mod host_buffer;
mod host_data;
mod migrate;
mod pool;
mod reloads;
mod request;
mod residency;
mod state;
mod stats;
mod usage;
mod values;
mod waiters;
mod wakers;
mod windows;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rustc_hash::FxHashSet;

use self::admission::AdmissionQueue;
pub(crate) use self::admission::Turn;
pub(crate) use self::borrows::{Access, BorrowRecord, Group, Holder, RecordIndex};
pub(crate) use self::detours::Detour;
use self::detours::Detours;
pub(crate) use self::gather::{Target, Unread};
use self::guarded::GuardedArrays;
pub(crate) use self::header::{ArrayHeader, Disposal, HeaderRef, Source};
pub(crate) use self::host_buffer::{HostBuffer, chunk_len, upload_slice};
use self::host_data::HostDataBytes;
pub(crate) use self::pool::Pool;
use self::reloads::Reloads;
pub(crate) use self::request::{
    ArrayUse, BlockAllocator, Effort, RangeLocks, Request, Uses, WaitState,
};
pub(crate) use self::residency::{Contents, Residency};
pub(crate) use self::state::{Announcement, ArrayState, FastPathState};
pub(crate) use self::values::StepHandle;
pub(crate) use self::waiters::{Blocked, Limits as WaitLimits, Waiters, Wanted};
pub(crate) use self::wakers::Awaited;
use self::wakers::Wakers;
pub(crate) use self::windows::Window;
use crate::backend::Driver;
use crate::error::Result;
use crate::lineage::Lineage;
use crate::log::event;
use crate::nursery::Nurseries;
use crate::order::{Fences, Order, Stamp, StreamId};
use crate::shim::AtomicU64;
use crate::space::{ALIGNMENT, ArrayIndex, Fenced, HostPool, Limits, Occupant, Pages, SpanId};
use crate::spill::Spills;
use crate::sync::{Mutex, MutexGuard, Rank, SilentGuard};
use crate::table::Table;
use crate::thread;
use crate::trace::{AllocationLog, TimelineRecorder};
use crate::tuning::{BAND_SHARE, LARGEST_BAND, RECENCY_STEP};

/// A block that no live array needs.
pub(crate) enum DeadBlock {
    /// It is still in its dead array's header, so that the two are reused together.
    WithHeader(Arc<ArrayHeader>),
    /// Given up by an array that lives on.
    Alone(Box<Fenced>),
}

impl From<Arc<ArrayHeader>> for DeadBlock {
    #[inline(always)]
    fn from(header: Arc<ArrayHeader>) -> Self {
        Self::WithHeader(header)
    }
}

impl DeadBlock {
    /// For prefetching only.
    pub(crate) fn span(&self) -> SpanId {
        match self {
            Self::WithHeader(header) => header.last_span(),
            Self::Alone(fenced) => fenced.block.span,
        }
    }
}

/// The runtime's own streams.
#[derive(Clone, Copy)]
pub(crate) struct OwnStreams {
    pub(crate) moves: StreamId,
    pub(crate) up: StreamId,
    down: StreamId,
}

pub(crate) struct DeviceState {
    pub(crate) order: Order,
    pub(crate) table: Table<ArrayHeader>,
    pub(crate) nurseries: Nurseries<DeadBlock, Arc<ArrayHeader>>,
    own_streams: OwnStreams,
    pub(crate) staging: HostPool,
    pub(crate) spills: Box<Spills>,
    pub(crate) waiters: Box<Waiters>,
    wakers: Box<Mutex<Wakers>>,
    pub(crate) largest_loaded_whole: usize,
    /// For calls that come with no stream of this runtime.
    pub(crate) allocator: OnceLock<Weak<dyn BlockAllocator>>,
    /// The budget in whole pages, for choices that need not be exact.
    pub(crate) budget: std::sync::atomic::AtomicUsize,
    pub(crate) admission: AdmissionQueue,
    pub(crate) guarded: GuardedArrays,
    pub(crate) traffic: Traffic,
    pub(crate) reloads: Box<Mutex<Reloads>>,
    /// The arrays whose announcements the eviction policy has yet to read.
    pub(crate) announced: Box<Mutex<FxHashSet<ArrayIndex>>>,
    pub(crate) lineage: Box<Lineage>,
    pub(crate) timeline: Option<Box<TimelineRecorder>>,
    log: Option<Box<AllocationLog>>,
    pool: Mutex<Pool>,
}

/// Counters that the slow path writes. They have cache lines of their own, so that the fast path's
/// reads of their neighbours stay cheap.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Traffic {
    recency_floor: AtomicU64,
    pub(crate) moved: AtomicU64,
    pub(crate) evicted: AtomicU64,
    pub(crate) loaded: AtomicU64,
    pub(crate) prefetched: AtomicU64,
    pub(crate) written_back: AtomicU64,
    pub(crate) recomputed: AtomicU64,
    /// The sum of `loaded` and `written_back` when [`DeviceState::evict`] last dropped clean spills.
    copied_at_last_drop: AtomicU64,
    pub(crate) host_data: HostDataBytes,
    pub(crate) young_collections: AtomicU64,
    pub(crate) full_collections: AtomicU64,
    /// The uploads that are being queued now. Only a hint, so loom need not see it.
    pub(crate) loading: std::sync::atomic::AtomicUsize,
}

impl DeviceState {
    pub(crate) fn new(
        driver: Driver,
        limits: Limits,
        nursery_limit: usize,
        spills: Spills,
        (patience, largest_loaded_whole): (Duration, usize),
        log: Option<AllocationLog>,
        timeline: bool,
    ) -> Result<Arc<Self>> {
        let order = Order::new(driver);
        let open = || -> Result<_> {
            Ok(OwnStreams {
                moves: order.open_owned()?,
                up: order.open_owned()?,
                down: order.open_owned()?,
            })
        };
        let own_streams = open().inspect_err(|_| _ = order.shut_down())?;
        log.iter().for_each(|log| log.begin(&order.driver));
        let nurseries = Nurseries::new(nursery_limit);
        nurseries.add(own_streams.down);
        let admission = AdmissionQueue::new();
        admission.detours.set(Detour::Logging, log.as_ref().is_some_and(|log| log.has_uses));
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            order,
            table: Table::new(),
            nurseries,
            own_streams,
            staging: HostPool::new(usize::MAX),
            spills: Box::new(spills),
            waiters: Box::new(Waiters::new(patience)),
            wakers: Box::new(Mutex::with_default(Rank::Wakers)),
            largest_loaded_whole,
            allocator: OnceLock::new(),
            budget: limits.usable_budget().into(),
            admission,
            guarded: GuardedArrays::new(),
            traffic: Traffic::default(),
            reloads: Box::new(Mutex::with_default(Rank::Reloads)),
            announced: Box::new(Mutex::with_default(Rank::Announced)),
            lineage: Box::new(Lineage::new(this.clone(), limits.budget)),
            timeline: timeline.then(|| Box::new(TimelineRecorder::new())),
            log: log.map(Box::new),
            pool: Mutex::new(Rank::Pool, Pool::new(Pages::new(limits))),
        }))
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        &self.order.driver
    }

    #[inline(always)]
    pub(crate) fn detours(&self) -> &Detours {
        &self.admission.detours
    }

    pub(crate) fn budget(&self) -> usize {
        self.budget.load(Relaxed)
    }

    /// The most that one guard of a copy in bands takes.
    pub(crate) fn band_len(&self) -> usize {
        (self.budget() / BAND_SHARE).min(LARGEST_BAND).next_multiple_of(ALIGNMENT).max(ALIGNMENT)
    }

    /// Whether `len` more bytes fit with nothing evicted.
    pub(crate) fn has_room_for(&self, len: usize) -> Result<bool> {
        let mut pool = self.pool();
        pool.free_deferred(self, None);
        let free =
            pool.pages.space.free_bytes() + pool.pending_bytes + self.nurseries.totals().bytes;
        Ok(free >= len || free + pool.pages.room(&self.order)? >= len)
    }

    /// Runs `visit` under the lock of the array that holds a block, if one does.
    pub(crate) fn with_header<R>(
        &self,
        occupant: &Occupant,
        visit: impl FnOnce(&Arc<ArrayHeader>, &mut ArrayState) -> R,
    ) -> Option<R> {
        let header = self.table.get(occupant.owner)?;
        let mut state = header.lock();
        let holds_it = state.block().is_some_and(|block| block.span == occupant.span);
        holds_it.then(|| visit(&header, &mut state))
    }

    #[inline(always)]
    pub(crate) fn is_recording(&self) -> bool {
        self.log.is_some()
    }

    /// Runs `write` if there is an allocation log.
    #[inline]
    pub(crate) fn with_log(&self, write: impl FnOnce(&AllocationLog, &Driver)) {
        if let Some(log) = &self.log {
            write(log, self.driver());
        }
    }

    /// Locks the free space. A drop must not call this, since the holder may be waiting for the
    /// device.
    pub(crate) fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock()
    }

    #[inline(always)]
    pub(crate) fn try_pool(&self) -> Option<SilentGuard<'_, Pool>> {
        self.pool.try_lock_silently()
    }

    /// The pool, unless another thread has it.
    pub(crate) fn pool_if_free(&self) -> Option<MutexGuard<'_, Pool>> {
        self.pool.try_lock()
    }

    /// Whether some thread is making room or queueing an upload, either of which can take long.
    fn is_busy(&self) -> bool {
        self.traffic.loading.load(Relaxed) > 0 || self.try_pool().is_none()
    }

    /// A number that means "used just now". Such numbers are in exact order within a thread, and in
    /// order between threads to within one slow allocation.
    #[inline]
    pub(crate) fn recency(&self) -> u64 {
        thread::next_recency(self.traffic.recency_floor.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn advance_recency(&self) {
        self.traffic.recency_floor.store(self.recency() + RECENCY_STEP, Relaxed);
    }

    /// The stamp under which a block can enter the nursery of `home`. `None` if another stream may
    /// still be using the block.
    #[inline]
    fn nursery_stamp(&self, fences: &Fences, home: StreamId) -> Option<Stamp> {
        self.order.is_clear(fences, home).then(|| fences.of(home))
    }

    /// Frees a block whose array lives on. It goes to the nursery of `home`, if that is given.
    pub(crate) fn give_up(&self, fenced: Fenced, home: Option<StreamId>) {
        let last_work = home.and_then(|home| self.nursery_stamp(&fenced.fences, home));
        let (len, dead) = (fenced.block.len, DeadBlock::Alone(Box::new(fenced)));
        let kept = match last_work {
            Some(stamp) => self.nurseries.keep(stamp, len, dead).map(drop),
            None => Err(dead),
        };
        event!(TRACE, if kept.is_ok() { "finalise/nursery" } else { "finalise/free" }, bytes = len);
        kept.unwrap_or_else(|dead| self.nurseries.defer(dead));
    }

    /// Drops the headers that are kept for reuse, since each keeps `self` alive. Called once no
    /// runtime handle or stream is left to allocate with.
    pub(crate) fn close(&self) {
        self.nurseries.shut_down();
        self.pool().drop_spares();
    }
}

impl Drop for DeviceState {
    fn drop(&mut self) {
        if self.driver().forked() || !self.order.shut_down() {
            return;
        }
        self.with_log(|log, driver| log.close(driver));
        self.lineage.destroy_timers(self.driver());
        // SAFETY: every stream's work has finished, and no handle is left to start more.
        unsafe {
            self.pool().pages.release_all(&self.order);
            self.staging.release_all(&self.order);
            self.spills.release_all(&self.order);
        }
    }
}

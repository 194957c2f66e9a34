//! Everything that arrays share, alive until the last handle of any kind is gone.
//!
//! Locks are taken in this order: the pool, one array, one nursery, then any of the rest, which
//! lead to no others but the clocks'.

mod admission;
mod at_once;
mod borrows;
mod describe;
mod header;
mod host_buffer;
mod migrate;
mod pool;
mod request;
mod state;
mod usage;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

pub(crate) use self::admission::Turn;
use self::admission::Turnstile;
pub(crate) use self::at_once::{Plain, is_idle_and_plain};
pub(crate) use self::borrows::{Claim, Holder, Place};
pub(crate) use self::header::{Remains, Share, Source, Storage};
pub(crate) use self::host_buffer::{CHUNK, Pinned, upload_slice};
pub(crate) use self::pool::Pool;
pub(crate) use self::request::{Patience, Request, Supply};
pub(crate) use self::state::{Contents, HostCopy, State};
use crate::backend::Driver;
use crate::error::Result;
use crate::log::event;
use crate::nursery::Nurseries;
use crate::order::{Fences, Lane, Order, Stamp};
use crate::space::{Fenced, Limits, Pages, PinnedPool, SpanId};
use crate::sync::{AtomicU64, Mutex, MutexGuard, SilentGuard};
use crate::table::Table;
use crate::thread;
use crate::trace::Recorder;

/// How far a slow allocation lifts every thread's recency: more than one thread's uses between two.
const RECENCY_STEP: u64 = 1 << 16;

/// A block that no live array needs.
pub(crate) enum Dead {
    /// Still with its dead array's header, so that the two are reused together.
    Whole(Arc<Storage>),
    /// Given up by an array that lives on.
    Bare(Box<Fenced>),
}

impl Dead {
    /// For prefetching only.
    pub(crate) fn span(&self) -> SpanId {
        match self {
            Self::Whole(storage) => storage.last_span(),
            Self::Bare(fenced) => fenced.block.span,
        }
    }
}

/// The runtime's own streams.
#[derive(Clone, Copy)]
pub(crate) struct Lanes {
    pub(crate) moves: Lane,
    pub(crate) up: Lane,
    pub(crate) down: Lane,
}

pub(crate) struct Memory {
    pub(crate) order: Order,
    pub(crate) table: Table<Storage>,
    pub(crate) nurseries: Nurseries<Dead, Arc<Storage>>,
    pub(crate) lanes: Lanes,
    pub(crate) staging: PinnedPool,
    pub(crate) spills: PinnedPool,
    pub(crate) turnstile: Turnstile,
    pub(crate) traffic: Traffic,
    /// Called, with no lock held, when an array has been brought to the device.
    pub(crate) on_load: OnceLock<Box<dyn Fn() + Send + Sync>>,
    recorder: Option<Box<Recorder>>,
    pool: Mutex<Pool>,
}

/// What the slow path writes, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Traffic {
    recency_floor: AtomicU64,
    pub(crate) moved: AtomicU64,
    pub(crate) evicted: AtomicU64,
    pub(crate) loaded: AtomicU64,
    /// The uploads that are being queued now. Only a hint, so loom need not see it.
    pub(crate) loading: std::sync::atomic::AtomicUsize,
}

impl Memory {
    pub(crate) fn new(
        driver: Driver,
        limits: Limits,
        nursery_limit: usize,
        spill_limit: usize,
        recorder: Option<Recorder>,
    ) -> Result<Arc<Self>> {
        let order = Order::new(driver);
        let open = || {
            Ok(Lanes {
                moves: order.open_owned()?,
                up: order.open_owned()?,
                down: order.open_owned()?,
            })
        };
        let lanes = open().inspect_err(|_| _ = order.shut_down())?;
        recorder.iter().for_each(|recorder| recorder.begin(&order.driver));
        let nurseries = Nurseries::new(nursery_limit);
        nurseries.add(lanes.down);
        Ok(Arc::new(Self {
            order,
            table: Table::new(),
            nurseries,
            lanes,
            staging: PinnedPool::new(usize::MAX),
            spills: PinnedPool::new(spill_limit),
            turnstile: Turnstile::new(),
            traffic: Traffic::default(),
            on_load: OnceLock::new(),
            recorder: recorder.map(Box::new),
            pool: Mutex::new(Pool::new(Pages::new(limits))),
        }))
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        &self.order.driver
    }

    pub(crate) fn announce_load(&self) {
        self.on_load.get().inspect(|listener| listener());
    }

    #[inline(always)]
    pub(crate) fn is_recording(&self) -> bool {
        self.recorder.is_some()
    }

    /// Runs `write` if there is an allocation log.
    #[inline]
    pub(crate) fn record(&self, write: impl FnOnce(&Recorder, &Driver)) {
        if let Some(recorder) = &self.recorder {
            write(recorder, self.driver());
        }
    }

    /// Its holder may wait for the device, so no `Drop` takes it while anything can allocate.
    pub(crate) fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock()
    }

    #[inline(always)]
    pub(crate) fn pool_at_once(&self) -> Option<SilentGuard<'_, Pool>> {
        self.pool.try_lock_silently()
    }

    /// Whether some thread is making room or queueing an upload, either of which can take long.
    pub(crate) fn is_busy(&self) -> bool {
        self.traffic.loading.load(Relaxed) > 0 || self.pool_at_once().is_none()
    }

    /// A stamp for "used just now": exact within a thread, and between threads to within one slow
    /// allocation.
    #[inline]
    pub(crate) fn recency(&self) -> u64 {
        thread::next_recency(self.traffic.recency_floor.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn advance_recency(&self) {
        self.traffic.recency_floor.store(self.recency() + RECENCY_STEP, Relaxed);
    }

    /// The last work of `home` on a block, if no other stream may still be using it.
    #[inline]
    pub(crate) fn nursery_stamp(&self, fences: &Fences, home: Lane) -> Option<Stamp> {
        self.order.is_clear(fences, home).then(|| fences.of(home))
    }

    /// Lets go of a block whose array lives on, to the nursery of `home` if that is given.
    pub(crate) fn give_up(&self, fenced: Fenced, home: Option<Lane>) {
        let last_work = home.and_then(|home| self.nursery_stamp(&fenced.fences, home));
        let (len, dead) = (fenced.block.len, Dead::Bare(Box::new(fenced)));
        let kept = match last_work {
            Some(stamp) => self.nurseries.keep(stamp, len, dead).map(drop),
            None => Err(dead),
        };
        event!(TRACE, if kept.is_ok() { "finalise/nursery" } else { "finalise/free" }, bytes = len);
        kept.unwrap_or_else(|dead| self.nurseries.post(dead));
    }

    /// Drops the headers that are kept for reuse, since each keeps `self` alive. Called once no
    /// runtime handle or stream is left to allocate with.
    pub(crate) fn close(&self) {
        self.nurseries.shut_down();
        self.pool().drop_spares();
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.driver().forked() || !self.order.shut_down() {
            return;
        }
        // SAFETY: every stream's work has finished, and no handle is left to start more.
        unsafe {
            self.pool().pages.release_all(&self.order);
            self.staging.release_all(&self.order);
            self.spills.release_all(&self.order);
        }
    }
}

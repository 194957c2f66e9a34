//! Calls other languages' collectors, and leaves requests for those that cannot be called now.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use gpugc_collector::{Depth, Remote, Request};

use super::{Attached, Key};
use crate::backend::{Driver, Process};
use crate::shim::{AtomicBool, AtomicU64, thread_local};
use crate::sync::{Mutex, Rank};

/// What the runtime asks of a foreign collector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pressure {
    /// The device bytes that are wanted: `usize::MAX` for all that can be had.
    pub bytes: usize,
    /// How hard to try. A collector without generations may ignore [`Depth::Young`].
    pub depth: Depth,
}

thread_local! {
    static IN_HOOK: Cell<bool> = const { Cell::new(false) };
}

/// Returns whether the hook ran: an allocation inside one hook calls no other, nor the same again.
pub(super) fn run_hook(
    hook: impl Deref<Target: Fn(Pressure)>,
    pressure: Pressure,
    driver: &Driver,
) -> bool {
    let runs = !IN_HOOK.with(|in_hook| in_hook.replace(true));
    if runs {
        driver.contain("a collector hook", || hook(pressure));
        IN_HOOK.with(|in_hook| in_hook.set(false));
    }
    // It may have been detached meanwhile, and its drop is user code too.
    driver.contain("dropping a collector hook", || drop(hook));
    runs
}

/// Requests for one collector, merged until it answers.
pub(crate) struct PendingRequest {
    is_waiting: AtomicBool,
    /// The waiting request, and the number of the latest.
    request: Mutex<(Option<Pressure>, u64)>,
    answered: AtomicU64,
    process: Process,
}

impl PendingRequest {
    pub(crate) fn new() -> Self {
        let (is_waiting, answered) = (AtomicBool::new(false), AtomicU64::new(0));
        Self {
            is_waiting,
            request: Mutex::with_default(Rank::PendingRequest),
            answered,
            process: Process::current(),
        }
    }

    /// Returns the request's number.
    pub(super) fn post(&self, pressure: Pressure) -> u64 {
        let (waiting, latest) = &mut *self.request.lock();
        let Pressure { bytes, depth } = waiting.unwrap_or(pressure);
        *waiting =
            Some(Pressure { bytes: bytes.max(pressure.bytes), depth: depth.max(pressure.depth) });
        self.is_waiting.store(true, Relaxed);
        *latest += 1;
        *latest
    }

    /// Gives any waiting request to `collect`, which says whether it ran. Returns the same.
    #[inline]
    pub(crate) fn answer(&self, collect: impl FnOnce(Pressure) -> bool) -> bool {
        if !self.is_waiting.load(Relaxed) || !self.process.is_current() {
            return false;
        }
        let mut request = self.request.lock();
        let (waiting, number) = (request.0.take(), request.1);
        self.is_waiting.store(false, Relaxed);
        drop(request);
        let Some(pressure) = waiting else { return false };
        let ran = collect(pressure);
        if ran {
            self.answered.fetch_max(number, Release);
        } else {
            self.post(pressure);
        }
        ran
    }

    fn has_answered(&self, number: u64) -> bool {
        self.answered.load(Acquire) >= number
    }

    /// Nobody need wait for a collector that is gone.
    pub(crate) fn close(&self) {
        self.answered.store(u64::MAX, Release);
    }
}

/// The receipt for a request to another thread's collector.
#[derive(Clone)]
pub(super) enum Awaited {
    Heap(Remote, Request),
    Foreign(Arc<PendingRequest>, u64),
}

impl Awaited {
    pub(super) fn is_answered(&self) -> bool {
        match self {
            Self::Heap(remote, request) => remote.answered(request),
            Self::Foreign(pending, number) => pending.has_answered(*number),
        }
    }
}

/// Which of one thread's collectors have been asked, so that its safe points need not look at all.
pub(super) struct ThreadRequests {
    any: AtomicBool,
    /// The latest request to each.
    unanswered: Mutex<BTreeMap<(Phase, Key), Awaited>>,
}

/// Hooks run first, since what they free may be all that holds a heap's garbage.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Hooks,
    Heaps,
}

impl ThreadRequests {
    pub(super) fn new() -> Self {
        Self { any: AtomicBool::new(false), unanswered: Mutex::with_default(Rank::PendingRequest) }
    }

    #[inline]
    pub(super) fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    pub(super) fn add(&self, attachment: Key, awaited: Awaited) {
        let phase = if matches!(awaited, Awaited::Heap(..)) { Phase::Heaps } else { Phase::Hooks };
        let mut unanswered = self.unanswered.lock();
        unanswered.insert((phase, attachment), awaited);
        self.any.store(true, Relaxed);
    }

    /// Gives each asked collector to `answer`, which says whether it is still attached. One that
    /// cannot run now stays listed for the next safe point.
    pub(super) fn answer(&self, mut answer: impl FnMut(Key) -> bool) {
        // No hook runs inside another, so there they are not even visited.
        let mut from = (if IN_HOOK.with(Cell::get) { Phase::Heaps } else { Phase::Hooks }, 0);
        loop {
            let next = self.unanswered.lock().range(from..).next().map(|(&key, _)| key);
            let Some(asked @ (phase, attachment)) = next else { return };
            from = (phase, attachment + 1);
            let attached = answer(attachment);
            let mut unanswered = self.unanswered.lock();
            if !attached || unanswered.get(&asked).is_some_and(Awaited::is_answered) {
                unanswered.remove(&asked);
                self.any.store(!unanswered.is_empty(), Relaxed);
            }
        }
    }
}

/// Takes the runtime's requests for a collector that cannot run inside an allocation. Made by
/// [`Runtime::attach_polled`](crate::Runtime::attach_polled).
#[must_use = "the collector is detached when this drops"]
pub struct Polled {
    pub(crate) pending: Arc<PendingRequest>,
    pub(super) _attached: Attached,
}

impl Polled {
    /// Calls `collect` if there has been pressure since the last call, and returns whether it did.
    /// With none, this is one atomic load.
    ///
    /// Call it at the collector's safe points, and after an out-of-memory error, before trying
    /// again. Other threads' allocations wait for it as they do for a heap.
    #[inline]
    pub fn poll(&self, collect: impl FnOnce(Pressure)) -> bool {
        self.pending.answer(|pressure| {
            collect(pressure);
            true
        })
    }
}

impl fmt::Debug for Polled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Polled").finish_non_exhaustive()
    }
}

//! What to do when an allocation misses the nursery: the ladder, cheapest rung first.

mod census;
mod collect;
mod compact;
mod evict;
mod idle;
mod libraries;
mod reclaim;
mod rungs;

use std::sync::Arc;
use std::time::Duration;

use gpugc_collector::Depth;

use self::collect::{Asked, Collectors, Pacer};
pub use self::collect::{Attached, Polled, Pressure, SharedHook};
use self::evict::Victims;
pub(crate) use self::idle::IdleTrim;
pub(crate) use self::libraries::ResourceOwner;
pub use self::reclaim::GcReport;
use crate::error::{Error, OutOfMemory, Result};
use crate::memory::{BlockAllocator, DeviceState, Request};
use crate::resource::Resources;
use crate::shim::AtomicUsize;
use crate::space::Fenced;
use crate::sync::{Mutex, Rank};

const LARGEST_IN_AN_ERROR: usize = 3;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) evict: bool,
    pub(crate) stress: bool,
    /// How long an allocation waits for other threads before it fails.
    pub(crate) patience: Duration,
}

/// Held by every runtime handle and stream, so it lives for as long as anything can allocate.
pub(crate) struct Ladder {
    pub(crate) memory: Arc<DeviceState>,
    pub(crate) collectors: Arc<Collectors>,
    pub(crate) resources: Arc<Resources>,
    pub(crate) settings: Settings,
    pub(crate) pacer: Mutex<Pacer>,
    /// Locked only under the pool's lock.
    victims: Mutex<Victims>,
    /// The bytes that a thread allocates between two looks at whether to ask collectors early.
    look_every: AtomicUsize,
    idle_trim: Option<IdleTrim>,
}

/// What one allocation has tried so far.
pub(crate) struct Attempt {
    report: OutOfMemory,
    /// The other threads' heaps that were asked for a full collection, once that has happened.
    asked: Option<Asked>,
    /// Some block was changing hands during the last pass, which may have hidden room.
    unsettled: bool,
}

impl Attempt {
    fn new(requested: usize) -> Self {
        Self {
            report: OutOfMemory { requested, ..OutOfMemory::default() },
            asked: None,
            unsettled: false,
        }
    }

    fn silent_threads(&self) -> Vec<String> {
        self.asked.as_ref().map(Asked::silent).unwrap_or_default()
    }
}

impl BlockAllocator for Ladder {
    fn obtain(&self, request: &mut Request) -> Result<Fenced> {
        // Rung 1, this stream's nursery, was the caller's. Rung 2: the free space.
        let busy_bytes = match self.take_free_space(request)? {
            Ok(found) => return Ok(found),
            Err(busy_bytes) => busy_bytes,
        };
        let mut attempt = Attempt::new(request.len);

        // Rung 3: a paced collection, so that garbage does not fill a device that others share.
        if self.collect_if_due(&mut attempt)
            && let Some(found) = self.reuse(request)
        {
            return Ok(found);
        }

        // Rung 4: new pages, or blocks that another stream has not finished with.
        if let Some(found) = self.grow_or_borrow(request, busy_bytes)? {
            return Ok(found);
        }

        // Rung 5: collect, the young and then everything.
        for depth in [Depth::Young, Depth::Full] {
            if self.collect_under_pressure(depth, &mut attempt)
                && let Some(found) = self.reuse_or_grow(request)?
            {
                return Ok(found);
            }
        }

        let mut dropped_resources = false;
        loop {
            // Rungs 6 and 7: compact and evict, with the space to ourselves.
            attempt.report.silent_threads = attempt.silent_threads();
            if let Some(found) = self.compact_or_evict(request, &mut attempt)? {
                return Ok(found);
            }
            if attempt.asked.is_none() {
                // The full collection was skipped as fruitless, but one precedes every error.
                self.collect(Depth::Full, &mut attempt);
                continue;
            }
            // A dead or cached resource may hold a charge, an array or a pin.
            if !std::mem::replace(&mut dropped_resources, true) && self.resources.drop_all_unused()
            {
                continue;
            }
            // Rung 8: wait for other threads.
            if !self.wait_for_others(request, &attempt) {
                return Err(self.out_of_memory(attempt));
            }
        }
    }
}

impl Ladder {
    pub(crate) fn new(
        memory: Arc<DeviceState>,
        settings: Settings,
        idle_trim: Option<IdleTrim>,
    ) -> Self {
        let (pacer, victims) =
            (Mutex::with_default(Rank::Pacer), Mutex::with_default(Rank::Victims));
        let (collectors, resources) =
            (Arc::new(Collectors::new()), Arc::new(Resources::new(&memory, settings.patience)));
        Self {
            memory,
            collectors,
            resources,
            settings,
            pacer,
            victims,
            look_every: AtomicUsize::new(0),
            idle_trim,
        }
    }

    fn out_of_memory(&self, Attempt { mut report, .. }: Attempt) -> Error {
        report.largest = self.memory.largest_arrays(LARGEST_IN_AN_ERROR, |_| ());
        report.foreign = self.memory.foreign_bytes();
        Error::OutOfMemory(Box::new(report))
    }

    /// Answers other threads' requests to collect, before this one allocates `bytes`.
    #[inline]
    pub(crate) fn safepoint(&self, bytes: usize) {
        if self.collectors.any() && !self.memory.driver().forked() {
            self.answer_requests(bytes);
        }
    }

    fn answer_requests(&self, bytes: usize) {
        if self.settings.stress {
            self.collect(Depth::Full, &mut Attempt::new(bytes));
        }
        self.ask_early(bytes);
        self.collectors.answer(self.memory.driver());
    }
}

impl Drop for Ladder {
    fn drop(&mut self) {
        if self.memory.driver().forked() {
            std::mem::forget(self.idle_trim.take());
        } else {
            self.idle_trim = None;
            self.memory.close();
        }
    }
}

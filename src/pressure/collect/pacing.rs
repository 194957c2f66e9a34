//! When to collect.
//!
//! Before memory grows, the young are collected if enough device bytes have been allocated since
//! the last time. "Enough" is relative to what survived, so collections that yield little come ever
//! more rarely, and it doubles while they take too much of the time. Garbage that died old shows
//! as survivors, so once those have doubled the collection is a full one.
//!
//! A collector that answers later, on its own thread or when polled, would be too late if it were
//! asked only then: memory would grow a little at each request. So while there is one, the same
//! test is also made every so many bytes, whether or not they came from the nursery.
//!
//! A full collection that found nothing is not repeated, paced or under pressure, until that would
//! take little of the time.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use gpugc_collector::Depth;

use super::hooks::Pressure;
use crate::log::event;
use crate::pressure::Ladder;
use crate::pressure::ladder::Attempt;
use crate::shim::sleep;
use crate::thread;
use crate::tuning::{
    CHECKS_PER_STEP, COLLECTION_GRACE, COLLECTION_TIME_SHARE, COLLECTOR_NAP, GRACE_NAPS,
    MOST_STEP_DOUBLINGS, NEGLIGIBLE_PAUSE, SLOW_COLLECTIONS_PER_DOUBLING, SMALLEST_COLLECTION_STEP,
};

#[derive(Default)]
pub(crate) struct Pacer {
    /// The running total of allocated bytes at the last collection.
    allocated: u64,
    survived: usize,
    survived_full: usize,
    last_end: Option<Instant>,
    slow_in_a_row: u32,
    next_full: Option<Instant>,
    /// Arrays have been evicted since a collection last freed anything.
    pub(crate) evicting: bool,
}

/// The bytes of arrays and resources together.
struct Gauge {
    held: usize,
    /// The bytes of arrays alone.
    live: usize,
    /// A running total.
    allocated: u64,
    budget: usize,
}

/// What one collection of this thread's heaps gave.
#[derive(Default)]
pub(crate) struct Yield {
    pub(crate) objects: usize,
    /// The bytes of arrays and resources.
    pub(crate) bytes: usize,
    pub(crate) array_bytes: usize,
}

impl Ladder {
    pub(in crate::pressure) fn ask_early(&self, bytes: usize) {
        if thread::has_allocated(bytes, self.check_every.load(Relaxed)) {
            let budget = self.memory.pool().pages.limits.budget;
            self.check_every
                .store(SMALLEST_COLLECTION_STEP.min(budget / 4) / CHECKS_PER_STEP, Relaxed);
            if self.collectors.any_deferred() {
                self.collect_if_due(&mut Attempt::new(bytes));
            }
        }
    }

    /// Makes a paced collection if one is due. Returns whether it did.
    pub(in crate::pressure) fn collect_if_due(&self, attempt: &mut Attempt) -> bool {
        if !self.collectors.any() {
            return false;
        }
        let Gauge { allocated, budget, .. } = self.gauge();
        let deferred = self.collectors.any_deferred();
        let pacer = self.pacer.lock();
        let smallest = SMALLEST_COLLECTION_STEP.min(budget / 4);
        let doublings =
            (pacer.slow_in_a_row / SLOW_COLLECTIONS_PER_DOUBLING).min(MOST_STEP_DOUBLINGS);
        let mut step = smallest.max(pacer.survived / 2).saturating_mul(1 << doublings);
        if deferred {
            // Leave it time to answer before the budget is full.
            step =
                step.min(budget.saturating_sub(pacer.survived) / 2).max(smallest / CHECKS_PER_STEP);
        }
        if allocated.saturating_sub(pacer.allocated) < step as u64 {
            return false;
        }
        let full =
            pacer.survived > 2 * pacer.survived_full + smallest && !pacer.too_soon_for_full();
        drop(pacer);
        self.collect(if full { Depth::Full } else { Depth::Young }, attempt);
        true
    }

    /// Collects, unless the attempt has already had a full collection. Returns whether it did.
    pub(in crate::pressure) fn collect_under_pressure(
        &self,
        depth: Depth,
        attempt: &mut Attempt,
    ) -> bool {
        if attempt.asked.is_some() {
            return false;
        }
        attempt.collection_helped =
            self.resources.reap_finished() | (self.collect(depth, attempt).bytes > 0);
        true
    }

    /// Whether the last full collection found nothing, and was too recent for its cost.
    pub(in crate::pressure) fn too_soon_for_full(&self) -> bool {
        self.pacer.lock().too_soon_for_full()
    }

    /// Waits for the threads that were asked to collect, until they have or there is `enough`.
    pub(in crate::pressure) fn await_answers(&self, attempt: &Attempt, enough: &dyn Fn() -> bool) {
        let start = Instant::now();
        while !attempt.silent_threads().is_empty()
            && start.elapsed() < self.settings.patience
            && !enough()
        {
            self.collectors.answer(self.memory.driver());
            sleep(COLLECTOR_NAP);
        }
    }

    /// Collects this thread's heaps, and asks the others to do the same.
    pub(in crate::pressure) fn collect(&self, depth: Depth, attempt: &mut Attempt) -> Yield {
        if depth == Depth::Full {
            attempt.asked = Some(Default::default());
        }
        if !self.collectors.any() {
            return Yield::default();
        }
        let (start, before) = (Instant::now(), self.gauge());
        let pressure = Pressure { bytes: attempt.report.requested, depth };
        let (objects, asked) = self.collectors.collect(pressure, self.memory.driver());
        if depth == Depth::Full {
            for _ in
                (0..GRACE_NAPS).take_while(|_| !self.settings.stress && !asked.silent().is_empty())
            {
                // Another thread may be waiting for this one in just the same way.
                self.collectors.answer(self.memory.driver());
                sleep(COLLECTION_GRACE / GRACE_NAPS);
            }
            attempt.asked = Some(asked);
        }
        self.resources.reap_finished();
        let Gauge { held: survived, live, allocated, .. } = self.gauge();
        let bytes = before.held.saturating_sub(survived);
        self.pacer.lock().note(depth, start, bytes, survived, allocated);
        let (label, count) = match depth {
            Depth::Young => ("gc/young", &self.memory.traffic.young_collections),
            Depth::Full => ("gc/full", &self.memory.traffic.full_collections),
        };
        count.fetch_add(1, Relaxed);
        event!(DEBUG, label, objects = objects, bytes = bytes);
        attempt.report.collected += bytes;
        Yield { objects, bytes, array_bytes: before.live.saturating_sub(live) }
    }

    fn gauge(&self) -> Gauge {
        let (mut pool, charges) = (self.memory.pool(), &self.resources.charges);
        let nurseries = self.memory.nurseries.totals();
        let live = pool.live_bytes(&self.memory, nurseries.bytes);
        Gauge {
            held: live + charges.now(),
            live,
            allocated: nurseries.hit_bytes + pool.taken_bytes + charges.ever(),
            budget: pool.pages.limits.budget,
        }
    }
}

impl Pacer {
    fn too_soon_for_full(&self) -> bool {
        self.next_full.is_some_and(|next| Instant::now() < next)
    }

    fn note(
        &mut self,
        depth: Depth,
        start: Instant,
        freed: usize,
        survived: usize,
        allocated: u64,
    ) {
        let end = Instant::now();
        let pause = end - start;
        let since_last = self.last_end.replace(end).map(|last| end.saturating_duration_since(last));
        let slow = pause > NEGLIGIBLE_PAUSE
            && since_last.is_some_and(|since| pause * COLLECTION_TIME_SHARE > since);
        self.slow_in_a_row =
            if slow { self.slow_in_a_row.saturating_add(1) } else { self.slow_in_a_row / 2 };
        (self.survived, self.allocated) = (survived, allocated);
        self.survived_full = self.survived_full.min(survived);
        self.evicting &= freed == 0;
        if depth == Depth::Young {
            return;
        }
        self.survived_full = survived;
        self.next_full =
            (freed == 0 && pause > NEGLIGIBLE_PAUSE).then(|| end + pause * COLLECTION_TIME_SHARE);
    }
}

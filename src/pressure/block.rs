//! The demand for an array's block, after a miss in its stream's nursery.

use std::time::Instant;

use super::Ladder;
use super::ladder::{Attempt, Demand, Remedy};
use crate::error::{Error, Result};
use crate::memory::{BlockAllocator, Effort, RangeLocks, Request, Uses};
use crate::shim::sleep;
use crate::space::Fenced;
use crate::tuning::{LONGEST_NAP, SHORTEST_NAP};

impl BlockAllocator for Ladder {
    fn may_evict(&self) -> bool {
        self.settings.evict
    }

    fn note_launch(&self, uses: Uses) {
        self.learn_from(uses);
    }

    fn work_ahead(&self) {
        self.memory.driver().in_cleanup(self.copy_ahead());
    }

    fn collect_if_asked(&self) {
        self.collectors.answer(self.memory.driver());
    }

    fn obtain(&self, request: &mut Request) -> Result<Fenced> {
        let busy_bytes = match self.take_free_space(request)? {
            Ok(found) => return Ok(found),
            Err(busy_bytes) => busy_bytes,
        };
        let mut attempt = Attempt::new(request.len);
        let found =
            self.walk(&mut BlockDemand { ladder: self, request, busy_bytes }, &mut attempt)?;
        found.ok_or_else(|| match request.is_tentative() {
            // The error is not worth a visit to every array.
            true => Error::OutOfMemory(Box::new(attempt.report)),
            false => self.out_of_memory(attempt),
        })
    }
}

struct BlockDemand<'d, 'r, 'm> {
    ladder: &'d Ladder,
    request: &'d mut Request<'r, 'm>,
    /// The dead bytes that other streams are still using.
    busy_bytes: usize,
}

impl Demand for BlockDemand<'_, '_, '_> {
    type Granted = Fenced;

    /// Resources take little memory and can be slow to make, so they go only as a last resort.
    fn can_use(&self, remedy: Remedy) -> bool {
        let last = match self.request.effort {
            Effort::Brief => Remedy::PostponedCollection,
            Effort::WithoutWaiting => Remedy::OtherRuntimes,
            Effort::Full => Remedy::OtherThreads,
        };
        let skipped = [Remedy::DeadResources, Remedy::CachedResource, Remedy::DoublingEviction];
        remedy <= last && !skipped.contains(&remedy)
    }

    fn try_after(&mut self, remedy: Remedy, attempt: &mut Attempt) -> Result<Option<Fenced>> {
        let Self { ladder, ref mut request, busy_bytes } = *self;
        match remedy {
            Remedy::PacedCollection => Ok(ladder.reuse(request)),
            Remedy::OtherNurseries => ladder.reuse_or_grow(request),
            Remedy::SpareMemory => ladder.grow_or_take_busy(request, busy_bytes),
            _ if remedy >= Remedy::CompactOrEvict => {
                ladder.with_disk(attempt, |attempt| ladder.compact_or_evict(request, attempt))
            }
            _ if attempt.collection_helped => ladder.reuse_or_grow(request),
            _ => Ok(None),
        }
    }

    /// Sleeps a little, if other threads may yet make room.
    fn wait(&mut self, attempt: &Attempt) -> bool {
        let (ladder, request) = (self.ladder, &mut *self.request);
        let report = &attempt.report;
        let could_fit = report.guarded_here + report.pinned + request.len <= report.budget;
        let for_guards = could_fit && report.guarded_elsewhere > 0;
        if !(for_guards || could_fit && attempt.in_flux || !report.silent_threads.is_empty()) {
            return false;
        }
        let wait = &mut *request.wait;
        let patience = wait.patience.unwrap_or(ladder.settings.patience);
        wait.waiting_since = wait.waiting_since.map(|since| since + attempt.waited_for_uploads);
        if wait.waiting_since.is_some_and(|since| since.elapsed() >= patience) {
            return false;
        }
        if wait.range_locks != RangeLocks::None && !patience.is_zero() {
            let Request { len, returning, .. } = *request;
            request.wait.range_locks =
                request.wait.range_locks.max(RangeLocks::InTheWay { len, returning });
            return false;
        }
        if for_guards {
            ladder.memory.admission.note_wait();
            wait.queue();
        }
        // Time spent in the admission queue does not count. The turn is given up after half the
        // patience, in case a guard's holder is itself waiting for a thread in the queue.
        let waited = wait.waiting_since.get_or_insert_with(Instant::now).elapsed();
        if let Some(turn) = wait.turn.as_ref().filter(|_| for_guards && waited < patience / 2) {
            turn.renew();
        }
        ladder.collect_if_asked();
        sleep((waited / 4).clamp(SHORTEST_NAP, LONGEST_NAP));
        true
    }
}

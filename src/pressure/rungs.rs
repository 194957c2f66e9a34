//! The ladder's rungs that find, grow or wait. Collection is in `pacing`.

use std::time::Instant;

use super::census::Census;
use super::evict::Eviction;
use super::{Attempt, Ladder};
use crate::error::{Error, OutOfMemory, Result};
use crate::log::event;
use crate::memory::{Pool, Request};
use crate::nursery::Offer;
use crate::order::Poller;
use crate::shim::sleep;
use crate::space::{Fenced, Fit, SpanId};
use crate::sync::MutexGuard;
use crate::tuning::{
    CHEAP_ROUNDS, FEW_PAGES, FIRST_DRAINED, LARGE_GUARD_SHARE, LARGE_REQUEST_SHARE, LONGEST_NAP,
    MOST_BUSY_BYTES, NURSERY_SHARE, SHORTEST_NAP,
};

impl Ladder {
    /// A block that this stream need not wait for, or else the dead bytes that it would have to.
    pub(super) fn take_free_space(&self, request: &mut Request) -> Result<Result<Fenced, usize>> {
        self.memory.advance_recency();
        let mut pool = self.pool_in_turn(request);
        let budget = pool.pages.limits.usable_budget();
        if request.len > budget {
            let (requested, reserved) = (request.len, pool.pages.reserved());
            let report = OutOfMemory { requested, budget, reserved, ..OutOfMemory::default() };
            return Err(Error::OutOfMemory(Box::new(report)));
        }
        Ok(self
            .find_clear(&mut pool, request)
            .map(|span| take(&mut pool, span, request, "malloc/free")))
    }

    /// Locks the pool, after queueing if several threads could now each take a first guard and
    /// leave no room for a second. Every rung asks again, since others allocate between two.
    fn pool_in_turn(&self, request: &mut Request) -> MutexGuard<'_, Pool> {
        let pool = self.memory.pool();
        let budget = pool.pages.limits.usable_budget();
        let large = (budget / LARGE_GUARD_SHARE..=budget).contains(&request.len);
        let crowded = pool.pages.space.used_bytes() + request.len > budget / 2;
        if !(request.for_guard && large && crowded && request.wait.turn.is_none()) {
            return pool;
        }
        drop(pool);
        request.wait.queue();
        self.memory.pool()
    }

    fn find_clear(&self, pool: &mut Pool, request: &Request) -> Result<SpanId, usize> {
        let (memory, &Request { len, stream, fit, .. }) = (&*self.memory, request);
        pool.free_deferred(memory, Some(stream));
        if fit == Fit::Tight && memory.nurseries.others_are_empty(stream) {
            pool.drain_stream(memory, stream, usize::MAX);
        }
        let found = pool.pages.fit(len, fit, |fences| memory.order.is_clear(fences, stream));
        found.map_or_else(|| self.drain_to_fit(pool, request), Ok)
    }

    fn drain_to_fit(&self, pool: &mut Pool, request: &Request) -> Result<SpanId, usize> {
        let (memory, &Request { len, stream, fit, .. }) = (&*self.memory, request);
        // Finished blocks come before this stream's own, whose fences would spread as they merge.
        let mut poller = Poller::new(&memory.order, Some(stream));
        let unfinished = pool.drain_finished(memory, request, &mut poller);
        let mut most = FIRST_DRAINED;
        loop {
            if let Some(span) = pool.pages.fit(len, fit, |fences| poller.is_clear(fences)) {
                return Ok(span);
            }
            if !pool.drain_stream(memory, stream, most) {
                break;
            }
            most = most.saturating_mul(2);
        }
        // Nothing can wait for a stream that its owner is capturing, so growing must come first.
        if poller.met_a_capture() {
            return Err(0);
        }
        let busy_span = pool.pages.fit(len, fit, |_| true);
        Err(unfinished.saturating_add(busy_span.map_or(0, |_| pool.pages.space.free_bytes())))
    }

    /// Rungs 1 and 2 again, after a collection.
    pub(super) fn reuse(&self, request: &mut Request) -> Option<Fenced> {
        let mut pool = self.pool_in_turn(request);
        if let Offer::Block(dead) = self.memory.nurseries.take(request.stream, request.len, false) {
            return pool.reassign(dead, request.owner);
        }
        let span = self.find_clear(&mut pool, request).ok();
        span.map(|span| take(&mut pool, span, request, "malloc/free"))
    }

    /// Rungs 1 to 4 again, once memory is known to be short.
    pub(super) fn reuse_or_grow(&self, request: &mut Request) -> Result<Option<Fenced>> {
        match self.reuse(request) {
            None => self.borrow_or_grow(&mut self.pool_in_turn(request), request),
            found => Ok(found),
        }
    }

    pub(super) fn grow_or_borrow(
        &self,
        request: &mut Request,
        busy_bytes: usize,
    ) -> Result<Option<Fenced>> {
        let (memory, order) = (&*self.memory, &self.memory.order);
        let mut pool = self.pool_in_turn(request);
        let short_of_room = pool.pages.room_in_budget() < FEW_PAGES * pool.pages.limits.page;
        if request.fit == Fit::Tight && short_of_room {
            return self.borrow_or_grow(&mut pool, request);
        }
        let borrow_first = busy_bytes > memory.nurseries.limit().min(MOST_BUSY_BYTES);
        if borrow_first && let Some(found) = self.borrow(&mut pool, request) {
            return Ok(Some(found));
        }
        let usable = |fences: &_| borrow_first || order.is_clear(fences, request.stream);
        if let Some(span) = pool.pages.grow(request.len, request.fit, usable, order)? {
            let share = pool.pages.reserved() / NURSERY_SHARE;
            memory.nurseries.set_shed_above(share.max(pool.pages.limits.page));
            return Ok(Some(take(&mut pool, span, request, "malloc/new")));
        }
        self.borrow_or_grow(&mut pool, request)
    }

    /// Any dead block, behind a wait on the device.
    fn borrow(&self, pool: &mut Pool, request: &Request) -> Option<Fenced> {
        let span = pool.drain_until_fit(&self.memory, request.len)?;
        Some(take(pool, span, request, "malloc/borrow"))
    }

    fn borrow_or_grow(&self, pool: &mut Pool, request: &Request) -> Result<Option<Fenced>> {
        if let Some(found) = self.borrow(pool, request) {
            return Ok(Some(found));
        }
        let span = pool.pages.grow(request.len, Fit::Quick, |_| true, &self.memory.order)?;
        Ok(span.map(|span| take(pool, span, request, "malloc/new")))
    }

    /// Makes room and claims it under one lock, with the nurseries bypassed so that no other thread
    /// can keep a dead block from it. If it fails, the climb's report says what is in the way.
    pub(super) fn compact_or_evict(
        &self,
        request: &Request,
        attempt: &mut Attempt,
    ) -> Result<Option<Fenced>> {
        let memory = &*self.memory;
        // Garbage is collected rather than spilled, unless collections have been finding none.
        let evicting = self.pacer.lock().evicting;
        let may_evict = self.settings.evict && (attempt.asked.is_some() || evicting);
        // Once arrays are being evicted anyway, one more may cost less than a long slide.
        let mut cheap_rounds = if may_evict && evicting { CHEAP_ROUNDS } else { 0 };
        let mut pool = memory.pool();
        let _bypass = memory.nurseries.bypass();
        let (mut eviction, mut packed) = (Eviction::default(), false);
        attempt.report.held_too_much = false;
        attempt.report.eviction_stopped = (!self.settings.evict).then(|| "eviction is off".into());
        loop {
            if let Some(found) = self.borrow_or_grow(&mut pool, request)? {
                return Ok(Some(found));
            }
            let available = pool.pages.space.free_bytes() + pool.pages.room(&memory.order)?;
            let cheap_only = cheap_rounds > 0;
            cheap_rounds -= u32::from(cheap_only && available >= request.len);
            if available >= request.len
                && let Some(span) =
                    self.compact(&mut pool, request.len, cheap_only, &mut attempt.report)?
            {
                return Ok(Some(take(&mut pool, span, request, "malloc/compacted")));
            }
            let capacity = pool.pages.space.used_bytes() + available;
            if may_evict && !eviction.has_begun() && request.len >= capacity / LARGE_REQUEST_SHARE {
                let census = Census::take(memory, &pool.pages);
                if census.certainly_held(&pool.pages) + request.len > capacity {
                    attempt.report.held_too_much = true;
                    attempt.report.eviction_stopped = Some("more would not make room".into());
                    return self.explain(&census, &pool, attempt).map(|()| None);
                }
            }
            let sizes = (request.len, available);
            if may_evict && self.evict(&mut pool, &mut eviction, sizes, &mut attempt.report)? {
                continue;
            }
            if cheap_only {
                cheap_rounds = 0;
                continue;
            }
            if available < request.len || std::mem::replace(&mut packed, true) {
                break;
            }
            attempt.report.moved += self.pack(&mut pool)?;
        }
        self.explain(&Census::take(memory, &pool.pages), &pool, attempt).map(|()| None)
    }

    pub(super) fn explain(
        &self,
        census: &Census,
        pool: &Pool,
        attempt: &mut Attempt,
    ) -> Result<()> {
        let (pages, report) = (&pool.pages, &mut attempt.report);
        let Census { guarded_here, guarded_elsewhere, pinned, idle, in_flux, .. } = *census;
        (report.budget, report.resources) = (pages.limits.usable_budget(), pages.charges.now());
        (report.guarded_here, report.guarded_elsewhere) = (guarded_here, guarded_elsewhere);
        (report.pinned, report.idle, report.reserved) = (pinned, idle, pages.reserved());
        report.device_full = pages.room_in_budget() > pages.room(&self.memory.order)?
            || pages.room_in_budget() >= report.requested;
        report.eviction_stopped.take_if(|_| idle == 0);
        // An idle array that eviction left behind without a reason was guarded a moment ago.
        attempt.unsettled = in_flux > 0 || idle > 0 && report.eviction_stopped.is_none();
        Ok(())
    }

    /// Sleeps a little, if other threads may yet make room. Returns whether to try again.
    pub(super) fn wait_for_others(&self, request: &mut Request, attempt: &Attempt) -> bool {
        let report = &attempt.report;
        let could_fit = report.guarded_here + report.pinned + request.len <= report.budget;
        let for_guards = could_fit && report.guarded_elsewhere > 0;
        if !(for_guards || could_fit && attempt.unsettled || !report.silent_threads.is_empty()) {
            return false;
        }
        let wait = &mut *request.wait;
        if wait.waiting_since.is_some_and(|since| since.elapsed() >= self.settings.patience) {
            return false;
        }
        if for_guards {
            (request.release_guards)();
            self.memory.admission.note_wait();
            wait.queue();
        }
        // The clock starts at the head of the queue. The turn is kept for only half the time, in
        // case a guard's holder is itself waiting for a thread in the queue.
        let waited = wait.waiting_since.get_or_insert_with(Instant::now).elapsed();
        if let Some(turn) =
            wait.turn.as_ref().filter(|_| for_guards && waited < self.settings.patience / 2)
        {
            turn.renew();
        }
        self.collectors.answer(self.memory.driver());
        sleep((waited / 4).clamp(SHORTEST_NAP, LONGEST_NAP));
        true
    }
}

fn take(pool: &mut Pool, span: SpanId, request: &Request, label: &'static str) -> Fenced {
    event!(TRACE, label, bytes = request.len);
    if let Some(turn) = &request.wait.turn {
        turn.renew();
    }
    pool.take(span, request.len, request.owner)
}

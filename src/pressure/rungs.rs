//! The ladder's rungs that find, grow or wait. Collection is in `pacing`.

use std::time::{Duration, Instant};

use super::census::Census;
use super::evict::Eviction;
use super::{Climb, Ladder};
use crate::error::{Error, OutOfMemory, Result};
use crate::log::event;
use crate::memory::{Pool, Request};
use crate::nursery::Offer;
use crate::order::Poller;
use crate::space::{Fenced, Fit, SpanId};
use crate::sync::{MutexGuard, sleep};

/// Past this many dead bytes that other streams are still using, a request waits for them on the
/// device rather than grow. The nursery limit lowers it.
const MOST_BUSY_BYTES: usize = 1 << 30;
/// It takes many threads to fill the budget with guards of less than this share of it.
const LARGE_GUARD_DIVISOR: usize = 64;
/// Eviction in vain moves less than the request, so only requests of this share are checked first.
const LARGE_REQUEST_DIVISOR: usize = 8;
/// How often eviction stands in for a compaction that would have made room.
const THRIFTY_ROUNDS: u32 = 3;
/// A nursery sheds blocks at a miss once it holds over a page, and this share of what is reserved.
const NURSERY_SHARE: usize = 32;
/// Draining few blocks at first keeps an allocation short, and doubling keeps the searches few.
const FIRST_DRAINED: usize = 16;
/// With room for fewer pages than this, no page is spent on placing a block well.
const FEW_PAGES: usize = 16;
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);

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
        let large = (budget / LARGE_GUARD_DIVISOR..=budget).contains(&request.len);
        let crowded = pool.pages.space.used_bytes() + request.len > budget / 2;
        if !(request.for_guard && large && crowded && request.patience.turn.is_none()) {
            return pool;
        }
        drop(pool);
        request.patience.queue();
        self.memory.pool()
    }

    fn find_clear(&self, pool: &mut Pool, request: &Request) -> Result<SpanId, usize> {
        let (memory, &Request { len, lane, fit, .. }) = (&*self.memory, request);
        pool.collect_mail(memory, Some(lane));
        if fit == Fit::Tight && memory.nurseries.others_are_empty(lane) {
            pool.drain_lane(memory, lane, usize::MAX);
        }
        let found = pool.pages.fit(len, fit, |fences| memory.order.is_clear(fences, lane));
        found.map_or_else(|| self.drain_to_fit(pool, request), Ok)
    }

    fn drain_to_fit(&self, pool: &mut Pool, request: &Request) -> Result<SpanId, usize> {
        let (memory, &Request { len, lane, fit, .. }) = (&*self.memory, request);
        // Finished blocks come before this stream's own, whose fences would spread as they merge.
        let mut poller = Poller::new(&memory.order, Some(lane));
        let unfinished = pool.drain_finished(memory, request, &mut poller);
        let mut most = FIRST_DRAINED;
        loop {
            if let Some(span) = pool.pages.fit(len, fit, |fences| poller.is_clear(fences)) {
                return Ok(span);
            }
            if !pool.drain_lane(memory, lane, most) {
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
        if let Offer::Block(dead) = self.memory.nurseries.take(request.lane, request.len, false) {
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
        let usable = |fences: &_| borrow_first || order.is_clear(fences, request.lane);
        if let Some(span) = pool.pages.grow(request.len, request.fit, usable, order)? {
            let share = pool.pages.reserved() / NURSERY_SHARE;
            memory.nurseries.set_ample(share.max(pool.pages.limits.page));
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
    pub(super) fn squeeze(&self, request: &Request, climb: &mut Climb) -> Result<Option<Fenced>> {
        let memory = &*self.memory;
        // Garbage is collected rather than spilled, unless collections have been finding none.
        let evicting = self.pacer.lock().evicting;
        let may_evict = self.policy.evict && (climb.asked.is_some() || evicting);
        // Once arrays are being evicted anyway, one more may cost less than a long slide.
        let mut thrifty_rounds = if may_evict && evicting { THRIFTY_ROUNDS } else { 0 };
        let mut pool = memory.pool();
        let _bypass = memory.nurseries.bypass();
        let (mut eviction, mut packed) = (Eviction::default(), false);
        climb.report.held_too_much = false;
        climb.report.eviction_stopped = (!self.policy.evict).then(|| "eviction is off".into());
        loop {
            if let Some(found) = self.borrow_or_grow(&mut pool, request)? {
                return Ok(Some(found));
            }
            let available = pool.pages.space.free_bytes() + pool.pages.room(&memory.order)?;
            let thrifty = thrifty_rounds > 0;
            thrifty_rounds -= u32::from(thrifty && available >= request.len);
            if available >= request.len
                && let Some(span) =
                    self.compact(&mut pool, request.len, thrifty, &mut climb.report)?
            {
                return Ok(Some(take(&mut pool, span, request, "malloc/compacted")));
            }
            let capacity = pool.pages.space.used_bytes() + available;
            if may_evict && !eviction.has_begun() && request.len >= capacity / LARGE_REQUEST_DIVISOR
            {
                let census = Census::take(memory, &pool.pages);
                if census.certainly_held(&pool.pages) + request.len > capacity {
                    climb.report.held_too_much = true;
                    climb.report.eviction_stopped = Some("more would not make room".into());
                    return self.explain(&census, &pool, climb).map(|()| None);
                }
            }
            let sizes = (request.len, available);
            if may_evict && self.evict(&mut pool, &mut eviction, sizes, &mut climb.report)? {
                continue;
            }
            if thrifty {
                thrifty_rounds = 0;
                continue;
            }
            if available < request.len || std::mem::replace(&mut packed, true) {
                break;
            }
            climb.report.moved += self.pack(&mut pool)?;
        }
        self.explain(&Census::take(memory, &pool.pages), &pool, climb).map(|()| None)
    }

    pub(super) fn explain(&self, census: &Census, pool: &Pool, climb: &mut Climb) -> Result<()> {
        let (pages, report) = (&pool.pages, &mut climb.report);
        let Census { guarded_here, guarded_elsewhere, pinned, idle, changing_hands, .. } = *census;
        (report.budget, report.resources) = (pages.limits.usable_budget(), pages.charges.now());
        (report.guarded_here, report.guarded_elsewhere) = (guarded_here, guarded_elsewhere);
        (report.pinned, report.idle, report.reserved) = (pinned, idle, pages.reserved());
        report.device_full = pages.room_in_budget() > pages.room(&self.memory.order)?
            || pages.room_in_budget() >= report.requested;
        report.eviction_stopped.take_if(|_| idle == 0);
        // An idle array that eviction left behind without a reason was guarded a moment ago.
        climb.unsettled = changing_hands > 0 || idle > 0 && report.eviction_stopped.is_none();
        Ok(())
    }

    /// Sleeps a little, if other threads may yet make room. Returns whether to try again.
    pub(super) fn wait_for_others(&self, request: &mut Request, climb: &Climb) -> bool {
        let report = &climb.report;
        let could_fit = report.guarded_here + report.pinned + request.len <= report.budget;
        let for_guards = could_fit && report.guarded_elsewhere > 0;
        if !(for_guards || could_fit && climb.unsettled || !report.silent_threads.is_empty()) {
            return false;
        }
        let patience = &mut *request.patience;
        if patience.waiting_since.is_some_and(|since| since.elapsed() >= self.policy.patience) {
            return false;
        }
        if for_guards {
            (request.let_go)();
            self.memory.turnstile.note_wait();
            patience.queue();
        }
        // The clock starts at the head of the queue. The turn is kept for only half the time, in
        // case a guard's holder is itself waiting for a thread in the queue.
        let waited = patience.waiting_since.get_or_insert_with(Instant::now).elapsed();
        if let Some(turn) =
            patience.turn.as_ref().filter(|_| for_guards && waited < self.policy.patience / 2)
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
    if let Some(turn) = &request.patience.turn {
        turn.renew();
    }
    pool.take(span, request.len, request.owner)
}

//! Finds a block without moving or evicting anything: in the free space, among dead blocks, or in
//! new pages.

use super::Ladder;
use crate::error::{Error, OutOfMemory, Result};
use crate::log::event;
use crate::memory::{Pool, Request};
use crate::order::Poller;
use crate::space::{Fenced, Fit, SpanId};
use crate::sync::MutexGuard;
use crate::tuning::{FEW_PAGES, FIRST_DRAINED, LARGE_GUARD_SHARE, MOST_BUSY_BYTES, NURSERY_SHARE};

impl Ladder {
    /// A block that this stream need not wait for. Failing that, how many dead bytes other streams
    /// are still using.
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
            .map(|span| take_span(&mut pool, span, request, "malloc/free")))
    }

    /// Locks the pool. It first queues for admission if several threads could now each take a first
    /// guard and leave no room for a second. That is checked at each step, as others keep
    /// allocating.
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

    /// Looks in the nursery and the free space again, after a collection.
    pub(super) fn reuse(&self, request: &mut Request) -> Option<Fenced> {
        let mut pool = self.pool_in_turn(request);
        if let Some(dead) = self.memory.nurseries.take(request.stream, request.len) {
            return pool.reassign(dead, request.owner);
        }
        let span = self.find_clear(&mut pool, request).ok();
        span.map(|span| take_span(&mut pool, span, request, "malloc/free"))
    }

    /// As [`reuse`](Self::reuse), but settles for any block, since memory is known to be short.
    pub(super) fn reuse_or_grow(&self, request: &mut Request) -> Result<Option<Fenced>> {
        match self.reuse(request) {
            None => self.take_busy_or_grow(&mut self.pool_in_turn(request), request),
            found => Ok(found),
        }
    }

    pub(super) fn grow_or_take_busy(
        &self,
        request: &mut Request,
        busy_bytes: usize,
    ) -> Result<Option<Fenced>> {
        let (memory, order) = (&*self.memory, &self.memory.order);
        let mut pool = self.pool_in_turn(request);
        let short_of_room = pool.pages.room_in_budget() < FEW_PAGES * pool.pages.limits.page;
        if request.fit == Fit::Tight && short_of_room {
            return self.take_busy_or_grow(&mut pool, request);
        }
        let busy_first = busy_bytes > memory.nurseries.limit().min(MOST_BUSY_BYTES);
        if busy_first && let Some(found) = self.take_busy(&mut pool, request) {
            return Ok(Some(found));
        }
        let usable = |fences: &_| busy_first || order.is_clear(fences, request.stream);
        if let Some(span) = pool.pages.grow(request.len, request.fit, usable, order)? {
            let share = pool.pages.reserved() / NURSERY_SHARE;
            memory.nurseries.set_shed_above(share.max(pool.pages.limits.page));
            return Ok(Some(take_span(&mut pool, span, request, "malloc/new")));
        }
        self.take_busy_or_grow(&mut pool, request)
    }

    /// Takes a dead block even if another stream is still using it. The device will wait for that.
    fn take_busy(&self, pool: &mut Pool, request: &Request) -> Option<Fenced> {
        let span = pool.drain_until_fit(&self.memory, request.len)?;
        Some(take_span(pool, span, request, "malloc/borrow"))
    }

    pub(super) fn take_busy_or_grow(
        &self,
        pool: &mut Pool,
        request: &Request,
    ) -> Result<Option<Fenced>> {
        if let Some(found) = self.take_busy(pool, request) {
            return Ok(Some(found));
        }
        let span = pool.pages.grow(request.len, Fit::Quick, |_| true, &self.memory.order)?;
        Ok(span.map(|span| take_span(pool, span, request, "malloc/new")))
    }
}

pub(super) fn take_span(
    pool: &mut Pool,
    span: SpanId,
    request: &Request,
    label: &'static str,
) -> Fenced {
    event!(TRACE, label, bytes = request.len);
    if let Some(turn) = &request.wait.turn {
        turn.renew();
    }
    pool.take(span, request.len, request.owner)
}

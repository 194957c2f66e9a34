//! Makes room for one block by compaction and eviction, or finds out what is in the way.
//!
//! Each round takes a free span if one fits, else slides if there are enough free bytes, else
//! evicts. Once arrays are being evicted anyway, the first few rounds accept only cheap slides.
//! When nothing more can be evicted, any slide is accepted, and at last everything is packed, once.

use super::Ladder;
use super::census::Census;
use super::collect::Extent;
use super::evict::Search;
use super::ladder::Attempt;
use super::reuse::take_span;
use crate::error::{Error, Result};
use crate::memory::{Effort, Pool, Request};
use crate::space::Fenced;
use crate::tuning::{CHEAP_ROUNDS, LARGE_REQUEST_SHARE, SPANS_PER_REQUEST};

impl Ladder {
    /// Runs `evict`, which takes locks and gives `None` if it fell short, after demoting spills to
    /// make room on the host. It runs again for as long as more can be demoted.
    pub(super) fn with_disk<R>(
        &self,
        attempt: &mut Attempt,
        mut evict: impl FnMut(&mut Attempt) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let memory = &*self.memory;
        let mut demoted = memory.demote_spills().map(|()| false);
        loop {
            let put_off = crate::thread::spills_put_off();
            // Arrays that need no spill can go even if the disk has failed.
            if let Some(done) = evict(attempt)? {
                return Ok(Some(done));
            }
            demoted = demoted.and_then(|_| memory.demote_for_retry(put_off));
            match demoted {
                Ok(true) => {}
                Ok(false) => return Ok(None),
                Err(error @ Error::Io { .. }) => {
                    attempt.report.eviction_stopped = Some(error.to_string());
                    return Ok(None);
                }
                Err(Error::Capture(_)) => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    /// With a disk, evicts down to `used` bytes. Callers that hold the pool's lock throughout could
    /// only fill the host. Returns the bytes evicted.
    pub(super) fn evict_through_disk(&self, used: usize, attempt: &mut Attempt) -> Result<usize> {
        let (memory, mut evicted) = (&*self.memory, 0);
        if memory.spills.has_disk() {
            self.with_disk(attempt, |attempt| {
                let mut pool = memory.pool();
                pool.drain_all(memory);
                evicted += self.evict_down_to(&mut pool, used, attempt)?;
                Ok(None::<()>)
            })?;
        }
        Ok(evicted)
    }

    /// Makes room and takes it under one lock, with the nurseries bypassed, so that no other thread
    /// can take it first. If it fails, the attempt's report says what is in the way.
    pub(super) fn compact_or_evict(
        &self,
        request: &Request,
        attempt: &mut Attempt,
    ) -> Result<Option<Fenced>> {
        let memory = &*self.memory;
        attempt.report.silent_threads = attempt.silent_threads();
        // Garbage is collected rather than spilled, unless collections have been finding none.
        let evicting = self.pacer.lock().evicting;
        let may_evict =
            self.settings.evict && (attempt.collected >= Some(Extent::Suspects) || evicting);
        // Once arrays are being evicted anyway, one more may cost less than a long slide.
        let mut cheap_rounds = if may_evict && evicting { CHEAP_ROUNDS } else { 0 };
        let mut pool = memory.pool();
        let _bypass = memory.nurseries.bypass();
        let (mut search, mut packed) = (Search::for_shortage(request.returning), false);
        attempt.report.held_too_much = false;
        attempt.report.eviction_stopped = (!self.settings.evict).then(|| "eviction is off".into());
        loop {
            if let Some(found) = self.take_busy_or_grow(&mut pool, request)? {
                return Ok(Some(found));
            }
            let available = pool.pages.space.free_bytes() + pool.pages.room(&memory.order)?;
            let cheap_only = cheap_rounds > 0;
            cheap_rounds -= u32::from(cheap_only && available >= request.len);
            if available >= request.len
                && let Some(span) =
                    self.compact(&mut pool, request.len, cheap_only, &mut attempt.report)?
            {
                return Ok(Some(take_span(&mut pool, span, request, "malloc/compacted")));
            }
            let capacity = pool.pages.space.used_bytes() + available;
            if may_evict && !search.has_begun() && request.len >= capacity / LARGE_REQUEST_SHARE {
                let census = Census::take(memory, &pool.pages);
                if census.certainly_held(&pool.pages) + request.len > capacity {
                    attempt.report.held_too_much = true;
                    attempt.report.eviction_stopped = Some("more would not make room".into());
                    return self.explain(&census, &pool, attempt).map(|()| None);
                }
            }
            // There are enough free bytes, so the caller's other guards may be what keeps them
            // apart.
            if request.effort == Effort::Brief && available >= request.len && !cheap_only {
                return Ok(None);
            }
            search.may_slide_instead = cheap_only;
            let sizes = (request.len, available);
            if may_evict && self.evict(&mut pool, &mut search, sizes, &mut attempt.report)? {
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

    /// Brings reserved memory down to `allowed` by gathering one free span and unmapping it. Unlike
    /// [`shrink`](Self::shrink) this does not visit every block, so it is tried first among many.
    pub(super) fn free_a_few_pages(
        &self,
        pool: &mut Pool,
        allowed: usize,
        attempt: &mut Attempt,
    ) -> Result<bool> {
        let (order, limits) = (&self.memory.order, pool.pages.limits);
        let is_worthwhile = |pool: &Pool, excess: usize| {
            limits.virtual_memory
                && pool.pages.space.span_count() > SPANS_PER_REQUEST
                && excess + limits.page < pool.pages.reserved() / LARGE_REQUEST_SHARE
        };
        let mut search = Search::default();
        for _ in 0..=2 * CHEAP_ROUNDS {
            if pool.pages.trim_to(allowed, order)? {
                return Ok(true);
            }
            let excess = pool.pages.reserved() - allowed;
            if !is_worthwhile(pool, excess) {
                break;
            }
            // The span need not begin on a page.
            let (len, free) = (excess + limits.page, pool.pages.space.free_bytes());
            let gathered = free >= len
                && self
                    .slide_to_fit(pool, len, self.settings.evict, &mut attempt.report)?
                    .is_some();
            if !(gathered
                || self.settings.evict
                    && self.evict(pool, &mut search, (len, free), &mut attempt.report)?)
            {
                break;
            }
        }
        pool.pages.trim_to(allowed, order)
    }

    /// Writes a census into the attempt's report.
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
        report.device_full = pages.is_limited_by_device(report.requested, &self.memory.order)?;
        report.eviction_stopped.take_if(|_| idle == 0);
        // If eviction left an idle array behind and gave no reason, it was guarded a moment ago.
        let missed_one = idle > 0 && report.eviction_stopped.is_none();
        attempt.in_flux = in_flux > 0 || missed_one || !census.waited.is_zero();
        attempt.waited_for_uploads = census.waited;
        Ok(())
    }
}

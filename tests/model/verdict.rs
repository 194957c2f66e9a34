//! Whether a call's result is right, and with that the promise.
//!
//! Before a call the model makes a forecast: the refusal that it must meet, if any, and the blocks
//! that it may need on the way. Any other error needs an excuse: a failure that was injected during
//! this operation, or a true lack of memory.

use std::collections::BTreeSet;

use gpugc::{Error, OutOfMemory, Result};

use crate::model::Access;
use crate::world::{Queue, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Freed,
    Conflict,
    Capture,
    Unsupported,
    Destroyed,
}

#[derive(Debug)]
pub(crate) struct Forecast {
    pub(crate) refusal: Option<Refusal>,
    /// The stores that the call makes resident.
    pub(crate) needs: Vec<usize>,
}

impl Forecast {
    pub(crate) const SUCCESS: Self = Self::only(None);

    pub(crate) const fn only(refusal: Option<Refusal>) -> Self {
        Self { refusal, needs: Vec::new() }
    }
}

impl World<'_> {
    /// For a call that is about to take these guards, in order.
    pub(crate) fn forecast(&mut self, accesses: &[Access], queue: &Queue) -> Forecast {
        let mut forecast = Forecast::SUCCESS;
        for (position, &access) in accesses.iter().enumerate() {
            // Even a call that fails may have queued work.
            self.disturb_pins(access.span, queue);
            let mut open = self.guards.iter().map(|held| &held.access).chain(&accesses[..position]);
            if self.model.stores[access.span.store].freed {
                forecast.refusal.get_or_insert(Refusal::Freed);
                continue;
            } else if open.any(|other| other.conflicts_with(access)) {
                forecast.refusal.get_or_insert(Refusal::Conflict);
            }
            forecast.needs.extend((access.span.len > 0).then_some(access.span.store));
        }
        forecast
    }

    /// For a call that needs a store's block but conflicts with no guard.
    pub(crate) fn forecast_residency(&self, store: usize) -> Forecast {
        if self.model.stores[store].freed {
            return Forecast::only(Some(Refusal::Freed));
        }
        Forecast { refusal: None, needs: vec![store] }
    }

    /// Panics unless the result is one that the forecast allows.
    #[track_caller]
    pub(crate) fn judge<T>(&mut self, result: Result<T>, forecast: Forecast) -> Option<T> {
        let error = match result {
            Ok(value) => {
                assert_eq!(forecast.refusal, None, "the call succeeded");
                return Some(value);
            }
            Err(error) => error,
        };
        self.failed_in_capture |= self.recording.is_some();
        let refusal = match &error {
            Error::Freed => Some(Refusal::Freed),
            Error::Conflict => Some(Refusal::Conflict),
            Error::Capture(_) => Some(Refusal::Capture),
            Error::Unsupported(_) => Some(Refusal::Unsupported),
            Error::Destroyed => Some(Refusal::Destroyed),
            _ => None,
        };
        match &error {
            _ if refusal.is_some() && refusal == forecast.refusal => {
                self.totals.predicted_errors += 1;
            }
            Error::Driver { .. } if self.faults.failed() => self.totals.injected_errors += 1,
            // A failure in the other runtime may keep its memory from coming back.
            Error::OutOfMemory(_)
                if self.faults.refused() || self.neighbour.is_some() && self.faults.failed() =>
            {
                self.totals.injected_errors += 1;
            }
            // A step that no longer fits on the device needs page-locked memory.
            Error::OutOfMemory(_)
                if self.dropped_and_retained_bytes().0 > 0
                    && self.rig.rt.stats().pageable_host_bytes > 0 =>
            {
                self.totals.injected_errors += 1;
            }
            Error::OutOfMemory(report) => self.judge_shortage(report, &forecast.needs),
            _ => panic!("expected {forecast:?}, but: {error}"),
        }
        None
    }

    fn judge_shortage(&mut self, report: &OutOfMemory, needs: &[usize]) {
        self.totals.out_of_memory += 1;
        let (model, page) = (&self.model, self.model.page);
        let is_request =
            |&store: &usize| model.block_bytes(store) == report.requested && !self.is_held(store);
        assert!(needs.iter().any(is_request), "the call needed no such block: {report}");
        // The call must succeed if its blocks fit end to end, beside the pages that others hold.
        let unheld: BTreeSet<_> = needs.iter().filter(|&&store| !self.is_held(store)).collect();
        self.totals.shortages_of_several += u64::from(unheld.len() > 1);
        let together: usize = unheld.into_iter().map(|&store| model.block_bytes(store)).sum();
        let (requested, touched) = (together.div_ceil(page), self.touched_pages());
        let allowed = self.uncharged_pages().min(self.faults.device_pages());
        self.judge_room(report, requested, touched, allowed);
        if together <= self.budget * page {
            self.knots.assert_no_garbage();
        }
    }

    /// As `judge_shortage`, for a resource's charge.
    pub(crate) fn judge_charge(&mut self, report: &OutOfMemory, bytes: usize) {
        self.totals.out_of_memory += 1;
        assert!(bytes > 0 && report.requested == bytes, "the charge is {bytes}: {report}");
        let (held, page) = (self.held_charges(), self.model.page);
        let requested = (held + bytes).div_ceil(page) - held.div_ceil(page);
        // A charge takes nothing from the device, but packing may need to.
        let device = if self.is_promised() { usize::MAX } else { self.faults.device_pages() };
        let allowed = self.uncharged_pages().min(device);
        self.judge_room(report, requested, self.touched_pages(), allowed);
        if bytes <= self.budget * page {
            self.knots.assert_no_garbage();
        }
    }

    /// The whole pages of the budget that held resources leave.
    fn uncharged_pages(&self) -> usize {
        self.budget - self.held_charges().div_ceil(self.model.page)
    }

    /// Panics if the requested pages should have been found.
    fn judge_room(
        &mut self,
        report: &OutOfMemory,
        requested: usize,
        touched: usize,
        allowed: usize,
    ) {
        let page = self.model.page;
        self.totals.shortages_with_charges += u64::from(self.held_charges() > 0);
        if self.is_promised() {
            self.totals.out_of_memory_under_the_promise += 1;
            assert!(
                requested + touched > allowed,
                "the promise is broken: {requested} pages and {touched} held fit in {allowed}: {report}"
            );
        } else if touched == 0 && !self.settings.slabs {
            // Outside the promise. Packing needs a spare page to carry a block across a hole, so
            // it may strand part of a page after each block, but no more.
            self.observe();
            let model = &self.model;
            let resident = (0..model.stores.len()).filter(|&store| model.stores[store].resident);
            let live: usize = resident.map(|store| model.block_bytes(store).div_ceil(page)).sum();
            assert!(requested + live > allowed, "fragmentation caused this: {report}");
        }
    }

    /// Whether eviction is on, with room to spill and virtual memory.
    pub(crate) fn is_promised(&self) -> bool {
        !self.settings.no_eviction && !self.settings.slabs && self.has_room_to_spill()
    }

    /// Whether every array could be on the host at once.
    pub(crate) fn has_room_to_spill(&self) -> bool {
        self.settings.spill_limit.is_none_or(|pages| self.spillable() <= pages * self.model.page)
    }

    /// The pages that the blocks of guards, pins and captures touch.
    pub(crate) fn touched_pages(&self) -> usize {
        let page = self.model.page;
        let blocks = self.claims().map(|span| self.model.block(span.store));
        let pages = blocks.flat_map(|block| block.start / page..block.end.div_ceil(page));
        pages.collect::<BTreeSet<_>>().len()
    }
}

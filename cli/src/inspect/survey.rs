//! Follows the live bytes through a log, and feeds each table.

use std::time::Duration;

use serde::Serialize;

use super::growth::{Growth, Period};
use super::holders::{BySource, Holders};
use super::launches::Launches;
use super::sizes::{Class, Sizes};
use super::unfreed::{Group, Unfreed};
use crate::log::{Action, Event, Totals};
use crate::schedule::Schedule;

/// The fields are the JSON keys.
#[derive(Serialize)]
pub(super) struct Findings {
    #[serde(flatten)]
    pub(super) totals: Totals,
    pub(super) peak_line: Option<u64>,
    pub(super) peak_seconds: Option<f64>,
    pub(super) unfreed: Vec<Group>,
    pub(super) growth: Vec<Period>,
    pub(super) sizes: Vec<Class>,
    #[serde(flatten)]
    pub(super) launches: Option<Launches>,
    #[serde(flatten)]
    pub(super) by_source: Option<BySource>,
}

struct Peak {
    bytes: u64,
    line: u64,
    at: Duration,
}

#[derive(Default)]
pub(super) struct Survey {
    live_bytes: u64,
    peak: Option<Peak>,
    unfreed: Unfreed,
    holders: Holders,
    growth: Growth,
    sizes: Sizes,
}

impl Survey {
    pub(super) fn add(&mut self, event: &Event) {
        let &Event { line, at, bytes, .. } = event;
        // The reader has refused any log for which these overflow.
        match event.action {
            Action::Allocate => {
                self.live_bytes += bytes;
                self.sizes.add(bytes);
            }
            Action::Free => self.live_bytes -= bytes,
        }
        let is_new_peak = self.peak.as_ref().is_none_or(|peak| self.live_bytes > peak.bytes);
        if is_new_peak {
            self.peak = Some(Peak { bytes: self.live_bytes, line, at });
        }
        self.unfreed.add(event);
        self.holders.add(event, is_new_peak);
        self.growth.add(event, self.live_bytes);
    }

    pub(super) fn finish(self, totals: Totals, schedule: &Schedule) -> Findings {
        let timed = totals.has_times();
        Findings {
            launches: Launches::of(schedule, totals.peak_live_bytes),
            by_source: totals.snapshot.as_ref().map(|it| self.holders.by_source(&it.sites)),
            totals,
            peak_line: self.peak.as_ref().map(|peak| peak.line),
            peak_seconds: self.peak.filter(|_| timed).map(|peak| peak.at.as_secs_f64()),
            unfreed: self.unfreed.groups(),
            growth: self.growth.periods(timed),
            sizes: self.sizes.classes(),
        }
    }
}

//! Live bytes over the course of a log, in a table of bounded length.
//!
//! Neither the log's length nor whether its times are usable is known until its end. So one series
//! is kept by time and one by row, and each widens its buckets whenever it outgrows them.

use serde::Serialize;

use crate::log::{Action, Event};

const MOST_PERIODS: usize = 20;
/// Ten to a period, so that the table can choose a round width.
const MOST_BUCKETS: u64 = 10 * MOST_PERIODS as u64;

/// A stretch of the log that has at least one row.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Period {
    pub(super) start_seconds: Option<f64>,
    pub(super) first_line: u64,
    pub(super) last_line: u64,
    pub(super) allocations: u64,
    /// The least and the most after any of its rows, and what its last row leaves.
    pub(super) min_live_bytes: u64,
    pub(super) max_live_bytes: u64,
    pub(super) end_live_bytes: u64,
}

impl Period {
    fn then(self, later: Self) -> Self {
        Self {
            first_line: self.first_line,
            allocations: self.allocations + later.allocations,
            min_live_bytes: self.min_live_bytes.min(later.min_live_bytes),
            max_live_bytes: self.max_live_bytes.max(later.max_live_bytes),
            ..later
        }
    }
}

#[derive(Default)]
pub(super) struct Growth {
    by_nanosecond: Series,
    by_row: Series,
    rows: u64,
}

impl Growth {
    pub(super) fn add(&mut self, event: &Event, live_bytes: u64) {
        let row = Period {
            start_seconds: None,
            first_line: event.line,
            last_line: event.line,
            allocations: u64::from(event.action == Action::Allocate),
            min_live_bytes: live_bytes,
            max_live_bytes: live_bytes,
            end_live_bytes: live_bytes,
        };
        self.by_nanosecond.add(event.at.as_nanos() as u64, row);
        self.by_row.add(self.rows, row);
        self.rows += 1;
    }

    pub(super) fn periods(self, timed: bool) -> Vec<Period> {
        let mut series = if timed { self.by_nanosecond } else { self.by_row };
        let last = series.buckets.last().map_or(0, |&(index, _)| index);
        let fits = |factor: &u64| last / factor < MOST_PERIODS as u64;
        series.widen([1, 2, 5].into_iter().find(fits).unwrap_or(10));
        let start = |index: u64| timed.then(|| (index * series.width) as f64 / 1e9);
        let dated =
            |&(index, period): &(u64, Period)| Period { start_seconds: start(index), ..period };
        series.buckets.iter().map(dated).collect()
    }
}

struct Series {
    width: u64,
    /// Those that are not empty, each with its start in widths.
    buckets: Vec<(u64, Period)>,
}

impl Default for Series {
    fn default() -> Self {
        Self { width: 1, buckets: Vec::new() }
    }
}

impl Series {
    fn add(&mut self, position: u64, row: Period) {
        while position / self.width >= MOST_BUCKETS {
            self.widen(10);
        }
        self.append(position / self.width, row);
    }

    fn append(&mut self, index: u64, period: Period) {
        match self.buckets.last_mut() {
            // Threads log slightly out of order, and file order decides what is live.
            Some((last, earlier)) if *last >= index => *earlier = earlier.then(period),
            _ => self.buckets.push((index, period)),
        }
    }

    fn widen(&mut self, factor: u64) {
        self.width *= factor;
        for (index, period) in std::mem::take(&mut self.buckets) {
            self.append(index / factor, period);
        }
    }
}

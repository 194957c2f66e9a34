//! Tells whether a program is thrashing, and what budget would stop it.
//!
//! An array that was evicted and came back was missing for a while. Had the budget been larger by
//! the most bytes that were missing at once, none of them need have gone. Time is measured in
//! evicted bytes here, and only the latest intervals of it are kept.

use std::collections::VecDeque;
use std::time::Instant;

use crate::tuning::{RELOAD_INTERVALS_KEPT, RELOAD_INTERVALS_PER_BUDGET, THRASHING_MEMORY};

#[derive(Default)]
pub(crate) struct Reloads {
    /// The oldest first. Evictions fall in the last.
    intervals: VecDeque<Interval>,
    /// The number of the oldest.
    first: u64,
    /// Evictions before this interval were under another budget.
    since: u64,
    evicted_in_last: usize,
    /// The device memory that the runtime had at the latest eviction.
    capacity: usize,
    latest: Option<Instant>,
}

/// The bytes of the arrays that have come back, by when they left and when they came.
#[derive(Clone, Copy, Default)]
struct Interval {
    left: usize,
    came_back: usize,
}

impl Reloads {
    /// Returns the interval's number, for [`note_reload`](Self::note_reload).
    pub(crate) fn note_eviction(&mut self, len: usize, capacity: usize) -> u64 {
        if self.intervals.is_empty() {
            self.intervals.push_back(Interval::default());
        }
        let number = self.first + self.intervals.len() as u64 - 1;
        let interval = (capacity / RELOAD_INTERVALS_PER_BUDGET).max(1);
        let evicted = self.evicted_in_last + len;
        (self.evicted_in_last, self.capacity) = (evicted % interval, capacity);
        for _ in 0..evicted / interval {
            self.intervals.push_back(Interval::default());
            if self.intervals.len() > RELOAD_INTERVALS_KEPT
                && let Some(oldest) = self.intervals.pop_front()
            {
                self.intervals[0].left += oldest.left - oldest.came_back;
                self.first += 1;
            }
        }
        number
    }

    pub(super) fn note_reload(&mut self, len: usize, evicted_in: u64) {
        if evicted_in >= self.since
            && let Some(last) = self.intervals.back_mut()
        {
            last.came_back += len;
            self.intervals[evicted_in.saturating_sub(self.first) as usize].left += len;
            self.latest = Some(Instant::now());
        }
    }

    /// Forgets everything, since the budget has changed.
    pub(crate) fn restart(&mut self) {
        let first = self.first + self.intervals.len() as u64;
        *self = Self { first, since: first, ..Self::default() };
    }

    /// The budget that would stop the thrashing, if there is any.
    pub(super) fn working_set(&self) -> Option<usize> {
        self.latest.filter(|latest| latest.elapsed() < THRASHING_MEMORY)?;
        let (mut missing, mut most_missing, mut reloaded) = (0, 0, 0);
        for Interval { left, came_back } in &self.intervals {
            most_missing = most_missing.max(missing + left);
            (missing, reloaded) = (missing + left - came_back, reloaded + came_back);
        }
        // Coming back once is the price of a pause or of a new phase, and is not thrashing.
        let slack = self.capacity / RELOAD_INTERVALS_PER_BUDGET;
        (reloaded >= 2 * most_missing.min(self.capacity))
            .then_some(self.capacity + most_missing + slack)
    }
}

//! The evicted arrays in the order of their next uses, and when to load the first.
//!
//! A load should start early enough for the link to bring in everything that is due by then, and no
//! earlier, since the array takes memory while it waits. Launches differ too much in length for that
//! to be judged by their number, so there is a second clock. *Link time* is the bytes that the link
//! could have carried while the kernels ran. Kernels are not timed: their time is estimated from the
//! bytes that they touch.

use std::collections::{BTreeMap, VecDeque};

use super::history::Forecast;
use crate::space::ArrayIndex;
use crate::tuning::{
    EVICTING_PREFETCH_SHARE, KERNEL_TO_LINK_SPEED, LINK_BYTES_PER_LAUNCH, LONGEST_PREFETCH_PAUSE,
    PACE_LAUNCHES, PREFETCH_LOOKAHEAD, PREFETCH_SHARE,
};

#[derive(Default)]
pub(super) struct PrefetchQueue {
    /// Each array's length and the link time of its next use, under that use's time and its index.
    waiting: BTreeMap<(u64, ArrayIndex), (usize, f64)>,
    waiting_bytes: usize,
    /// The times and lengths of those that were loaded and are not yet due.
    loaded: VecDeque<(u64, usize)>,
    loaded_bytes: usize,
    /// At the start of the latest launch.
    link_time: f64,
    latest_launch: f64,
    /// A moving average of the launches' link times.
    mean_launch: f64,
    paused_until: u64,
    /// The device memory that the runtime holds.
    pub(super) capacity: usize,
}

impl PrefetchQueue {
    pub(super) fn link_time(&self) -> f64 {
        self.link_time
    }

    pub(super) fn insert(&mut self, forecast: &Forecast, index: ArrayIndex, len: usize, now: u64) {
        let guess = || self.link_time + forecast.time.saturating_sub(now) as f64 * self.mean_launch;
        self.waiting
            .insert((forecast.time, index), (len, forecast.link_time.unwrap_or_else(guess)));
        self.waiting_bytes += len;
    }

    pub(super) fn remove(&mut self, time: u64, index: ArrayIndex) {
        self.waiting_bytes -= self.waiting.remove(&(time, index)).map_or(0, |(len, _)| len);
    }

    pub(super) fn note_launch(&mut self, touched: usize, now: u64) {
        self.link_time += self.latest_launch;
        self.latest_launch = (touched as f64 / KERNEL_TO_LINK_SPEED).max(LINK_BYTES_PER_LAUNCH);
        self.mean_launch += (self.latest_launch - self.mean_launch) / PACE_LAUNCHES as f64;
        while let Some(&(_, len)) = self.loaded.front().filter(|&&(time, _)| time <= now) {
            self.loaded.pop_front();
            self.loaded_bytes -= len;
        }
    }

    pub(super) fn first(&self) -> Option<(u64, ArrayIndex)> {
        self.waiting.keys().next().copied()
    }

    /// An array whose use did not come when it was due.
    pub(super) fn overdue(&self, now: u64) -> Option<ArrayIndex> {
        self.first().filter(|&(time, _)| time < now).map(|(_, index)| index)
    }

    /// The first array and its length, if it is time to load it.
    pub(super) fn next(&self, now: u64) -> Option<(ArrayIndex, usize)> {
        let (&(time, index), &(len, _)) =
            self.waiting.first_key_value().filter(|_| now >= self.paused_until)?;
        let window = self.capacity / PREFETCH_SHARE;
        if !self.loaded.is_empty() && self.loaded_bytes + len > window {
            return None;
        }
        // Waiting for the next launch would make these bytes late.
        let is_urgent = |bytes: usize, due: f64| {
            due - self.link_time - self.latest_launch <= bytes.min(window).max(len) as f64
        };
        let (mut bytes, mut last_due) = (0, 0.0);
        let some_are_urgent = self.waiting.values().take(PREFETCH_LOOKAHEAD).any(|&(len, due)| {
            (bytes, last_due) = (bytes + len, due);
            is_urgent(bytes, due)
        });
        (some_are_urgent || time <= now + 1 || is_urgent(self.waiting_bytes, last_due))
            .then_some((index, len))
    }

    /// Whether so little has been loaded ahead that more is worth an eviction.
    pub(super) fn may_evict(&self) -> bool {
        self.loaded_bytes <= self.capacity / EVICTING_PREFETCH_SHARE
    }

    /// Whether the next launch needs the first array, and nothing has been loaded ahead.
    pub(super) fn is_starved(&self, now: u64) -> bool {
        self.loaded.is_empty() && self.first().is_some_and(|(time, _)| time <= now + 1)
    }

    /// Notes that the first array is being loaded.
    pub(super) fn note_start(&mut self) {
        if let Some((&(time, _), &(len, _))) = self.waiting.first_key_value() {
            self.loaded.push_back((time, len));
            self.loaded_bytes += len;
        }
    }

    /// There was no room, and looking for it takes time. The pause is shorter the sooner the first
    /// array is due.
    pub(super) fn pause(&mut self, now: u64) {
        let left = self.first().map_or(0, |(time, _)| time.saturating_sub(now));
        self.paused_until = now + 1 + (left / 8).min(LONGEST_PREFETCH_PAUSE);
    }
}

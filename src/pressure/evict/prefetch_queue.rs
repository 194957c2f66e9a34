//! The evicted arrays in the order of their next uses, and when to load the first.
//!
//! A load should start early enough for the link to bring in everything that is due by then, and no
//! earlier, since the array takes memory while it waits. Kernels are not timed. Their time is
//! estimated from the bytes that they touch, which errs towards loading early.

use std::collections::{BTreeMap, VecDeque};

use crate::space::ArrayIndex;
use crate::tuning::{
    EVICTING_PREFETCH_SHARE, KERNEL_TO_LINK_SPEED, LINK_BYTES_PER_LAUNCH, LONGEST_PREFETCH_PAUSE,
    PACE_LAUNCHES, PREFETCH_SHARE,
};

#[derive(Default)]
pub(super) struct PrefetchQueue {
    /// The length of each array, under the time of its next use and its index.
    waiting: BTreeMap<(u64, ArrayIndex), usize>,
    waiting_bytes: usize,
    /// The times and lengths of those that were loaded and are not yet due.
    loaded: VecDeque<(u64, usize)>,
    loaded_bytes: usize,
    /// A moving average of the bytes that a launch touches.
    touched: f64,
    paused_until: u64,
    /// The device memory that the runtime holds.
    pub(super) capacity: usize,
}

impl PrefetchQueue {
    pub(super) fn insert(&mut self, time: u64, index: ArrayIndex, len: usize) {
        self.waiting.insert((time, index), len);
        self.waiting_bytes += len;
    }

    pub(super) fn remove(&mut self, time: u64, index: ArrayIndex) {
        self.waiting_bytes -= self.waiting.remove(&(time, index)).unwrap_or(0);
    }

    pub(super) fn note_launch(&mut self, touched: usize, now: u64) {
        self.touched += (touched as f64 - self.touched) / PACE_LAUNCHES as f64;
        while let Some((_, len)) = self.loaded.pop_front_if(|&mut (time, _)| time <= now) {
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
        let (&(time, index), &len) =
            self.waiting.first_key_value().filter(|_| now >= self.paused_until)?;
        let window = self.capacity / PREFETCH_SHARE;
        let per_launch = (self.touched / KERNEL_TO_LINK_SPEED).max(LINK_BYTES_PER_LAUNCH);
        let backlog = (self.loaded_bytes + self.waiting_bytes).min(window).max(len);
        let is_time = (time - now) as f64 * per_launch <= backlog as f64;
        (is_time && (self.loaded.is_empty() || self.loaded_bytes + len <= window))
            .then_some((index, len))
    }

    /// Whether so little has been loaded ahead that more is worth an eviction.
    pub(super) fn may_evict(&self) -> bool {
        self.loaded_bytes <= self.capacity / EVICTING_PREFETCH_SHARE
    }

    /// Notes that the first array is being loaded.
    pub(super) fn note_start(&mut self) {
        if let Some((&(time, _), &len)) = self.waiting.first_key_value() {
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

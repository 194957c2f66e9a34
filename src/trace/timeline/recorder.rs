//! The timeline that a runtime keeps of itself.

use std::time::Instant;

use super::Timeline;
use crate::info::{Snapshot, Stats};
use crate::sync::{Mutex, Rank};

pub(crate) struct TimelineRecorder {
    start: Instant,
    timeline: Mutex<Timeline>,
}

impl TimelineRecorder {
    pub(crate) fn new() -> Self {
        Self { start: Instant::now(), timeline: Mutex::with_default(Rank::Timeline) }
    }

    /// The counters are read under the lock, so that samples from several threads stay in order.
    #[cold]
    pub(crate) fn sample(
        &self,
        stats: impl FnOnce() -> Stats,
        snapshot: impl FnOnce() -> Snapshot,
    ) {
        let mut timeline = self.timeline.lock();
        timeline.add(self.start.elapsed(), stats(), snapshot);
    }

    pub(crate) fn timeline(&self) -> Timeline {
        self.timeline.lock().clone()
    }
}

//! The timeline that a runtime keeps of itself.

use std::sync::Arc;
use std::time::Instant;

use super::Runtime;
use crate::inspect::Timeline;
use crate::sync::Mutex;

pub(super) struct History {
    start: Instant,
    timeline: Mutex<Timeline>,
}

impl History {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { start: Instant::now(), timeline: Mutex::default() })
    }

    #[cold]
    fn sample(&self, rt: &Runtime) {
        if !rt.memory().driver().forked() {
            self.timeline.lock().sample(rt, self.start.elapsed());
        }
    }
}

impl Runtime {
    /// The memory's history up to now, if [`Builder::timeline`](crate::Builder::timeline) was set.
    /// It is sampled around each allocation and each call that gives memory back.
    pub fn timeline(&self) -> Option<Timeline> {
        let history = self.history.as_ref().filter(|_| !self.memory().driver().forked())?;
        history.sample(self);
        Some(history.timeline.lock().clone())
    }

    #[inline]
    pub(super) fn sample(&self) {
        if let Some(history) = &self.history {
            history.sample(self);
        }
    }

    #[cold]
    pub(super) fn sampled<R>(&self, call: impl FnOnce() -> R) -> R {
        self.sample();
        let result = call();
        self.sample();
        result
    }
}

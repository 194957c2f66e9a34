//! The timeline that a runtime keeps of itself.

use std::sync::Arc;
use std::time::Instant;

use super::Runtime;
use crate::sync::{Mutex, Rank};

pub(super) struct History {
    start: Instant,
    timeline: Mutex<crate::inspect::Timeline>,
}

impl History {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { start: Instant::now(), timeline: Mutex::with_default(Rank::Timeline) })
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
    /// It is sampled around each allocation, each upload of a whole array, and each call that gives
    /// memory back.
    pub fn timeline(&self) -> Option<crate::inspect::Timeline> {
        let history = self.history.as_ref().filter(|_| !self.memory().driver().forked())?;
        history.sample(self);
        Some(history.timeline.lock().clone())
    }

    /// Guards bring arrays to the device without passing through the runtime's handle.
    pub(super) fn sample_loads(&self) {
        let Some(history) = self.history.clone() else { return };
        let (resource_owner, backend) = (Arc::downgrade(&self.resource_owner), self.backend);
        let listener = move || {
            let Some(resource_owner) = resource_owner.upgrade() else { return };
            let ladder = Arc::clone(&resource_owner.0);
            let (fallback, foreign_at_start) = (None, None);
            history.sample(&Self {
                ladder,
                resource_owner,
                backend,
                fallback,
                foreign_at_start,
                history: None,
            });
        };
        _ = self.memory().on_load.set(Box::new(listener));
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

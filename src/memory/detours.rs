//! The reasons for which guards must leave their fast path, in one word so that it checks them all
//! with one load.

use std::sync::atomic::Ordering::Relaxed;

use crate::shim::AtomicUsize;

#[derive(Clone, Copy)]
pub(crate) enum Detour {
    /// A thread has lately waited for other threads' guards, so guards on resident arrays queue for
    /// admission too.
    Contended = 1,
    /// The eviction policy is learning from the uses of arrays.
    Learning = 2,
    /// The uses of arrays are written to the log.
    Logging = 4,
    /// A thread is waiting for a conflicting guard, and must hear when that ends.
    Waiting = 8,
}

#[derive(Default)]
pub(crate) struct Detours(AtomicUsize);

impl Detours {
    #[inline(always)]
    pub(crate) fn any(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    #[inline]
    pub(crate) fn has(&self, detour: Detour) -> bool {
        self.0.load(Relaxed) & detour as usize != 0
    }

    pub(crate) fn set(&self, detour: Detour, on: bool) {
        // Every guard reads this cache line, so it is written only to change it.
        match (self.has(detour), on) {
            (false, true) => _ = self.0.fetch_or(detour as usize, Relaxed),
            (true, false) => _ = self.0.fetch_and(!(detour as usize), Relaxed),
            _ => {}
        }
    }
}

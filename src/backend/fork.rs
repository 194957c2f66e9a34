//! Tells a forked child from its parent.
//!
//! In the child the driver is unusable and a lock may be held by a thread that no longer exists,
//! so a runtime that was built before the fork must touch neither.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static FORKS: AtomicUsize = AtomicUsize::new(0);

/// The process in which a value was made.
#[derive(Clone, Copy)]
pub(crate) struct Process(usize);

impl Process {
    pub(crate) fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only increments an atomic, which is async-signal-safe.
        WATCH.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        FORKS.load(Relaxed) == self.0
    }
}

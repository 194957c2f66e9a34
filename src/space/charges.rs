//! The part of the budget that resources take.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// It grows only under the pool's lock, and may shrink without it.
#[derive(Default)]
pub(crate) struct Charges {
    now: AtomicUsize,
    ever: AtomicU64,
}

impl Charges {
    pub(crate) fn now(&self) -> usize {
        self.now.load(Relaxed)
    }

    pub(crate) fn ever(&self) -> u64 {
        self.ever.load(Relaxed)
    }

    pub(crate) fn add(&self, bytes: usize) {
        self.now.fetch_add(bytes, Relaxed);
        self.ever.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn remove(&self, bytes: usize) {
        self.now.fetch_sub(bytes, Relaxed);
    }
}

//! What each resource takes: a place in its kind's count, and a charge to the budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Serial;
use crate::space::Charges;

/// A kind's totals, which outlive it for as long as any of its resources does.
pub(super) struct KindTotals {
    pub(super) kind: Serial,
    pub(super) name: Arc<str>,
    pub(super) count: AtomicUsize,
    pub(super) bytes: AtomicUsize,
}

/// A resource's place in its kind's count, and its charge. Dropping it gives both back.
pub(super) struct Slot {
    pub(super) serial: Serial,
    /// Whether it was taken inside another resource's drop.
    pub(super) made_in_drop: bool,
    pub(super) totals: Arc<KindTotals>,
    pub(super) charges: Arc<Charges>,
    pub(super) bytes: usize,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.charges.remove(self.bytes);
        self.totals.bytes.fetch_sub(self.bytes, Relaxed);
        self.totals.count.fetch_sub(1, Relaxed);
    }
}

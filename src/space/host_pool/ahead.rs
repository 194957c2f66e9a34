//! Page-locks slabs ahead of need while spills are growing.
//!
//! After each piece is taken, the pool orders enough slabs that what it is not using comes to a
//! share of how far its use has grown since the last trim. Orders count as reserved, so they stay
//! within the limit and show in the statistics. Only taking a piece places any, so a pool whose use
//! has peaked orders no more, and a trim, which cancels them, is final.

use super::{HostPool, Ledger};
use crate::order::Order;
use crate::space::{Kind, Zone};
use crate::tuning::{AHEAD_SHARE, LARGEST_HOST_SLAB as SLAB, MOST_BYTES_AHEAD};

#[derive(Default)]
pub(super) struct Ahead {
    /// The slabs that have been ordered and not collected.
    pub(super) ordered: usize,
    /// The least that has been in use since the last trim.
    least_used: usize,
    /// A slab could not be page-locked, so none is ordered until the pool has got one by itself.
    pub(super) paused: bool,
}

impl Ledger {
    /// Reserves the slabs that are to be ordered now, and returns how many.
    fn reserve_ahead(&mut self, limit: usize) -> usize {
        let used = self.used();
        self.ahead.least_used = self.ahead.least_used.min(used);
        let spare = ((used - self.ahead.least_used) / AHEAD_SHARE).min(MOST_BYTES_AHEAD);
        let missing = (used + spare).min(limit).saturating_sub(self.reserved);
        let slabs = if self.ahead.paused { 0 } else { missing / SLAB };
        self.ahead.ordered += slabs;
        self.reserved += slabs * SLAB;
        slabs
    }
}

impl HostPool {
    pub(super) fn order_ahead(&self, order: &Order) {
        // The host back end locks no pages, so its slabs cost nothing.
        if !order.driver.info().immediate {
            let slabs = self.ledger.lock_silently().reserve_ahead(self.limit);
            if slabs > 0 {
                self.page_locker.order(slabs, &order.driver);
            }
        }
    }

    /// Adds the slabs that are ready to the free space. Returns whether any order was settled.
    pub(super) fn collect_ahead(&self, ledger: &mut Ledger, order: &Order) -> bool {
        let before = ledger.ahead.ordered;
        if before == 0 {
            return false;
        }
        for delivery in self.page_locker.collect() {
            ledger.ahead.ordered -= 1;
            // No request has failed yet. If the cause lasts, the next slab that is needed meets it.
            if let Some(base) = order.driver.in_cleanup(delivery).flatten() {
                order.driver.allocations.increment();
                ledger.space.add_region(base, SLAB, Kind::Free, Zone::Main);
            } else {
                ledger.reserved -= SLAB;
                ledger.ahead.paused = true;
            }
        }
        ledger.ahead.ordered < before
    }

    /// Settles every order, and measures growth afresh from here.
    pub(super) fn cancel_ahead(&self, order: &Order) {
        self.page_locker.cancel();
        let mut ledger = self.ledger.lock();
        self.collect_ahead(&mut ledger, order);
        ledger.ahead.least_used = ledger.used();
    }
}

//! When allocation starts a collection.
//!
//! A young collection comes after a fixed number of bytes, whatever the size of the heap: that
//! bounds its pause and keeps its objects in cache. A full one comes when the bytes that young
//! collections leave behind have doubled, so its cost is constant for each byte allocated. It is
//! put off while the heap only grows.

use std::cell::Cell;

use crate::Depth;

const YOUNG_BYTES: usize = 256 << 10;
const MIN_FULL_BYTES: usize = 8 << 20;

pub(crate) struct Pacing {
    /// Bytes that may be allocated before the next collection.
    allowance: Cell<usize>,
    full_at: Cell<usize>,
    next: Cell<Depth>,
    stress: Cell<bool>,
}

impl Default for Pacing {
    fn default() -> Self {
        Self {
            allowance: Cell::new(YOUNG_BYTES),
            full_at: Cell::new(MIN_FULL_BYTES),
            next: Cell::new(Depth::Young),
            stress: Cell::new(false),
        }
    }
}

impl Pacing {
    #[inline]
    pub(crate) fn allocated(&self, bytes: usize) {
        self.allowance.set(self.allowance.get().saturating_sub(bytes));
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.allowance.get() == 0
    }

    pub(crate) fn due(&self) -> Option<Depth> {
        self.is_due().then(|| match self.stress.get() {
            true => Depth::Full,
            false => self.next.get(),
        })
    }

    pub(crate) fn collected(&self, depth: Depth, live_bytes: usize, may_hold_garbage: bool) {
        if depth == Depth::Full {
            let doubled = live_bytes.saturating_mul(2);
            self.full_at.set(doubled.max(MIN_FULL_BYTES));
        }
        let full = may_hold_garbage && live_bytes > self.full_at.get();
        self.next.set(if full { Depth::Full } else { Depth::Young });
        self.refill();
    }

    pub(crate) fn set_stress(&self, stress: bool) {
        if self.stress.replace(stress) != stress {
            self.refill();
        }
    }

    fn refill(&self) {
        let bytes = if self.stress.get() { 0 } else { YOUNG_BYTES };
        self.allowance.set(bytes);
    }
}

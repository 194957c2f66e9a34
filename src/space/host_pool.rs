//! Page-locked host memory, pooled because page-locking a GiB takes half a second.
//!
//! Returned blocks wait in a queue until their transfers finish. Merging them into the free space
//! at once would make the next user of any part wait for the newest transfer, and copies in the two
//! directions would take turns instead of overlapping. The lock is never held while the host waits,
//! so a drop can always return a block.

use std::collections::VecDeque;

use super::{ALIGNMENT, Fenced, Kind, Space, Zone};
use crate::error::{Error, Result};
use crate::order::{Order, Poller};
use crate::sync::{Mutex, Rank};
use crate::tuning::{
    HOST_BLOCKS_POLLED, IN_FLIGHT_BUFFERS, IN_FLIGHT_BYTES, LARGEST_HOST_SLAB, SMALLEST_HOST_SLAB,
};

const DRIVER_REFUSED: &str = "the driver would pin no more";
const LIMIT_REACHED: &str = "the spill limit is reached";

pub(crate) struct HostPool {
    limit: usize,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    space: Space,
    returned: VecDeque<Fenced>,
    returned_bytes: usize,
    /// Includes slabs that are being page-locked.
    reserved: usize,
}

impl Ledger {
    fn take(&mut self, len: usize) -> Option<Fenced> {
        let span = self.space.fits(len).next()?;
        Some(self.space.take(span, len, 0))
    }

    fn release(&mut self, position: usize, order: &Order) -> bool {
        let Some(returned) = self.returned.remove(position) else { return false };
        self.returned_bytes -= returned.block.len;
        self.space.release(returned, order);
        true
    }

    fn release_finished(&mut self, order: &Order) {
        let mut poller = Poller::new(order, None);
        let mut position = 0;
        while position < self.returned.len().min(HOST_BLOCKS_POLLED) {
            if poller.is_clear(&self.returned[position].fences) {
                self.release(position, order);
            } else {
                position += 1;
            }
        }
    }

    /// Takes `len`, releasing the oldest returned blocks while at least `slack` bytes stay behind.
    fn take_oldest(&mut self, len: usize, slack: usize, order: &Order) -> Option<Fenced> {
        loop {
            if let Some(taken) = self.take(len) {
                return Some(taken);
            }
            if self.returned_bytes - self.returned.front()?.block.len < slack {
                return None;
            }
            self.release(0, order);
        }
    }
}

impl HostPool {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit: limit - limit % ALIGNMENT, ledger: Mutex::with_default(Rank::HostPool) }
    }

    pub(crate) fn used_bytes(&self) -> usize {
        let ledger = self.ledger.lock();
        ledger.space.used_bytes - ledger.returned_bytes
    }

    pub(crate) fn reserved(&self) -> usize {
        self.ledger.lock().reserved
    }

    pub(crate) fn give(&self, returned: Fenced) {
        let mut ledger = self.ledger.lock();
        ledger.returned_bytes += returned.block.len;
        ledger.returned.push_back(returned);
    }

    /// One block, whose fences have most likely passed, for the host to fill or read.
    pub(crate) fn take_buffer(&self, len: usize, order: &Order) -> Result<Fenced> {
        let in_flight_limit = len.saturating_mul(IN_FLIGHT_BUFFERS).max(IN_FLIGHT_BYTES);
        let mut refusal = None;
        loop {
            let mut ledger = self.ledger.lock();
            if let Some(taken) = ledger.take(len) {
                return Ok(taken);
            }
            ledger.release_finished(order);
            if let Some(taken) = ledger.take(len) {
                return Ok(taken);
            }
            let must_wait = refusal.is_some() || ledger.returned_bytes >= in_flight_limit;
            let oldest = ledger.returned.front().filter(|_| must_wait).map(|r| r.fences.clone());
            drop(ledger);
            match (oldest, refusal) {
                (Some(fences), _) => order.finish_all(&fences)?,
                (None, Some(cause)) => {
                    return Err(Error::OutOfHostMemory { requested: len, cause });
                }
                (None, None) => refusal = self.grow(len, order)?,
            }
        }
    }

    /// Blocks that add up to `len`, for the device to write behind their fences.
    pub(crate) fn take_pieces(&self, len: usize, order: &Order) -> Result<Vec<Fenced>> {
        let (mut pieces, mut left) = (Vec::new(), len);
        while left > 0 {
            // The most recently returned blocks are probably still being uploaded. Leaving twice
            // this length of them alone lets this download run beside those uploads.
            match self.take_piece(left, len.saturating_mul(2), order) {
                Ok(piece) => {
                    left -= piece.block.len;
                    pieces.push(piece);
                }
                Err(error) => {
                    pieces.into_iter().for_each(|piece| self.give(piece));
                    return Err(error);
                }
            }
        }
        Ok(pieces)
    }

    fn take_piece(&self, wanted: usize, slack: usize, order: &Order) -> Result<Fenced> {
        let len = wanted.min(LARGEST_HOST_SLAB / 4);
        let cause = loop {
            let mut ledger = self.ledger.lock();
            if let Some(taken) = ledger.take_oldest(len, slack, order) {
                return Ok(taken);
            }
            ledger.release_finished(order);
            if let Some(taken) = ledger.take(len) {
                return Ok(taken);
            }
            let room = self.limit - ledger.reserved;
            drop(ledger);
            if let Some(cause) = self.grow(len.min(room).max(ALIGNMENT), order)? {
                break cause;
            }
        };
        let mut ledger = self.ledger.lock();
        let piece = ledger.take_oldest(len, 0, order).or_else(|| {
            let longest = ledger.space.lists[Zone::Main as usize].longest()?;
            let len = ledger.space.span(longest).len;
            Some(ledger.space.take(longest, len, 0))
        });
        piece.ok_or(Error::OutOfHostMemory { requested: wanted, cause })
    }

    /// Page-locks a slab of at least `len`. Returns why not, if it could not.
    fn grow(&self, len: usize, order: &Order) -> Result<Option<&'static str>> {
        let mut ledger = self.ledger.lock();
        let room = self.limit - ledger.reserved;
        if room < len {
            return Ok(Some(LIMIT_REACHED));
        }
        let size = ledger.reserved.clamp(SMALLEST_HOST_SLAB, LARGEST_HOST_SLAB).max(len).min(room);
        ledger.reserved += size;
        drop(ledger);
        order.driver.allocations.increment();
        let slab = order.driver.call(|device| device.allocate_page_locked(size));
        let mut ledger = self.ledger.lock();
        match slab {
            Ok(Some(base)) => _ = ledger.space.add_region(base, size, Kind::Free, Zone::Main),
            _ => ledger.reserved -= size,
        }
        Ok(slab?.is_none().then_some(DRIVER_REFUSED))
    }

    /// Gives back every slab that holds no block, waiting for its transfers.
    pub(crate) fn trim(&self, order: &Order) -> Result<()> {
        let mut ledger = self.ledger.lock();
        while ledger.release(0, order) {}
        // The slabs leave the ledger first, since the driver may hand a freed address to another
        // thread.
        let mut slabs = Vec::new();
        for whole in ledger.space.whole_regions(Kind::Free) {
            slabs.push((ledger.space.range(whole), ledger.space.fences(whole).clone()));
            ledger.space.remove_region(whole);
        }
        drop(ledger);
        let mut outcome = Ok(());
        for (slab, fences) in slabs {
            outcome = outcome.and_then(|()| order.finish_all(&fences)).and_then(|()| {
                // SAFETY: no block lies in the slab, and its transfers have finished.
                order
                    .driver
                    .call(|device| unsafe { device.free_page_locked(slab.start, slab.len()) })
            });
            let mut ledger = self.ledger.lock();
            if outcome.is_ok() {
                ledger.reserved -= slab.len();
            } else {
                let kept = ledger.space.add_region(slab.start, slab.len(), Kind::Free, Zone::Main);
                ledger.space.span_mut(kept).fences = fences;
            }
        }
        outcome
    }

    /// Gives back everything.
    ///
    /// # Safety
    ///
    /// No transfer is running, and no block is used again.
    pub(crate) unsafe fn release_all(&self, order: &Order) {
        for (&base, region) in &std::mem::take(&mut *self.ledger.lock()).space.regions {
            // SAFETY: the region is a whole slab, and the caller has finished with it.
            order.driver.release(|device| unsafe { device.free_page_locked(base, region.len) });
        }
    }
}

//! Host memory for transfers and spills, pooled because page-locking a GiB takes 50 to 500 ms.
//!
//! The pool holds *slabs*. A slab is page-locked if the driver allows. Otherwise it is pageable,
//! which works the same, but a copy is slower and blocks its caller, whatever locks that holds.
//!
//! Returned blocks wait in a queue until their transfers finish. Merging them into the free space
//! at once would make the next user of any part wait for the newest transfer, and copies in the two
//! directions would take turns instead of overlapping. The lock is never held while the host waits,
//! so a drop can always return a block.

mod ahead;
mod evacuation;

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use rustc_hash::FxHashSet;

use self::ahead::Ahead;
use super::{ALIGNMENT, Fenced, Kind, Space, SpanId, Zone};
use crate::backend::{Address, Device, PageLocker};
use crate::error::{Error, Result};
use crate::order::{Order, Poller};
use crate::sync::{Mutex, MutexGuard, Rank};
use crate::tuning::{
    HOST_BLOCKS_POLLED, HOST_SLAB_SHARE, IN_FLIGHT_BUFFERS, IN_FLIGHT_BYTES, LARGEST_HOST_SLAB,
    MOST_IN_FLIGHT_BYTES, SMALLEST_HOST_SLAB,
};

pub(crate) struct HostPool {
    /// The slabs, page-locked and pageable together, exceed this many bytes only when every byte
    /// of them is in use and more is asked for.
    limit: usize,
    ledger: Mutex<Ledger>,
    page_locker: PageLocker,
}

#[derive(Default)]
struct Ledger {
    space: Space,
    returned: VecDeque<Fenced>,
    returned_bytes: usize,
    /// The bytes of all slabs, with those that are being added or given back.
    reserved: usize,
    pageable: FxHashSet<Address>,
    pageable_bytes: usize,
    takes: u64,
    ahead: Ahead,
}

impl Ledger {
    fn used(&self) -> usize {
        self.space.used_bytes - self.returned_bytes
    }

    fn take(&mut self, len: usize) -> Option<Fenced> {
        let largest_slab = len.saturating_mul(HOST_SLAB_SHARE).max(LARGEST_HOST_SLAB);
        let span = self.space.fits(len).find(|&span| self.slab(span).len() <= largest_slab)?;
        self.takes += 1;
        Some(self.space.take(span, len, 0))
    }

    /// Takes the start of one of the longest free spans: all of it, or `at_most` bytes if that is
    /// less. Unlike `take`, it accepts a span in a slab of any size.
    fn take_longest(&mut self, at_most: usize) -> Option<Fenced> {
        let longest = self.space.lists[Zone::Main as usize].longest()?;
        Some(self.space.take(longest, self.space.span(longest).len.min(at_most), 0))
    }

    fn slab(&self, span: SpanId) -> Range<Address> {
        let base = self.space.base(self.space.address(span));
        base..base + self.space.regions[&base].len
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

/// The bytes of host memory that a pool holds, and how much it is being used.
#[derive(Clone, Copy, Default)]
pub(crate) struct HostUsage {
    pub(crate) used: usize,
    pub(crate) page_locked: usize,
    pub(crate) pageable: usize,
    /// How many blocks have ever been taken.
    pub(crate) takes: u64,
}

impl std::ops::Add for HostUsage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            used: self.used + other.used,
            page_locked: self.page_locked + other.page_locked,
            pageable: self.pageable + other.pageable,
            takes: self.takes + other.takes,
        }
    }
}

impl HostPool {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            limit: limit - limit % ALIGNMENT,
            ledger: Mutex::with_default(Rank::HostPool),
            page_locker: PageLocker::new(LARGEST_HOST_SLAB),
        }
    }

    pub(crate) fn usage(&self) -> HostUsage {
        let ledger = self.ledger.lock();
        HostUsage {
            used: ledger.used(),
            page_locked: ledger.reserved - ledger.pageable_bytes,
            pageable: ledger.pageable_bytes,
            takes: ledger.takes,
        }
    }

    /// Whether the block at `address`, which this pool handed out, is page-locked.
    pub(crate) fn is_page_locked(&self, address: Address) -> bool {
        let ledger = self.ledger.lock_silently();
        ledger.pageable.is_empty() || !ledger.pageable.contains(&ledger.space.base(address))
    }

    /// Cuts a block that this pool handed out after `len` bytes, and returns the rest if there is any.
    pub(crate) fn split(&self, fenced: &mut Fenced, len: usize) -> Option<Fenced> {
        self.ledger.lock().space.split_block(fenced, len)
    }

    pub(crate) fn give(&self, returned: Fenced) {
        let mut ledger = self.ledger.lock();
        ledger.returned_bytes += returned.block.len;
        ledger.returned.push_back(returned);
    }

    /// One block, whose fences have most likely passed, for the host to fill or read.
    pub(crate) fn take_buffer(&self, len: usize, order: &Order) -> Result<Fenced> {
        let in_flight_limit =
            len.saturating_mul(IN_FLIGHT_BUFFERS).clamp(IN_FLIGHT_BYTES, MOST_IN_FLIGHT_BYTES);
        let mut refused = false;
        loop {
            let mut ledger = self.ledger.lock();
            if let Some(taken) = ledger.take(len) {
                return Ok(taken);
            }
            ledger.release_finished(order);
            if let Some(taken) = ledger.take(len) {
                return Ok(taken);
            }
            let must_wait = refused || ledger.returned_bytes >= in_flight_limit.max(len);
            let oldest = ledger.returned.front().filter(|_| must_wait).map(|r| r.fences.clone());
            drop(ledger);
            match oldest {
                Some(fences) => order.finish_all(&fences)?,
                None if refused => {
                    self.release_free_slabs(|_| false, order)?;
                    if !self.add_slab(len, self.ledger.lock(), order)? {
                        return Err(refused_by_the_host(len));
                    }
                }
                None => {
                    self.release_replaced_slabs(len, order)?;
                    refused = !self.grow(len, order)?;
                }
            }
        }
    }

    /// Gives back the free slabs that a new one for a buffer of `len` replaces.
    ///
    /// That one will not serve much smaller buffers, so their slabs stay, up to as many bytes as
    /// are about to be in use. Sizes that alternate then settle after one round.
    fn release_replaced_slabs(&self, len: usize, order: &Order) -> Result<()> {
        let mut room = self.ledger.lock().used().saturating_add(len).max(LARGEST_HOST_SLAB);
        let keep = |slab: usize| {
            let kept = slab <= room && slab <= LARGEST_HOST_SLAB.max(len / HOST_SLAB_SHARE);
            room -= if kept { slab } else { 0 };
            kept
        };
        self.release_free_slabs(keep, order)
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
                    self.order_ahead(order);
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
        let mut refused = false;
        loop {
            let mut ledger = self.ledger.lock();
            if let Some(taken) = ledger.take_oldest(len, slack, order) {
                return Ok(taken);
            }
            ledger.release_finished(order);
            if let Some(taken) = ledger.take(len) {
                return Ok(taken);
            }
            if self.collect_ahead(&mut ledger, order) {
                continue;
            }
            let room = self.limit.saturating_sub(ledger.reserved);
            // While there is room, page-locking a slab here beside that thread is faster.
            if ledger.ahead.ordered > 0 && (room < len || refused) {
                drop(ledger);
                self.page_locker.wait();
                continue;
            }
            if room == 0 || refused {
                match ledger.take_oldest(len, 0, order).or_else(|| ledger.take_longest(len)) {
                    Some(taken) => return Ok(taken),
                    None if refused => return Err(refused_by_the_host(wanted)),
                    None => {}
                }
            }
            drop(ledger);
            refused = !self.grow(if room == 0 { len } else { len.min(room) }, order)?;
        }
    }

    /// Adds a slab of at least `len`. Returns whether the host had one.
    fn grow(&self, len: usize, order: &Order) -> Result<bool> {
        let ledger = self.ledger.lock();
        let room = self.limit.saturating_sub(ledger.reserved);
        let size = ledger.reserved.clamp(SMALLEST_HOST_SLAB, LARGEST_HOST_SLAB).min(room).max(len);
        self.add_slab(size, ledger, order)
    }

    /// Adds a slab of exactly `size`, with the lock released. Returns whether the host had one.
    fn add_slab(&self, size: usize, mut ledger: MutexGuard<Ledger>, order: &Order) -> Result<bool> {
        ledger.reserved += size;
        drop(ledger);
        order.driver.allocations.increment();
        let slab = order.driver.call(|device| match device.allocate_page_locked(size)? {
            Some(base) => Ok(Some((base, false))),
            None => Ok(device.allocate_pageable(size)?.map(|base| (base, true))),
        });
        let mut ledger = self.ledger.lock();
        match slab {
            Ok(Some((base, pageable))) => {
                ledger.space.add_region(base, size, Kind::Free, Zone::Main);
                ledger.ahead.paused = pageable;
                if pageable {
                    ledger.pageable.insert(base);
                    ledger.pageable_bytes += size;
                }
            }
            _ => ledger.reserved -= size,
        }
        Ok(slab?.is_some())
    }

    /// Gives back every slab that holds no block, waiting for its transfers.
    pub(crate) fn trim(&self, order: &Order) -> Result<()> {
        self.cancel_ahead(order);
        let mut ledger = self.ledger.lock();
        while ledger.release(0, order) {}
        drop(ledger);
        self.release_free_slabs(|_| false, order)
    }

    /// Gives back the slabs that are wholly free, except for those whose length `keep` accepts.
    fn release_free_slabs(&self, mut keep: impl FnMut(usize) -> bool, order: &Order) -> Result<()> {
        let mut ledger = self.ledger.lock();
        // The slabs leave the ledger first, since a freed address may go to another thread's slab.
        let mut slabs = Vec::new();
        for whole in ledger.space.whole_regions(Kind::Free) {
            let slab = ledger.space.range(whole);
            if keep(slab.len()) {
                continue;
            }
            let (fences, pageable) =
                (ledger.space.fences(whole).clone(), ledger.pageable.remove(&slab.start));
            ledger.space.remove_region(whole);
            slabs.push((slab, fences, pageable));
        }
        drop(ledger);
        let mut outcome = Ok(());
        for (slab, fences, pageable) in slabs {
            outcome = outcome.and_then(|()| order.finish_all(&fences)).and_then(|()| {
                // SAFETY: no block lies in the slab, and its transfers have finished.
                order.driver.call(|device| unsafe { free_slab(device, slab.clone(), pageable) })
            });
            let mut ledger = self.ledger.lock();
            if outcome.is_ok() {
                ledger.reserved -= slab.len();
                ledger.pageable_bytes -= if pageable { slab.len() } else { 0 };
            } else {
                let kept = ledger.space.add_region(slab.start, slab.len(), Kind::Free, Zone::Main);
                ledger.space.span_mut(kept).fences = fences;
                ledger.pageable.extend(pageable.then_some(slab.start));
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
        self.page_locker.stop();
        self.cancel_ahead(order);
        let Ledger { space, pageable, .. } = mem::take(&mut *self.ledger.lock());
        for (&base, region) in &space.regions {
            let (slab, pageable) = (base..base + region.len, pageable.contains(&base));
            // SAFETY: the region is a whole slab, and the caller has finished with it.
            order.driver.release(|device| unsafe { free_slab(device, slab, pageable) });
        }
    }
}

/// # Safety
///
/// The range is a whole slab of that kind, which nothing is using.
unsafe fn free_slab(device: &dyn Device, slab: Range<Address>, pageable: bool) -> Result<()> {
    // SAFETY: the slab goes back the way it came, and the caller has finished with it.
    unsafe {
        if pageable {
            device.free_pageable(slab.start, slab.len())
        } else {
            device.free_page_locked(slab.start, slab.len())
        }
    }
}

fn refused_by_the_host(requested: usize) -> Error {
    Error::OutOfHostMemory { requested, cause: "the host's allocator refused them" }
}

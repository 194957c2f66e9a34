//! Spills in the host's memory.

use std::sync::atomic::Ordering::Relaxed;

use super::{ForEachSpill, SpillTier};
use crate::backend::{Address, Direction, Transfer, os, team};
use crate::error::{Error, Result};
use crate::order::{Order, Poller, StreamId};
use crate::space::{Block, Fenced, HostPool, HostUsage};
use crate::tuning::LARGEST_BATCHED_COPY;

pub(super) struct HostTier {
    pool: HostPool,
    limit: std::sync::atomic::AtomicUsize,
    /// The bytes of the pieces that are in use or being reserved.
    used: std::sync::atomic::AtomicUsize,
}

impl HostTier {
    pub(super) fn new(limit: usize) -> Self {
        Self { pool: HostPool::new(limit), limit: limit.min(usize::MAX / 2).into(), used: 0.into() }
    }

    /// Copies a piece to free blocks elsewhere, and returns those. `None` if there are too few, or
    /// if the device has not finished with them or the piece, since an array's lock is held.
    fn copy_out(&self, piece: &Fenced, order: &Order) -> Result<Option<Vec<Fenced>>> {
        let Some(targets) = self.pool.take_free_pieces(piece.block.len) else { return Ok(None) };
        let mut poller = Poller::new(order, None);
        let idle = targets.iter().chain([piece]).all(|fenced| poller.is_clear(&fenced.fences));
        let mut offset = 0;
        let copy = |Fenced { block, .. }: &Fenced| {
            order.driver.call(|device| device.host_access(block.address, block.len, true))?;
            offset += block.len;
            if !order.driver.info().backed {
                return Ok(());
            }
            // SAFETY: the target is this function's alone, the part lies in the piece, and the
            // copies to and from both have finished.
            unsafe {
                let to = std::slice::from_raw_parts_mut(os::pointer(block.address), block.len);
                self.read(&piece.block, offset - block.len, to, order)
            }
        };
        let copied = if idle { targets.iter().try_for_each(copy) } else { Ok(()) };
        if idle && copied.is_ok() {
            return Ok(Some(targets));
        }
        targets.into_iter().for_each(|target| self.pool.give(target));
        copied.map(|()| None)
    }
}

impl SpillTier for HostTier {
    fn reserve(&self, len: usize, overdraft: usize, order: &Order) -> Result<Vec<Fenced>> {
        let add = |used: usize| {
            Some(used + len)
                .filter(|&sum| sum <= self.limit.load(Relaxed).saturating_add(overdraft))
        };
        if self.used.fetch_update(Relaxed, Relaxed, add).is_err() {
            return Err(Error::OutOfHostMemory {
                requested: len,
                cause: "the spill limit is reached",
            });
        }
        self.pool.take_pieces(len, order).inspect_err(|_| _ = self.used.fetch_sub(len, Relaxed))
    }

    fn extend_limit(&self, bytes: isize) {
        self.limit.fetch_add(bytes as usize, Relaxed);
    }

    fn is_overdrawn(&self) -> bool {
        self.used.load(Relaxed) > self.limit.load(Relaxed)
    }

    fn release(&self, piece: Fenced) {
        let len = piece.block.len;
        self.pool.give(piece);
        self.used.fetch_sub(len, Relaxed);
    }

    unsafe fn copy(
        &self,
        direction: Direction,
        piece: &Block,
        device_address: Address,
        stream: StreamId,
        order: &Order,
    ) -> Result<()> {
        let copy = Transfer::with_host(direction, piece.address, device_address, piece.len);
        if piece.len <= LARGEST_BATCHED_COPY
            && !order.driver.info().immediate
            && self.pool.is_page_locked(piece.address)
        {
            // SAFETY: the caller vouches for both ranges and for the stream, and blocks are aligned.
            return unsafe { order.copy_in_batch(copy, stream) };
        }
        order.end_batch(stream)?;
        // SAFETY: the caller vouches for both ranges.
        order.driver.call(|device| unsafe { device.copy(copy, order.raw_stream(stream)) })
    }

    unsafe fn read(
        &self,
        piece: &Block,
        offset: usize,
        to: &mut [u8],
        order: &Order,
    ) -> Result<()> {
        let address = piece.address + offset;
        order.driver.call(|device| device.host_access(address, to.len(), false))?;
        // SAFETY: the range lies in the piece, which has been written and which nothing is writing.
        let from = unsafe { std::slice::from_raw_parts(os::pointer(address), to.len()) };
        team::copy(to, from);
        Ok(())
    }

    fn host_usage(&self) -> HostUsage {
        HostUsage { used: self.used.load(Relaxed), ..self.pool.usage() }
    }

    fn pack(&self, order: &Order, for_each_spill: &mut ForEachSpill) -> Result<()> {
        let mut evacuation = self.pool.begin_evacuation(order);
        if evacuation.is_empty() {
            return Ok(());
        }
        let packed = for_each_spill(&mut |pieces| {
            for position in (0..pieces.len()).rev() {
                if evacuation.contains(pieces[position].block.address)
                    && let Some(targets) = self.copy_out(&pieces[position], order)?
                {
                    evacuation.held.extend(pieces.splice(position..=position, targets));
                }
            }
            Ok(())
        });
        evacuation.held.into_iter().for_each(|block| self.pool.give(block));
        packed
    }

    fn trim(&self, order: &Order) -> Result<()> {
        self.pool.trim(order)
    }

    unsafe fn release_all(&self, order: &Order) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.pool.release_all(order) }
    }
}

#[cfg(all(test, not(gpugc_loom)))]
mod tests {
    use super::*;
    use crate::backend::Driver;
    use crate::sim::{Call, Simulator};

    #[test]
    fn packing_leaves_a_busy_piece_alone_rather_than_wait() -> Result<()> {
        let simulator = Simulator::new(1);
        let order = &Order::new(Driver::new(Box::new(simulator.open(0)?)));
        let (tier, stream) = (HostTier::new(usize::MAX), order.open_owned()?);
        // The first slab ends up a quarter full, and the second half full.
        let reserve = |quarters: usize| tier.reserve(quarters << 18, 0, order);
        let (mut sparse, gap, _dense) = (reserve(1)?, reserve(3)?, reserve(2)?);
        gap.into_iter().for_each(|piece| tier.release(piece));
        let (address, len) = (sparse[0].block.address, sparse[0].block.len);
        let on_device = order.driver.call(|device| device.allocate(len))?.unwrap();
        simulator.pause(true);
        // SAFETY: both ranges are new and as long as each other, and the piece is stamped below.
        unsafe { tier.copy(Direction::Down, &sparse[0].block, on_device, stream, order) }?;
        sparse[0].fences = order.stamp(stream).into();
        tier.pack(order, &mut |visit| visit(&mut sparse))?;
        assert_eq!((sparse[0].block.address, simulator.calls(Call::Synchronize)), (address, 0));
        order.finish_all(&sparse[0].fences)?;
        tier.pack(order, &mut |visit| visit(&mut sparse))?;
        assert_ne!(sparse[0].block.address, address);
        Ok(())
    }
}

//! Spills in the host's memory.

use super::pieces::{Piece, Place, Spill};
use crate::backend::{Address, Direction, Transfer, os, team};
use crate::error::Result;
use crate::order::{Order, Poller, StreamId};
use crate::space::{Block, Fenced, HostPool};
use crate::tuning::LARGEST_BATCHED_COPY;

pub(super) struct HostTier {
    pub(super) pool: HostPool,
}

/// Reads part of a piece.
///
/// # Safety
///
/// The bytes lie in a piece whose fences have passed, and nothing writes or releases it meanwhile.
pub(crate) unsafe fn read_piece(address: Address, to: &mut [u8], order: &Order) -> Result<()> {
    order.driver.call(|device| device.host_access(address, to.len(), false))?;
    // SAFETY: the caller vouches for the range.
    team::copy(to, unsafe { std::slice::from_raw_parts(os::pointer(address), to.len()) });
    Ok(())
}

impl HostTier {
    pub(super) fn new(limit: usize) -> Self {
        Self { pool: HostPool::new(limit) }
    }

    /// # Safety
    ///
    /// The device's range is mapped, `stream` is the runtime's own for that direction and is behind
    /// all work on the range and on the piece, and the caller stamps both afterwards.
    pub(super) unsafe fn copy(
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

    pub(super) fn pack(
        &self,
        order: &Order,
        for_each_spill: impl FnOnce(&mut dyn FnMut(&mut Spill) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut evacuation = self.pool.begin_evacuation(order);
        if evacuation.is_empty() {
            return Ok(());
        }
        let packed = for_each_spill(&mut |Spill { pieces, .. }| {
            for position in (0..pieces.len()).rev() {
                if let Piece { offset, place: Place::Host(old) } = &pieces[position]
                    && evacuation.contains(old.block.address)
                    && let Some(targets) = self.copy_out(old, order)?
                {
                    let new = Piece::in_a_row(*offset, targets);
                    for Piece { place, .. } in pieces.splice(position..=position, new) {
                        if let Place::Host(old) = place {
                            evacuation.held.push(old);
                        }
                    }
                }
            }
            Ok(())
        });
        evacuation.held.into_iter().for_each(|block| self.pool.give(block));
        packed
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
                read_piece(piece.block.address + offset - block.len, to, order)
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

#[cfg(all(test, not(gpugc_loom)))]
mod tests {
    use super::super::{Found, Spills};
    use super::*;
    use crate::backend::Driver;
    use crate::sim::{Call, Simulator};

    #[test]
    fn packing_leaves_a_busy_piece_alone_rather_than_wait() -> Result<()> {
        let simulator = Simulator::new(1);
        let order = &Order::new(Driver::new(Box::new(simulator.open(0)?)));
        let (spills, stream) = (Spills::new(usize::MAX, None, 0), order.open_owned()?);
        // The first slab ends up a quarter full, and the second half full.
        let reserve =
            |quarters: usize| spills.reserve(std::slice::from_ref(&(0..quarters << 18)), 0, order);
        let (mut sparse, gap, _dense) = (reserve(1)?, reserve(3)?, reserve(2)?);
        spills.release(gap);
        let address = |spill: &mut Spill| match spill.find(0..1) {
            (_, Found::Host(address, _)) => address,
            _ => panic!("it is on the host"),
        };
        let before = address(&mut sparse);
        let on_device = order.driver.call(|device| device.allocate(1 << 18))?.unwrap();
        simulator.pause(true);
        // SAFETY: the block is new and as long as the spill, and nothing else uses it.
        unsafe { spills.copy(Direction::Down, &mut sparse, on_device, stream, order) }?;
        spills.pack(order, |visit| visit(&mut sparse))?;
        assert_eq!((address(&mut sparse), simulator.calls(Call::Synchronize)), (before, 0));
        order.finish(order.stamp(stream))?;
        spills.pack(order, |visit| visit(&mut sparse))?;
        assert_ne!(address(&mut sparse), before);
        Ok(())
    }
}

//! Spills in the host's memory.

use super::SpillTier;
use crate::backend::{Address, Direction, Transfer, os};
use crate::error::Result;
use crate::order::{Order, StreamId};
use crate::space::{Block, Fenced, HostPool};

pub(super) struct HostTier(HostPool);

impl HostTier {
    pub(super) fn new(limit: usize) -> Self {
        Self(HostPool::new(limit))
    }
}

impl SpillTier for HostTier {
    fn reserve(&self, len: usize, order: &Order) -> Result<Vec<Fenced>> {
        self.0.take_pieces(len, order)
    }

    fn release(&self, piece: Fenced) {
        self.0.give(piece);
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
        to.copy_from_slice(unsafe { std::slice::from_raw_parts(os::pointer(address), to.len()) });
        Ok(())
    }

    fn used_bytes(&self) -> usize {
        self.0.used_bytes()
    }

    fn page_locked_bytes(&self) -> usize {
        self.0.reserved()
    }

    fn trim(&self, order: &Order) -> Result<()> {
        self.0.trim(order)
    }

    unsafe fn release_all(&self, order: &Order) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.release_all(order) }
    }
}

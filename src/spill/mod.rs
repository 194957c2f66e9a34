//! Storage for the contents of evicted arrays.
//!
//! A *tier* is one kind of storage. A spill goes to the first tier that has room for all of it, and
//! may lie there in several pieces. Each piece carries the fences of the copies that touch it.

mod host;

use self::host::HostTier;
use crate::backend::{Address, Direction};
use crate::error::{Error, Result};
use crate::order::{Fences, Order, StreamId};
use crate::space::{Block, Fenced, HostUsage};

/// One kind of storage for spills. A piece's address means whatever the tier wants it to.
pub(crate) trait SpillTier: Send + Sync {
    /// Pieces that add up to `len`, or [`Error::OutOfHostMemory`]. They may take the tier up to
    /// `overdraft` bytes past its limit.
    fn reserve(&self, len: usize, overdraft: usize, order: &Order) -> Result<Vec<Fenced>>;

    fn extend_limit(&self, bytes: isize);

    /// Whether it is past its limit.
    fn is_overdrawn(&self) -> bool;

    /// Takes a piece back. A drop may call this, so it must not wait.
    fn release(&self, piece: Fenced);

    /// Queues a copy from a piece to device memory if `direction` is `Up`, and otherwise the other
    /// way.
    ///
    /// # Safety
    ///
    /// The device's range is mapped, `stream` is the runtime's own for that direction and is behind
    /// all work on the range and on the piece, and the caller stamps both afterwards.
    unsafe fn copy(
        &self,
        direction: Direction,
        piece: &Block,
        device_address: Address,
        stream: StreamId,
        order: &Order,
    ) -> Result<()>;

    /// Reads from a piece, starting at `offset`.
    ///
    /// # Safety
    ///
    /// The range lies in the piece, and the copy that wrote it has finished.
    unsafe fn read(&self, piece: &Block, offset: usize, to: &mut [u8], order: &Order)
    -> Result<()>;

    fn host_usage(&self) -> HostUsage;

    /// Moves pieces together, so that [`trim`](Self::trim) can give more back. `for_each_spill`
    /// hands its argument the pieces of each spill, while nothing else can use them. It never waits
    /// for the device, so pieces that are being copied stay where they are.
    fn pack(&self, order: &Order, for_each_spill: &mut ForEachSpill) -> Result<()>;

    /// Gives unused storage back to the system.
    fn trim(&self, order: &Order) -> Result<()>;

    /// Gives back everything.
    ///
    /// # Safety
    ///
    /// No copy is running, and no piece is used again.
    unsafe fn release_all(&self, order: &Order);
}

pub(crate) type MovePieces<'a> = dyn FnMut(&mut Vec<Fenced>) -> Result<()> + 'a;
pub(crate) type ForEachSpill<'a> = dyn FnMut(&mut MovePieces) -> Result<()> + 'a;

/// One array's contents in one tier.
pub(crate) struct Spill {
    tier: usize,
    pieces: Vec<Fenced>,
    /// The bytes that do not count against the limit.
    exempt: usize,
}

impl Spill {
    /// The copies that may still be writing or reading it.
    pub(crate) fn fences(&self) -> Fences {
        let mut fences = Fences::default();
        self.pieces.iter().for_each(|piece| fences.merge(&piece.fences));
        fences
    }
}

/// A runtime's tiers, the fastest first.
pub(crate) struct Spills(Vec<Box<dyn SpillTier>>);

impl Spills {
    pub(crate) fn new(host_limit: usize) -> Self {
        Self(vec![Box::new(HostTier::new(host_limit))])
    }

    pub(crate) fn tiers(&self) -> impl Iterator<Item = &dyn SpillTier> {
        self.0.iter().map(|tier| &**tier)
    }

    pub(crate) fn reserve(&self, len: usize, overdraft: usize, order: &Order) -> Result<Spill> {
        let mut tier = 0;
        loop {
            match self.0[tier].reserve(len, overdraft, order) {
                Err(Error::OutOfHostMemory { .. }) if tier + 1 < self.0.len() => tier += 1,
                reserved => return reserved.map(|pieces| Spill { tier, pieces, exempt: 0 }),
            }
        }
    }

    pub(crate) fn is_overdrawn(&self, spill: &Spill) -> bool {
        self.0[spill.tier].is_overdrawn()
    }

    pub(crate) fn host_usage(&self) -> HostUsage {
        self.tiers().fold(HostUsage::default(), |sum, tier| sum + tier.host_usage())
    }

    /// Packs each tier. `for_each_spill` hands its argument every spill that is to stay.
    pub(crate) fn pack(
        &self,
        order: &Order,
        for_each_spill: impl Fn(&mut dyn FnMut(&mut Spill) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        self.tiers().enumerate().try_for_each(|(index, tier)| {
            tier.pack(order, &mut |move_pieces| {
                for_each_spill(&mut |spill| {
                    if spill.tier == index { move_pieces(&mut spill.pieces) } else { Ok(()) }
                })
            })
        })
    }

    /// Stops counting a spill against the limit.
    pub(crate) fn exempt(&self, spill: &mut Spill) {
        if spill.exempt == 0 {
            spill.exempt = spill.pieces.iter().map(|piece| piece.block.len).sum();
            self.0[spill.tier].extend_limit(spill.exempt as isize);
        }
    }

    pub(crate) fn release(&self, Spill { tier, pieces, exempt }: Spill) {
        self.0[tier].extend_limit(-(exempt as isize));
        pieces.into_iter().for_each(|piece| self.0[tier].release(piece));
    }

    /// Queues a copy between a spill and the block at `address`.
    ///
    /// # Safety
    ///
    /// The block is as long as the spill, `stream` is the runtime's own for that direction and is
    /// behind all work on the block, and the caller stamps it afterwards.
    pub(crate) unsafe fn copy(
        &self,
        direction: Direction,
        spill: &mut Spill,
        mut address: Address,
        stream: StreamId,
        order: &Order,
    ) -> Result<()> {
        for Fenced { block, fences } in &mut spill.pieces {
            order.wait_all(stream, fences)?;
            // SAFETY: the caller vouches for the device's block, and the fences order the piece.
            unsafe { self.0[spill.tier].copy(direction, block, address, stream, order) }?;
            *fences = order.stamp(stream).into();
            address += block.len;
        }
        Ok(())
    }

    /// Reads the bytes from `start` on.
    ///
    /// # Safety
    ///
    /// The spill's [fences](Spill::fences) have passed.
    pub(crate) unsafe fn read(
        &self,
        spill: &Spill,
        mut start: usize,
        mut to: &mut [u8],
        order: &Order,
    ) -> Result<()> {
        for Fenced { block, .. } in &spill.pieces {
            let (part, rest) = to.split_at_mut(block.len.saturating_sub(start).min(to.len()));
            if !part.is_empty() {
                // SAFETY: the part lies in the piece, and the caller vouches for its fences.
                unsafe { self.0[spill.tier].read(block, start, part, order) }?;
            }
            (start, to) = (start.saturating_sub(block.len), rest);
        }
        Ok(())
    }
}

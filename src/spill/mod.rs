//! Storage for the contents of evicted arrays.
//!
//! A spill is a list of *pieces*, each in one *tier*: the host's memory, or a disk. Eviction holds
//! locks, so it always spills to the host, where a piece carries the fences of its copies. With a
//! disk it may go a little past the host's limit. The next shortage first *demotes* the oldest
//! pieces to the disk, with no lock held.

mod disk;
mod host;
mod pieces;
mod stored;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

pub(crate) use self::disk::{Disk, Extent};
use self::host::HostTier;
pub(crate) use self::host::read_piece;
pub(crate) use self::pieces::{Found, Spill};
use self::pieces::{Piece, Place};
pub(crate) use self::stored::Stored;
use crate::backend::{Address, Direction};
use crate::error::{Error, Result};
use crate::order::{Order, StreamId};
use crate::space::{ArrayIndex, HostUsage};
use crate::sync::{Mutex, Rank};

pub(crate) struct Spills {
    host: HostTier,
    disk: Option<Arc<Disk>>,
    limit: usize,
    /// How far past the limit a spill may begin, if the disk has room.
    slack: usize,
    /// The bytes on the host that count against the limit.
    counted: AtomicUsize,
    serials: AtomicU64,
    to_demote: Mutex<ToDemote>,
}

/// With a disk, the spills that have pieces on the host.
#[derive(Default)]
struct ToDemote {
    /// Their arrays, by the spills' serials.
    listed: BTreeMap<u64, ArrayIndex>,
    unlisted: usize,
}

/// Stands for a spill that is off the list while it is being made or demoted.
pub(crate) struct Unlisted<'s>(&'s Spills);

impl Drop for Unlisted<'_> {
    fn drop(&mut self) {
        self.0.to_demote.lock().unlisted -= 1;
    }
}

/// What there is to demote.
pub(crate) enum Oldest<'s> {
    /// Its serial and its array. No other thread gets it unless it is given an owner again.
    Spill(u64, ArrayIndex, Unlisted<'s>),
    InOtherHands,
    Nothing,
}

impl Spills {
    pub(crate) fn new(limit: usize, disk: Option<Arc<Disk>>, slack: usize) -> Self {
        let (host, to_demote) = (HostTier::new(limit), Mutex::with_default(Rank::ToDemote));
        let (counted, serials) = Default::default();
        Self { host, disk, limit, slack, counted, serials, to_demote }
    }

    /// The limits of both tiers together.
    pub(crate) fn capacity(&self) -> usize {
        self.limit.saturating_add(self.disk.as_ref().map_or(0, |disk| disk.limit))
    }

    pub(crate) fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    /// Whether the disk could take what the host has beyond its limit.
    pub(crate) fn has_room_on_disk(&self) -> bool {
        self.with_disk_room(|room| self.counted.load(Relaxed) <= self.limit.saturating_add(room))
    }

    /// The disk's room stays as given while `work` reads the host's count, so that a spill which is
    /// changing tiers is not counted in both.
    fn with_disk_room<R>(&self, work: impl FnOnce(usize) -> R) -> R {
        match &self.disk {
            Some(disk) => disk.with_used(|used| work(disk.limit - used)),
            None => work(0),
        }
    }

    pub(crate) fn disk_bytes(&self) -> usize {
        self.disk.as_ref().map_or(0, |disk| disk.with_used(|used| used))
    }

    pub(crate) fn host_usage(&self) -> HostUsage {
        self.host.pool.usage()
    }

    pub(crate) fn is_overdrawn(&self) -> bool {
        self.counted.load(Relaxed) > self.limit
    }

    /// Room on the host for these ranges of an array, which are aligned and in order. It may go
    /// `overdraft` bytes past the limit.
    pub(crate) fn reserve(
        &self,
        ranges: &[Range<usize>],
        overdraft: usize,
        order: &Order,
    ) -> Result<Spill> {
        let len = ranges.iter().map(Range::len).sum();
        self.with_disk_room(|on_disk| self.admit(len, overdraft, on_disk))?;
        let mut spill = Spill::new(self.serials.fetch_add(1, Relaxed));
        for range in ranges {
            match self.host.pool.take_pieces(range.len(), order) {
                Ok(blocks) => spill.pieces.extend(Piece::in_a_row(range.start, blocks)),
                Err(error) => {
                    self.counted.fetch_sub(len - spill.host_bytes(), Relaxed);
                    self.release(spill);
                    return Err(error);
                }
            }
        }
        Ok(spill)
    }

    /// Counts `len` more bytes on the host, if the limits allow it.
    fn admit(&self, len: usize, overdraft: usize, on_disk: usize) -> Result<()> {
        let add = |counted: usize| {
            let is_demotable = counted <= self.limit.saturating_add(self.slack);
            let room = if is_demotable { on_disk } else { 0 }.saturating_add(overdraft);
            Some(counted + len).filter(|&sum| sum <= self.limit.saturating_add(room))
        };
        let Err(counted) = self.counted.fetch_update(Relaxed, Relaxed, add) else { return Ok(()) };
        if counted + len <= self.limit.saturating_add(on_disk) {
            crate::thread::note_spill_put_off();
        }
        let cause = match self.disk {
            Some(_) if on_disk < len => "the spill limit and the disk's limit are reached",
            _ => "the spill limit is reached",
        };
        Err(Error::OutOfHostMemory { requested: len, cause })
    }

    /// Stops counting a spill against the limit.
    pub(crate) fn exempt(&self, spill: &mut Spill) {
        if !std::mem::replace(&mut spill.is_exempt, true) {
            self.counted.fetch_sub(spill.host_bytes(), Relaxed);
        }
    }

    /// A drop may call this, so it does not wait.
    pub(crate) fn release(&self, spill: Spill) {
        spill.pieces.into_iter().for_each(|piece| self.release_piece(piece, spill.is_exempt));
        // It stays listed while it is counted, or a thread that needs its room would give up.
        if self.has_disk() {
            self.to_demote.lock().listed.remove(&spill.serial);
        }
    }

    /// Releases the part of a spill that lies in an aligned range.
    pub(crate) fn release_range(&self, spill: &mut Spill, range: Range<usize>) {
        for piece in spill.cut_out(range, &self.host.pool) {
            self.release_piece(piece, spill.is_exempt);
        }
    }

    fn release_piece(&self, piece: Piece, is_exempt: bool) {
        if let Place::Host(fenced) = piece.place {
            self.counted.fetch_sub(if is_exempt { 0 } else { fenced.block.len }, Relaxed);
            self.host.pool.give(fenced);
        }
    }

    /// Says which array to look in when it is this spill's turn to be demoted.
    pub(crate) fn set_owner(&self, serial: u64, owner: ArrayIndex) {
        if self.has_disk() {
            self.to_demote.lock().listed.insert(serial, owner);
        }
    }

    /// Call it before making a spill, so that a thread that needs the room knows to wait.
    pub(crate) fn expect_spill(&self) -> Option<Unlisted<'_>> {
        self.has_disk().then(|| {
            self.to_demote.lock().unlisted += 1;
            Unlisted(self)
        })
    }

    pub(crate) fn take_oldest(&self) -> Oldest<'_> {
        let mut spills = self.to_demote.lock();
        match spills.listed.pop_first() {
            Some((serial, owner)) => {
                spills.unlisted += 1;
                Oldest::Spill(serial, owner, Unlisted(self))
            }
            None if spills.unlisted > 0 => Oldest::InOtherHands,
            None => Oldest::Nothing,
        }
    }

    /// Up to `len` bytes of the disk. `None` at its limit.
    pub(crate) fn take_extent(&self, len: usize) -> Option<Extent> {
        self.disk.as_ref()?.take(len)
    }

    /// Replaces the bytes of a spill from `offset` on with an extent that has a copy of them.
    pub(crate) fn demote(&self, spill: &mut Spill, offset: usize, mut extent: Extent) {
        // Between these steps the bytes count in neither tier, so another thread may pass the host's
        // limit by that much. In the other order it would get a false error.
        self.release_range(spill, offset..offset + extent.len());
        extent.keep();
        spill.insert(Piece { offset, place: Place::Disk(Arc::new(extent)) });
    }

    /// Queues the copies between a spill's pieces on the host and the block at `address`.
    ///
    /// # Safety
    ///
    /// The spill is of an array that fits in the block. `stream` is the runtime's own for that
    /// direction and is behind all work on the block, and the caller stamps it afterwards.
    pub(crate) unsafe fn copy(
        &self,
        direction: Direction,
        spill: &mut Spill,
        address: Address,
        stream: StreamId,
        order: &Order,
    ) -> Result<()> {
        for Piece { offset, place } in &mut spill.pieces {
            let Place::Host(piece) = place else { continue };
            order.wait_all(stream, &piece.fences)?;
            // SAFETY: the caller vouches for the device's block, and the fences order the piece.
            unsafe { self.host.copy(direction, &piece.block, address + *offset, stream, order) }?;
            piece.fences = order.stamp(stream).into();
        }
        Ok(())
    }

    /// Moves the host's pieces together, so that [`trim`](Self::trim) can give more back.
    /// `for_each_spill` hands its argument every spill that is to stay, while nothing else can use
    /// it. This never waits for the device, so pieces that are being copied stay where they are.
    pub(crate) fn pack(
        &self,
        order: &Order,
        for_each_spill: impl FnOnce(&mut dyn FnMut(&mut Spill) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        self.host.pack(order, for_each_spill)
    }

    /// Gives unused storage back to the system.
    pub(crate) fn trim(&self, order: &Order) -> Result<()> {
        self.disk.iter().for_each(|disk| disk.trim());
        self.host.pool.trim(order)
    }

    /// # Safety
    ///
    /// No copy is running, and no piece is used again.
    pub(crate) unsafe fn release_all(&self, order: &Order) {
        // SAFETY: the caller's promise is the same.
        unsafe { self.host.pool.release_all(order) }
    }
}

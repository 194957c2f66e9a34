//! One array's spill, as a sorted list of pieces.

use std::ops::Range;
use std::sync::Arc;

use super::disk::Extent;
use super::stored::Stored;
use crate::backend::Address;
use crate::order::Fences;
use crate::space::{Fenced, HostPool};

/// An array's contents. There are gaps where the array has no use for them.
pub(crate) struct Spill {
    /// Tells it from the array's earlier and later spills.
    pub(crate) serial: u64,
    pub(super) is_exempt: bool,
    pub(super) pieces: Vec<Piece>,
}

pub(super) struct Piece {
    /// Where it starts in the array.
    pub(super) offset: usize,
    pub(super) place: Place,
}

pub(super) enum Place {
    Host(Fenced),
    Disk(Arc<Extent>),
}

/// Where the first bytes of some range are.
pub(crate) enum Found<'a> {
    /// At this address, with the work on the piece that they lie in.
    Host(Address, &'a mut Fences),
    Disk(Stored),
    Gap,
}

impl Piece {
    /// The pieces for blocks that hold an array's bytes from `start` on.
    pub(super) fn in_a_row(start: usize, blocks: Vec<Fenced>) -> impl Iterator<Item = Self> {
        blocks.into_iter().scan(start, |end, fenced| {
            let offset = std::mem::replace(end, *end + fenced.block.len);
            Some(Self { offset, place: Place::Host(fenced) })
        })
    }

    fn range(&self) -> Range<usize> {
        let len = match &self.place {
            Place::Host(fenced) => fenced.block.len,
            Place::Disk(extent) => extent.len(),
        };
        self.offset..self.offset + len
    }

    fn is_on_host(&self) -> bool {
        matches!(self.place, Place::Host(_))
    }
}

impl Spill {
    pub(super) fn new(serial: u64) -> Self {
        Self { serial, is_exempt: false, pieces: Vec::with_capacity(1) }
    }

    pub(crate) fn host_bytes(&self) -> usize {
        self.pieces.iter().filter(|it| it.is_on_host()).map(|it| it.range().len()).sum()
    }

    /// Whether loading it only takes queueing copies.
    pub(crate) fn is_all_on_host(&self) -> bool {
        self.pieces.iter().all(Piece::is_on_host)
    }

    /// The range of its first piece on the host.
    pub(crate) fn first_on_host(&self) -> Option<Range<usize>> {
        self.pieces.iter().find(|it| it.is_on_host()).map(Piece::range)
    }

    /// The first piece that ends after `offset`.
    fn position(&self, offset: usize) -> usize {
        self.pieces.partition_point(|piece| piece.range().end <= offset)
    }

    /// How many of the range's first bytes lie together, and where.
    pub(crate) fn find(&mut self, range: Range<usize>) -> (usize, Found<'_>) {
        let position = self.position(range.start);
        let Some(piece) = self.pieces.get_mut(position) else { return (range.len(), Found::Gap) };
        let Some(skipped) = range.start.checked_sub(piece.offset) else {
            return (range.end.min(piece.offset) - range.start, Found::Gap);
        };
        let len = range.end.min(piece.range().end) - range.start;
        let found = match &mut piece.place {
            Place::Host(Fenced { block, fences }) => Found::Host(block.address + skipped, fences),
            Place::Disk(extent) => {
                let all = Stored::Disk(Arc::clone(extent), extent.range.clone());
                Found::Disk(all.slice(skipped..skipped + len))
            }
        };
        (len, found)
    }

    /// Removes what lies in an aligned range, except for an extent that crosses one of its ends while
    /// it is being read.
    pub(super) fn cut_out(&mut self, range: Range<usize>, pool: &HostPool) -> Vec<Piece> {
        [range.start, range.end].into_iter().for_each(|at| self.split(at, pool));
        let first = self.pieces.partition_point(|piece| piece.offset < range.start);
        self.pieces.drain(first..self.position(range.end).max(first)).collect()
    }

    fn split(&mut self, at: usize, pool: &HostPool) {
        let position = self.position(at);
        let Some(piece) = self.pieces.get_mut(position).filter(|it| it.offset < at) else { return };
        let len = at - piece.offset;
        let rest = match &mut piece.place {
            Place::Host(fenced) => pool.split(fenced, len).map(Place::Host),
            Place::Disk(extent) => {
                Arc::get_mut(extent).map(|extent| Place::Disk(Arc::new(extent.split_off(len))))
            }
        };
        if let Some(place) = rest {
            self.pieces.insert(position + 1, Piece { offset: at, place });
        }
    }

    /// The piece fills a gap.
    pub(super) fn insert(&mut self, piece: Piece) {
        self.pieces.insert(self.position(piece.offset), piece);
    }
}

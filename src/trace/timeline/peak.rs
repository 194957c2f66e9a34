//! A snapshot reduced to what a page can show.
//!
//! The mapped memory is laid end to end and cut into pieces. A block of at least a grain, which is
//! a fixed share of the whole, is a piece of its own. Smaller neighbours are merged until they make
//! a grain, and keep their bytes by state. Of any two pieces in a row one is at least a grain, so
//! their number is bounded whatever the number of blocks.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::info::{ArrayInfo, Block, BlockState, Snapshot};

const GRAINS: usize = 1024;
const MOST_HOLDERS: usize = 15;
/// More characters than a page shows, so that it can tell when a name was cut.
const KEPT_CHARS: usize = 128;

#[derive(Clone, Debug, Default)]
pub(crate) struct Peak {
    /// Live bytes when the snapshot was taken.
    pub(crate) live: usize,
    pub(crate) mapped: usize,
    pub(crate) blocks: usize,
    pub(crate) pieces: Vec<Piece>,
    /// Largest first.
    pub(crate) holders: Vec<(Name, Holding)>,
    /// The holders that did not make the list, and how many they are.
    pub(crate) others: (usize, Holding),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Piece {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) blocks: usize,
    /// Idle, guarded, pinned, nursery and free bytes.
    pub(crate) by_state: [usize; 5],
    /// Only a piece of one block has one.
    pub(crate) name: Option<Name>,
    /// Whether unmapped addresses were left out before it or inside it.
    pub(crate) gap: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Name {
    Label(String),
    Source(String),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Holding {
    pub(crate) bytes: usize,
    pub(crate) arrays: usize,
}

impl Peak {
    pub(crate) fn new(snapshot: &Snapshot, live: usize) -> Self {
        let mapped = snapshot.segments.iter().map(|segment| segment.bytes).sum();
        let mut peak = Self { live, mapped, ..Self::default() };
        let mut holdings = FxHashMap::<Key, Holding>::default();
        let mut end = None;
        for segment in &snapshot.segments {
            let mut address = segment.address;
            for block in &segment.blocks {
                peak.place(block, address, end.is_some_and(|end| end != address));
                address = address.saturating_add(block.bytes as u64);
                end = Some(address);
                if let Some(array) = &block.array {
                    let holding = holdings.entry(Key::of(array)).or_default();
                    holding.add(Holding { bytes: block.bytes, arrays: 1 });
                }
            }
        }
        peak.rank(holdings.into_iter().collect());
        peak
    }

    fn place(&mut self, block: &Block, address: u64, gap: bool) {
        let grain = self.mapped.div_ceil(GRAINS);
        let large = block.bytes >= grain;
        if large || self.pieces.last().is_none_or(|piece| piece.bytes >= grain) {
            let name = block.array.as_ref().map(|array| Key::of(array).name());
            self.pieces.push(Piece { address, name, ..Piece::default() });
        }
        let Some(piece) = self.pieces.last_mut() else { return };
        let state = match block.state {
            BlockState::Idle => 0,
            BlockState::Guarded => 1,
            BlockState::Pinned => 2,
            BlockState::Nursery => 3,
            BlockState::Free => 4,
        };
        piece.by_state[state] += block.bytes;
        piece.bytes += block.bytes;
        piece.blocks += 1;
        piece.gap |= gap;
        piece.name.take_if(|_| piece.blocks > 1);
        self.blocks += 1;
    }

    fn rank<'a>(&mut self, mut holdings: Vec<(Key<'a>, Holding)>) {
        let order = |&(key, holding): &(Key<'a>, Holding)| (Reverse(holding.bytes), key);
        if holdings.len() > MOST_HOLDERS {
            holdings.select_nth_unstable_by_key(MOST_HOLDERS, order);
            self.others.0 = holdings.len() - MOST_HOLDERS;
            holdings.drain(MOST_HOLDERS..).for_each(|(_, holding)| self.others.1.add(holding));
        }
        holdings.sort_unstable_by_key(order);
        self.holders = holdings.into_iter().map(|(key, holding)| (key.name(), holding)).collect();
    }
}

impl Holding {
    fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.arrays += other.arrays;
    }
}

/// A name in full, borrowed from the snapshot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Key<'a> {
    Label(&'a str),
    Source(&'a str),
}

impl<'a> Key<'a> {
    fn of(array: &'a ArrayInfo) -> Self {
        let label = array.label.as_deref().filter(|label| !label.is_empty());
        label.map_or(Self::Source(&array.source), Self::Label)
    }

    /// Keeps both ends of a long name: it is the end of a path that has the file and the line.
    fn name(self) -> Name {
        let ends = |text: &str| {
            let cut = text.chars().count().saturating_sub(KEPT_CHARS);
            text.chars()
                .take(KEPT_CHARS / 2)
                .chain(text.chars().skip(KEPT_CHARS / 2 + cut))
                .collect()
        };
        match self {
            Self::Label(label) => Name::Label(ends(label)),
            Self::Source(source) => Name::Source(ends(source)),
        }
    }
}

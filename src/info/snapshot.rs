//! A map of the address space.

use super::ArrayInfo;

/// The runtime's device memory at one moment. Made by
/// [`Runtime::snapshot`](crate::Runtime::snapshot).
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The runs of mapped memory, in address order.
    pub segments: Vec<Segment>,
}

/// A run of mapped memory.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Segment {
    /// Its first address.
    pub address: u64,
    /// Its length.
    pub bytes: usize,
    /// The blocks that tile it, in address order.
    pub blocks: Vec<Block>,
}

/// Part of a [`Segment`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Block {
    /// Its length.
    pub bytes: usize,
    /// What it is used for.
    pub state: BlockState,
    /// Its array, if that is live.
    pub array: Option<ArrayInfo>,
}

/// What a [`Block`] is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum BlockState {
    /// A live array that may be moved or evicted.
    Idle,
    /// A live array with a guard open.
    Guarded,
    /// A live array that a pin or a graph holds.
    Pinned,
    /// A dead block that is kept for reuse, or waits for its work.
    Nursery,
    /// No block.
    Free,
}

//! A map of the address space, and its form for PyTorch's tools.

use std::io::{self, Write};

use super::pickle::Value;
use crate::info::ArrayInfo;
use crate::pressure::with_holder;
use crate::runtime::Runtime;

/// The runtime's device memory at one moment. Made by [`Runtime::snapshot`].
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

impl Runtime {
    /// Maps the device memory. It holds up other threads' slow allocations for a time in proportion
    /// to the number of blocks. Empty in a forked child.
    pub fn snapshot(&self) -> Snapshot {
        let (memory, mut segments) = (self.memory(), Vec::<Segment>::new());
        if memory.driver().forked() {
            return Snapshot::default();
        }
        let mut pool = memory.pool();
        pool.free_deferred(memory, None);
        for (range, occupant) in pool.pages.space.mapped_spans() {
            let array = occupant.and_then(|occupant| {
                with_holder(memory, &occupant, |header, state| {
                    header.holds_data(state).then(|| header.describe(state))
                })?
            });
            let state = match &array {
                Some(ArrayInfo { pinned: true, .. }) => BlockState::Pinned,
                Some(ArrayInfo { guarded: true, .. }) => BlockState::Guarded,
                Some(_) => BlockState::Idle,
                None if occupant.is_some() => BlockState::Nursery,
                None => BlockState::Free,
            };
            let (address, block) = (range.start as u64, Block { bytes: range.len(), state, array });
            match segments.last_mut().filter(|last| last.address + last.bytes as u64 == address) {
                Some(last) => {
                    last.bytes += block.bytes;
                    last.blocks.push(block);
                }
                None => segments.push(Segment { address, bytes: block.bytes, blocks: vec![block] }),
            }
        }
        Snapshot { segments }
    }
}

impl Snapshot {
    /// Writes a pickle in the form of `torch.cuda.memory._dump_snapshot`, for PyTorch's
    /// `_memory_viz.py`. An array's one frame is its source line, named by its label.
    pub fn write_pytorch(&self, mut writer: impl Write) -> io::Result<()> {
        let segments = Value::List(self.segments.iter().map(segment).collect());
        let no_history = Value::List(vec![Value::List(Vec::new())]);
        writer.write_all(
            &Value::Dict(vec![("segments", segments), ("device_traces", no_history)]).pickle(),
        )?;
        writer.flush()
    }
}

fn segment(segment: &Segment) -> Value<'_> {
    let live = segment.blocks.iter().filter(|block| block.array.is_some()).map(|block| block.bytes);
    let (live, mut address) = (live.sum::<usize>() as u64, segment.address);
    let blocks = segment.blocks.iter().map(|Block { bytes, array, .. }| {
        address += *bytes as u64;
        Value::Dict(vec![
            ("address", Value::Int(address - *bytes as u64)),
            ("size", Value::Int(*bytes as u64)),
            ("requested_size", Value::Int(*bytes as u64)),
            ("state", Value::Str(if array.is_some() { "active_allocated" } else { "inactive" })),
            ("frames", Value::List(array.iter().map(frame).collect())),
        ])
    });
    Value::Dict(vec![
        ("device", Value::Int(0)),
        ("address", Value::Int(segment.address)),
        ("total_size", Value::Int(segment.bytes as u64)),
        ("stream", Value::Int(0)),
        ("segment_type", Value::Str("large")),
        ("segment_pool_id", Value::List(vec![Value::Int(0), Value::Int(0)])),
        ("allocated_size", Value::Int(live)),
        ("active_size", Value::Int(live)),
        ("requested_size", Value::Int(live)),
        ("frames", Value::List(Vec::new())),
        ("blocks", Value::List(blocks.collect())),
    ])
}

fn frame(array: &ArrayInfo) -> Value<'_> {
    let (file, line) = array.source.rsplit_once(':').unwrap_or_default();
    Value::Dict(vec![
        ("filename", Value::Str(file)),
        ("line", Value::Int(line.parse().unwrap_or(0))),
        ("name", Value::Str(array.label.as_deref().unwrap_or("array"))),
    ])
}

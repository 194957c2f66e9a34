//! A map of the address space, and its form for PyTorch's tools.

use std::io::{self, Write};

use super::pickle::Value;
use crate::info::{ArrayInfo, Block, Segment, Snapshot};
use crate::runtime::Runtime;

impl Runtime {
    /// Maps the device memory. It holds up other threads' slow allocations for a time in proportion
    /// to the number of blocks. Empty in a forked child.
    pub fn snapshot(&self) -> Snapshot {
        self.memory().snapshot()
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

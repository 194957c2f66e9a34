//! Descriptions of arrays, resources and memory. They are plain data, and keep nothing alive.

mod snapshot;
mod stats;

use std::fmt;

pub use self::snapshot::{Block, BlockState, Segment, Snapshot};
pub use self::stats::Stats;
use crate::size::Bytes;

/// An array as it was at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ArrayInfo {
    /// The size of its block.
    pub bytes: usize,
    /// From [`Array::set_label`](crate::Array::set_label).
    pub label: Option<String>,
    /// The `file:line` of the call that made it.
    pub source: String,
    /// Whether it has a block on the device.
    pub resident: bool,
    /// Its clones and views, itself included.
    pub handles: usize,
    /// Whether a guard holds it.
    pub guarded: bool,
    /// Whether a pin or a graph holds it.
    pub pinned: bool,
    /// How often it has been loaded again after a shortage evicted it.
    pub reloads: u64,
    /// How often its [recipe](crate::Runtime::compute) has made it again.
    pub recomputations: u64,
    /// Whether it takes no memory, since its recipe can make it again.
    pub dropped: bool,
    /// Whether the program is done with it, and it is kept only as the input of a dropped array.
    pub retained: bool,
    /// Whether it is only the part of an array that a view has brought to the device.
    pub window: bool,
}

impl fmt::Display for ArrayInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Bytes(self.bytes))?;
        // Quoted and escaped, so that a label cannot pass for anything else in a log.
        self.label.iter().try_for_each(|label| write!(f, " {label:?}"))?;
        write!(f, " from {}", self.source.escape_debug())?;
        let notes = [
            (self.guarded, "guarded"),
            (self.pinned, "pinned"),
            (!self.resident && !self.dropped, "on the host"),
            (self.dropped, "dropped"),
            (self.retained, "retained for a recipe"),
            (self.window, "a window"),
        ];
        notes.iter().filter(|(holds, _)| *holds).try_for_each(|(_, note)| write!(f, ", {note}"))?;
        let returns = [("reloaded", self.reloads), ("recomputed", self.recomputations)];
        returns.into_iter().try_for_each(|(how, times)| match times {
            0 => Ok(()),
            1 => write!(f, ", {how} once"),
            _ => write!(f, ", {how} {times} times"),
        })
    }
}

/// The resources of one kind.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ResourceInfo {
    /// The kind's name.
    pub kind: String,
    /// How many there are.
    pub count: usize,
    /// What they are charged.
    pub bytes: usize,
}

impl fmt::Display for ResourceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {:?}, charged {}", self.count, self.kind, Bytes(self.bytes))
    }
}

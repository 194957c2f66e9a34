//! The allocations that have no free, by size and stream.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;

use crate::log::{Action, Event};

#[derive(Serialize)]
pub(super) struct Group {
    pub(super) size: u64,
    /// Text, since a JSON reader may round a 64-bit number.
    pub(super) stream: String,
    pub(super) allocations: u64,
    pub(super) bytes: u64,
    pub(super) first_line: u64,
    pub(super) last_line: u64,
}

/// The allocation that is live in each slot.
#[derive(Default)]
pub(super) struct Unfreed(Vec<Option<Event>>);

impl Unfreed {
    pub(super) fn add(&mut self, event: &Event) {
        self.0.resize(self.0.len().max(event.slot + 1), None);
        self.0[event.slot] = (event.action == Action::Allocate).then_some(*event);
    }

    /// Those that hold the most come first.
    pub(super) fn groups(self) -> Vec<Group> {
        let mut groups = HashMap::new();
        for Event { line, bytes: size, stream, .. } in self.0.into_iter().flatten() {
            let group = groups.entry((size, stream)).or_insert_with(|| Group {
                size,
                stream: format!("{stream:#x}"),
                allocations: 0,
                bytes: 0,
                first_line: line,
                last_line: line,
            });
            group.allocations += 1;
            group.bytes += size;
            group.first_line = group.first_line.min(line);
            group.last_line = group.last_line.max(line);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_unstable_by_key(|group| (Reverse(group.bytes), group.first_line));
        groups
    }
}

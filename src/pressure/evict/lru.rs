//! The policy that evicts the least recently used array.
//!
//! Using an array only updates its recency, so the heap here goes stale. An entry is checked as it
//! comes to the top, and goes back in if its array has been used since.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::policy::{EvictionPolicy, Shortage};
use crate::memory::{ArrayHeader, DeviceState};
use crate::space::ArrayIndex;

/// Arrays with the recency that they had when they were added, the oldest first.
#[derive(Default)]
pub(crate) struct Lru(BinaryHeap<Reverse<(u64, ArrayIndex)>>);

impl EvictionPolicy for Lru {
    fn add(&mut self, header: &ArrayHeader) {
        self.0.push(Reverse((header.recency(), header.index)));
    }

    fn clear(&mut self) {
        self.0.clear();
    }

    fn take_victim(
        &mut self,
        memory: &DeviceState,
        _: Shortage,
        last_pass: bool,
    ) -> Option<Arc<ArrayHeader>> {
        loop {
            let Reverse((recency, owner)) = self.0.pop()?;
            match memory.table.get(owner) {
                Some(header) if header.recency() == recency || last_pass => return Some(header),
                Some(header) => self.add(&header),
                None => {}
            }
        }
    }
}

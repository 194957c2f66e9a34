//! Pairs each free with its allocation, and keeps the totals.

use std::collections::HashMap;
use std::time::Duration;

use super::rows::Row;
use super::warnings::{Warning, Warnings};
use super::{Action, Event, Flaw, Totals};

/// Each costs a replay up to 1 KiB of host memory, and the whole must stay under 1 GiB.
const MOST_LIVE_BLOCKS: u64 = 750_000;

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) line: u64,
    pub(super) slot: usize,
    pub(super) bytes: u64,
}

#[derive(Default)]
pub(super) struct Ledger {
    live: HashMap<u64, Block>,
    /// Blocks of no bytes take no room, so any number can share a pointer with another block.
    empty: HashMap<u64, Vec<Block>>,
    spare_slots: Vec<usize>,
    /// The line that allocated the block in each slot, or zero for a spare slot.
    lines: Vec<u64>,
    /// What is unfreed so far is what is live.
    pub(super) totals: Totals,
}

impl Ledger {
    /// The row's event, unless it is skipped.
    pub(super) fn enter(
        &mut self,
        action: Action,
        row: &Row,
        at: Duration,
        warnings: &mut Warnings,
    ) -> Result<Option<Event>, Flaw> {
        let &Row { line, stream, .. } = row;
        let entered = match action {
            _ if row.pointer == 0 => Err(Warning::NullPointer),
            Action::Allocate if row.ends_in_size => Err(Warning::MaybeCutShort),
            Action::Allocate => Ok(self.allocate(row)?),
            Action::Free => self.free(row).map_err(|cause| Flaw::at(line, cause))?,
        };
        let block = entered.inspect_err(|&warning| warnings.add(warning, line)).ok();
        let site = None;
        Ok(block.map(|Block { slot, bytes, .. }| Event {
            line,
            at,
            action,
            slot,
            bytes,
            stream,
            site,
        }))
    }

    /// The live block at a pointer. One with bytes comes before any without.
    pub(super) fn find(&self, pointer: u64) -> Option<Block> {
        self.live.get(&pointer).or_else(|| self.empty.get(&pointer)?.last()).copied()
    }

    /// Whether the block that `line` allocated in `slot` is still live.
    pub(super) fn is_live(&self, slot: usize, line: u64) -> bool {
        self.lines[slot] == line
    }

    fn allocate(&mut self, &Row { line, pointer, size: bytes, .. }: &Row) -> Result<Block, Flaw> {
        let totals = &mut self.totals;
        if totals.unfreed_allocations == MOST_LIVE_BLOCKS {
            let cause = format!("more blocks are live than the limit of {MOST_LIVE_BLOCKS}");
            return Err(Flaw::at(line, cause));
        }
        let slot = self.spare_slots.pop().unwrap_or(totals.unfreed_allocations as usize);
        let block = Block { line, slot, bytes };
        self.lines.resize(self.lines.len().max(slot + 1), 0);
        self.lines[slot] = line;
        if bytes == 0 {
            self.empty.entry(pointer).or_insert_with(|| Vec::with_capacity(1)).push(block);
        } else if let Some(earlier) = self.live.insert(pointer, block) {
            let cause = format!(
                "{pointer:#x} is allocated again while still live from line {}; a free is missing \
                 or out of order, or two logs are mixed",
                earlier.line
            );
            return Err(Flaw::at(line, cause).summed_up("allocates a live pointer"));
        }
        totals.allocations += 1;
        totals.unfreed_allocations += 1;
        totals.unfreed_bytes = (totals.unfreed_bytes.checked_add(bytes))
            .ok_or_else(|| Flaw::at(line, "the live blocks are too large for any address space"))?;
        totals.peak_live_bytes = totals.peak_live_bytes.max(totals.unfreed_bytes);
        Ok(block)
    }

    /// A free whose size is zero may just not know it.
    fn free(&mut self, row: &Row) -> Result<Result<Block, Warning>, String> {
        let &Row { pointer, size: bytes, .. } = row;
        let block = match self.take_empty(row) {
            Some(block) => block,
            None => match self.live.get(&pointer) {
                None => return Ok(Err(Warning::UnknownFree)),
                Some(block) if block.bytes != bytes && row.ends_in_size => {
                    return Ok(Err(Warning::CutShort));
                }
                Some(block) if block.bytes != bytes && bytes != 0 => {
                    return Err(format!(
                        "{pointer:#x} is freed with size {bytes}, but line {} allocated it with \
                         size {}",
                        block.line, block.bytes
                    ));
                }
                Some(&block) => self.live.remove(&pointer).unwrap_or(block),
            },
        };
        self.spare_slots.push(block.slot);
        self.lines[block.slot] = 0;
        self.totals.unfreed_allocations -= 1;
        self.totals.unfreed_bytes -= block.bytes;
        Ok(Ok(block))
    }

    fn take_empty(&mut self, row: &Row) -> Option<Block> {
        let blocks = (row.size == 0).then(|| self.empty.get_mut(&row.pointer))??;
        let block = blocks.pop();
        if blocks.is_empty() {
            self.empty.remove(&row.pointer);
        }
        block
    }
}

//! Gathers the uses of each launch: those on its stream since the launch before.

use std::collections::HashMap;
use std::time::Duration;

use super::ledger::Ledger;
use super::rows::Row;
use super::warnings::{Warning, Warnings};
use super::{Access, Flaw, Launch, Use};

/// Bounds the memory that a log takes if its launches are missing, or name other streams.
const MOST_PENDING_USES: usize = 1_000_000;

#[derive(Default)]
pub(super) struct Launches {
    /// For each stream, the uses that await a launch, with their lines.
    pending: HashMap<u64, Vec<(u64, Use)>>,
    pending_count: usize,
    /// For each slot, its position in the last launch that used it.
    positions: Vec<usize>,
}

impl Launches {
    pub(super) fn add_use(
        &mut self,
        access: Access,
        row: &Row,
        ledger: &Ledger,
        warnings: &mut Warnings,
    ) -> Result<(), Flaw> {
        let &Row { line, pointer, size, stream, .. } = row;
        let warning = match ledger.find(pointer) {
            None if pointer == 0 => Warning::NullPointer,
            None => Warning::UnknownUse,
            // As in a free, a size of zero may just be unknown.
            Some(block) if size == block.bytes || size == 0 => {
                let used =
                    Use { access, slot: block.slot, allocated_at: block.line, bytes: block.bytes };
                return self.keep(stream, line, used);
            }
            Some(_) if row.ends_in_size => Warning::CutShort,
            Some(block) => {
                let cause = format!(
                    "{pointer:#x} is used with size {size}, but line {} allocated it with size {}; \
                     a use is of a whole block",
                    block.line, block.bytes
                );
                return Err(Flaw::at(line, cause));
            }
        };
        warnings.add(warning, line);
        Ok(())
    }

    fn keep(&mut self, stream: u64, line: u64, used: Use) -> Result<(), Flaw> {
        if self.pending_count == MOST_PENDING_USES {
            let cause = format!(
                "more uses await a launch on their streams than the limit of {MOST_PENDING_USES}"
            );
            return Err(Flaw::at(line, cause));
        }
        self.pending_count += 1;
        self.pending.entry(stream).or_insert_with(|| Vec::with_capacity(1)).push((line, used));
        self.positions.resize(self.positions.len().max(used.slot + 1), 0);
        Ok(())
    }

    /// The row's launch, unless it is skipped.
    pub(super) fn launch(
        &mut self,
        row: &Row,
        at: Duration,
        ledger: &Ledger,
        warnings: &mut Warnings,
    ) -> Option<Launch> {
        let &Row { line, stream, size: nanoseconds, .. } = row;
        if row.ends_in_size {
            warnings.add(Warning::MaybeCutShort, line);
            return None;
        }
        let pending = self.pending.remove(&stream).unwrap_or_default();
        self.pending_count -= pending.len();
        let mut uses = Vec::<Use>::with_capacity(pending.len());
        for (line, used) in pending {
            if !ledger.is_live(used.slot, used.allocated_at) {
                warnings.add(Warning::FreedBeforeLaunch, line);
                continue;
            }
            let position = &mut self.positions[used.slot];
            match uses.get_mut(*position).filter(|earlier| earlier.slot == used.slot) {
                // Of two different accesses, one needs the contents and one changes them.
                Some(earlier) if earlier.access != used.access => earlier.access = Access::Write,
                Some(_) => {}
                None => {
                    *position = uses.len();
                    uses.push(used);
                }
            }
        }
        Some(Launch { line, at, stream, nanoseconds, uses })
    }

    /// Warns of the uses that are left.
    pub(super) fn finish(self, warnings: &mut Warnings) {
        let mut lines: Vec<_> =
            self.pending.into_values().flatten().map(|(line, _)| line).collect();
        lines.sort_unstable();
        lines.into_iter().for_each(|line| warnings.add(Warning::NoLaunch, line));
    }
}

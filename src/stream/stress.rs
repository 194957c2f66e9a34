//! Under stress, catches a closure that does not give the same bytes each time.
//!
//! A hash of a recipe's outputs is kept from its first run. They are dropped, made again and dropped
//! once more, and every recomputation is compared with that hash.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

use super::Stream;
use super::borrow::{BorrowRequest, Purpose};
use super::download::read_contents;
use super::recipe::{WorkRef, closure_error};
use super::recompute::{Argument, Holds, Stop};
use crate::error::Result;
use crate::lineage::{Operand, Price};
use crate::memory::{Access, ArrayHeader};
use crate::tuning::COPY_CHUNK;

#[derive(Clone, Copy)]
pub(crate) struct Stress {
    /// Without eviction the outputs stay resident, since there might be no room to make them later.
    pub(crate) may_evict: bool,
}

impl Stream {
    /// Called after the recipe's first run.
    #[cold]
    pub(super) fn check_recipe(
        &self,
        work: &WorkRef,
        wants: &[BorrowRequest],
        operands: &[Operand],
        stress: Stress,
    ) -> Result<()> {
        let memory = self.memory();
        let outputs =
            || wants.iter().zip(operands).filter_map(|(want, it)| Some((want, it.output?)));
        // The holds keep the ids valid. Another thread may write an array that is updated in place.
        let mut holds = Holds::new(memory);
        let unchanged = |holds: &mut Holds| {
            outputs().all(|(want, value)| {
                let state = want.header.lock();
                (state.value == Some(value)).then(|| holds.add(value)).is_some()
            })
        };
        if !unchanged(&mut holds) {
            return Ok(());
        }
        let checksum = self.checksum(outputs().map(|(want, _)| (want.header, want.range.clone())));
        match checksum {
            _ if !unchanged(&mut holds) => return Ok(()),
            // Another thread's eviction dropped an output before it was held.
            Err(error) if error.is_dropped() => return Ok(()),
            checksum => _ = work.checksum.set(checksum?),
        }
        drop(holds);
        let drop_all = || {
            for (want, _) in outputs() {
                let block = want.header.lock().drop_contents(Price::Any, memory);
                block.into_iter().for_each(|block| memory.give_up(block, None));
            }
        };
        drop_all();
        for (want, _) in outputs() {
            let read = BorrowRequest { access: Access::Read, range: want.range.clone(), ..*want };
            self.recompute_dropped(&read)?;
        }
        if stress.may_evict {
            drop_all();
        }
        Ok(())
    }

    /// Compares a step's outputs with those of the first run, if they were hashed.
    pub(super) fn compare(&self, work: &WorkRef, arguments: &[Argument]) -> Result<(), Stop> {
        let Some(&first) = work.checksum.get() else { return Ok(()) };
        let outputs = arguments.iter().zip(&work.parameters);
        let outputs = outputs.filter(|(_, it)| it.access != Access::Read && !it.range.is_empty());
        if first == self.checksum(outputs.map(|(it, at)| (&*it.array, at.range.clone())))? {
            return Ok(());
        }
        Err(Stop::Failed(closure_error(
            work.site.source,
            "gave other bytes than the first time: it is not deterministic, reads something that \
             is not an input, or leaves part of an output unwritten",
        )))
    }

    fn checksum<'a>(
        &self,
        outputs: impl Iterator<Item = (&'a Arc<ArrayHeader>, Range<usize>)>,
    ) -> Result<u64> {
        let (mut hasher, mut bytes) = (DefaultHasher::new(), Vec::new());
        for (header, range) in outputs.filter(|_| self.memory().driver().info().backed) {
            for start in range.clone().step_by(COPY_CHUNK) {
                let range = start..range.end.min(start + COPY_CHUNK);
                bytes.resize(range.len(), 0);
                let want = BorrowRequest::new(header, range, Access::Read, Purpose::Recompute);
                read_contents(&want, &mut bytes, self)?;
                hasher.write(&bytes);
            }
        }
        Ok(hasher.finish())
    }
}

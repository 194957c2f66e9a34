//! The guards of one launch.

use gpugc::{Array, ReadGuard, Stream, WriteGuard};

use crate::log::Access;

pub(super) struct Guards<'a> {
    /// Each array's slot, and what the launch does with it.
    uses: &'a [(usize, Access)],
    /// Both are in the order of `uses`.
    pub(super) reads: Vec<ReadGuard<'a, u8>>,
    pub(super) writes: Vec<WriteGuard<'a, u8>>,
}

impl<'a> Guards<'a> {
    /// Takes them all in one call, which the runtime counts as one step of the program.
    pub(super) fn take<'b>(
        uses: &'a [(usize, Access)],
        array: impl Fn(usize) -> &'b Array<u8>,
        stream: &'a Stream,
    ) -> gpugc::Result<Self> {
        let (mut reading, mut writing) = (Vec::new(), Vec::new());
        for &(slot, access) in uses {
            match access {
                Access::Read => reading.push(array(slot).reading()),
                Access::Write => writing.push(array(slot).writing()),
                Access::Overwrite => writing.push(array(slot).overwriting()),
            }
        }
        let (reads, writes) = stream.guards((reading, writing))?;
        Ok(Self { uses, reads, writes })
    }

    /// The slot and guard of each array whose earlier contents the launch needs.
    pub(super) fn inputs(&self) -> impl Iterator<Item = (usize, &ReadGuard<'a, u8>)> {
        let (mut reads, mut writes) = (self.reads.iter(), self.writes.iter());
        self.uses.iter().filter_map(move |&(slot, access)| {
            let guard = if access == Access::Read { reads.next()? } else { writes.next()? };
            (access != Access::Overwrite).then_some((slot, guard))
        })
    }

    /// The slot and guard of each array that the launch changes.
    pub(super) fn outputs(&mut self) -> impl Iterator<Item = (usize, &mut WriteGuard<'a, u8>)> {
        let written = self.uses.iter().filter(|&&(_, access)| access != Access::Read);
        written.map(|&(slot, _)| slot).zip(&mut self.writes)
    }
}

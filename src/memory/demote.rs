//! Moves the oldest spills from the host's memory to the disk.
//!
//! A chunk is copied out under its array's lock, and written with no lock held. It replaces its
//! piece only if the array still has that spill afterwards. So nothing waits for the disk but the
//! thread that needs the room, and a write that fails loses nothing.

use super::DeviceState;
use super::header::ArrayHeader;
use super::state::ArrayState;
use crate::error::Result;
use crate::log::{DeferredLogs, event};
use crate::shim::sleep;
use crate::spill::{Found, Oldest, Spill, read_piece};
use crate::thread;
use crate::tuning::{COPY_CHUNK, LONGEST_NAP};

enum Progress {
    Demoted,
    SpillIsDone,
    DiskIsFull,
}

impl DeviceState {
    /// Brings the host's spills down to their limit, as far as the disk has room. The caller holds no
    /// lock.
    pub(crate) fn demote_spills(&self) -> Result<()> {
        self.demote_for_retry(thread::spills_put_off()).map(drop)
    }

    /// As [`demote_spills`](Self::demote_spills), after an eviction that failed.
    ///
    /// Returns whether that is worth another try. `put_off` is the
    /// [count](thread::spills_put_off) from before it.
    pub(crate) fn demote_for_retry(&self, put_off: u64) -> Result<bool> {
        let (spills, mut buffer, mut shrunk) = (&self.spills, Vec::new(), false);
        let had_room = loop {
            if !spills.has_disk() || !spills.is_overdrawn() {
                break true;
            }
            // A subscriber that evicted would wait for this thread's own spill.
            let _logs = DeferredLogs::new();
            let (serial, owner, _unlisted) = match spills.take_oldest() {
                Oldest::Spill(serial, owner, unlisted) => (serial, owner, unlisted),
                Oldest::InOtherHands if spills.has_room_on_disk() => {
                    sleep(LONGEST_NAP);
                    continue;
                }
                _ => break !spills.is_overdrawn(),
            };
            let Some(header) = self.table.get(owner) else { continue };
            let progress = header.demote_chunk(serial, &mut buffer);
            if spill_of(&mut header.lock_settled(), serial).is_some_and(is_partly_on_host) {
                spills.set_owner(serial, owner);
            }
            match progress? {
                Progress::Demoted => shrunk = true,
                Progress::SpillIsDone => {}
                Progress::DiskIsFull => break !spills.is_overdrawn(),
            }
        };
        // Another thread may have taken that room since, which is no reason to give up.
        Ok(shrunk || had_room && thread::spills_put_off() != put_off)
    }
}

fn spill_of(state: &mut ArrayState, serial: u64) -> Option<&mut Spill> {
    state.residency.spill_mut().filter(|spill| spill.serial == serial)
}

fn is_partly_on_host(spill: &mut Spill) -> bool {
    spill.first_on_host().is_some()
}

impl ArrayHeader {
    fn demote_chunk(&self, serial: u64, buffer: &mut Vec<u8>) -> Result<Progress> {
        let (memory, order) = (&*self.memory, &self.memory.order);
        let Some(mut extent) = memory.spills.take_extent(COPY_CHUNK) else {
            return Ok(Progress::DiskIsFull);
        };
        let offset = loop {
            let mut state = self.lock_settled();
            if spill_of(&mut state, serial).is_none() {
                return Ok(Progress::SpillIsDone);
            }
            // A resident array is better spilled again than read from the disk.
            state.residency.drop_clean_spill(memory);
            let Some(spill) = spill_of(&mut state, serial) else { return Ok(Progress::Demoted) };
            let Some(piece) = spill.first_on_host() else { return Ok(Progress::SpillIsDone) };
            extent.truncate(piece.len());
            let (_, Found::Host(address, fences)) = spill.find(piece.clone()) else {
                return Ok(Progress::SpillIsDone);
            };
            order.prune(fences);
            if fences.is_empty() {
                buffer.resize(if order.driver.info().backed { extent.len() } else { 0 }, 0);
                // SAFETY: the fences have passed, and the lock keeps the piece as it is.
                unsafe { read_piece(address, buffer, order) }?;
                break piece.start;
            }
            let unfinished = fences.clone();
            drop(state);
            order.finish_all(&unfinished)?;
        };
        extent.write(buffer)?;
        event!(DEBUG, "evict/disk", bytes = extent.len());
        if let Some(spill) = spill_of(&mut self.lock_settled(), serial) {
            memory.spills.demote(spill, offset, extent);
        }
        Ok(Progress::Demoted)
    }
}

//! Resources that have lost their last handle, and are waiting for their work to end.
//!
//! Each waits for one stamp, and a stream finishes its stamps in order. So they are sorted by
//! stamp, and a search for the finished leaves each stream at its first unfinished one. A second
//! index finds the oldest of a kind.

use std::collections::BTreeMap;
use std::mem;

use super::Serial;
use super::slot::Slot;
use crate::order::{Order, Poller, Stamp, StreamId};
use crate::tuning::MOST_BUSY_STREAMS;

pub(super) struct DeadResource {
    pub(super) value: Box<dyn Send>,
    pub(super) last_use: Stamp,
    pub(super) slot: Slot,
}

/// Counts the resources as they die.
type Arrival = u64;

#[derive(Default)]
pub(super) struct DeadList {
    by_stamp: BTreeMap<(Stamp, Arrival), DeadResource>,
    by_kind: BTreeMap<(Serial, Arrival), Stamp>,
    arrivals: Arrival,
    /// Where the next search for finished work starts.
    cursor: Stamp,
}

impl DeadList {
    pub(super) fn push(&mut self, dead: DeadResource) {
        self.arrivals += 1;
        self.by_kind.insert((dead.slot.totals.kind, self.arrivals), dead.last_use);
        self.by_stamp.insert((dead.last_use, self.arrivals), dead);
    }

    fn remove(&mut self, stamp: Stamp, arrival: Arrival) -> Option<DeadResource> {
        let dead = self.by_stamp.remove(&(stamp, arrival))?;
        self.by_kind.remove(&(dead.slot.totals.kind, arrival));
        Some(dead)
    }

    /// The oldest first.
    pub(super) fn take_all(&mut self) -> Vec<DeadResource> {
        self.by_kind.clear();
        let mut all = Vec::from_iter(mem::take(&mut self.by_stamp));
        all.sort_by_key(|&((_, arrival), _)| arrival);
        all.into_iter().map(|(_, dead)| dead).collect()
    }

    pub(super) fn take_oldest(&mut self, kind: Serial) -> Option<DeadResource> {
        let (&(_, arrival), &stamp) = self.by_kind.range((kind, 0)..(kind + 1, 0)).next()?;
        self.remove(stamp, arrival)
    }

    /// Takes those whose work has finished. Each busy stream costs a driver call, so it stops after
    /// a few, and the next search starts with the streams that this one left out.
    pub(super) fn take_finished(&mut self, order: &Order) -> Vec<DeadResource> {
        let (mut poller, mut finished, mut busy) = (Poller::new(order, None), Vec::new(), 0);
        let start = self.cursor;
        let mut wrapped = false;
        while busy < MOST_BUSY_STREAMS {
            match self.by_stamp.range((self.cursor, 0)..).next() {
                Some((&(stamp, arrival), _)) if !wrapped || stamp < start => {
                    if poller.is_past(stamp) {
                        finished.extend(self.remove(stamp, arrival));
                        continue;
                    }
                    busy += 1;
                    if let Some(next) = stamp.stream().0.checked_add(1) {
                        self.cursor = Stamp::new(StreamId(next), 0);
                        continue;
                    }
                }
                _ => {}
            }
            self.cursor = Stamp::default();
            if mem::replace(&mut wrapped, true) {
                break;
            }
        }
        finished
    }
}

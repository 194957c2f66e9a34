//! The resident arrays, ordered so that the best victim is found in a time that does not depend on
//! their number.
//!
//! An array's *distance* is how far its forecast's time is from now, in either direction. Its worth
//! as a victim is that distance, times the bytes that it usefully frees, over the cost of the
//! copies. Arrays of one *class* have about the same size and cost, so only the earliest and the
//! latest of each class can be the best.

use std::collections::BTreeMap;

use super::policy::Shortage;
use crate::space::{ALIGNMENT, ArrayIndex};
use crate::tuning::{
    COPY_OVERHEAD, DIRTY_VICTIM_COST, FIRST_DROP_HALVINGS, PLANNED_VICTIM_COST,
    RECOMPUTED_COST_CLASSES, RECOMPUTED_VICTIM_COST, SHORT_VICTIM_COST, SPILL_COST,
    USEFUL_VICTIM_SHARE,
};

/// What evicting an array takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cost {
    /// It is expected to be evicted anyway, so it has been written back.
    Planned,
    Clean,
    Dirty,
    /// It can be dropped. Recomputing it counts as a spill halved this many times.
    Recomputed(u8),
}

const DROP_COSTS: u8 = RECOMPUTED_COST_CLASSES + FIRST_DROP_HALVINGS;
const COSTS: usize = 3 + DROP_COSTS as usize;

impl Cost {
    /// What an array that has not been quoted is taken to cost, so that it gets a quote in time.
    pub(super) const CHEAPEST: Self = Self::Recomputed(DROP_COSTS - 1);

    pub(super) fn of_recomputing(copies: f64, is_first_drop: bool) -> Self {
        let halvings = ((SPILL_COST / copies).log2() as u8).min(RECOMPUTED_COST_CLASSES - 1);
        let more = if is_first_drop { halvings.min(FIRST_DROP_HALVINGS) } else { 0 };
        Self::Recomputed(halvings + more)
    }

    fn position(self) -> usize {
        match self {
            Self::Planned => 0,
            Self::Clean => 1,
            Self::Dirty => 2,
            Self::Recomputed(halvings) => 3 + usize::from(halvings),
        }
    }

    pub(super) fn weight(self) -> f64 {
        match self {
            Self::Planned => PLANNED_VICTIM_COST,
            Self::Clean => 1.0,
            Self::Dirty => DIRTY_VICTIM_COST,
            Self::Recomputed(halvings) => RECOMPUTED_VICTIM_COST / f64::from(1 << halvings),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) index: ArrayIndex,
    pub(super) len: usize,
    pub(super) time: u64,
    pub(super) cost: Cost,
}

impl Candidate {
    /// Sizes within a factor of four share a class.
    fn class(&self) -> usize {
        (self.len / ALIGNMENT).max(1).ilog2() as usize / 2 * COSTS + self.cost.position()
    }

    pub(super) fn worth(&self, Shortage { len, block, capacity }: Shortage, now: u64) -> f64 {
        // More shortages usually follow, so somewhat more than this one lacks is still of use.
        let useful = self.len.min(len.max(capacity / USEFUL_VICTIM_SHARE));
        let weight = self.cost.weight();
        let weight = if self.len < block { weight * SHORT_VICTIM_COST } else { weight };
        (self.time.abs_diff(now) + 1) as f64 * useful as f64
            / ((self.len + COPY_OVERHEAD) as f64 * weight)
    }
}

/// By class, each array under its time and its index. Only the classes that have been used are here.
#[derive(Default)]
pub(super) struct Candidates(BTreeMap<usize, BTreeMap<(u64, ArrayIndex), Candidate>>);

impl Candidates {
    pub(super) fn insert(&mut self, candidate: Candidate) {
        let class = self.0.entry(candidate.class()).or_default();
        class.insert((candidate.time, candidate.index), candidate);
    }

    pub(super) fn remove(&mut self, candidate: Candidate) {
        if let Some(class) = self.0.get_mut(&candidate.class()) {
            class.remove(&(candidate.time, candidate.index));
        }
    }

    pub(super) fn best(&self, shortage: Shortage, now: u64) -> Option<Candidate> {
        let worths = self.ends().map(|candidate| (candidate.worth(shortage, now), candidate));
        worths.max_by(|(a, _), (b, _)| a.total_cmp(b)).map(|(_, candidate)| candidate)
    }

    /// Of those with this cost, the one that is needed last.
    pub(super) fn last(&self, cost: Cost) -> Option<Candidate> {
        self.ends()
            .filter(|candidate| candidate.cost == cost)
            .max_by_key(|candidate| candidate.time)
    }

    fn ends(&self) -> impl Iterator<Item = Candidate> {
        let ends = self.0.values().flat_map(|it| [it.first_key_value(), it.last_key_value()]);
        ends.flatten().map(|(_, &candidate)| candidate)
    }
}

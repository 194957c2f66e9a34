//! What an eviction policy does, and the setting that chooses one.

use std::str::FromStr;
use std::sync::Arc;

use super::lru::Lru;
use super::predictive::Predictive;
use crate::error::{Error, Result};
use crate::memory::{ArrayHeader, DeviceState, Uses};
use crate::space::ArrayIndex;

/// How the arrays to evict are chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Eviction {
    /// Those whose next use is predicted to be furthest away, from the program's earlier uses or
    /// its [announcements](crate::Array::announce). Arrays are also written back and prefetched
    /// early, so that copies overlap kernels.
    #[default]
    Predictive,
    /// The least recently used. Nothing is copied before it must be.
    Lru,
}

impl Eviction {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "predictive" => Ok(Self::Predictive),
            "lru" => Ok(Self::Lru),
            _ => Err(format!("{text:?} is neither predictive nor lru")),
        }
    }

    pub(in crate::pressure) fn policy(self) -> Box<dyn EvictionPolicy> {
        match self {
            Self::Predictive => Box::<Predictive>::default(),
            Self::Lru => Box::<Lru>::default(),
        }
    }
}

impl FromStr for Eviction {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).map_err(|cause| Error::bad_setting("eviction", cause))
    }
}

/// Chooses which array to evict next.
pub(crate) trait EvictionPolicy: Send {
    /// Makes an array a candidate. It may be one already.
    fn add(&mut self, header: &ArrayHeader);

    /// Called when some resident arrays have not been added. The policy then gives no victim until
    /// they all have been.
    fn clear(&mut self);

    /// Called once every resident array has been added.
    fn note_all_added(&mut self) {}

    /// Removes the best candidate, which the caller checks is still resident and idle. In the
    /// `last_pass` it must run out of candidates, however other threads use them meanwhile.
    fn take_victim(
        &mut self,
        memory: &DeviceState,
        shortage: Shortage,
        last_pass: bool,
    ) -> Option<Arc<ArrayHeader>>;

    /// Called once a shortage has evicted the victim, by dropping it or not.
    fn note_eviction(&mut self, _: ArrayIndex, _is_dropped: bool) {}

    /// The policy's other half, if it learns from the uses of arrays.
    fn as_learner(&mut self) -> Option<&mut dyn Learner> {
        None
    }
}

/// What victims are wanted for.
#[derive(Clone, Copy)]
pub(crate) struct Shortage {
    /// The bytes that are still to be freed.
    pub(crate) len: usize,
    /// The block that is wanted, or zero. A victim at least this long leaves room for it without a
    /// slide.
    pub(crate) block: usize,
    /// The device memory that the runtime holds.
    pub(crate) capacity: usize,
}

/// A policy that sees each launch from the first shortage on, and says what to copy ahead of need.
pub(crate) trait Learner {
    /// Returns false if it has forgotten everything, because memory has long been enough.
    fn note_launch(&mut self, uses: &Uses, memory: &DeviceState) -> bool;

    /// Removes a dirty array that is expected to be evicted before its next use.
    fn take_write_back(&mut self) -> Option<ArrayIndex>;

    /// The evicted array that should be loaded now, if any, and its length.
    fn next_prefetch(&mut self) -> Option<(ArrayIndex, usize)>;

    /// Removes a candidate that has been idle for so long that it is the best victim by far. A loop
    /// whose loads are all prefetches has no shortage that would evict it.
    fn take_abandoned(&mut self, len: usize, memory: &DeviceState) -> Option<Arc<ArrayHeader>>;

    /// Removes a candidate that is expected to be evicted anyway, and is needed later than that
    /// array.
    fn take_victim_for_prefetch(&mut self, memory: &DeviceState) -> Option<Arc<ArrayHeader>>;

    /// Called once that array has been dealt with, or has to wait for room.
    fn end_prefetch(&mut self, outcome: Prefetch);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prefetch {
    Started,
    /// The array has died, or is no longer in a spill.
    Unneeded,
    NoRoom,
}

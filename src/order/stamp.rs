//! Points in a stream's work, and sets of them.

use smallvec::SmallVec;

const TICK_BITS: u32 = 48;

/// The index of a stream's clock. It outlives the stream, and is given to a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane(pub(crate) u16);

impl Lane {
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// All the work that a lane was given up to one tick of its clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(u64);

impl Stamp {
    /// A clock ticks once for each event, so 48 bits last years at the driver's fastest.
    #[inline]
    pub(crate) fn new(lane: Lane, tick: u64) -> Self {
        Self(u64::from(lane.0) << TICK_BITS | tick)
    }

    #[inline]
    pub(crate) fn lane(self) -> Lane {
        Lane((self.0 >> TICK_BITS) as u16)
    }

    #[inline]
    pub(crate) fn tick(self) -> u64 {
        self.0 & ((1 << TICK_BITS) - 1)
    }
}

/// The work that must finish before some memory is used again: the latest stamp of each lane.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fences(SmallVec<[Stamp; 2]>);

impl Fences {
    #[inline]
    pub(crate) fn add(&mut self, stamp: Stamp) {
        match self.0.iter_mut().find(|held| held.lane() == stamp.lane()) {
            Some(held) => held.0 = held.0.max(stamp.0),
            None => self.0.push(stamp),
        }
    }

    #[inline]
    pub(crate) fn merge(&mut self, other: &Self) {
        other.iter().for_each(|stamp| self.add(stamp));
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = Stamp> + '_ {
        self.0.iter().copied()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn retain(&mut self, keep: impl Fn(Stamp) -> bool) {
        self.0.retain(|stamp| keep(*stamp));
    }
}

impl From<Stamp> for Fences {
    fn from(stamp: Stamp) -> Self {
        Self(SmallVec::from_slice(&[stamp]))
    }
}

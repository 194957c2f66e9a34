//! Points in a stream's work, and sets of them.

use smallvec::SmallVec;

const TICK_BITS: u32 = 48;

/// The index of a stream's clock. It outlives the stream, and is given to a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(pub(crate) u16);

impl StreamId {
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// All the work that a stream was given up to one tick of its clock. Tick zero covers none.
/// Stamps of one stream are ordered by their ticks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp(u64);

impl Stamp {
    /// A clock ticks once for each event, so 48 bits last years at the driver's fastest.
    #[inline]
    pub(crate) fn new(stream: StreamId, tick: u64) -> Self {
        Self(u64::from(stream.0) << TICK_BITS | tick)
    }

    #[inline]
    pub(crate) fn stream(self) -> StreamId {
        StreamId((self.0 >> TICK_BITS) as u16)
    }

    #[inline]
    pub(crate) fn tick(self) -> u64 {
        self.0 & ((1 << TICK_BITS) - 1)
    }
}

/// The work that must finish before some memory is used again: the latest stamp of each stream.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fences {
    /// The default stamp if there are none.
    first: Stamp,
    /// In the order of their streams. Most memory has one stream's work on it, and none of these.
    rest: Option<Box<SmallVec<[Stamp; 2]>>>,
}

impl Fences {
    #[inline(always)]
    pub(crate) fn add(&mut self, stamp: Stamp) {
        if self.is_only(stamp.stream()) {
            self.first.0 = self.first.0.max(stamp.0);
        } else {
            self.add_beside_others(stamp);
        }
    }

    #[cold]
    fn add_beside_others(&mut self, stamp: Stamp) {
        if stamp.stream() == self.first.stream() {
            self.first.0 = self.first.0.max(stamp.0);
        } else if stamp.tick() > 0 {
            let rest = self.rest.get_or_insert_default();
            match rest.binary_search_by_key(&stamp.stream().0, |held| held.stream().0) {
                Ok(held) => rest[held].0 = rest[held].0.max(stamp.0),
                Err(place) => rest.insert(place, stamp),
            }
        }
    }

    #[inline]
    pub(crate) fn merge(&mut self, other: &Self) {
        if !other.is_empty() {
            self.add(other.first);
            if let Some(rest) = &other.rest {
                self.add_all(rest);
            }
        }
    }

    #[cold]
    fn add_all(&mut self, stamps: &SmallVec<[Stamp; 2]>) {
        stamps.iter().for_each(|&stamp| self.add(stamp));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Stamp> + '_ {
        let rest = self.rest.as_deref().map_or(&[][..], |rest| rest);
        (!self.is_empty()).then_some(self.first).into_iter().chain(rest.iter().copied())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.first == Stamp::default()
    }

    /// Whether no other stream has a stamp here.
    #[inline]
    pub(crate) fn is_only(&self, stream: StreamId) -> bool {
        self.rest.is_none() && (self.first.stream() == stream || self.is_empty())
    }

    #[inline(always)]
    pub(crate) fn is_at_most_one(&self) -> bool {
        self.rest.is_none()
    }

    /// The one stamp that there is at most.
    #[inline(always)]
    pub(crate) fn sole(&mut self) -> &mut Stamp {
        debug_assert!(self.is_at_most_one());
        &mut self.first
    }

    /// The work of one stream, which may be none.
    #[inline]
    pub(crate) fn of(&self, stream: StreamId) -> Stamp {
        if self.is_only(stream) { Stamp::new(stream, self.first.tick()) } else { self.find(stream) }
    }

    #[cold]
    fn find(&self, stream: StreamId) -> Stamp {
        self.iter().find(|stamp| stamp.stream() == stream).unwrap_or(Stamp::new(stream, 0))
    }

    #[inline(always)]
    pub(crate) fn clear(&mut self) {
        if let Some(rest) = self.rest.take() {
            drop_rest(rest);
        }
        self.first = Stamp::default();
    }

    #[inline]
    pub(super) fn retain(&mut self, keep: impl Fn(Stamp) -> bool) {
        if self.rest.is_some() {
            self.retain_among_several(keep);
        } else if !self.is_empty() && !keep(self.first) {
            self.first = Stamp::default();
        }
    }

    #[inline(never)]
    fn retain_among_several(&mut self, keep: impl Fn(Stamp) -> bool) {
        let Some(rest) = &mut self.rest else { return };
        rest.retain(|stamp| keep(*stamp));
        if !keep(self.first) {
            self.first = rest.pop().unwrap_or_default();
        }
        self.rest.take_if(|rest| rest.is_empty());
    }
}

#[cold]
#[inline(never)]
fn drop_rest(_: Box<SmallVec<[Stamp; 2]>>) {}

impl From<Stamp> for Fences {
    #[inline]
    fn from(first: Stamp) -> Self {
        Self { first, rest: None }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..Default::default() })]

        #[test]
        fn fences_keep_each_streams_latest_tick(
            steps in prop::collection::vec((0..6u8, 0..5u16, 0..9u64), 0..60),
        ) {
            let (mut fences, mut latest) = (Fences::default(), BTreeMap::new());
            for (step, stream, tick) in steps {
                if step == 0 {
                    fences.retain(|stamp| stamp.tick() > tick);
                    latest.retain(|_, &mut held| held > tick);
                } else {
                    let mut merged = Fences::from(Stamp::new(StreamId(stream), tick));
                    merged.merge(&fences);
                    if step == 1 { fences = merged } else { fences.add(Stamp::new(StreamId(stream), tick)) }
                    latest.insert(stream, tick.max(latest.get(&stream).copied().unwrap_or(0)));
                    latest.retain(|_, &mut held| held > 0);
                }
                let held = fences.iter().filter(|stamp| stamp.tick() > 0);
                let mut held: Vec<_> = held.map(|stamp| (stamp.stream().0, stamp.tick())).collect();
                held.sort_unstable();
                prop_assert_eq!(held, Vec::from_iter(latest.clone()));
                prop_assert_eq!(fences.of(StreamId(stream)).tick(), latest.get(&stream).copied().unwrap_or(0));
                prop_assert!(!fences.is_only(StreamId(stream)) || latest.keys().all(|&only| only == stream));
            }
        }
    }
}

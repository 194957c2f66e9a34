//! One value for each stream, found without a lock.

use std::sync::OnceLock;

use super::stamp::StreamId;
use crate::tuning::INLINE_STREAMS;

pub(crate) struct PerStream<T> {
    near: Box<[OnceLock<T>; INLINE_STREAMS]>,
    far: boxcar::Vec<T>,
}

impl<T> PerStream<T> {
    pub(crate) fn new() -> Self {
        Self {
            near: Box::new([const { OnceLock::new() }; INLINE_STREAMS]),
            far: boxcar::Vec::new(),
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.near.partition_point(|slot| slot.get().is_some()) + self.far.count()
    }

    /// Adds the next stream's value. Only one thread may at a time.
    pub(crate) fn push(&self, value: T) {
        match self.near.get(self.count()) {
            Some(slot) => _ = slot.set(value),
            None => _ = self.far.push(value),
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self, stream: StreamId) -> &T {
        match self.get_near(stream) {
            Some(value) => value,
            None => self.get_far(stream),
        }
    }

    #[inline(always)]
    pub(super) fn get_near(&self, stream: StreamId) -> Option<&T> {
        self.near.get(stream.index())?.get()
    }

    #[cold]
    fn get_far(&self, stream: StreamId) -> &T {
        &self.far[stream.index() - INLINE_STREAMS]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.near.iter().map_while(OnceLock::get).chain(self.far.iter().map(|(_, value)| value))
    }
}

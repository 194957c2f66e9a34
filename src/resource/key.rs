//! A cache's key, which threads can compare without the cache's lock.
//!
//! A key need not be `Sync`, so threads take turns with it. Its `Eq` may call back in, so a thread
//! may take the same turn twice, and the wait for another thread's turn has a deadline.

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;

use parking_lot::ReentrantMutex;

use crate::memory::DeviceState;
use crate::sync::assert_no_lock_is_held;
use crate::tuning::KEY_PATIENCE;

pub(super) struct Key<K> {
    /// `None` only in the drop.
    value: Option<ReentrantMutex<K>>,
    memory: Arc<DeviceState>,
}

impl<K: Hash + Eq> Key<K> {
    pub(super) fn new(value: K, memory: &Arc<DeviceState>) -> Self {
        Self { value: Some(ReentrantMutex::new(value)), memory: Arc::clone(memory) }
    }

    pub(super) fn hash(&self, hasher: &RandomState) -> u64 {
        self.read(|key| hasher.hash_one(key)).unwrap_or_default()
    }

    /// Threads that compare two shared keys pass the older as `other`, so they cannot deadlock.
    pub(super) fn equals(&self, other: &Self) -> bool {
        self.read(|key| other.read(|other| key == other)).flatten() == Some(true)
    }

    /// Returns `None` if another thread keeps the key for too long.
    fn read<R>(&self, read: impl FnOnce(&K) -> R) -> Option<R> {
        assert_no_lock_is_held();
        self.value.as_ref()?.try_lock_for(KEY_PATIENCE).map(|key| read(&key))
    }
}

impl<K> Drop for Key<K> {
    fn drop(&mut self) {
        self.memory.driver().contain("a cache key's drop", || drop(self.value.take()));
    }
}

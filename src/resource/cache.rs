//! One kind's cache: resources by key, in LRU order.
//!
//! A key's `Hash`, `Eq` and `Drop` are user code, so the cache's lock never covers them. A key is
//! hashed once, and its entry is filed under that hash and a serial number. A lookup takes the keys
//! of the same hash one at a time, and compares each with the lock released. Removing an entry
//! needs no comparison, so even an inconsistent key can cause nothing worse than a wrong hit or a
//! miss.
//!
//! The handles to an entry share a [`Lease`]. A search for an unused entry takes the leased ones
//! that it meets off the LRU list, so that it meets none twice, and the lease's end puts them back.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{Hash, RandomState};
use std::ops::Range;
use std::sync::{Arc, Weak};

use hashlink::LinkedHashSet;
use rustc_hash::FxBuildHasher;

use super::key::Key;
use super::registry::{AnyCache, Resources};
use super::{Resource, Serial, Shared};
use crate::shim::thread_local;
use crate::sync::{Mutex, Rank};

/// The key's hash, and the entry's serial number.
type EntryId = (u64, Serial);

thread_local! {
    /// How many entries this thread has added to any cache.
    static INSERTED: Cell<u64> = const { Cell::new(0) };
}

pub(super) struct Cache<T: Send + 'static, K> {
    kind: Serial,
    hasher: RandomState,
    entries: Mutex<Entries<T, K>>,
    resources: Arc<Resources>,
    this: Weak<Self>,
}

struct Entries<T: Send + 'static, K> {
    by_id: BTreeMap<EntryId, Entry<T, K>>,
    /// Every unused entry and some leased ones, the least recently used first.
    lru: LinkedHashSet<EntryId, FxBuildHasher>,
    /// Whether the cache is in the runtime's list, as it must be while `lru` has entries.
    listed: bool,
}

/// The resource drops first, so that a key's drop finds its slot free.
struct Entry<T: Send + 'static, K> {
    shared: Arc<Shared<T>>,
    key: Arc<Key<K>>,
    lease: Weak<Lease>,
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> Cache<T, K> {
    pub(super) fn new(kind: Serial, resources: &Arc<Resources>) -> Arc<Self> {
        let entries = Entries { by_id: BTreeMap::new(), lru: Default::default(), listed: false };
        Arc::new_cyclic(|this| Self {
            kind,
            hasher: RandomState::new(),
            entries: Mutex::new(Rank::ResourceCache, entries),
            resources: Arc::clone(resources),
            this: this.clone(),
        })
    }

    pub(super) fn get_or_create<E>(
        &self,
        key: K,
        create: impl FnOnce() -> Result<Resource<T>, E>,
    ) -> Result<Resource<T>, E> {
        let key = Key::new(key, &self.resources.memory);
        let (hash, start) = (key.hash(&self.hasher), self.resources.next_serial());
        let mut collided = false;
        for (id, other) in self.keys(hash, 0..start) {
            if key.equals(&other)
                && let Some(hit) = self.get(id).filter(|hit| !hit.is_destroyed())
            {
                return Ok(hit);
            }
            collided = true;
        }
        // A key that is unequal to itself can never be found, and would slow each later lookup.
        if collided && !key.equals(&key) {
            return create();
        }
        let key = Arc::new(key);
        let (serial, made) = self.insert(hash, &key, create()?.shared);
        // Another thread, or `create` itself, may have cached an equal key meanwhile.
        for (id, other) in self.keys(hash, start..serial) {
            if key.equals(&other) {
                self.remove(id);
            }
        }
        Ok(made)
    }

    /// The keys of one hash. The cache is not locked between two.
    fn keys(
        &self,
        hash: u64,
        mut serials: Range<Serial>,
    ) -> impl Iterator<Item = (EntryId, Arc<Key<K>>)> {
        std::iter::from_fn(move || {
            let entries = self.entries.lock();
            let mut rest = entries.by_id.range((hash, serials.start)..(hash, serials.end));
            let (&id, entry) = rest.next()?;
            serials.start = id.1 + 1;
            Some((id, Arc::clone(&entry.key)))
        })
    }

    fn get(&self, id: EntryId) -> Option<Resource<T>> {
        let entries = &mut *self.entries.lock();
        entries.lru.to_back(&id);
        Some(self.lend(id, entries.by_id.get_mut(&id)?))
    }

    fn insert(
        &self,
        hash: u64,
        key: &Arc<Key<K>>,
        shared: Arc<Shared<T>>,
    ) -> (Serial, Resource<T>) {
        INSERTED.with(|inserted| inserted.set(inserted.get() + 1));
        let mut entry = Entry { shared, key: Arc::clone(key), lease: Weak::new() };
        let mut entries = self.entries.lock();
        // It is taken under the lock, so that a lookup sees every entry with an earlier number.
        let serial = self.resources.next_serial();
        let resource = self.lend((hash, serial), &mut entry);
        entries.by_id.insert((hash, serial), entry);
        self.add_to_lru(&mut entries, (hash, serial));
        (serial, resource)
    }

    fn lend(&self, id: EntryId, entry: &mut Entry<T, K>) -> Resource<T> {
        let new_lease = || Arc::new(Lease { cache: self.this.clone(), id });
        let lease = entry.lease.upgrade().unwrap_or_else(new_lease);
        entry.lease = Arc::downgrade(&lease);
        Resource { shared: Arc::clone(&entry.shared), lease: Some(lease) }
    }

    fn add_to_lru(&self, entries: &mut Entries<T, K>, id: EntryId) {
        entries.lru.get_or_insert(id);
        if !std::mem::replace(&mut entries.listed, true) {
            self.resources.caches.lock().insert(self.kind, self.this.clone());
        }
    }

    fn take_oldest_unused(&self, entries: &mut Entries<T, K>) -> Option<(Serial, Entry<T, K>)> {
        while let Some(id) = entries.lru.pop_front() {
            if entries.by_id.get(&id).is_some_and(|entry| entry.lease.strong_count() == 0) {
                return entries.by_id.remove(&id).map(|entry| (id.1, entry));
            }
        }
        if std::mem::take(&mut entries.listed) {
            self.resources.caches.lock().remove(&self.kind);
        }
        None
    }
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> AnyCache for Cache<T, K> {
    fn evict_oldest(&self) -> Option<bool> {
        let oldest = self.take_oldest_unused(&mut self.entries.lock())?;
        let inserted = INSERTED.with(Cell::get);
        drop(oldest);
        Some(INSERTED.with(Cell::get) == inserted)
    }

    fn evict_all(&self) -> Option<Serial> {
        // One at a time, so that a drop which needs room can still find the rest. The count is
        // fixed first, since a drop may add entries.
        let most = self.entries.lock().lru.len().max(1);
        let evict = |_| {
            let oldest = self.take_oldest_unused(&mut self.entries.lock());
            oldest.map(|(serial, _)| serial)
        };
        (0..most).map_while(evict).min()
    }
}

impl<T: Send + 'static, K> Drop for Cache<T, K> {
    fn drop(&mut self) {
        if self.entries.get_mut().listed && !self.resources.memory.driver().forked() {
            self.resources.caches.lock().remove(&self.kind);
        }
    }
}

/// How a lease reaches its cache, whatever the key's type.
trait Lender: Send + Sync {
    fn end_lease(&self, id: EntryId);
    fn remove(&self, id: EntryId);
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> Lender for Cache<T, K> {
    fn end_lease(&self, id: EntryId) {
        if !self.resources.memory.driver().forked() {
            let mut entries = self.entries.lock();
            if entries.by_id.contains_key(&id) {
                self.add_to_lru(&mut entries, id);
            }
        }
    }

    fn remove(&self, id: EntryId) {
        let mut entries = self.entries.lock();
        entries.lru.remove(&id);
        let _dropped_after_the_lock = entries.by_id.remove(&id);
        drop(entries);
    }
}

/// Keeps a cache entry from being evicted.
pub(super) struct Lease {
    cache: Weak<dyn Lender>,
    id: EntryId,
}

impl Lease {
    pub(super) fn remove_entry(&self) {
        if let Some(cache) = self.cache.upgrade() {
            cache.remove(self.id);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(cache) = self.cache.upgrade() {
            cache.end_lease(self.id);
        }
    }
}

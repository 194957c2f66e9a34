//! A kind of resource: its limit, and its cache.

use std::fmt;
use std::hash::Hash;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use hashlink::LinkedHashMap;

use super::dead::{Cache, KindTotals, Slot};
use super::{Limit, Reclaimer, Resource};
use crate::error::{Error, Result};
use crate::sync::{Mutex, Rank};

/// Makes resources of one kind, never more than a limit at once, and caches them by a key `K`.
/// Made by [`Runtime::resource_kind`](crate::Runtime::resource_kind); clones are the same kind.
///
/// At the limit it destroys dead resources, collects, and drops the least recently used cache
/// entry; it fails only if all are in use.
///
/// ```
/// # use gpugc::{Error, ResourceKind};
/// # let rt = gpugc::Runtime::builder().build()?;
/// # let stream = rt.stream()?;
/// struct Plan(usize);
/// let plans: ResourceKind<Plan, usize> = rt.resource_kind("plan", 8)?;
/// for size in 0..100 {
///     let plan = plans.cached(size, 4096, || Ok::<_, Error>(Plan(size)))?;
///     assert_eq!(plan.guard(&stream)?.0, size);
/// }
/// assert_eq!(plans.count(), 8);
/// # Ok::<(), Error>(())
/// ```
pub struct ResourceKind<T: Send + 'static, K = ()>(Arc<Kind<T, K>>);

/// The cache comes before the reclaimer, so that its entries drop while the runtime is alive.
struct Kind<T: Send + 'static, K> {
    limit: usize,
    totals: Arc<KindTotals>,
    /// The least recently used first.
    cache: Mutex<LinkedHashMap<K, Resource<T>>>,
    reclaimer: Arc<dyn Reclaimer>,
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> ResourceKind<T, K> {
    pub(crate) fn new(reclaimer: Arc<dyn Reclaimer>, name: &str, limit: usize) -> Result<Self> {
        reclaimer.resources().memory.driver().check()?;
        if limit == 0 {
            return Err(Error::bad_setting("limit", "a kind of resource must allow at least one"));
        }
        let (count, bytes) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let totals = Arc::new(KindTotals { name: name.into(), count, bytes });
        let kind = Arc::new(Kind {
            limit,
            totals,
            cache: Mutex::with_default(Rank::ResourceCache),
            reclaimer,
        });
        kind.reclaimer.resources().add_kind(Arc::downgrade(&kind) as Weak<dyn Cache>, &kind.totals);
        Ok(Self(kind))
    }

    /// How many exist: in use, cached, or dead and waiting for their work.
    pub fn count(&self) -> usize {
        self.0.totals.count.load(Relaxed)
    }

    /// Makes room, then calls `make` with the device's context current. The resource takes `bytes`
    /// of the budget until it is destroyed.
    pub fn create<E: From<Error>>(
        &self,
        bytes: usize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Resource<T>, E> {
        let resources = self.0.reclaimer.resources();
        resources.memory.driver().check()?;
        resources.reap_finished();
        let mut slot = self.0.new_slot()?;
        if bytes > 0 {
            self.0.reclaimer.charge(bytes)?;
            slot.bytes = bytes;
            slot.totals.bytes.fetch_add(bytes, Relaxed);
        }
        let value = resources.memory.driver().call(|_| Ok(make()))??;
        Ok(Resource::new(resources, value, slot))
    }

    /// The cached resource for `key`, or a new one as from [`create`](Self::create). An entry that
    /// nobody else holds may be dropped at the limit or when memory runs out.
    ///
    /// The key's `Hash` and `Eq` must not call the runtime.
    pub fn cached<E: From<Error>>(
        &self,
        key: K,
        bytes: usize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Resource<T>, E> {
        self.0.reclaimer.resources().memory.driver().check()?;
        let hit = self.0.cache.lock().to_back(&key).cloned();
        if let Some(hit) = hit.filter(|hit| !hit.is_destroyed()) {
            return Ok(hit);
        }
        let made = self.create(bytes, make)?;
        let mut cache = self.0.cache.lock();
        let _dropped_after_the_lock = cache.remove_entry(&key);
        cache.insert(key, made.clone());
        drop(cache);
        Ok(made)
    }
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> Kind<T, K> {
    fn new_slot(&self) -> Result<Slot> {
        if !(self.try_take_slot() || self.reclaimer.take_slot(self)?) {
            let kind = Arc::clone(&self.totals.name);
            return Err(Error::ResourceLimit { kind, limit: self.limit });
        }
        let charges = Arc::clone(&self.reclaimer.resources().charges);
        Ok(Slot { totals: Arc::clone(&self.totals), charges, bytes: 0 })
    }
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> Limit for Kind<T, K> {
    fn has_room(&self) -> bool {
        while self.totals.count.load(Relaxed) >= self.limit {
            if !self.reclaimer.resources().finish_oldest(&self.totals) {
                return false;
            }
        }
        true
    }

    fn try_take_slot(&self) -> bool {
        let one_more = |count| (count < self.limit).then(|| count + 1);
        // Another thread may take the room first.
        while self.has_room() {
            if self.totals.count.fetch_update(Relaxed, Relaxed, one_more).is_ok() {
                return true;
            }
        }
        false
    }
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> Cache for Kind<T, K> {
    fn drop_oldest_unused(&self) -> bool {
        let mut cache = self.cache.lock();
        let unused = |resource: &Resource<T>| Arc::strong_count(&resource.0) == 1;
        let Some(in_use) = cache.values().position(unused) else { return false };
        // Those in use go to the back, which is where using them would put them.
        for _ in 0..in_use {
            if let Some((key, resource)) = cache.pop_front() {
                cache.insert(key, resource);
            }
        }
        let oldest = cache.pop_front();
        drop(cache);
        self.reclaimer.resources().memory.driver().contain("a cache key's drop", || drop(oldest));
        true
    }
}

impl<T: Send + 'static, K> Clone for ResourceKind<T, K> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T: Send + 'static, K> fmt::Debug for ResourceKind<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResourceKind")
            .field("name", &self.0.totals.name)
            .field("limit", &self.0.limit)
            .finish()
    }
}

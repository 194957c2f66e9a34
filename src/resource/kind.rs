//! A kind of resource: makes them, up to its limit.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::cache::Cache;
use super::registry::AnyCache;
use super::slot::{KindTotals, Slot};
use super::{Limit, Reclaimer, Resource, nesting};
use crate::error::{Error, Result};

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
    cache: Arc<Cache<T, K>>,
    reclaimer: Arc<dyn Reclaimer>,
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> ResourceKind<T, K> {
    pub(crate) fn new(reclaimer: Arc<dyn Reclaimer>, name: &str, limit: usize) -> Result<Self> {
        reclaimer.resources().memory.driver().check()?;
        if limit == 0 {
            return Err(Error::bad_setting("limit", "a kind of resource must allow at least one"));
        }
        let totals = reclaimer.resources().add_kind(name);
        let cache = Cache::new(totals.kind, reclaimer.resources());
        Ok(Self(Arc::new(Kind { limit, totals, cache, reclaimer })))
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
    /// The key's `Hash`, `Eq` and `Drop` may call the runtime. A panic in its `Drop` is counted as
    /// a cleanup error, and a key that is unequal to itself always misses.
    pub fn cached<E: From<Error>>(
        &self,
        key: K,
        bytes: usize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Resource<T>, E> {
        self.0.reclaimer.resources().memory.driver().check()?;
        self.0.cache.get_or_create(key, || self.create(bytes, make))
    }
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> Kind<T, K> {
    fn new_slot(&self) -> Result<Slot> {
        if !(self.try_take_slot() || self.reclaimer.take_slot(self)?) {
            let kind = Arc::clone(&self.totals.name);
            return Err(Error::ResourceLimit { kind, limit: self.limit });
        }
        let resources = self.reclaimer.resources();
        let (serial, charges) = (resources.next_serial(), Arc::clone(&resources.charges));
        let (made_in_drop, totals) = (nesting::is_in_drop(), Arc::clone(&self.totals));
        Ok(Slot { serial, made_in_drop, totals, charges, bytes: 0 })
    }
}

impl<T: Send + 'static, K: Hash + Eq + Send + 'static> Limit for Kind<T, K> {
    fn has_room(&self) -> bool {
        while self.totals.count.load(Relaxed) >= self.limit {
            if !self.reclaimer.resources().finish_oldest(self.totals.kind) {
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

    fn drop_oldest_unused(&self) -> bool {
        self.cache.evict_oldest() == Some(true)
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

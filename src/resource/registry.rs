//! A runtime's resources of all kinds, and the destruction of those that nobody is using.
//!
//! Destroying one may leave others unused, so a clean-up goes in rounds. Drops and other threads
//! may also keep making new ones. So it goes on for as long as it finds resources that are older
//! than itself, which must run out, and then for only a few rounds more.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::dead::{DeadList, DeadResource};
use super::slot::KindTotals;
use super::{Serial, nesting};
use crate::error::{Error, Result};
use crate::info::ResourceInfo;
use crate::memory::DeviceState;
use crate::shim::sleep;
use crate::space::Charges;
use crate::sync::{Mutex, Rank};
use crate::thread::{self, ThreadId};
use crate::tuning::{COLLECTOR_NAP, MOST_CLEANUP_ROUNDS};

/// A kind's cache, whatever its types.
pub(super) trait AnyCache: Send + Sync {
    /// Drops the least recently used entry that has no handle. Returns `None` if there is none, and
    /// otherwise whether that made room, which it does not if the drop cached something else.
    fn evict_oldest(&self) -> Option<bool>;
    /// Drops every entry that has no handle. Returns the serial number of the oldest.
    fn evict_all(&self) -> Option<Serial>;
}

pub(crate) struct Resources {
    pub(super) memory: Arc<DeviceState>,
    pub(crate) charges: Arc<Charges>,
    /// `None` once the runtime's handles are gone, since nothing would destroy them later.
    dead: Mutex<Option<DeadList>>,
    /// By kind, the caches that may have an unused entry. Each lists and unlists itself.
    pub(super) caches: Mutex<BTreeMap<Serial, Weak<dyn AnyCache>>>,
    all_totals: Mutex<Vec<Weak<KindTotals>>>,
    serials: AtomicU64,
    destroyed: AtomicU64,
    /// The threads that have taken some of the dead and not yet destroyed them all.
    reapers: Mutex<Vec<ThreadId>>,
    patience: Duration,
}

impl Resources {
    pub(crate) fn new(memory: &Arc<DeviceState>, patience: Duration) -> Self {
        Self {
            memory: Arc::clone(memory),
            charges: Arc::clone(&memory.pool().pages.charges),
            dead: Mutex::new(Rank::DeadResources, Some(DeadList::default())),
            caches: Mutex::with_default(Rank::ResourceKinds),
            all_totals: Mutex::with_default(Rank::ResourceKinds),
            serials: AtomicU64::new(0),
            destroyed: AtomicU64::new(0),
            reapers: Mutex::with_default(Rank::Reapers),
            patience,
        }
    }

    pub(crate) fn next_serial(&self) -> Serial {
        self.serials.fetch_add(1, Relaxed)
    }

    pub(super) fn add_kind(&self, name: &str) -> Arc<KindTotals> {
        let (kind, name) = (self.next_serial(), name.into());
        let totals = Arc::new(KindTotals { kind, name, count: 0.into(), bytes: 0.into() });
        let mut all_totals = self.all_totals.lock();
        // Pruning only a full list, and leaving it half empty, takes constant time for each kind.
        if all_totals.len() == all_totals.capacity() {
            all_totals.retain(|totals| totals.strong_count() > 0);
            let alive = all_totals.len();
            all_totals.reserve(alive);
        }
        all_totals.push(Arc::downgrade(&totals));
        totals
    }

    /// Kinds of one name count as one.
    pub(crate) fn by_kind(&self) -> Vec<ResourceInfo> {
        let mut totals = BTreeMap::<_, (usize, usize)>::new();
        for kind in self.all_totals.lock().iter().filter_map(Weak::upgrade) {
            let (count, bytes) = totals.entry(kind.name.to_string()).or_default();
            (*count, *bytes) =
                (*count + kind.count.load(Relaxed), *bytes + kind.bytes.load(Relaxed));
        }
        let describe =
            |(kind, (count, bytes))| (count > 0).then_some(ResourceInfo { kind, count, bytes });
        totals.into_iter().filter_map(describe).collect()
    }

    pub(super) fn retire(self: &Arc<Self>, dead_resource: DeadResource) {
        if self.memory.driver().forked() {
            return mem::forget(dead_resource);
        }
        if !self.memory.order.is_done(dead_resource.last_use)
            && let Some(dead) = &mut *self.dead.lock()
        {
            return dead.push(dead_resource);
        }
        // Rather than destroy it under running work, leak it.
        self.finish(dead_resource).unwrap_or_else(mem::forget);
    }

    /// Drops the value of a resource whose work has finished.
    pub(super) fn destroy(self: &Arc<Self>, DeadResource { value, slot, .. }: DeadResource) {
        let resources = Arc::clone(self);
        nesting::run_or_defer(slot.made_in_drop, move || {
            let (driver, mut value) = (resources.memory.driver(), Some(value));
            let mut drop_value = || driver.contain("a resource's drop", || drop(value.take()));
            let in_context = driver.release(|_| {
                drop_value();
                Ok(())
            });
            if !in_context {
                drop_value();
            }
            drop(slot);
            resources.destroyed.fetch_add(1, Relaxed);
        });
    }

    /// Waits for a resource's work and destroys it, or hands it back if the wait fails.
    fn finish(self: &Arc<Self>, dead_resource: DeadResource) -> Result<(), DeadResource> {
        let finished = self.memory.order.finish(dead_resource.last_use);
        // After a fault the device runs nothing.
        if !matches!(finished, Err(Error::Fault(_)))
            && self.memory.driver().in_cleanup(finished).is_none()
        {
            return Err(dead_resource);
        }
        self.destroy(dead_resource);
        Ok(())
    }

    /// Waits for the dead that `take` picks, and destroys them. Returns the serial number of the
    /// oldest that it destroyed.
    fn reap(
        self: &Arc<Self>,
        take: impl FnOnce(&mut DeadList) -> Vec<DeadResource>,
    ) -> Option<Serial> {
        let mut dead = self.dead.lock();
        let taken = dead.as_mut().map(take).filter(|taken| !taken.is_empty())?;
        self.reapers.lock().push(thread::id());
        drop(dead);
        let finish = |dead_resource: DeadResource| {
            let serial = dead_resource.slot.serial;
            let finished = self.finish(dead_resource);
            finished.map(|()| serial).map_err(|unfinished| self.retire(unfinished)).ok()
        };
        let oldest = taken.into_iter().filter_map(finish).min();
        let mut reapers = self.reapers.lock();
        if let Some(position) = reapers.iter().position(|&reaper| reaper == thread::id()) {
            reapers.swap_remove(position);
        }
        oldest
    }

    /// Destroys dead resources whose work has finished, without waiting. Returns whether it did.
    pub(crate) fn reap_finished(self: &Arc<Self>) -> bool {
        self.reap(|dead| dead.take_finished(&self.memory.order)).is_some()
    }

    pub(crate) fn finish_dead(self: &Arc<Self>) -> bool {
        self.reap(DeadList::take_all).is_some() | nesting::run_deferred()
    }

    /// Waits for and destroys the oldest of the dead of one kind. Returns whether it destroyed any.
    pub(super) fn finish_oldest(self: &Arc<Self>, kind: Serial) -> bool {
        nesting::run_deferred()
            || self.reap(|dead| Vec::from_iter(dead.take_oldest(kind))).is_some()
    }

    /// The listed caches, in the order of their kinds. The list is not locked between two.
    fn listed_caches(&self) -> impl Iterator<Item = Arc<dyn AnyCache>> {
        let (mut from, end) = (0, self.next_serial());
        std::iter::from_fn(move || {
            let caches = self.caches.lock();
            let mut rest = caches.range(from..end);
            let (kind, cache) = rest.find_map(|(kind, cache)| Some((kind, cache.upgrade()?)))?;
            from = kind + 1;
            Some(cache)
        })
    }

    /// Lets go of one cached resource that nobody is using. Returns whether that made room.
    pub(crate) fn drop_one_unused(&self) -> bool {
        self.listed_caches().find_map(|cache| cache.evict_oldest()) == Some(true)
    }

    /// Destroys the dead, and the cached resources that nobody is using, and waits for any that
    /// other threads are destroying. Returns whether any were.
    pub(crate) fn drop_all_unused(self: &Arc<Self>) -> bool {
        let (before, first_new) = (self.destroyed.load(Relaxed), self.next_serial());
        let (mut patience, mut rounds_of_new) = (self.patience, 0);
        while rounds_of_new < MOST_CLEANUP_ROUNDS {
            let destroyed = self.destroyed.load(Relaxed);
            let evicted = self.listed_caches().filter_map(|cache| cache.evict_all()).min();
            let oldest = evicted.into_iter().chain(self.reap(DeadList::take_all)).min();
            nesting::run_deferred();
            if oldest.is_some_and(|oldest| oldest < first_new) {
                rounds_of_new = 0;
                continue;
            }
            patience = patience.saturating_sub(self.await_other_reapers(patience));
            if oldest.is_none() && self.destroyed.load(Relaxed) == destroyed {
                break;
            }
            rounds_of_new += 1;
        }
        self.destroyed.load(Relaxed) > before
    }

    /// Returns how long it waited. A reaper does not wait, since the others may be waiting for it.
    fn await_other_reapers(&self, patience: Duration) -> Duration {
        let others_are_busy = || {
            let reapers = self.reapers.lock();
            !reapers.is_empty() && !reapers.contains(&thread::id())
        };
        let start = Instant::now();
        while others_are_busy() && start.elapsed() < patience {
            sleep(COLLECTOR_NAP);
        }
        start.elapsed()
    }

    /// From now on, dropping a resource waits for its work.
    pub(crate) fn close(self: &Arc<Self>) {
        if !self.memory.driver().forked() {
            let dead = self.dead.lock().take();
            for dead_resource in dead.unwrap_or_default().take_all() {
                self.retire(dead_resource);
            }
        }
    }
}

impl Drop for Resources {
    /// Only in a forked child are any left, and their drops would call the driver.
    fn drop(&mut self) {
        mem::forget(self.dead.get_mut().take());
    }
}

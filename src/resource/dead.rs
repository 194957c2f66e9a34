//! Resources that have lost their last handle, and are waiting for their work to end.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::info::ResourceInfo;
use crate::memory::DeviceState;
use crate::order::{Fences, Poller};
use crate::shim::sleep;
use crate::space::Charges;
use crate::sync::{Mutex, Rank};
use crate::thread::{self, ThreadId};
use crate::tuning::{COLLECTOR_NAP, DEEPEST_RESOURCE_NESTING};

/// A kind's totals, which outlive it for as long as any of its resources does.
pub(super) struct KindTotals {
    pub(super) name: Arc<str>,
    pub(super) count: AtomicUsize,
    pub(super) bytes: AtomicUsize,
}

/// A resource's place in its kind's count, and its charge. Dropping it gives both back.
pub(super) struct Slot {
    pub(super) totals: Arc<KindTotals>,
    pub(super) charges: Arc<Charges>,
    pub(super) bytes: usize,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.charges.remove(self.bytes);
        self.totals.bytes.fetch_sub(self.bytes, Relaxed);
        self.totals.count.fetch_sub(1, Relaxed);
    }
}

pub(super) struct DeadResource {
    pub(super) value: Box<dyn Send>,
    pub(super) fences: Fences,
    pub(super) slot: Slot,
}

/// A kind's cache.
pub(crate) trait Cache: Send + Sync {
    /// Lets go of the least recently used entry that has no other handle, if there is one.
    fn drop_oldest_unused(&self) -> bool;
}

pub(crate) struct Resources {
    pub(super) memory: Arc<DeviceState>,
    pub(crate) charges: Arc<Charges>,
    /// The oldest first. `None` once the runtime's handles are gone, since nothing would destroy
    /// them later.
    dead: Mutex<Option<Vec<DeadResource>>>,
    caches: Mutex<Vec<Weak<dyn Cache>>>,
    all_totals: Mutex<Vec<Weak<KindTotals>>>,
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
            dead: Mutex::new(Rank::DeadResources, Some(Vec::new())),
            caches: Mutex::with_default(Rank::ResourceKinds),
            all_totals: Mutex::with_default(Rank::ResourceKinds),
            destroyed: AtomicU64::new(0),
            reapers: Mutex::with_default(Rank::Reapers),
            patience,
        }
    }

    pub(super) fn add_kind(&self, cache: Weak<dyn Cache>, totals: &Arc<KindTotals>) {
        let mut caches = self.caches.lock();
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(cache);
        drop(caches);
        let mut all_totals = self.all_totals.lock();
        all_totals.retain(|totals| totals.strong_count() > 0);
        all_totals.push(Arc::downgrade(totals));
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

    pub(super) fn retire(&self, mut dead_resource: DeadResource) {
        if self.memory.driver().forked() {
            return mem::forget(dead_resource);
        }
        self.memory.order.prune(&mut dead_resource.fences);
        if !dead_resource.fences.is_empty()
            && let Some(dead) = &mut *self.dead.lock()
        {
            return dead.push(dead_resource);
        }
        // Rather than destroy it under running work, leak it.
        self.finish(dead_resource).unwrap_or_else(mem::forget);
    }

    /// Drops the value of a resource whose work has finished.
    pub(super) fn destroy(&self, DeadResource { value, slot, .. }: DeadResource) {
        let (driver, mut value) = (self.memory.driver(), Some(value));
        let mut drop_value = || driver.contain("a resource's drop", || drop(value.take()));
        let in_context = driver.release(|_| {
            drop_value();
            Ok(())
        });
        if !in_context {
            drop_value();
        }
        drop(slot);
        self.destroyed.fetch_add(1, Relaxed);
    }

    /// Waits for a resource's work and destroys it, or hands it back if the wait fails.
    fn finish(&self, dead_resource: DeadResource) -> Result<(), DeadResource> {
        let finished = self.memory.order.finish_all(&dead_resource.fences);
        // After a fault the device runs nothing.
        if !matches!(finished, Err(Error::Fault(_)))
            && self.memory.driver().in_cleanup(finished).is_none()
        {
            return Err(dead_resource);
        }
        self.destroy(dead_resource);
        Ok(())
    }

    /// Destroys the dead that `chosen` picks, waiting for them. Returns whether it destroyed any.
    fn reap(&self, mut chosen: impl FnMut(&DeadResource) -> bool) -> bool {
        let mut dead = self.dead.lock();
        let Some(list) = dead.as_mut().filter(|list| !list.is_empty()) else { return false };
        let taken: Vec<_> = list.extract_if(.., |dead_resource| chosen(dead_resource)).collect();
        self.reapers.lock().push(thread::id());
        drop(dead);
        let mut any = false;
        for dead_resource in taken {
            any |= self.finish(dead_resource).map_err(|unfinished| self.retire(unfinished)).is_ok();
        }
        let mut reapers = self.reapers.lock();
        if let Some(position) = reapers.iter().position(|&reaper| reaper == thread::id()) {
            reapers.swap_remove(position);
        }
        any
    }

    /// Destroys the dead whose work has finished, without waiting.
    pub(crate) fn reap_finished(&self) -> bool {
        let mut poller = Poller::new(&self.memory.order, None);
        self.reap(|dead_resource| poller.is_clear(&dead_resource.fences))
    }

    pub(crate) fn finish_dead(&self) -> bool {
        self.reap(|_| true)
    }

    /// Waits for and destroys the oldest of the dead of one kind.
    pub(super) fn finish_oldest(&self, totals: &Arc<KindTotals>) -> bool {
        let mut found = false;
        self.reap(|dead_resource| {
            Arc::ptr_eq(&dead_resource.slot.totals, totals) && !mem::replace(&mut found, true)
        })
    }

    /// Lets go of one cached resource that nobody is using, if there is one.
    pub(crate) fn drop_one_unused(&self) -> bool {
        let caches = self.caches.lock().clone();
        caches.iter().filter_map(Weak::upgrade).any(|cache| cache.drop_oldest_unused())
    }

    /// Destroys the dead, and the cached resources that nobody is using, and waits for any that
    /// other threads are destroying. Returns whether any were.
    pub(crate) fn drop_all_unused(&self) -> bool {
        let (before, start) = (self.destroyed.load(Relaxed), Instant::now());
        // One resource may own another. The rounds are bounded, as other threads may keep adding.
        for _ in 0..DEEPEST_RESOURCE_NESTING {
            while self.drop_one_unused() {}
            if !self.finish_dead() {
                break;
            }
        }
        let others_are_busy = || {
            let reapers = self.reapers.lock();
            !reapers.is_empty() && !reapers.contains(&thread::id())
        };
        while others_are_busy() && start.elapsed() < self.patience {
            sleep(COLLECTOR_NAP);
        }
        self.destroyed.load(Relaxed) > before
    }

    /// From now on, dropping a resource waits for its work.
    pub(crate) fn close(&self) {
        if !self.memory.driver().forked() {
            let dead = self.dead.lock().take();
            dead.into_iter().flatten().for_each(|dead_resource| self.retire(dead_resource));
        }
    }
}

impl Drop for Resources {
    /// Only in a forked child are any left, and their drops would call the driver.
    fn drop(&mut self) {
        mem::forget(self.dead.get_mut().take().filter(|dead| !dead.is_empty()));
    }
}

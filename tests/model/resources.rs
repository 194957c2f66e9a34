//! Operations on resources, and calls that take memory behind the runtime's back.
//!
//! The model knows which resources are held, but not when the runtime will destroy the rest. It
//! reads that from the [ledger](crate::ledger).

use std::collections::BTreeMap;
use std::rc::Rc;

use gpugc::{Error, Resource, ResourceKind, Runtime};

use crate::contents::CELLS_PER_PAGE;
use crate::ledger::{Entry, Key, Ledger, Value};
use crate::op::{Mode, Order, Part};
use crate::verdict::{Forecast, Refusal};
use crate::world::{Queue, World, pick, push};

pub(crate) const LIMITS: [usize; 2] = [2, 4];
const MOST_HANDLES: usize = 5;

pub(crate) struct Handle {
    resource: Resource<Value>,
    id: usize,
    ledger: Ledger,
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.ledger.book().entries[self.id].handles += 1;
        Self { resource: self.resource.clone(), id: self.id, ledger: self.ledger.clone() }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.ledger.book().entries[self.id].handles -= 1;
    }
}

pub(crate) struct Kind {
    kind: ResourceKind<Value, Key>,
    /// The last value made for each key, which the cache may since have dropped.
    cache: BTreeMap<u8, usize>,
}

pub(crate) fn kinds(rt: &Runtime) -> Vec<Kind> {
    let kind = |limit| rt.resource_kind("value", limit).unwrap();
    LIMITS.map(|limit| Kind { kind: kind(limit), cache: BTreeMap::new() }).into()
}

impl World<'_> {
    pub(crate) fn new_resource(&mut self, Order { kind, key, cells, fails }: Order) -> Option<()> {
        let bytes = usize::from(self.settings.charges) * cells * self.model.page / CELLS_PER_PAGE;
        let (Kind { kind: maker, cache }, ledger) = (&mut self.kinds[kind], self.ledger.clone());
        let is_alive = |entry: &Entry| entry.kind == kind && !entry.dropped;
        let was_full = ledger.count(is_alive) == LIMITS[kind];
        let (mut called, mut made) = (false, None);
        // Half of the values own the newest resource, which makes chains.
        let owned = self.resources.last().filter(|_| cells % 2 == 1);
        let make = || {
            called = true;
            assert!(ledger.count(is_alive) < LIMITS[kind], "one too many is being made");
            let mut value = (!fails).then(|| ledger.new_value(kind, bytes)).ok_or(Error::Freed)?;
            (made, value.owned) = (Some(value.id), owned.cloned());
            Ok(value)
        };
        let result = match key {
            Some(key) => maker.cached(ledger.new_key(key), bytes, make),
            None => maker.create(bytes, make),
        };
        let key = key.filter(|&key| key != Key::IRREFLEXIVE);
        let cached = key.and_then(|key| cache.get(&key).copied());
        let is_hit = result.is_ok() && !called;
        let must_hit = cached.is_some_and(|id| ledger.book().entries[id].is_held());
        assert!(is_hit || !must_hit, "the cache lost {cached:?}, which is held");

        let resource = match result {
            Err(Error::ResourceLimit { limit, .. }) => {
                self.judge_limit(kind, limit);
                return Some(());
            }
            Err(Error::OutOfMemory(report)) if !self.faults.refused() => {
                self.judge_charge(&report, bytes);
                return Some(());
            }
            result => {
                self.judge(result, Forecast::only((called && fails).then_some(Refusal::Freed)))
            }
        };
        let Some(resource) = resource else { return Some(()) };
        let id = made.or(cached).expect("a resource is new or cached");
        assert!(!ledger.book().entries[id].dropped, "the cache gave {id}, which is dropped");
        ledger.book().entries[id].handles += 1;
        self.kinds[kind].cache.extend(key.map(|key| (key, id)));
        self.totals.cache_hits += u64::from(is_hit);
        self.totals.room_made_at_a_limit += u64::from(was_full && !is_hit);
        self.totals.charges += u64::from(bytes > 0 && !is_hit);
        push(&mut self.resources, Handle { resource, id, ledger }, MOST_HANDLES);
        Some(())
    }

    fn judge_limit(&mut self, kind: usize, limit: usize) {
        let in_use = self.ledger.count(|entry| entry.kind == kind && self.must_stay(entry));
        assert_eq!((limit, in_use), (LIMITS[kind], LIMITS[kind]), "the limit was not reached");
        self.knots.assert_no_garbage();
        self.assert_no_unused_resources();
        self.totals.limits_reached += 1;
    }

    /// A dead resource also stays if the wait for its work fails.
    fn must_stay(&self, entry: &Entry) -> bool {
        entry.is_held() || !entry.dropped && self.faults.failed()
    }

    /// The charges that the runtime cannot be rid of, in bytes.
    pub(crate) fn held_charges(&self) -> usize {
        self.ledger.bytes(|entry| self.must_stay(entry))
    }

    /// After a call that destroys all that it can.
    pub(crate) fn assert_no_unused_resources(&self) {
        let unused = self.ledger.count(|entry| !entry.dropped && !self.must_stay(entry));
        assert_eq!(unused, 0, "unused resources survived");
    }

    /// Runs a kernel under a resource's guard, which the `rival` stream tries to take meanwhile.
    pub(crate) fn use_resource(
        &mut self,
        resource: u8,
        with: Part,
        queue: &Rc<Queue>,
        rival: Option<Rc<Queue>>,
    ) -> Option<()> {
        let Handle { resource, id, .. } = &self.resources[pick(&self.resources, resource)?];
        let (resource, id) = (resource.clone(), *id);
        let refusal = |world: &Self, queue: &Queue, otherwise| {
            Forecast::only(world.is_capturing(queue).then_some(Refusal::Capture).or(otherwise))
        };
        let destroyed = self.ledger.book().entries[id].dropped;
        let forecast = refusal(self, queue, destroyed.then_some(Refusal::Destroyed));
        let Some(mut guard) = self.judge(resource.guard(&queue.stream), forecast) else {
            return Some(());
        };
        assert_eq!(guard.id, id);
        self.kernel(with, Mode::Write, queue);
        let ticket = self.judge(queue.stream.ticket(), Forecast::SUCCESS);
        // A ticket whose event could not be recorded may come to cover later work.
        guard.work.extend(ticket.filter(|_| !self.faults.failed()));
        if let Some(rival) = rival {
            let forecast = refusal(self, &rival, Some(Refusal::Conflict));
            self.judge(resource.guard(&rival.stream), forecast);
            self.judge(resource.destroy(), Forecast::only(Some(Refusal::Conflict)));
        }
        Some(())
    }

    pub(crate) fn destroy_resource(&mut self, resource: u8) -> Option<()> {
        let handle = &self.resources[pick(&self.resources, resource)?];
        let id = handle.id;
        self.ledger.book().entries[id].condemned = true;
        let result = handle.resource.destroy();
        self.ledger.book().entries[id].condemned = false;
        let destroyed = self.judge(result, Forecast::SUCCESS).is_some();
        assert!(!destroyed || self.ledger.book().entries[id].dropped, "{id} was not destroyed");
        self.totals.resources_destroyed += u64::from(destroyed);
        Some(())
    }

    pub(crate) fn audit_resources(&self, resource_bytes: usize) {
        assert_eq!(resource_bytes, self.ledger.bytes(|entry| !entry.dropped));
        let alive = self.ledger.count(|entry| !entry.dropped);
        assert!(self.ledger.book().keys <= alive, "a key outlived its resource");
        for (index, Kind { kind, .. }) in self.kinds.iter().enumerate() {
            let alive = self.ledger.count(|entry| entry.kind == index && !entry.dropped);
            assert!(kind.count() == alive && alive <= LIMITS[index], "{alive} of {kind:?}");
        }
    }

    /// Retries a call that needs this many pages more than the device has free, or never succeeds.
    pub(crate) fn retry(&mut self, short_by: Option<usize>) -> Option<()> {
        let rig = self.rig.clone();
        let taken = || match &rig.simulator {
            Some(simulator) => simulator.usage(0).device_bytes,
            // Others may be using a real device.
            None => rig.rt.stats().reserved_bytes,
        };
        let most = short_by.and_then(|pages| taken().checked_sub(pages * self.model.page));
        let fits = || most.is_some_and(|most| taken() <= most);
        let mut tries = 0;
        let call = || {
            tries += 1;
            if fits() { Ok(tries) } else { Err(tries) }
        };
        let result = rig.rt.retry(call, |_| true);
        assert_eq!(result.unwrap_or_else(|last| last), tries, "the result is not the last try's");
        self.totals.retries_that_helped += u64::from(result.is_ok() && tries > 1);
        // The totals are to show that allocations evict and collect.
        let evictions = self.totals.evictions_under_pressure;
        self.knots.sweep();
        self.observe();
        self.totals.evictions_under_pressure = evictions;
        if result.is_ok() || self.faults.failed() || self.faults.refused() {
            return Some(());
        }
        self.totals.retries_exhausted += 1;
        assert!(!fits(), "it gave up though there is room");
        self.knots.assert_no_garbage();
        self.assert_no_unused_resources();
        let stats = self.audit();
        assert_eq!(stats.nursery_bytes, 0);
        if self.is_promised() {
            assert_eq!(stats.reserved_bytes, self.touched_pages() * self.model.page);
        }
        Some(())
    }
}

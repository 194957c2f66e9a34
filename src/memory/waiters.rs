//! Lets a call wait for other threads' guards that conflict with its own.
//!
//! A waiter holds none of its call's guards. It sleeps until the records of its arrays show no
//! conflict, and then tries the whole call again. Waiters for the same bytes go in order of arrival,
//! so a thread that keeps coming back cannot starve the rest.
//!
//! A waiter may hold guards from earlier calls, so waiters could form a cycle. Each follows its
//! blockers through the other waiters before it sleeps, and gives up if that leads back to itself.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::borrows::Holder;
use super::detours::Detour;
use super::{ArrayHeader, DeviceState};
use crate::shim::{Condvar, ParkingGuard, ParkingMutex, now};
use crate::sync::{Rank, Ranked, assert_no_lock_is_held};
use crate::thread::{self, ThreadHold, ThreadId};
use crate::tuning::WAITERS_NAP;

/// One range that a call needs.
#[derive(Clone)]
pub(crate) struct Wanted {
    pub(crate) header: Arc<ArrayHeader>,
    pub(crate) range: Range<usize>,
    pub(crate) writes: bool,
    /// A pin may overlap the program's guards.
    pub(crate) is_pin: bool,
    /// It cannot use a window, and so needs every write through one to have ended.
    pub(crate) needs_whole: bool,
}

impl Wanted {
    fn conflicts_with(&self, other: &Self) -> bool {
        let overlaps =
            self.range.start.max(other.range.start) < self.range.end.min(other.range.end);
        (self.writes || other.writes) && overlaps && Arc::ptr_eq(&self.header, &other.header)
    }

    fn blockers(&self) -> SmallVec<[Holder; 4]> {
        let state = self.header.lock();
        let overlapping = state.borrows.clashing(self.range.clone(), self.writes);
        let is_loaded = state.block().is_some() && !state.residency.is_unloaded();
        // A pin waits only for the runtime's own work, and for a write that has yet to load the array.
        let direct = overlapping
            .filter(|it| !self.is_pin || !is_loaded && it.writes || it.holder.is_foreign_work());
        let writers =
            state.borrows.groups().filter(|it| self.needs_whole && !is_loaded && it.writes);
        direct.chain(writers).map(|group| group.holder).filter(|it| it.is_guard()).collect()
    }
}

/// How long a call waits.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) for_guards: Duration,
    /// For the runtime's own work on other threads, such as copies.
    pub(crate) for_internal_guards: Duration,
}

pub(crate) struct Waiters {
    /// The runtime's.
    pub(crate) patience: Duration,
    /// In order of arrival.
    queue: ParkingMutex<Vec<Waiter>>,
    rank: Ranked,
    changed: Condvar,
}

struct Waiter {
    thread: ThreadId,
    wanted: Arc<[Wanted]>,
    /// While it is trying its call, its guards may be about to end.
    is_asleep: bool,
}

impl Waiters {
    pub(super) fn new(patience: Duration) -> Self {
        let (queue, rank) = (ParkingMutex::new(Vec::new()), Ranked::new(Rank::Waiters));
        Self { patience, queue, rank, changed: Condvar::new() }
    }

    fn with_queue<R>(&self, work: impl FnOnce(&mut ParkingGuard<Vec<Waiter>>) -> R) -> R {
        let _held = self.rank.enter();
        work(&mut self.queue.lock())
    }
}

impl DeviceState {
    #[inline]
    pub(crate) fn has_waiters(&self) -> bool {
        self.detours().has(Detour::Waiting)
    }

    /// Called with no lock held, after a guard has ended.
    pub(crate) fn wake_waiters(&self) {
        if self.has_waiters() {
            self.waiters.with_queue(|_| self.waiters.changed.notify_all());
        }
    }
}

/// A call's place among the waiters, which it keeps until it has succeeded or given up.
pub(crate) struct Blocked<'m> {
    memory: &'m DeviceState,
    wanted: Arc<[Wanted]>,
    limits: Limits,
    began: Instant,
    /// When it was last blocked by nothing but the runtime's own work.
    guards_began: Instant,
}

enum Outcome {
    Slept,
    MayTry,
    GiveUp,
}

impl<'m> Blocked<'m> {
    pub(crate) fn new(memory: &'m DeviceState, wanted: Arc<[Wanted]>, limits: Limits) -> Self {
        let waiter = Waiter { thread: thread::id(), wanted: Arc::clone(&wanted), is_asleep: false };
        memory.waiters.with_queue(|queue| {
            queue.push(waiter);
            memory.detours().set(Detour::Waiting, true);
        });
        Self { memory, wanted, limits, began: now(), guards_began: now() }
    }

    fn position(&self, queue: &[Waiter]) -> usize {
        let position = queue.iter().position(|it| Arc::ptr_eq(&it.wanted, &self.wanted));
        position.expect("only its drop removes it")
    }

    /// Waits until the call is worth trying. Returns whether it had to, or `None` to give up.
    pub(crate) fn wait(&mut self) -> Option<bool> {
        assert_no_lock_is_held();
        let mut slept = false;
        loop {
            match self.memory.waiters.with_queue(|queue| self.sleep_if_blocked(queue)) {
                Outcome::Slept => slept = true,
                Outcome::MayTry => return Some(slept),
                Outcome::GiveUp => return None,
            }
            // A guard's holder may be short of the memory that this thread's garbage has.
            if let Some(allocator) = self.memory.allocator.get().and_then(Weak::upgrade) {
                allocator.collect_if_asked();
            }
        }
    }

    fn sleep_if_blocked(&mut self, queue: &mut ParkingGuard<Vec<Waiter>>) -> Outcome {
        let (blockers, own, me) = (blockers(&self.wanted), self.position(queue), thread::id());
        // Those ahead could be waiting for this thread's guards, or for an outer call of its.
        let may_defer = !ThreadHold::any() && queue[..own].iter().all(|it| it.thread != me);
        let conflicts = |it: &Wanted| self.wanted.iter().any(|own| own.conflicts_with(it));
        let defers = may_defer && queue[..own].iter().any(|it| it.wanted.iter().any(conflicts));
        let left = self.time_left(&blockers);
        if blockers.is_empty() && (!defers || left.is_zero()) {
            return Outcome::MayTry;
        }
        if left.is_zero() || leads_back(&blockers, queue) {
            return Outcome::GiveUp;
        }
        queue[own].is_asleep = true;
        self.memory.waiters.changed.wait_until(queue, now() + left.min(WAITERS_NAP));
        let own = self.position(queue);
        queue[own].is_asleep = false;
        Outcome::Slept
    }

    fn time_left(&mut self, blockers: &[Holder]) -> Duration {
        let left = self.limits.for_internal_guards.saturating_sub(now() - self.began);
        if blockers.is_empty() {
            return left.min(self.limits.for_guards.saturating_sub(now() - self.guards_began));
        }
        if blockers.iter().all(|holder| matches!(holder, Holder::Internal(_))) {
            self.guards_began = now();
            return left;
        }
        left.min(self.limits.for_guards.saturating_sub(now() - self.guards_began))
    }
}

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        if !self.memory.driver().forked() {
            self.memory.waiters.with_queue(|queue| {
                let own = self.position(queue);
                queue.remove(own);
                self.memory.detours().set(Detour::Waiting, !queue.is_empty());
                self.memory.waiters.changed.notify_all();
            });
        }
    }
}

fn blockers(wanted: &[Wanted]) -> Vec<Holder> {
    wanted.iter().filter(|it| !it.range.is_empty()).flat_map(Wanted::blockers).collect()
}

/// Whether one of these is this thread's, or that of a sleeper who waits for this thread in turn.
fn leads_back(first: &[Holder], queue: &[Waiter]) -> bool {
    let mut threads: Vec<_> = first.iter().filter_map(|holder| holder.thread()).collect();
    let mut visited = Vec::new();
    while let Some(next) = threads.pop() {
        if next == thread::id() {
            return true;
        }
        if !visited.contains(&next) {
            visited.push(next);
            for sleeper in queue.iter().filter(|it| it.thread == next && it.is_asleep) {
                threads.extend(blockers(&sleeper.wanted).into_iter().filter_map(Holder::thread));
            }
        }
    }
    false
}

//! The admission queue, which lets threads compete for scarce memory one at a time.
//!
//! Without it, threads that each hold one guard and want a second can fill the budget and wait for
//! one another, and a thread that needs much can be starved by threads that keep taking guards.
//!
//! It is a ticket queue. A thread's turn lasts until the first guard of its call ends, but only as
//! a lease: once that expires the next thread is admitted, so a slow holder delays the others by a
//! bounded time. Memory safety never depends on the queue. A lease is extended while the runtime
//! itself is the slow one, as when it page-locks host memory.

use std::time::Instant;

use super::detours::{Detour, Detours};
use crate::backend::Process;
use crate::shim::{Condvar, ParkingGuard, ParkingMutex, now};
use crate::sync::{Rank, Ranked, assert_no_lock_is_held};
use crate::thread::ThreadHold;
use crate::tuning::{ADMISSION_LEASE, MOST_LEASE_EXTENSIONS};

pub(crate) struct AdmissionQueue {
    pub(crate) detours: Detours,
    process: Process,
    /// Boxed, to keep it off the cache lines that the fast path reads.
    waiting: Box<Waiting>,
}

struct Waiting {
    tickets: ParkingMutex<Tickets>,
    rank: Ranked,
    next_turn: Condvar,
}

struct Tickets {
    next: u64,
    serving: u64,
    lease_ends: Instant,
    extensions: u32,
    last_wait: Instant,
}

impl AdmissionQueue {
    pub(crate) fn new() -> Self {
        let tickets =
            Tickets { next: 0, serving: 0, lease_ends: now(), extensions: 0, last_wait: now() };
        let (tickets, rank) = (ParkingMutex::new(tickets), Ranked::new(Rank::Admission));
        let waiting = Box::new(Waiting { tickets, rank, next_turn: Condvar::new() });
        Self { detours: Detours::default(), process: Process::current(), waiting }
    }

    fn with_tickets<R>(&self, work: impl FnOnce(&mut ParkingGuard<Tickets>) -> R) -> R {
        let _held = self.waiting.rank.enter();
        work(&mut self.waiting.tickets.lock())
    }

    #[inline]
    pub(crate) fn is_contended(&self) -> bool {
        self.detours.has(Detour::Contended)
    }

    /// Notes that a thread is waiting for other threads' guards to end.
    pub(crate) fn note_wait(&self) {
        self.with_tickets(|tickets| tickets.last_wait = now());
        self.detours.set(Detour::Contended, true);
    }

    /// Waits for this thread's turn.
    pub(crate) fn enter(&self, runtime_is_busy: impl Fn() -> bool) -> Turn<'_> {
        assert_no_lock_is_held();
        self.with_tickets(|tickets| {
            let ticket = tickets.next;
            tickets.next += 1;
            while tickets.serving < ticket {
                let lease_ends = tickets.lease_ends;
                if now() < lease_ends {
                    self.waiting.next_turn.wait_until(tickets, lease_ends);
                } else if tickets.extensions < MOST_LEASE_EXTENSIONS && runtime_is_busy() {
                    tickets.extensions += 1;
                    tickets.lease_ends = now() + ADMISSION_LEASE;
                } else {
                    self.serve_next(tickets);
                }
            }
            tickets.lease_ends = now() + ADMISSION_LEASE;
            if self.is_contended() && now() - tickets.last_wait > 2 * ADMISSION_LEASE {
                self.detours.set(Detour::Contended, false);
            }
            Turn { queue: self, ticket, _hold: ThreadHold::new() }
        })
    }

    fn serve_next(&self, tickets: &mut Tickets) {
        (tickets.serving, tickets.extensions) = (tickets.serving + 1, 0);
        tickets.lease_ends = now() + ADMISSION_LEASE;
        self.waiting.next_turn.notify_all();
    }
}

/// One thread's admission. Dropping it admits the next, unless the lease has already expired.
pub(crate) struct Turn<'m> {
    queue: &'m AdmissionQueue,
    ticket: u64,
    _hold: ThreadHold,
}

impl Turn<'_> {
    pub(crate) fn renew(&self) {
        self.unless_expired(|tickets| tickets.lease_ends = now() + ADMISSION_LEASE);
    }

    fn unless_expired(&self, work: impl FnOnce(&mut Tickets)) {
        self.queue.with_tickets(|tickets| {
            if tickets.serving == self.ticket {
                work(tickets);
            }
        });
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.queue.process.is_current() {
            self.unless_expired(|tickets| self.queue.serve_next(tickets));
        }
    }
}

#[cfg(all(test, not(gpugc_loom)))]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_lease_lasts_while_the_runtime_is_busy_but_not_for_ever() {
        let queue = AdmissionQueue::new();
        let mut turns = vec![queue.enter(|| false)];
        for (busy_for, expected) in [(2, 3), (u32::MAX, MOST_LEASE_EXTENSIONS)] {
            let looks = Cell::new(0);
            turns.push(queue.enter(|| looks.replace(looks.get() + 1) < busy_for));
            assert_eq!(looks.get(), expected);
        }
    }
}

#[cfg(all(test, gpugc_loom))]
mod loom_models {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    /// No lease expires under loom, so a lost wake-up shows as a deadlock.
    #[test]
    fn threads_are_admitted_one_at_a_time_in_the_order_of_their_tickets() {
        loom::model(|| {
            let shared = Arc::new((AdmissionQueue::new(), crate::shim::AtomicU64::new(0)));
            let take_a_turn = |(queue, ended): &(AdmissionQueue, crate::shim::AtomicU64)| {
                let turn = queue.enter(|| false);
                assert_eq!(ended.load(Relaxed), turn.ticket);
                ended.store(turn.ticket + 1, Relaxed);
            };
            let others = [(); 2].map(|()| Arc::clone(&shared));
            let others = others.map(|shared| loom::thread::spawn(move || take_a_turn(&shared)));
            take_a_turn(&shared);
            others.into_iter().for_each(|other| other.join().unwrap());
        });
    }
}

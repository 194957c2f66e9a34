//! Takes threads one at a time while they compete for memory.
//!
//! Without it, threads that each hold one guard and want a second can fill the budget and wait for
//! one another, and a thread that needs much can be starved by those that take guards again and
//! again. A turn lasts until its first guard ends, but is only a lease: a slow holder delays the
//! others by a bounded time, and nothing's safety depends on it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::backend::Process;
use crate::thread::Commitment;

const LEASE: Duration = Duration::from_millis(50);

pub(crate) struct Turnstile {
    /// Someone has lately waited for other threads' guards, so even resident arrays queue.
    contended: AtomicBool,
    process: Process,
    queue: Box<(Mutex<Queue>, Condvar)>,
}

struct Queue {
    next: u64,
    serving: u64,
    lease_ends: Instant,
    last_wait: Instant,
}

impl Turnstile {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        let queue = Queue { next: 0, serving: 0, lease_ends: now, last_wait: now };
        let queue = Box::new((Mutex::new(queue), Condvar::new()));
        Self { contended: AtomicBool::new(false), process: Process::current(), queue }
    }

    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.contended.load(Relaxed)
    }

    pub(crate) fn note_wait(&self) {
        self.queue.0.lock().last_wait = Instant::now();
        self.contended.store(true, Relaxed);
    }

    /// Always gives a turn, except under loom, which cannot model time.
    pub(super) fn enter(&self) -> Option<Turn<'_>> {
        if cfg!(gpugc_loom) {
            return None;
        }
        let mut queue = self.queue.0.lock();
        let ticket = queue.next;
        queue.next += 1;
        while queue.serving < ticket {
            let lease_ends = queue.lease_ends;
            if Instant::now() >= lease_ends {
                self.serve_next(&mut queue);
            } else {
                self.queue.1.wait_until(&mut queue, lease_ends);
            }
        }
        queue.lease_ends = Instant::now() + LEASE;
        if self.is_contended() && queue.last_wait.elapsed() > 2 * LEASE {
            self.contended.store(false, Relaxed);
        }
        Some(Turn { turnstile: self, ticket, _commitment: Commitment::new() })
    }

    fn serve_next(&self, queue: &mut Queue) {
        queue.serving += 1;
        queue.lease_ends = Instant::now() + LEASE;
        self.queue.1.notify_all();
    }
}

pub(crate) struct Turn<'m> {
    turnstile: &'m Turnstile,
    ticket: u64,
    _commitment: Commitment,
}

impl Turn<'_> {
    pub(crate) fn renew(&self) {
        let mut queue = self.turnstile.queue.0.lock();
        if queue.serving == self.ticket {
            queue.lease_ends = Instant::now() + LEASE;
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.turnstile.process.is_current() {
            let mut queue = self.turnstile.queue.0.lock();
            if queue.serving == self.ticket {
                self.turnstile.serve_next(&mut queue);
            }
        }
    }
}

//! Takes threads one at a time while they compete for memory.
//!
//! Without it, threads that each hold one guard and want a second can fill the budget and wait for
//! one another, and a thread that needs much can be starved by those that take guards again and
//! again. A turn lasts until its first guard ends, but is only a lease: a slow holder delays the
//! others by a bounded time, and nothing's safety depends on it. A lease is extended while the
//! runtime itself is busy, as when it pins host memory, since its holder is then not to blame.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::backend::Process;
use crate::thread::ThreadHold;

const LEASE: Duration = Duration::from_millis(50);
const MOST_EXTENSIONS: u32 = 20;

pub(crate) struct AdmissionQueue {
    /// Someone has lately waited for other threads' guards, so even resident arrays queue.
    contended: AtomicBool,
    process: Process,
    queue: Box<(Mutex<Queue>, Condvar)>,
}

struct Queue {
    next: u64,
    serving: u64,
    lease_ends: Instant,
    extensions: u32,
    last_wait: Instant,
}

impl AdmissionQueue {
    pub(crate) fn new() -> Self {
        let now = Instant::now();
        let queue = Queue { next: 0, serving: 0, lease_ends: now, extensions: 0, last_wait: now };
        let queue = Box::new((Mutex::new(queue), Condvar::new()));
        Self { contended: AtomicBool::new(false), process: Process::current(), queue }
    }

    #[inline]
    pub(crate) fn is_contended(&self) -> bool {
        self.contended.load(Relaxed)
    }

    pub(crate) fn note_wait(&self) {
        self.queue.0.lock().last_wait = Instant::now();
        self.contended.store(true, Relaxed);
    }

    /// Always gives a turn, except under loom, which cannot model time.
    pub(crate) fn enter(&self, runtime_is_busy: impl Fn() -> bool) -> Option<Turn<'_>> {
        if cfg!(gpugc_loom) {
            return None;
        }
        let mut queue = self.queue.0.lock();
        let ticket = queue.next;
        queue.next += 1;
        while queue.serving < ticket {
            let lease_ends = queue.lease_ends;
            if Instant::now() < lease_ends {
                self.queue.1.wait_until(&mut queue, lease_ends);
            } else if queue.extensions < MOST_EXTENSIONS && runtime_is_busy() {
                queue.extensions += 1;
                queue.lease_ends = Instant::now() + LEASE;
            } else {
                self.serve_next(&mut queue);
            }
        }
        queue.lease_ends = Instant::now() + LEASE;
        if self.is_contended() && queue.last_wait.elapsed() > 2 * LEASE {
            self.contended.store(false, Relaxed);
        }
        Some(Turn { admission: self, ticket, _hold: ThreadHold::new() })
    }

    fn serve_next(&self, queue: &mut Queue) {
        (queue.serving, queue.extensions) = (queue.serving + 1, 0);
        queue.lease_ends = Instant::now() + LEASE;
        self.queue.1.notify_all();
    }
}

pub(crate) struct Turn<'m> {
    admission: &'m AdmissionQueue,
    ticket: u64,
    _hold: ThreadHold,
}

impl Turn<'_> {
    pub(crate) fn renew(&self) {
        let mut queue = self.admission.queue.0.lock();
        if queue.serving == self.ticket {
            queue.lease_ends = Instant::now() + LEASE;
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.admission.process.is_current() {
            let mut queue = self.admission.queue.0.lock();
            if queue.serving == self.ticket {
                self.admission.serve_next(&mut queue);
            }
        }
    }
}

#[cfg(all(test, not(gpugc_loom)))]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_lease_lasts_while_the_runtime_is_busy_but_not_for_ever() {
        let admission = AdmissionQueue::new();
        let mut turns = vec![admission.enter(|| false)];
        for (busy_for, expected) in [(2, 3), (u32::MAX, MOST_EXTENSIONS)] {
            let looks = Cell::new(0);
            turns.push(admission.enter(|| looks.replace(looks.get() + 1) < busy_for));
            assert_eq!(looks.get(), expected);
        }
    }
}

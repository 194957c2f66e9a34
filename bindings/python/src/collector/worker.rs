//! The collector's thread, which waits for the GIL so that an allocation never has to.
//!
//! Requests are numbered and merged. One that is not answered in time stays, and is answered later.

use std::time::Duration;

use gpugc::Depth;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::generations::{Job, collect_here};
use crate::process;

/// Many times the 5 ms after which a running thread gives up the GIL.
const YOUNG_PATIENCE: Duration = Duration::from_millis(100);
const FULL_PATIENCE: Duration = Duration::from_secs(3);
/// As Python's own threads have, since finalizers may nest deeply.
const STACK: usize = 8 << 20;

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    waiting: None,
    asked: 0,
    answered: 0,
    made: 0,
    overdue: 0,
    started: false,
    stopped: false,
});
static ASKED: Condvar = Condvar::new();
static ANSWERED: Condvar = Condvar::new();

struct Queue {
    waiting: Option<Job>,
    /// The numbers of the latest request, of the latest that was dealt with, of the latest that led
    /// to a collection, and of the latest that its caller gave up on.
    asked: u64,
    answered: u64,
    made: u64,
    overdue: u64,
    started: bool,
    stopped: bool,
}

impl Queue {
    /// Returns the request's number, unless there is no thread to answer it.
    fn post(&mut self, job: Job) -> Option<u64> {
        if !self.started && !self.stopped {
            let thread = std::thread::Builder::new().name("gpugc-collector".into());
            self.started = thread.stack_size(STACK).spawn(serve).is_ok();
        }
        if !self.started || self.stopped {
            return None;
        }
        let Job { depth, insistent } = self.waiting.unwrap_or(job);
        self.waiting =
            Some(Job { depth: depth.max(job.depth), insistent: insistent || job.insistent });
        self.asked += 1;
        ASKED.notify_one();
        Some(self.asked)
    }
}

pub(super) fn ask(job: Job) {
    QUEUE.lock().post(job);
}

/// Returns whether the collection was made in time.
pub(super) fn ask_and_wait(job: Job) -> bool {
    let mut queue = QUEUE.lock();
    let Some(number) = queue.post(job) else { return false };
    let patience = match job.depth {
        Depth::Full => FULL_PATIENCE,
        // The thread is stuck, and each allocation would wait for it in turn.
        Depth::Young if queue.answered < queue.overdue => return false,
        Depth::Young => YOUNG_PATIENCE,
    };
    if ANSWERED.wait_while_for(&mut queue, |queue| queue.answered < number, patience).timed_out() {
        queue.overdue = queue.overdue.max(number);
    }
    queue.made >= number
}

pub(super) fn is_stopped() -> bool {
    QUEUE.lock().stopped
}

/// Takes no more requests, and gives those that were taken time to end.
pub(super) fn stop() {
    let mut queue = QUEUE.lock();
    queue.stopped = true;
    ANSWERED.wait_while_for(&mut queue, |queue| queue.answered < queue.asked, FULL_PATIENCE);
}

fn serve() {
    // Only finalizers that call CUDA need the context, and they report their own errors.
    _ = process::opened().and_then(|process| Some(process.cuda.as_ref()?.bind_to_thread()));
    let mut queue = QUEUE.lock();
    loop {
        let Some(job) = queue.waiting.take() else {
            ASKED.wait(&mut queue);
            continue;
        };
        let number = queue.asked;
        if !queue.stopped && MutexGuard::unlocked(&mut queue, || collect_here(job)) {
            queue.made = number;
        }
        queue.answered = number;
        ANSWERED.notify_all();
    }
}

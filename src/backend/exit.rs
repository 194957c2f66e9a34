//! Keeps a background thread out of the driver while the process exits.
//!
//! A program may exit without dropping its runtime. The driver then takes itself apart in an exit
//! handler, which a call in progress might not survive. The handler here is registered after the
//! driver's, so it runs first: it waits for the call in progress, and bars any more.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use super::Process;
use crate::tuning::LONGEST_NAP;

/// Set in the count of calls once the process is exiting.
const EXITING: usize = 1 << (usize::BITS - 1);

static CALLS: AtomicUsize = AtomicUsize::new(0);
static PROCESS: OnceLock<Process> = OnceLock::new();

/// Exit waits for as long as one of these lives.
pub(crate) struct ExitDelay(());

impl ExitDelay {
    /// `None` if the process has begun to exit.
    pub(crate) fn new() -> Option<Self> {
        let count = |calls| (calls & EXITING == 0).then_some(calls + 1);
        CALLS.fetch_update(SeqCst, SeqCst, count).ok().map(|_| Self(()))
    }

    /// Called once the driver is in use, and before a background thread starts.
    pub(crate) fn install() {
        extern "C" fn at_exit() {
            // A forked child has the count, but not the threads that it counts.
            if PROCESS.get().is_some_and(|process| process.is_current()) {
                while CALLS.fetch_or(EXITING, SeqCst) & !EXITING > 0 {
                    thread::sleep(LONGEST_NAP);
                }
            }
        }
        if PROCESS.set(Process::current()).is_ok() {
            // SAFETY: the handler uses only statics that have no destructor.
            unsafe { libc::atexit(at_exit) };
        }
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}

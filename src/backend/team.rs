//! Copies and first touches of host memory, shared among threads.
//!
//! One core copies at a tenth of the link's speed, and faults pages in more slowly still. So a large
//! transfer gets a *team* of scoped threads for as long as it lasts. The caller posts one task at a
//! time, and every member, the caller included, takes small parts of it until none is left. Nothing
//! depends on a helper starting soon, or at all.
//!
//! Helpers make no driver call and run no user code, so a device sees the same calls in the same
//! order however many there are. Between tasks they poll briefly and then sleep.

use std::num::NonZero;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Instant;

use super::{Address, os};
use crate::sync::{Mutex, Rank};
use crate::tuning::{BYTES_PER_THREAD, COPY_PART, HELPER_POLLING, LARGEST_TEAM};

/// The helpers of all teams, so that threads that copy at once do not crowd the cores.
static HELPERS: AtomicUsize = AtomicUsize::new(0);

const DISMISSED: usize = usize::MAX;

/// The calling thread, and its helpers if it has any.
pub(crate) struct Team<'scope, 'env>(Option<Helpers<'scope, 'env>>);

impl Team<'_, '_> {
    /// Runs `work` with a team of a size that suits `bytes` in all.
    #[inline]
    pub(crate) fn with<R>(bytes: usize, work: impl FnOnce(&mut Team) -> R) -> R {
        let wanted = (bytes / BYTES_PER_THREAD).min(LARGEST_TEAM).saturating_sub(1);
        let Some(cores) = Cores::claim(wanted) else { return work(&mut Team(None)) };
        Self::with_helpers(cores.0, work)
    }

    fn with_helpers<R>(unstarted: usize, work: impl FnOnce(&mut Team) -> R) -> R {
        let task = Mutex::with_default(Rank::TeamTask);
        let board = &Board { task, posted: 0.into(), unfinished: 0.into() };
        thread::scope(|scope| {
            work(&mut Team(Some(Helpers { scope, board, unstarted, threads: Vec::new() })))
        })
    }

    /// As `copy_from_slice`.
    #[inline]
    pub(crate) fn copy(&mut self, to: &mut [u8], from: &[u8]) {
        match &mut self.0 {
            Some(helpers) if to.len() == from.len() => helpers.run(to, Some(from)),
            _ => to.copy_from_slice(from),
        }
    }
}

/// Copies one slice, with a team of its own.
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    Team::with(to.len(), |team| team.copy(to, from));
}

/// Puts pages behind memory that is all zeroes, and huge ones where the system allows.
pub(crate) fn fault_in(zeroes: &mut [u8]) {
    os::prefer_huge_pages(zeroes);
    Team::with(zeroes.len(), |team| match &mut team.0 {
        Some(helpers) => helpers.run(zeroes, None),
        // SAFETY: the task is the slice.
        None => unsafe { Task::new(zeroes, None).perform() },
    });
}

/// A share of [`HELPERS`].
struct Cores(usize);

impl Cores {
    #[inline]
    fn claim(wanted: usize) -> Option<Self> {
        if wanted == 0 {
            return None;
        }
        // This is asked each time, since each thread may have an affinity of its own.
        let others = thread::available_parallelism().map_or(1, NonZero::get) - 1;
        let granted = |busy| wanted.min(others.saturating_sub(busy));
        let add = |busy| (granted(busy) > 0).then(|| busy + granted(busy));
        HELPERS.fetch_update(Relaxed, Relaxed, add).ok().map(|busy| Self(granted(busy)))
    }
}

impl Drop for Cores {
    fn drop(&mut self) {
        HELPERS.fetch_sub(self.0, Relaxed);
    }
}

/// A copy, or with no source, a write of zero to each page.
#[derive(Default)]
struct Task {
    to: Address,
    from: Option<Address>,
    len: usize,
}

impl Task {
    fn new(to: &mut [u8], from: Option<&[u8]>) -> Self {
        let from = from.map(|from| from.as_ptr().expose_provenance());
        Self { to: to.as_mut_ptr().expose_provenance(), from, len: to.len() }
    }

    fn take_part(&mut self) -> Option<Self> {
        // Two threads that fault on one huge page would each clear a page for it.
        let unit = if self.from.is_some() { COPY_PART } else { os::HUGE_PAGE };
        let part = Self { len: self.len.min(unit - self.to % unit), ..*self };
        self.to += part.len;
        self.from = self.from.map(|from| from + part.len);
        self.len -= part.len;
        (part.len > 0).then_some(part)
    }

    /// # Safety
    ///
    /// The slices that it was made from are still borrowed, and as long as each other.
    unsafe fn perform(&self) {
        let to = os::pointer(self.to);
        // SAFETY: the parts of a task lie in its slices, and do not overlap.
        unsafe {
            match self.from {
                Some(from) => ptr::copy_nonoverlapping(os::pointer(from), to, self.len),
                None => (0..self.len)
                    .step_by(os::page_size())
                    .for_each(|offset| to.add(offset).write_volatile(0)),
            }
        }
    }
}

/// What the members of a team share.
struct Board {
    /// What nobody has taken yet.
    task: Mutex<Task>,
    /// How many tasks there have been, or [`DISMISSED`].
    posted: AtomicUsize,
    /// The bytes of the task that are not done, whether or not they are taken.
    unfinished: AtomicUsize,
}

impl Board {
    fn work(&self) {
        let take_part = || self.task.lock_silently().take_part();
        while let Some(part) = take_part() {
            // SAFETY: `Helpers::run` keeps the slices borrowed until this part is counted.
            unsafe { part.perform() };
            self.unfinished.fetch_sub(part.len, Release);
        }
    }

    fn help(&self) {
        let (mut seen, mut idle_since) = (0, Instant::now());
        loop {
            match self.posted.load(Acquire) {
                DISMISSED => return,
                posted if posted != seen => {
                    self.work();
                    (seen, idle_since) = (posted, Instant::now());
                }
                _ if idle_since.elapsed() < HELPER_POLLING => thread::yield_now(),
                _ => thread::park(),
            }
        }
    }
}

struct Helpers<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    board: &'env Board,
    /// They start once there is a task, so that the first works while the next is being started.
    unstarted: usize,
    threads: Vec<ScopedJoinHandle<'scope, ()>>,
}

impl Helpers<'_, '_> {
    /// The slices are as long as each other.
    fn run(&mut self, to: &mut [u8], from: Option<&[u8]>) {
        let board = self.board;
        board.unfinished.store(to.len(), Relaxed);
        *board.task.lock_silently() = Task::new(to, from);
        let _finish = Finish(board);
        board.posted.fetch_add(1, Release);
        self.threads.iter().for_each(|helper| helper.thread().unpark());
        for _ in 0..std::mem::take(&mut self.unstarted) {
            let helper = thread::Builder::new().name("gpugc-copy".into());
            let Ok(helper) = helper.spawn_scoped(self.scope, || board.help()) else { break };
            self.threads.push(helper);
        }
    }
}

/// Completes a task, even during a panic, since helpers must not outlive the borrow of its slices.
struct Finish<'a>(&'a Board);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.work();
        while self.0.unfinished.load(Acquire) > 0 {
            thread::yield_now();
        }
    }
}

impl Drop for Helpers<'_, '_> {
    fn drop(&mut self) {
        self.board.posted.store(DISMISSED, Release);
        self.threads.iter().for_each(|helper| helper.thread().unpark());
        // The scope alone would wait for their closures, but not for the threads to end.
        self.threads.drain(..).for_each(|helper| _ = helper.join());
    }
}

#[cfg(all(test, not(gpugc_loom)))]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_helpers_copies_exactly_the_slices() {
        let from: Vec<u8> = (0..9 * COPY_PART).map(|at| (at % 251) as u8 + 1).collect();
        for helpers in [0, 1, 5] {
            Team::with_helpers(helpers, |team| {
                for len in [0, 1, COPY_PART - 1, COPY_PART, 8 * COPY_PART + 77] {
                    let mut to = vec![0; len + 8];
                    team.copy(&mut to[3..3 + len], &from[5..5 + len]);
                    assert!(to == [&[0; 3], &from[5..5 + len], &[0; 5]].concat());
                    // The helpers are asleep when the next task comes.
                    thread::sleep(2 * HELPER_POLLING);
                }
            });
        }
    }

    #[test]
    #[should_panic(expected = "in the caller")]
    fn a_panic_dismisses_the_helpers() {
        Team::with_helpers(2, |team| {
            team.copy(&mut [0], &[1]);
            panic!("in the caller");
        });
    }
}

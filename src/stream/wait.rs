//! Tries a call for guards again once the guards that conflict with it have ended.

use std::sync::Arc;
use std::time::Duration;

use super::Stream;
use super::borrow::{BorrowRequest, Purpose};
use crate::error::{Error, Result};
use crate::memory::{Access, Blocked, DeviceState, Residency, WaitLimits, Wanted};
use crate::tuning::MOST_VANISHED_CONFLICTS;

impl Stream {
    /// The same stream, whose calls wait at most `patience` for other threads.
    ///
    /// A guard on it waits for a conflicting guard of another thread, where it would otherwise give
    /// [`Error::Conflict`] at once. It still does if the time runs out, if the other guard is this
    /// thread's, or if waiting would close a cycle of threads that wait for this runtime's guards. Any
    /// other cycle ends when the time runs out. A call that is short of memory gives
    /// [`Error::OutOfMemory`] after this time, in place of the [runtime's](crate::Builder::patience).
    ///
    /// A thread runs the collections that others ask of it while it waits.
    ///
    /// While threads compete for memory, a patience of two seconds or more also takes its turn among
    /// them, which does not count against it.
    ///
    /// With [`Duration::ZERO`], a call only tries. An array that another thread is already loading whole
    /// is then a conflict too. The call may itself still collect, move, evict and load.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let rt = gpugc::Runtime::builder().backend(gpugc::Backend::Host).build()?;
    /// let total = rt.array(vec![0])?;
    /// let add_one = || {
    ///     let stream = rt.stream()?.with_patience(Duration::from_secs(10));
    ///     total.write(&stream)?.host().map(|total| total[0] += 1)
    /// };
    /// std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(add_one))));
    /// assert_eq!(total.to_vec(&rt.stream()?)?, [4]);
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    #[must_use]
    pub fn with_patience(&self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self.clone() }
    }

    /// Runs `open`, which opens these borrows or none, until it meets no conflict or must give up.
    /// The arrays are of one runtime.
    #[inline]
    pub(crate) fn with_waiting<R>(
        &self,
        wants: &[BorrowRequest],
        mut open: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        // A step looks for its inputs again instead.
        let Some(first) = wants.first().filter(|it| it.purpose != Purpose::Recompute) else {
            return open();
        };
        let memory = &*first.header.memory;
        if self.patience == Some(Duration::ZERO) {
            refuse_arrays_in_transit(wants)?;
        }
        let queues = memory.has_waiters() && !self.limits(first, memory).for_guards.is_zero();
        if !queues {
            match open() {
                Err(Error::Conflict) => {}
                opened => return opened,
            }
        }
        self.wait_and_open(wants, memory, &mut open)
    }

    fn limits(&self, want: &BorrowRequest, memory: &DeviceState) -> WaitLimits {
        let is_copy = want.purpose == Purpose::Copy;
        let by_default = if is_copy { memory.waiters.patience } else { Duration::ZERO };
        WaitLimits {
            for_guards: self.patience.unwrap_or(by_default),
            for_internal_guards: self.patience.unwrap_or(Duration::MAX),
        }
    }

    #[cold]
    fn wait_and_open<R>(
        &self,
        wants: &[BorrowRequest],
        memory: &DeviceState,
        open: &mut dyn FnMut() -> Result<R>,
    ) -> Result<R> {
        memory.driver().check()?;
        if conflict_with_each_other(wants) {
            return open();
        }
        let is_capturing = self.state(self.memory())?.is_capturing()?;
        let wanted = wants.iter().map(|want| Wanted {
            header: Arc::clone(want.header),
            range: want.range.clone(),
            writes: want.access != Access::Read,
            is_pin: want.is_pin(),
            needs_whole: is_capturing || want.is_pin(),
        });
        let mut blocked = Blocked::new(memory, wanted.collect(), self.limits(&wants[0], memory));
        let mut vanished = 0;
        while let Some(slept) = blocked.wait().filter(|_| vanished < MOST_VANISHED_CONFLICTS) {
            vanished = if slept { 0 } else { vanished + 1 };
            match open() {
                Err(Error::Conflict) => {}
                opened => return opened,
            }
        }
        // This names the conflict, or finds that it has just ended.
        open()
    }
}

#[cold]
fn refuse_arrays_in_transit(wants: &[BorrowRequest]) -> Result<()> {
    wants.iter().filter(|want| !want.range.is_empty()).try_for_each(|want| {
        let state = want.header.lock();
        match state.residency {
            Residency::InTransit => Err(Error::conflict(want.header.describe(&state))),
            _ => Ok(()),
        }
    })
}

fn conflict_with_each_other(wants: &[BorrowRequest]) -> bool {
    let mut wants: Vec<_> = wants.iter().filter(|want| !want.range.is_empty()).collect();
    wants.sort_unstable_by_key(|want| (want.header.index, want.range.start));
    wants.chunk_by(|a, b| a.header.index == b.header.index).any(|of_one_array| {
        let (mut used_to, mut written_to) = (0, 0);
        of_one_array.iter().any(|BorrowRequest { range, access, .. }| {
            let writes = *access != Access::Read;
            let conflicts = range.start < if writes { used_to } else { written_to };
            used_to = used_to.max(range.end);
            written_to = written_to.max(if writes { range.end } else { 0 });
            conflicts
        })
    })
}

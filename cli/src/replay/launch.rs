//! One launch of a log of uses: its guards, its kernel, and with `--verify` its checks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use gpugc::{Array, ReadGuard, Reading, Runtime, Stream, WriteGuard, Writing};

use super::kernel::Kernel;
use super::verify::{Seed, Verifier};
use crate::log::Access;

/// About what the host takes to queue a launch, which the log does not record.
const HOST_TIME: Duration = Duration::from_micros(5);

/// What all of a replay's launches share. A recipe may outlive its step, so it owns this.
pub(super) struct Launcher {
    pub(super) kernel: Kernel,
    pub(super) verifier: Option<Arc<Verifier>>,
    /// The recorded time of the launches that have been run again.
    pub(super) recomputed_nanoseconds: AtomicU64,
}

/// The arrays that are only read, and then the others.
pub(super) type Wanted<'a> = (Vec<Reading<'a, u8>>, Vec<Writing<'a, u8>>);

pub(super) type Guards<'a> = (Vec<ReadGuard<'a, u8>>, Vec<WriteGuard<'a, u8>>);

pub(super) struct Launch {
    line: u64,
    nanoseconds: u64,
    /// Under `--verify`, the pattern that each array that is only read must have. One that nothing
    /// has written may hold anything.
    reads: Vec<Option<Seed>>,
    /// The same for the others, each with the pattern that it gets.
    writes: Vec<(Option<Seed>, Seed)>,
}

impl Launch {
    pub(super) fn new(line: u64, nanoseconds: u64) -> Self {
        Self { line, nanoseconds, reads: Vec::new(), writes: Vec::new() }
    }

    /// Adds the next use's patterns: the one that the array has, and the one that a write gives it.
    pub(super) fn verify(&mut self, access: Access, old: Option<Seed>, new: Seed) {
        match access {
            Access::Read => self.reads.push(old),
            Access::Write => self.writes.push((old, new)),
            Access::Overwrite => self.writes.push((None, new)),
        }
    }

    /// They are taken in one call, which the runtime counts as one step of the program.
    pub(super) fn wanted<'a>(uses: impl Iterator<Item = (&'a Array<u8>, Access)>) -> Wanted<'a> {
        let (mut reading, mut writing) = Wanted::default();
        for (array, access) in uses {
            match access {
                Access::Read => reading.push(array.reading()),
                Access::Write => writing.push(array.writing()),
                Access::Overwrite => writing.push(array.overwriting()),
            }
        }
        (reading, writing)
    }

    pub(super) fn run(&self, mut guards: Guards, by: &Launcher, on: &Stream) -> gpugc::Result<()> {
        if let Some(verifier) = &by.verifier {
            let updated = guards.1.iter().zip(&self.writes).map(|(it, (old, _))| (&**it, old));
            for (guard, seed) in guards.0.iter().zip(&self.reads).chain(updated) {
                seed.iter().try_for_each(|&seed| verifier.check(guard, seed, self.line, on))?;
            }
        }
        by.kernel.run(&mut guards, self.nanoseconds, on)?;
        if let Some(verifier) = &by.verifier {
            for (guard, &(_, seed)) in guards.1.iter_mut().zip(&self.writes) {
                verifier.fill(guard, seed, on)?;
            }
        }
        Ok(())
    }

    /// Runs it as the recipe of what it writes. One closure stands for every kernel of the log, so
    /// the runtime is told the recorded time.
    pub(super) fn run_as_recipe(
        self,
        wanted: Wanted,
        by: &Arc<Launcher>,
        rt: &Runtime,
        on: &Stream,
    ) -> gpugc::Result<()> {
        let (by, has_run) = (Arc::clone(by), AtomicBool::new(false));
        let cost = Duration::from_nanos(self.nanoseconds) + HOST_TIME;
        rt.compute_with_cost(wanted, (), cost, on, move |guards, (), on| {
            // An atomic swap would cost more, and the first run ends before any other begins.
            if has_run.load(Relaxed) {
                by.recomputed_nanoseconds.fetch_add(self.nanoseconds, Relaxed);
            }
            has_run.store(true, Relaxed);
            self.run(guards, &by, on)
        })
    }
}

//! `--verify`: fills each array with a [`pattern`], and later counts the bytes that differ.
//!
//! Both are queued on the array's stream, and the count is read once, at the end. Waiting for each
//! array would be slow, and would hide the very mistakes in ordering that this is meant to find.

mod cuda;
mod pattern;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpugc::{Backend, ReadGuard, Runtime, Stream, WriteGuard};

use self::cuda::Kernels;
pub(super) use self::pattern::Seed;
use crate::failure::Failure;

pub(super) struct Damage {
    /// The wrong bytes in all arrays.
    pub(super) bytes: u64,
    /// The earliest line that was given to a check that found any.
    pub(super) first_line: u64,
}

/// The two fields of [`Damage`], before there is any.
const CLEAN: [u64; 2] = [0, u64::MAX];

pub(super) struct Tally([AtomicU64; 2]);

impl Tally {
    fn new() -> Self {
        Self(CLEAN.map(AtomicU64::new))
    }

    fn check(&self, bytes: &[u8], seed: Seed, line: u64) {
        let wrong = pattern::count_wrong(bytes, seed);
        if wrong > 0 {
            self.0[0].fetch_add(wrong, Relaxed);
            self.0[1].fetch_min(line, Relaxed);
        }
    }

    fn read(&self) -> [u64; 2] {
        self.0.each_ref().map(|field| field.load(Relaxed))
    }
}

/// It works through the caller's guards, and takes none of its own.
pub(super) enum Verifier {
    Host(Tally),
    /// A simulated kernel can hold only what is `Copy`, so the tally is leaked.
    Sim(&'static Tally),
    Cuda(Kernels),
}

impl Verifier {
    pub(super) fn new(rt: &Runtime) -> Result<Self, Failure> {
        Ok(match rt.backend() {
            Backend::Host => Self::Host(Tally::new()),
            Backend::Sim => Self::Sim(Box::leak(Box::new(Tally::new()))),
            _ => Self::Cuda(Kernels::load(rt.cuda()?)?),
        })
    }

    pub(super) fn fill(
        &self,
        guard: &mut WriteGuard<u8>,
        seed: Seed,
        stream: &Stream,
    ) -> gpugc::Result<()> {
        match self {
            _ if guard.is_empty() => Ok(()),
            Self::Host(_) => guard.host().map(|bytes| pattern::fill(bytes, seed)),
            Self::Sim(_) => {
                stream.simulate().output(guard).run(move |_, to| pattern::fill(to[0], seed))
            }
            Self::Cuda(kernels) => kernels.fill(guard, seed.0, stream),
        }
    }

    /// Any damage is blamed on `line`.
    pub(super) fn check(
        &self,
        guard: &ReadGuard<u8>,
        seed: Seed,
        line: u64,
        stream: &Stream,
    ) -> gpugc::Result<()> {
        match self {
            _ if guard.is_empty() => Ok(()),
            Self::Host(tally) => guard.host().map(|bytes| tally.check(bytes, seed, line)),
            &Self::Sim(tally) => {
                stream.simulate().input(guard).run(move |from, _| tally.check(from[0], seed, line))
            }
            Self::Cuda(kernels) => kernels.check(guard, seed.0, line, stream),
        }
    }

    /// What the checks found. Their streams must have finished.
    pub(super) fn damage(&self) -> Result<Option<Damage>, Failure> {
        let [bytes, first_line] = match self {
            Self::Host(tally) => tally.read(),
            Self::Sim(tally) => tally.read(),
            Self::Cuda(kernels) => kernels.read_tally()?,
        };
        Ok((bytes > 0).then_some(Damage { bytes, first_line }))
    }
}

//! `--verify`: fills each array with a [`pattern`], and later counts the bytes that differ.
//!
//! Both are queued on the array's stream, and the count is read once, at the end. Waiting for each
//! array would be slow, and would hide the very mistakes in ordering that this is meant to find.

mod cuda;
mod pattern;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpugc::{Array, Backend, Runtime, Stream};

use self::cuda::Kernels;
use crate::failure::Failure;

pub(super) struct Damage {
    /// The wrong bytes in all arrays.
    pub(super) bytes: u64,
    /// The earliest line that allocated an array with any.
    pub(super) first_line: u64,
}

/// The two fields of [`Damage`], before there is any.
const CLEAN: [u64; 2] = [0, u64::MAX];

pub(super) struct Tally([AtomicU64; 2]);

impl Tally {
    fn new() -> Self {
        Self(CLEAN.map(AtomicU64::new))
    }

    fn check(&self, bytes: &[u8], line: u64) {
        let wrong = pattern::count_wrong(bytes, pattern::seed(line));
        if wrong > 0 {
            self.0[0].fetch_add(wrong, Relaxed);
            self.0[1].fetch_min(line, Relaxed);
        }
    }

    fn read(&self) -> [u64; 2] {
        self.0.each_ref().map(|field| field.load(Relaxed))
    }
}

/// An array is known by the line that allocated it.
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

    pub(super) fn fill(&self, array: &Array<u8>, line: u64, stream: &Stream) -> gpugc::Result<()> {
        let (mut guard, seed) = (array.overwrite(stream)?, pattern::seed(line));
        match self {
            _ if guard.is_empty() => Ok(()),
            Self::Host(_) => guard.host().map(|bytes| pattern::fill(bytes, seed)),
            Self::Sim(_) => {
                stream.simulate().output(&mut guard).run(move |_, to| pattern::fill(to[0], seed))
            }
            Self::Cuda(kernels) => kernels.fill(&mut guard, seed, stream),
        }
    }

    pub(super) fn check(&self, array: &Array<u8>, line: u64, stream: &Stream) -> gpugc::Result<()> {
        let guard = array.read(stream)?;
        match self {
            _ if guard.is_empty() => Ok(()),
            Self::Host(tally) => guard.host().map(|bytes| tally.check(bytes, line)),
            &Self::Sim(tally) => {
                stream.simulate().input(&guard).run(move |from, _| tally.check(from[0], line))
            }
            Self::Cuda(kernels) => kernels.check(&guard, pattern::seed(line), line, stream),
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

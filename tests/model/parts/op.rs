//! The settings and the operations of a case.

use gpugc::sim::Call;
use proptest::bool::weighted;
use proptest::prelude::{Strategy, any};
use proptest::{option, sample};

use crate::op::{Mode, Part};

/// Sizes are in pages.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) seed: u64,
    pub(super) budget: usize,
    /// The spill limit, and the disk's behind it.
    pub(super) limits: Option<(usize, Option<usize>)>,
    pub(super) lru: bool,
    pub(super) slabs: bool,
    /// Whether the runtimes are on two simulated devices, or on one.
    pub(super) two_devices: bool,
    pub(super) faults: bool,
}

/// More than a case can fill.
pub(super) const ENDLESS_DISK: usize = 1 << 16;

impl Settings {
    pub(super) fn strategy() -> impl Strategy<Value = Self> {
        let disk = sample::select(&[None, Some(12), Some(ENDLESS_DISK), Some(ENDLESS_DISK)]);
        let flags = (weighted(0.2), weighted(0.1), weighted(0.5), weighted(0.4));
        (any::<u64>(), 4..14usize, option::of((0..16usize, disk)), flags).prop_map(
            |(seed, budget, limits, (lru, slabs, two_devices, faults))| Self {
                seed,
                budget,
                limits,
                lru,
                slabs,
                two_devices,
                faults,
            },
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Zeros,
    Blank,
    Shared,
    File,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    New(Source),
    Drop,
    View,
    Free,
    Resize,
    Kernel(Mode),
    Open(Mode),
    UseGuard,
    Close,
    Mix,
    Stencil,
    Pinned,
    Captured,
    Compute,
    Check,
    CopyFrom,
    Zero,
    Copy,
    Upload,
    Download,
    RectangleFrom,
    RectangleTo,
    RectangleBetween,
    Evict,
    Prefetch,
    Reclaim,
    SetBudget,
    Fail(Call),
    Refuse,
}

/// Each kind takes what it needs of the parts and the numbers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Op {
    pub(super) kind: Kind,
    pub(super) parts: [Part; 2],
    pub(super) numbers: [u8; 4],
    /// Chooses among the runtime's streams.
    pub(super) on: u8,
}

const WEIGHTS: &[(usize, Kind)] = &[
    (5, Kind::New(Source::Zeros)),
    (2, Kind::New(Source::Blank)),
    (3, Kind::New(Source::Shared)),
    (3, Kind::New(Source::File)),
    (3, Kind::Drop),
    (2, Kind::View),
    (1, Kind::Free),
    (6, Kind::Resize),
    (12, Kind::Kernel(Mode::Write)),
    (8, Kind::Kernel(Mode::Read)),
    (8, Kind::Kernel(Mode::Overwrite)),
    (2, Kind::Open(Mode::Write)),
    (2, Kind::Open(Mode::Read)),
    (1, Kind::Open(Mode::Overwrite)),
    (5, Kind::UseGuard),
    (14, Kind::Close),
    (10, Kind::Mix),
    (6, Kind::Stencil),
    (3, Kind::Pinned),
    (2, Kind::Captured),
    (5, Kind::Compute),
    (8, Kind::Check),
    (6, Kind::CopyFrom),
    (3, Kind::Zero),
    (10, Kind::Copy),
    (3, Kind::Upload),
    (3, Kind::Download),
    (3, Kind::RectangleFrom),
    (3, Kind::RectangleTo),
    (4, Kind::RectangleBetween),
    (6, Kind::Evict),
    (2, Kind::Prefetch),
    (2, Kind::Reclaim),
    (1, Kind::SetBudget),
    (3, Kind::Fail(Call::Any)),
    (2, Kind::Fail(Call::Copy)),
    (1, Kind::Refuse),
];

impl Op {
    pub(super) fn strategy() -> impl Strategy<Value = Self> {
        let kinds = WEIGHTS.iter().flat_map(|&(weight, kind)| std::iter::repeat_n(kind, weight));
        (sample::select(kinds.collect::<Vec<_>>()), any::<u128>()).prop_map(|(kind, bits)| {
            let bytes = bits.to_le_bytes();
            let part = |of: &[u8]| {
                // Most parts are short, so that they fit where their array does not.
                let end = of[2].saturating_add(of[3] >> (of[1] % 5));
                Part(of[0], (of[1] >= 48).then_some((of[2], end)))
            };
            let (parts, numbers) = ([&bytes[..4], &bytes[4..8]].map(part), bytes[8..12].try_into());
            Self { kind, parts, numbers: numbers.unwrap(), on: bytes[12] }
        })
    }
}

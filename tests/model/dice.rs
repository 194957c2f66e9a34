//! How often each operation comes up.
//!
//! An operation is decoded from plain integers, which proptest generates many times faster than a
//! union of fifty strategies.

use gpugc::sim::Call;
use proptest::prelude::{Strategy, any};

use crate::contents::CELLS_PER_PAGE;
use crate::op::{Collector, Mode, Op, Order, Part, Recipe, Source};
use crate::resources::LIMITS;
use crate::settings::{BUDGETS, DEVICE_PAGES};
use crate::support::Adopted;

type Decode = fn(&mut Dice) -> Op;

const WEIGHTS: &[(u32, Decode)] = &[
    (60, |d| Op::New { source: d.source(), cells: d.cells(), on: d.byte() }),
    (22, |d| Op::Drop(d.byte())),
    (3, |d| Op::DropElsewhere(d.byte())),
    (6, |d| Op::View(d.part())),
    (2, |d| Op::Cast(d.part())),
    (3, |d| Op::Downgrade(d.byte())),
    (4, |d| Op::Upgrade { weak: d.byte(), keep: d.flip() }),
    (3, |d| Op::IsUnique(d.byte())),
    (4, |d| Op::Free { array: d.byte(), discard: d.below(4) == 3 }),
    (50, |d| Op::Kernel { part: d.part(), mode: d.mode(), on: d.byte() }),
    (24, |d| Op::Mix { to: d.part(), from: d.part(), on: d.byte() }),
    (8, |d| Op::Together { overwrite: d.part(), read: d.part(), write: d.part(), on: d.byte() }),
    (14, |d| Op::Open { part: d.part(), mode: d.mode(), on: d.byte() }),
    (14, |d| Op::UseGuard { guard: d.byte(), with: d.part() }),
    (2, |d| Op::CheckGuard(d.byte())),
    (18, |d| Op::Close(d.byte())),
    (90, |d| Op::Compute { recipe: d.recipe(), evict: d.flip(), on: d.byte() }),
    (12, |d| Op::Check { part: d.part(), on: d.byte() }),
    (8, |d| Op::CopyFrom { part: d.part(), on: d.byte() }),
    (3, |d| Op::Zero { part: d.part(), on: d.byte() }),
    (10, |d| Op::Copy { to: d.part(), from: d.part(), on: d.byte() }),
    (10, |d| Op::Stage { part: d.part(), up: d.flip(), buffer: d.maybe(), on: d.byte() }),
    (3, |d| Op::CheckBuffer(d.byte())),
    (2, |d| Op::DropBuffer(d.byte())),
    (10, |d| Op::Tie { array: d.byte(), rooted: d.flip() }),
    (4, |d| Op::Link { from: d.byte(), to: d.maybe() }),
    (2, |d| Op::Follow(d.byte())),
    (5, |d| Op::Unroot(d.byte())),
    (2, |d| Op::Age { slice: d.byte() % 2 == 0 }),
    (6, |d| Op::GiveArray(d.byte(), d.collector())),
    (3, |d| Op::GiveResource(d.byte(), d.collector())),
    (4, |_| Op::Poll),
    (1, |d| Op::Detach(d.collector())),
    (14, |d| Op::NewResource(d.order())),
    (14, |d| Op::UseResource {
        resource: d.byte(),
        with: d.part(),
        on: d.byte(),
        rival: d.seldom(),
    }),
    (2, |d| Op::DestroyResource(d.byte())),
    (7, |d| Op::DropResource(d.byte())),
    (2, |d| Op::Retry { short_by: (d.below(4) > 0).then(|| d.below(6)) }),
    (7, |d| Op::Pin { part: d.part(), writes: d.below(3) > 0, on: d.byte() }),
    (4, |d| Op::AddStream { pin: d.byte(), on: d.byte() }),
    (3, |d| Op::Immovable { cells: d.cells(), keep: d.flip(), on: d.byte() }),
    (2, |d| Op::RecordStream { pin: d.byte(), on: d.byte() }),
    (12, |d| Op::RawKernel { pin: d.byte(), on: d.byte() }),
    (8, |d| Op::Unpin(d.byte())),
    (5, |d| Op::Capture { operations: d.below(12), on: d.byte() }),
    (10, |d| Op::Launch { graph: d.byte(), on: d.byte() }),
    (5, |d| Op::DropGraph(d.byte())),
    (2, |d| Op::Sweep {
        passes: 1 + d.below(5),
        writes: d.byte(),
        announce: d.flip(),
        on: d.byte(),
    }),
    (8, |d| Op::Announce { array: d.byte(), first: d.step(), stride: d.step(), count: d.below(6) }),
    (6, |d| Op::Evict(d.byte())),
    (6, |d| Op::Prefetch { array: d.byte(), on: d.byte() }),
    (2, |_| Op::Purge),
    (2, |_| Op::PerformGc),
    (1, |_| Op::ReleaseAll),
    (2, |d| Op::SetBudget { pages: 1 + d.below(BUDGETS.end) }),
    (7, |d| Op::NewStream(d.among(&STREAMS))),
    (4, |d| Op::DropStream(d.byte())),
    (1, |d| Op::Synchronize(d.byte())),
    (4, |d| Op::Fail { call: d.among(Call::ALL), nth: 1 + d.below(4) as u64 }),
    (3, |d| Op::Fail { call: Call::Any, nth: 1 + d.below(64) as u64 }),
    (2, |d| Op::Refuse { call: d.among(&REFUSABLE), nth: 1 + d.below(4) as u64 }),
    (2, |d| Op::ForeignMemory { pages: d.below(DEVICE_PAGES) }),
    (2, |d| Op::Neighbour { pages: d.below(DEVICE_PAGES) }),
    (8, |d| Op::Temporaries { cells: d.cells(), to: d.part(), on: d.byte() }),
    (1, |d| Op::Pause(d.flip())),
];

const STREAMS: [Option<Adopted>; 7] = [
    None,
    None,
    None,
    Some(Adopted::New),
    Some(Adopted::Raw),
    Some(Adopted::Legacy),
    Some(Adopted::PerThread),
];
const REFUSABLE: [Call; 5] =
    [Call::Any, Call::Reserve, Call::Map, Call::Allocate, Call::AllocatePinned];

impl Op {
    pub(crate) fn strategy() -> impl Strategy<Value = Self> {
        let total: u32 = WEIGHTS.iter().map(|(weight, _)| weight).sum();
        (0..total, any::<u128>()).prop_map(|(mut choice, bits)| {
            for (weight, decode) in WEIGHTS {
                match choice.checked_sub(*weight) {
                    Some(rest) => choice = rest,
                    None => return decode(&mut Dice(bits)),
                }
            }
            unreachable!("the choice is below the sum of the weights")
        })
    }
}

/// Deals out the digits of a number. Zero gives the simplest of every choice.
struct Dice(u128);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        let digit = self.0 % bound as u128;
        self.0 /= bound as u128;
        digit as usize
    }

    fn among<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn byte(&mut self) -> u8 {
        self.below(256) as u8
    }

    fn flip(&mut self) -> bool {
        self.below(2) == 1
    }

    fn maybe(&mut self) -> Option<u8> {
        self.flip().then(|| self.byte())
    }

    fn seldom(&mut self) -> Option<u8> {
        (self.below(8) == 7).then(|| self.byte())
    }

    fn step(&mut self) -> u64 {
        self.among(&[0, 0, 0, 1 << 8, 1 << 40, u64::MAX - 63]) + self.below(64) as u64
    }

    fn collector(&mut self) -> Collector {
        self.among(&[Collector::Hook, Collector::Shared, Collector::Polled])
    }

    fn order(&mut self) -> Order {
        let (kind, key) = (self.below(LIMITS.len()), self.maybe().map(|key| key % 4));
        Order { kind, key, cells: self.cells(), fails: self.below(16) == 15 }
    }

    fn recipe(&mut self) -> Recipe {
        match self.below(4) {
            0 => Recipe::Generate { cells: self.cells() },
            1 => Recipe::Combine { first: self.part(), second: self.part() },
            2 => Recipe::Chain { from: self.part(), links: self.below(3) },
            _ => Recipe::Update { to: self.part(), from: self.part() },
        }
    }

    fn part(&mut self) -> Part {
        Part(self.byte(), (self.below(3) == 2).then(|| (self.byte(), self.byte())))
    }

    fn mode(&mut self) -> Mode {
        self.among(&[Mode::Write, Mode::Read, Mode::Overwrite, Mode::Write])
    }

    fn source(&mut self) -> Source {
        self.among(&[Source::Filled, Source::Blank, Source::Zeros, Source::Host, Source::Filled])
    }

    /// Whole pages recur, which gives nursery hits and exact fits. The rest fragment the space.
    fn cells(&mut self) -> usize {
        match self.below(16) {
            0..4 => (1 + self.below(3)) * CELLS_PER_PAGE,
            4..8 => self.below(CELLS_PER_PAGE / 2),
            8..13 => self.below(3 * CELLS_PER_PAGE),
            13..15 => self.below(7 * CELLS_PER_PAGE),
            _ => self.below(20 * CELLS_PER_PAGE),
        }
    }
}

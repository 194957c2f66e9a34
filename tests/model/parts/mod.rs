//! A model for arrays that are used in parts, on two runtimes.
//!
//! The main model follows whole blocks, and so turns windows off. Here nearly every array gets them,
//! and many are larger than the budget. Arrays come from files and shared data, spill on to a disk,
//! change length, and are copied by rectangles and between the runtimes. The model knows contents,
//! conflicts and the promise, and leaves it to the runtime where the bytes are.

mod copies;
mod op;
mod uses;
mod world;

use std::time::Duration;

use gpugc::Backend;
use proptest::collection::vec;

use self::op::{Op, Settings};
use self::world::{Totals, World};
use crate::run::{Length, play_cases};
use crate::support::Rig;

const LONGEST_CASE: usize = 300;

fn run(backend: Backend, length: Length) {
    let cases = (Settings::strategy(), vec(Op::strategy(), 0..=LONGEST_CASE));
    let totals = play_cases(backend, length, cases, |settings, ops, totals: &mut Totals| {
        World::play(backend, settings, ops, totals);
        totals.operations
    });
    totals.assert_not_vacuous(backend);
}

#[test]
fn sim() {
    run(Backend::Sim, Length::Operations(60_000));
}

#[test]
fn host() {
    run(Backend::Host, Length::Operations(40_000));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda() {
    // Otherwise each case would create and destroy the device's context.
    let _context = Rig::new(Backend::Cuda, |builder| builder);
    run(Backend::Cuda, Length::Time(Duration::from_secs(15)));
}

//! The runtime against a plain model.
//!
//! A case is some [settings](settings) and a list of [operations](op), and proptest shrinks both.
//! The [world](world) carries each operation out on a runtime with a tight budget and on the
//! [model](model), which knows only what the documentation says. Every result gets a
//! [verdict](verdict) and the counters an [audit](audit). Contents are read back only when an
//! operation says so and at the end, because waiting for the device hides races.
//!
//! Arrays that are used in [parts](parts) have a model of their own.
//!
//! `GPUGC_MODEL_OPERATIONS` sets the length of a run and `GPUGC_MODEL_SEED` its seed. The runtime
//! paces collections by the clock, so two runs of one seed may differ slightly in their totals.

#[path = "../support/mod.rs"]
mod support;

mod audit;
mod contents;
mod dice;
mod faults;
mod finish;
mod foreign;
mod graphs;
mod guards;
mod handles;
mod knots;
mod large_pages;
mod ledger;
mod model;
mod op;
mod parts;
mod pins;
mod prediction;
mod recipes;
mod reclaim;
mod regressions;
mod resources;
mod run;
mod settings;
mod transfers;
mod verdict;
mod world;

use std::time::Duration;

use gpugc::Backend;

use crate::run::{Length, run};
use crate::support::Rig;

#[test]
fn sim() {
    run(Backend::Sim, Length::Operations(225_000));
}

#[test]
fn host() {
    run(Backend::Host, Length::Operations(112_000));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda() {
    // Otherwise each case would create and destroy the device's context.
    let _context = Rig::new(Backend::Cuda, |builder| builder);
    run(Backend::Cuda, Length::Time(Duration::from_secs(15)));
}

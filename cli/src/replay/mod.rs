//! `gpugc replay`: reads a log into a [`Recording`], since a relative budget needs its peak, then
//! opens a runtime and plays the recording on it.

mod budget;
mod chart;
mod kernel;
mod launch;
mod moves;
mod player;
mod recording;
mod report;
mod script;
mod setup;
mod tape;
mod verify;

use std::env::{self, VarError};
use std::fmt::Display;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use gpugc::Backend;

use self::budget::Budget;
pub(crate) use self::recording::Recording;
use self::report::Report;
use self::setup::Policy;
pub(crate) use self::setup::SIMULATED_BYTES;
use crate::failure::Failure;
use crate::log::{self, Entry, Totals};
use crate::page::PageFile;
use crate::schedule::Schedule;
use crate::terminal;

#[derive(clap::Args, Clone, Default)]
pub(crate) struct Options {
    #[command(flatten)]
    log: log::Input,
    /// Where arrays live. auto is CUDA, or the simulator without a GPU [default: GPUGC_BACKEND,
    /// else auto]
    #[arg(long, value_name = "auto|cuda|host|sim")]
    backend: Option<Backend>,
    /// A size, or a multiple of the log's peak live bytes [default: GPUGC_BUDGET, else what the
    /// device can give]
    #[arg(long, value_name = "2GiB|1.01x", allow_hyphen_values = true)]
    budget: Option<Budget>,
    /// Pin every array, as for code that keeps raw pointers, and use the smallest pages
    #[arg(long)]
    immovable: bool,
    /// Fail rather than evict arrays to the host
    #[arg(long)]
    no_evict: bool,
    /// How to choose the arrays to evict [default: predictive]
    #[arg(long, value_name = "predictive|lru", ignore_case = true, hide_possible_values = true)]
    eviction: Option<Policy>,
    /// Tell the runtime which launches will use each array, in a log of uses
    #[arg(long)]
    announce: bool,
    /// Make each launch the recipe of what it writes, so that arrays can be dropped and made again
    #[arg(long)]
    recompute: bool,
    /// Play the log N times in one runtime, and report the last pass [default: 1]
    #[arg(long, value_name = "N")]
    passes: Option<NonZeroU32>,
    /// Write a pattern into every byte of each array, and check it at the free or at each use
    #[arg(long)]
    verify: bool,
    /// Measure an upper bound for the time that compaction takes
    #[arg(long, conflicts_with = "recompute")]
    time_moves: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Write a page that charts the replay, even if it runs out of memory
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// Returns the text for standard output.
pub(crate) fn run(options: &Options) -> Result<String, Failure> {
    let options = &Options {
        backend: or_environment(options.backend, "GPUGC_BACKEND")?,
        budget: or_environment(options.budget, "GPUGC_BUDGET")?,
        ..options.clone()
    };
    let page = options.html.as_deref().map(|path| PageFile::open(path, &options.log.path));
    let mut recording = Recording::new(page.transpose()?);
    let mut schedule = Schedule::default();
    let totals = log::read(&options.log, |entry| {
        if let Entry::Launch(launch) = entry {
            schedule.push(launch)?;
        }
        recording.push(entry)
    })?;
    warn_of_idle_flags(options, &schedule);
    let (rt, streams) = (setup::open(options, totals.peak_live_bytes)?, recording.streams());
    let passes = recording.play(&rt, &schedule, options, &totals)??;
    Report::new(options, totals, &schedule, streams, &rt, &passes).render(options.json)
}

fn warn_of_idle_flags(options: &Options, schedule: &Schedule) {
    let warn = |flag, cause| terminal::say(&format!("warning: {flag} has no effect: {cause}"));
    let no_eviction = match options {
        Options { immovable: true, .. } => Some("with --immovable nothing is evicted"),
        Options { no_evict: true, .. } => Some("with --no-evict nothing is evicted"),
        _ => None,
    };
    if let (Some(_), Some(cause)) = (options.eviction, no_eviction) {
        warn("--eviction", cause);
    }
    let no_uses = schedule.is_empty().then_some("the log has no launch rows");
    for (is_given, flag) in [(options.announce, "--announce"), (options.recompute, "--recompute")] {
        if let (true, Some(cause)) = (is_given, no_uses.or(no_eviction)) {
            warn(flag, cause);
        }
    }
}

/// Plays a recording only for its page: on the simulator, with no budget.
pub(crate) fn draw(
    recording: Recording,
    schedule: &Schedule,
    log: &log::Input,
    totals: &Totals,
) -> Result<(), Failure> {
    let options = &Options { log: log.clone(), backend: Some(Backend::Sim), ..Options::default() };
    let rt = setup::open(options, totals.peak_live_bytes)?;
    if let Err(failure) = recording.play(&rt, schedule, options, totals)? {
        terminal::say(&format!("warning: the page ends early: {}", failure.message));
    }
    Ok(())
}

/// The library lets the environment override a program's settings. Here a flag comes first.
fn or_environment<T>(flag: Option<T>, name: &str) -> Result<Option<T>, Failure>
where
    T: FromStr<Err: Display>,
{
    match env::var(name) {
        _ if flag.is_some() => Ok(flag),
        Err(VarError::NotPresent) => Ok(None),
        Err(error) => Err(Failure::bad_input(error).at(name)),
        Ok(text) if text.trim().is_empty() => Ok(None),
        Ok(text) => text.parse().map(Some).map_err(|error| Failure::bad_input(error).at(name)),
    }
}

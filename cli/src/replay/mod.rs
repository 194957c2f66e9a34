//! `gpugc replay`: reads a log into a [`Script`], since a relative budget needs its peak, then
//! opens a runtime and plays the script on it.

mod budget;
mod moves;
mod player;
mod report;
mod script;
mod setup;
mod verify;

use std::env::{self, VarError};
use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use gpugc::Backend;

use self::budget::Budget;
use self::player::Player;
use self::report::Report;
use self::script::{MOST_STREAMS, Script};
pub(crate) use self::setup::SIMULATED_BYTES;
use crate::failure::Failure;
use crate::{log, terminal};

/// Steps are decoded this many at a time, outside the timing.
const BATCH: usize = 256;

#[derive(clap::Args, Clone, Default)]
pub(crate) struct Options {
    /// The log, plain or gzipped; - for standard input
    log: PathBuf,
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
    /// Write a pattern into every byte of each array, and check it at the free
    #[arg(long)]
    verify: bool,
    /// Measure an upper bound for the time that compaction takes
    #[arg(long)]
    time_moves: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Returns the text for standard output.
pub(crate) fn run(options: &Options) -> Result<String, Failure> {
    let options = &Options {
        backend: or_environment(options.backend, "GPUGC_BACKEND")?,
        budget: or_environment(options.budget, "GPUGC_BUDGET")?,
        ..options.clone()
    };
    let mut script = Script::default();
    let totals = log::read(&options.log, |event| script.push(event))?;
    if script.shares_streams {
        terminal::say(&format!("note: the log's streams share {MOST_STREAMS} of the runtime's"));
    }
    let rt = setup::open(options, totals.peak_live_bytes)?;
    let mut player = Player::new(&rt, script.streams(), options)?;
    let progress = terminal::progress("replaying", Some(script.len));
    let (mut steps, mut batch) = (script.steps(), Vec::with_capacity(BATCH));
    loop {
        batch.clear();
        batch.extend(steps.by_ref().take(BATCH));
        if batch.is_empty() {
            break;
        }
        player.play(&batch)?;
        progress.inc(batch.len() as u64);
    }
    let timings = player.finish()?;
    Report::new(options, totals, script.streams(), &rt, timings).render(options.json)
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

//! A log that is held in memory, and the loop that plays it.

use std::num::NonZeroU32;
use std::time::Duration;

use gpugc::{Bytes, Runtime};

use super::Options;
use super::chart::{Chart, Notes};
use super::player::{Pass, Player};
use super::script::{MOST_STREAMS, Script};
use crate::failure::Failure;
use crate::log::{self, Entry, Totals};
use crate::page::PageFile;
use crate::schedule::Schedule;
use crate::terminal;

/// Steps are decoded this many at a time, outside the timing.
const BATCH: usize = 256;

pub(super) struct Passes {
    pub(super) last: Pass,
    /// The first pass's [`run`](Pass::run).
    pub(super) first_run: Duration,
}

pub(crate) struct Recording {
    script: Script,
    page: Option<(PageFile, Notes)>,
}

impl Recording {
    pub(crate) fn new(page: Option<PageFile>) -> Self {
        Self { script: Script::default(), page: page.map(|file| (file, Notes::default())) }
    }

    pub(crate) fn push(&mut self, entry: &Entry) -> Result<(), Failure> {
        self.script.push(entry)?;
        self.page.as_mut().map_or(Ok(()), |(_, notes)| notes.push(entry))
    }

    pub(super) fn streams(&self) -> usize {
        self.script.streams()
    }

    /// Writes any page, even if the replay fails. The inner result is the replay's own.
    pub(super) fn play(
        self,
        rt: &Runtime,
        schedule: &Schedule,
        options: &Options,
        totals: &Totals,
    ) -> Result<Result<Passes, Failure>, Failure> {
        let Self { script, page } = self;
        if script.shares_streams {
            terminal::say(&format!(
                "note: the log's streams share {MOST_STREAMS} of the runtime's"
            ));
        }
        let Some((file, notes)) = page else {
            return Ok(play(&script, rt, schedule, options, totals, None));
        };
        let mut chart = Chart::new(rt, &notes, totals);
        let played = play(&script, rt, schedule, options, totals, Some(&mut chart));
        let figures = match &played {
            Ok(passes) if !schedule.is_empty() => loads(&passes.last, rt, schedule),
            _ => Vec::new(),
        };
        let written = file.write(&chart.to_html(&title(rt, options, played.is_ok()), &figures));
        if let (Err(_), Err(failure)) = (&written, &played) {
            terminal::say(&format!("error: {}", failure.message));
        }
        written.map(|()| played)
    }
}

fn play(
    script: &Script,
    rt: &Runtime,
    schedule: &Schedule,
    options: &Options,
    totals: &Totals,
    mut chart: Option<&mut Chart>,
) -> Result<Passes, Failure> {
    let mut player = Player::new(rt, script.streams(), schedule, options, totals.unit())?;
    let count = options.passes.map_or(1, NonZeroU32::get);
    let progress = terminal::progress("replaying", Some(script.len.saturating_mul(count.into())));
    let mut batch = Vec::with_capacity(BATCH);
    let mut play_pass = |mut chart: Option<&mut Chart>| {
        let mut steps = script.steps();
        player.start_pass();
        loop {
            batch.clear();
            batch.extend(steps.by_ref().take(BATCH));
            match &mut chart {
                _ if batch.is_empty() => return player.finish_pass(),
                Some(chart) => chart.play(&mut player, &batch)?,
                None => player.play(&batch)?,
            }
            progress.inc(batch.len() as u64);
        }
    };
    let mut last = play_pass(chart.as_deref_mut())?;
    let first_run = last.run;
    for _ in 1..count {
        if let Some(chart) = &mut chart {
            chart.restart();
        }
        last = play_pass(chart.as_deref_mut())?;
    }
    Ok(Passes { last, first_run })
}

/// The page's figures for a log of uses.
fn loads(pass: &Pass, rt: &Runtime, schedule: &Schedule) -> Vec<(&'static str, Bytes)> {
    let mut figures = vec![("Brought back", Bytes(pass.added(|stats| stats.loaded_bytes)))];
    let least = schedule.least_loaded_bytes(rt.stats().budget_bytes as u64);
    figures.extend(least.map(|least| ("Least possible", Bytes(least as usize))));
    figures
}

fn title(rt: &Runtime, options: &Options, completed: bool) -> String {
    let name = terminal::escape(&log::name(&options.log.path));
    let place = match rt.backend() {
        gpugc::Backend::Sim => "the simulator",
        _ => rt.device_name(),
    };
    let budget = match options.budget {
        Some(_) => format!("a budget of {}", Bytes(rt.stats().budget_bytes)),
        None => "no budget".into(),
    };
    let end = if completed { "" } else { ", until it failed" };
    format!("{name}, replayed on {place} with {budget}{end}")
}

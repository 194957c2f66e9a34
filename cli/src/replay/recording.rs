//! A log that is held in memory, and the loop that plays it.

use gpugc::{Bytes, Runtime};

use super::Options;
use super::chart::{Chart, Notes};
use super::player::{Player, Timings};
use super::script::{MOST_STREAMS, Script};
use crate::failure::Failure;
use crate::log::{self, Event, Totals};
use crate::page::PageFile;
use crate::terminal;

/// Steps are decoded this many at a time, outside the timing.
const BATCH: usize = 256;

pub(crate) struct Recording {
    script: Script,
    page: Option<(PageFile, Notes)>,
}

impl Recording {
    pub(crate) fn new(page: Option<PageFile>) -> Self {
        Self { script: Script::default(), page: page.map(|file| (file, Notes::default())) }
    }

    pub(crate) fn push(&mut self, event: Event) -> Result<(), Failure> {
        self.script.push(event)?;
        self.page.as_mut().map_or(Ok(()), |(_, notes)| notes.push(event))
    }

    pub(super) fn streams(&self) -> usize {
        self.script.streams()
    }

    /// Writes any page, even if the replay fails. The inner result is the replay's own.
    pub(super) fn play(
        self,
        rt: &Runtime,
        options: &Options,
        totals: &Totals,
    ) -> Result<Result<Timings, Failure>, Failure> {
        let Self { script, page } = self;
        if script.shares_streams {
            terminal::say(&format!(
                "note: the log's streams share {MOST_STREAMS} of the runtime's"
            ));
        }
        let Some((file, notes)) = page else { return Ok(play(&script, rt, options, None)) };
        let mut chart = Chart::new(rt, &notes, totals);
        let played = play(&script, rt, options, Some(&mut chart));
        let written = file.write(&chart.to_html(&title(rt, options, played.is_ok())));
        if let (Err(_), Err(failure)) = (&written, &played) {
            terminal::say(&format!("error: {}", failure.message));
        }
        written.map(|()| played)
    }
}

fn play(
    script: &Script,
    rt: &Runtime,
    options: &Options,
    mut chart: Option<&mut Chart>,
) -> Result<Timings, Failure> {
    let mut player = Player::new(rt, script.streams(), options)?;
    let progress = terminal::progress("replaying", Some(script.len));
    let (mut steps, mut batch) = (script.steps(), Vec::with_capacity(BATCH));
    loop {
        batch.clear();
        batch.extend(steps.by_ref().take(BATCH));
        match &mut chart {
            _ if batch.is_empty() => return player.finish(),
            Some(chart) => chart.play(&mut player, &batch)?,
            None => player.play(&batch)?,
        }
        progress.inc(batch.len() as u64);
    }
}

fn title(rt: &Runtime, options: &Options, completed: bool) -> String {
    let name = terminal::escape(&log::name(&options.log));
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

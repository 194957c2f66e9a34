//! `gpugc inspect`: what a log says by itself, gathered in one pass.

mod growth;
mod holders;
mod launches;
mod sizes;
mod survey;
mod text;
mod unfreed;

use std::path::PathBuf;

use self::survey::Survey;
use crate::failure::Failure;
use crate::log::{self, Entry};
use crate::page::PageFile;
use crate::replay::{self, Recording};
use crate::schedule::Schedule;
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    log: log::Input,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Write a page that charts the log, by replaying it on the simulator with no budget
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// Returns the text for standard output.
pub(crate) fn run(options: &Options) -> Result<String, Failure> {
    let page = options.html.as_deref().map(|path| PageFile::open(path, &options.log.path));
    let mut recording = page.transpose()?.map(|page| Recording::new(Some(page)));
    let (mut survey, mut schedule) = (Survey::default(), Schedule::default());
    let totals = log::read(&options.log, |entry| {
        match entry {
            Entry::Block(event) => survey.add(event),
            Entry::Launch(launch) => schedule.push(launch)?,
        }
        recording.as_mut().map_or(Ok(()), |recording| recording.push(entry))
    })?;
    let findings = survey.finish(totals, &schedule);
    if let Some(recording) = recording {
        replay::draw(recording, &schedule, &options.log, &findings.totals)?;
    }
    if options.json { terminal::json(&findings) } else { Ok(text::render(&findings)) }
}

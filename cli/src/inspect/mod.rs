//! `gpugc inspect`: what a log says by itself, gathered in one pass.

mod growth;
mod sizes;
mod survey;
mod text;
mod unfreed;

use std::path::PathBuf;

use self::survey::Survey;
use crate::failure::Failure;
use crate::log;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The log, plain or gzipped; - for standard input
    log: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Returns the text for standard output.
pub(crate) fn run(options: &Options) -> Result<String, Failure> {
    let mut survey = Survey::default();
    let totals = log::read(&options.log, |event| {
        survey.add(&event);
        Ok(())
    })?;
    let findings = survey.finish(totals);
    if options.json {
        serde_json::to_string_pretty(&findings).map_err(Failure::failed)
    } else {
        Ok(text::render(&findings))
    }
}

//! Reads allocation logs in RMM's CSV format, as people really save them.
//!
//! A log is read once, from start to end, so it may be a pipe. Each layer uses the one before:
//! [`source`] undoes compression and wide encodings, [`lines`] and [`cells`] split the text,
//! [`rows`] finds the header and the rows that mean something, and [`ledger`] pairs each free with
//! its allocation. Memory depends on the live blocks, and not on the log's length.
//!
//! A row that is known to change nothing is skipped with a warning. One that could be read in two
//! ways stops the reading.

mod cells;
mod clock;
mod header;
mod ledger;
mod lines;
mod rows;
mod source;
mod values;
mod warnings;

use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use self::ledger::Ledger;
use self::rows::Rows;
use self::warnings::Warnings;
use crate::failure::Failure;
use crate::terminal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Allocate,
    Free,
}

/// An allocation, or the free of an earlier one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub(crate) line: u64,
    /// Since the first row. It means nothing unless the log [has times](Totals::has_times).
    pub(crate) at: Duration,
    pub(crate) action: Action,
    /// Names the block while it lives. Slots are reused, and a new one is always the next number.
    pub(crate) slot: usize,
    pub(crate) bytes: u64,
    /// The stream's handle in the logged program.
    pub(crate) stream: u64,
}

/// What a log says by itself. Bytes are as requested, without rounding.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Totals {
    pub(crate) allocations: u64,
    pub(crate) peak_live_bytes: u64,
    pub(crate) unfreed_allocations: u64,
    pub(crate) unfreed_bytes: u64,
    /// The last timestamp minus the first, if they can be read.
    pub(crate) log_seconds: Option<f64>,
}

impl Totals {
    /// Whether the times can be read, and tell the rows apart.
    pub(crate) fn has_times(&self) -> bool {
        self.log_seconds.is_some_and(|seconds| seconds > 0.0)
    }
}

/// Why a log cannot be read.
#[derive(Debug)]
struct Flaw {
    line: Option<u64>,
    cause: String,
}

impl Flaw {
    fn at(line: u64, cause: impl Into<String>) -> Self {
        Self { line: Some(line), cause: cause.into() }
    }

    fn in_file(cause: impl ToString) -> Self {
        Self { line: None, cause: cause.to_string() }
    }
}

/// What messages call a log.
pub(crate) fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

/// Names a line of a log in a message.
pub(crate) fn place(path: &Path, line: u64) -> String {
    format!("{}, line {line}", name(path))
}

/// Hands each event to `visit`, showing progress and then any warnings. `-` is standard input.
pub(crate) fn read(
    path: &Path,
    mut visit: impl FnMut(Event) -> Result<(), Failure>,
) -> Result<Totals, Failure> {
    let refuse = |Flaw { line, cause }| {
        Failure::bad_input(cause).at(line.map_or_else(|| name(path), |line| place(path, line)))
    };
    let mut warnings = Warnings::default();
    let mut rows = Rows::new(source::open(path).map_err(refuse)?);
    let mut ledger = Ledger::default();
    while let Some(row) = rows.next(&mut warnings).map_err(refuse)? {
        if let Some(event) = ledger.enter(&row, rows.elapsed(), &mut warnings).map_err(refuse)? {
            visit(event).map_err(|failure| failure.at(place(path, row.line)))?;
        }
    }
    let totals = Totals { log_seconds: rows.finish(&mut warnings), ..ledger.totals };
    for (line, text) in warnings.summarise() {
        terminal::say(&format!("warning: {}: {text}", place(path, line)));
    }
    if totals.allocations == 0 {
        terminal::say(&format!("warning: {}: the log has no allocations", name(path)));
    }
    Ok(totals)
}

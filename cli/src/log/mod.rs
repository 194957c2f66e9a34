//! Reads allocation logs in RMM's CSV format, as people really save them, and PyTorch's memory
//! [`snapshot`]s.
//!
//! A log is read once, from start to end, so it may be a pipe. Each layer uses the one before:
//! [`source`] undoes compression and wide encodings, [`lines`] and [`cells`] split the text,
//! [`rows`] finds the header and the rows that mean something, [`ledger`] pairs each free with its
//! allocation, and [`launches`] gathers the uses of each launch. Memory depends on the live blocks
//! and the uses that await a launch, and not on the log's length.
//!
//! A row that is known to change nothing is skipped with a warning. One that could be read in two
//! ways stops the reading.

mod cells;
mod clock;
mod foreign;
mod header;
mod launches;
mod ledger;
mod lines;
mod rows;
mod snapshot;
mod source;
mod values;
mod warnings;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use self::launches::Launches;
use self::ledger::Ledger;
use self::rows::{Kind, Rows};
pub(crate) use self::snapshot::{Site, Snapshot, SourceLine};
use self::source::Source;
use self::warnings::Warnings;
use crate::failure::Failure;
use crate::terminal;

const LINE: &str = "line";
const EVENT: &str = "event";

/// The arguments that say what to read.
#[derive(clap::Args, Clone, Default)]
pub(crate) struct Input {
    /// The log or PyTorch memory snapshot, plain or gzipped; - for standard input
    #[arg(value_name = "LOG")]
    pub(crate) path: PathBuf,
    /// Which GPU of a snapshot to read [default: the one with the highest peak]
    #[arg(long, value_name = "N")]
    snapshot_device: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Allocate,
    Free,
}

/// An allocation, or the free of an earlier one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    /// In a snapshot, the event's number.
    pub(crate) line: u64,
    /// Since the first row. It means nothing unless the log [has times](Totals::has_times).
    pub(crate) at: Duration,
    pub(crate) action: Action,
    /// Names the block while it lives. Slots are reused, and a new one is always the next number.
    pub(crate) slot: usize,
    pub(crate) bytes: u64,
    /// The stream's handle in the logged program.
    pub(crate) stream: u64,
    /// For an allocation in a snapshot, its place in [`Snapshot::sites`].
    pub(crate) site: Option<usize>,
}

/// What a launch does with an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// It changes the contents, and needs the earlier ones.
    Write,
    /// It replaces the contents.
    Overwrite,
}

/// One array of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    pub(crate) access: Access,
    pub(crate) slot: usize,
    /// The line that allocated the array, which unlike its slot is never reused.
    pub(crate) allocated_at: u64,
    pub(crate) bytes: u64,
}

/// A kernel. Its arrays are live, and each is named once.
#[derive(Debug)]
pub(crate) struct Launch {
    pub(crate) line: u64,
    /// As in [`Event`].
    pub(crate) at: Duration,
    pub(crate) stream: u64,
    /// Its time on the device.
    pub(crate) nanoseconds: u64,
    pub(crate) uses: Vec<Use>,
}

#[derive(Debug)]
pub(crate) enum Entry {
    Block(Event),
    Launch(Launch),
}

impl Entry {
    fn line(&self) -> u64 {
        match self {
            Self::Block(event) => event.line,
            Self::Launch(launch) => launch.line,
        }
    }
}

/// What a log says by itself. Bytes are as requested, without rounding.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Totals {
    pub(crate) allocations: u64,
    pub(crate) peak_live_bytes: u64,
    pub(crate) unfreed_allocations: u64,
    pub(crate) unfreed_bytes: u64,
    /// The last timestamp minus the first, if they can be read.
    pub(crate) log_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) snapshot: Option<Snapshot>,
}

impl Totals {
    /// Whether the times can be read, and tell the rows apart.
    pub(crate) fn has_times(&self) -> bool {
        self.log_seconds.is_some_and(|seconds| seconds > 0.0)
    }

    /// The word for what an event's `line` counts.
    pub(crate) fn unit(&self) -> &'static str {
        if self.snapshot.is_some() { EVENT } else { LINE }
    }
}

/// Why a log cannot be read.
#[derive(Debug)]
struct Flaw {
    line: Option<u64>,
    /// A few words that follow "line 2" or "it", for [`read_whole`]'s messages.
    summary: &'static str,
    cause: String,
}

impl Flaw {
    fn at(line: u64, cause: impl Into<String>) -> Self {
        Self { line: Some(line), ..Self::in_file(cause.into()) }
    }

    fn in_file(cause: impl ToString) -> Self {
        Self { line: None, summary: "cannot be read", cause: cause.to_string() }
    }

    fn summed_up(self, summary: &'static str) -> Self {
        Self { summary, ..self }
    }
}

/// Gives a log's entries in order.
struct Reader {
    rows: Rows,
    ledger: Ledger,
    launches: Launches,
    warnings: Warnings,
}

impl Reader {
    fn new(text: Box<dyn Read>) -> Self {
        Self {
            rows: Rows::new(text),
            ledger: Ledger::default(),
            launches: Launches::default(),
            warnings: Warnings::default(),
        }
    }

    fn next(&mut self) -> Result<Option<Entry>, Flaw> {
        let Self { rows, ledger, launches, warnings } = self;
        while let Some(row) = rows.next(warnings)? {
            let at = rows.elapsed();
            let entry = match row.kind {
                Kind::Block(action) => ledger.enter(action, &row, at, warnings)?.map(Entry::Block),
                Kind::Use(access) => {
                    launches.add_use(access, &row, ledger, warnings).map(|()| None)?
                }
                Kind::Launch => launches.launch(&row, at, ledger, warnings).map(Entry::Launch),
            };
            if entry.is_some() {
                return Ok(entry);
            }
        }
        Ok(None)
    }

    fn finish(mut self) -> (Totals, Warnings) {
        self.launches.finish(&mut self.warnings);
        let log_seconds = self.rows.finish(&mut self.warnings);
        (Totals { log_seconds, ..self.ledger.totals }, self.warnings)
    }
}

/// What messages call a log.
pub(crate) fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

/// Names a line of a log, or an event of a snapshot, in a message.
pub(crate) fn place(path: &Path, unit: &str, line: u64) -> String {
    format!("{}, {unit} {line}", name(path))
}

/// Hands each entry to `visit`, showing progress and then any warnings. `-` is standard input.
pub(crate) fn read(
    input: &Input,
    mut visit: impl FnMut(&Entry) -> Result<(), Failure>,
) -> Result<Totals, Failure> {
    let path = &input.path;
    let refuse = |unit, Flaw { line, cause, .. }| {
        let place = line.map_or_else(|| name(path), |line| place(path, unit, line));
        Failure::bad_input(cause).at(place)
    };
    let warn = |place: String, text: &str| terminal::say(&format!("warning: {place}: {text}"));
    let mut visit_all = |unit, next: &mut dyn FnMut() -> Result<Option<Entry>, Flaw>| {
        while let Some(entry) = next().map_err(|flaw| refuse(unit, flaw))? {
            visit(&entry).map_err(|failure| failure.at(place(path, unit, entry.line())))?;
        }
        Ok::<_, Failure>(())
    };
    let totals = match source::open(path).map_err(|flaw| refuse(LINE, flaw))? {
        Source::Text(text) => {
            let mut reader = Reader::new(text);
            visit_all(LINE, &mut || reader.next())?;
            let (totals, warnings) = reader.finish();
            warnings.summarise().for_each(|(line, text)| warn(place(path, LINE, line), &text));
            if input.snapshot_device.is_some() {
                warn(name(path), "--snapshot-device has no effect: this is not a snapshot");
            }
            totals
        }
        Source::Pickle(file) => {
            let reader = snapshot::Reader::new(file, input.snapshot_device);
            let mut reader = reader.map_err(|flaw| refuse(EVENT, flaw))?;
            visit_all(EVENT, &mut || Ok(reader.next()?.map(Entry::Block)))?;
            let (totals, warnings) = reader.finish();
            warnings.iter().for_each(|text| warn(name(path), text));
            totals
        }
    };
    if totals.allocations == 0 {
        warn(name(path), "the log has no allocations");
    }
    Ok(totals)
}

/// Reads a log for the comparison, which refuses one that is cut short. It prints nothing, and
/// returns the warnings.
///
/// `visit` gets each event's line, its block's slot, and the size if it is an allocation. A slot
/// names a block while it lives, and is reused afterwards. Launches are left out.
pub fn read_whole(
    file: impl Read + 'static,
    mut visit: impl FnMut(u64, usize, Option<u64>) -> Result<(), String>,
) -> Result<Vec<String>, String> {
    let refuse = |Flaw { line, summary, cause }| {
        let subject = line.map_or("it".into(), |line| format!("line {line}"));
        terminal::escape(&format!("{subject} {summary}: {cause}"))
    };
    let Source::Text(text) = source::decode(file).map_err(refuse)? else {
        return Err("it is a pickle, and the comparison reads only CSV".into());
    };
    let mut reader = Reader::new(text);
    while let Some(entry) = reader.next().map_err(refuse)? {
        if let Entry::Block(Event { line, action, slot, bytes, .. }) = entry {
            visit(line, slot, (action == Action::Allocate).then_some(bytes))?;
        }
    }
    let (_, warnings) = reader.finish();
    if let Some(line) = warnings.cut_short_at() {
        return Err(format!("line {line} is too short: the log is cut off there"));
    }
    Ok(warnings.summarise().map(|(line, text)| format!("line {line}: {text}")).collect())
}

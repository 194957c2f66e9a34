//! Reads PyTorch's memory snapshots, which gpugc also writes.
//!
//! A pickle can name any earlier value, so it is read whole. [`screen`] and [`expansion`] bound the
//! cost of that, [`layout`] picks out the fields, [`stack`] reduces each stack to a line, and
//! [`history`] makes a device's allocations and frees. Those then pass through the same ledger as a
//! log's rows, numbered from 1 in place of lines.

mod expansion;
mod history;
mod layout;
mod screen;
mod sites;
mod stack;

use std::collections::BTreeMap;
use std::io::Read;

use gpugc::Bytes;
use serde::Serialize;

use self::history::{Change, History};
use self::layout::{Dump, Segment, TraceAction, TraceEntry};
pub(super) use self::screen::is_pickle;
use self::sites::Sites;
pub(crate) use self::sites::{Site, SourceLine};
use super::ledger::Ledger;
use super::rows::{Kind, Row};
use super::warnings::Warnings;
use super::{Action, Event, Flaw, Totals};

pub(super) const HOW_TO_RECORD: &str = "to get a PyTorch snapshot, call \
    torch.cuda.memory._record_memory_history() before the work and \
    torch.cuda.memory._dump_snapshot(\"snapshot.pickle\") after it";

/// What a snapshot says about a device besides its events. The fields are the JSON keys.
#[derive(Debug, Serialize)]
pub(crate) struct Snapshot {
    pub(crate) device: usize,
    pub(crate) reserved_bytes: u64,
    pub(crate) history_entries: usize,
    pub(crate) allocations_before_history: usize,
    pub(crate) failed_allocations: usize,
    pub(crate) last_failure: Option<FailedRequest>,
    /// What [`Event::site`] numbers.
    #[serde(skip)]
    pub(crate) sites: Vec<Site>,
}

#[derive(Debug, Serialize)]
pub(crate) struct FailedRequest {
    pub(crate) size: u64,
    #[serde(flatten)]
    pub(crate) source: SourceLine,
}

/// Gives one device's events in order.
pub(super) struct Reader {
    about: Snapshot,
    history: History,
    done: usize,
    ledger: Ledger,
    warnings: Vec<String>,
}

impl Reader {
    /// Without a `device`, it takes the one with the highest peak.
    pub(super) fn new(file: Box<dyn Read>, device: Option<usize>) -> Result<Self, Flaw> {
        let pickle = screen::read(file).map_err(Flaw::in_file)?;
        let dump = layout::parse(&pickle).map_err(Flaw::in_file)?;
        let mut devices = devices(&dump);
        let peaks: Vec<_> = devices.iter().map(|(&number, it)| (number, it.peak())).collect();
        let highest = peaks.iter().rev().max_by_key(|&(_, peak)| peak);
        let number = device.or(highest.map(|&(number, _)| number)).unwrap_or(0);
        let chosen = match devices.remove(&number) {
            None if device.is_some() && !peaks.is_empty() => {
                let cause = format!("device {number} is not in the snapshot: {}", list(&peaks));
                return Err(Flaw::in_file(cause));
            }
            chosen => chosen.unwrap_or_default(),
        };
        let mut reader = chosen.reader(number);
        if device.is_none() && peaks.len() > 1 {
            reader.warnings.push(format!(
                "this is only device {number}, and --snapshot-device chooses another: {}",
                list(&peaks)
            ));
        }
        if pickle.has_more_after {
            reader.warnings.push("skipped what follows the first pickle".into());
        }
        Ok(reader)
    }

    pub(super) fn next(&mut self) -> Result<Option<Event>, Flaw> {
        let Some(&Change { action, at, address, bytes, stream, site }) =
            self.history.changes.get(self.done)
        else {
            return Ok(None);
        };
        self.done += 1;
        let row = Row {
            line: self.done as u64,
            kind: Kind::Block(action),
            // The ledger skips a null pointer, but a snapshot's address is always that of a block.
            pointer: if address == 0 { u64::MAX } else { address },
            size: if action == Action::Allocate { bytes } else { 0 },
            stream,
            ends_in_size: false,
        };
        // Every free has been paired with an allocation, so the ledger has nothing to warn of.
        let event = self.ledger.enter(action, &row, at, &mut Warnings::default())?;
        Ok(event.map(|event| Event { site: Some(site), ..event }))
    }

    pub(super) fn finish(self) -> (Totals, Vec<String>) {
        let (log_seconds, snapshot) = (self.history.seconds, Some(self.about));
        (Totals { log_seconds, snapshot, ..self.ledger.totals }, self.warnings)
    }
}

#[derive(Default)]
struct Device<'d, 'a> {
    segments: Vec<&'d Segment<'a>>,
    trace: &'d [TraceEntry<'a>],
}

/// Those that have any memory or history, by number.
fn devices<'d, 'a>(dump: &'d Dump<'a>) -> BTreeMap<usize, Device<'d, 'a>> {
    let mut devices = BTreeMap::<_, Device>::new();
    for segment in &dump.segments {
        devices.entry(segment.device).or_default().segments.push(segment);
    }
    for (number, trace) in dump.device_traces.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
        devices.entry(number).or_default().trace = trace;
    }
    devices
}

fn list(peaks: &[(usize, u64)]) -> String {
    const MOST_SHOWN: usize = 16;
    let shown = peaks.iter().take(MOST_SHOWN);
    let shown: Vec<_> = shown
        .map(|&(number, peak)| format!("device {number} peaks at {}", Bytes(peak as usize)))
        .collect();
    shown.join(", ") + if peaks.len() > MOST_SHOWN { ", ..." } else { "" }
}

impl Device<'_, '_> {
    fn peak(&self) -> u64 {
        let history = History::of(&self.segments, self.trace, &mut Sites::default());
        let live = history.changes.iter().scan(0u64, |live, change| {
            *live = match change.action {
                Action::Allocate => live.saturating_add(change.bytes),
                Action::Free => live.saturating_sub(change.bytes),
            };
            Some(*live)
        });
        live.max().unwrap_or(0)
    }

    fn reader(&self, device: usize) -> Reader {
        let mut sites = Sites::default();
        let history = History::of(&self.segments, self.trace, &mut sites);
        let failures = || self.trace.iter().filter(|entry| entry.action == TraceAction::Oom);
        let last_failure = failures().next_back().map(|entry| {
            let site = sites.number(entry.frames.as_ref(), false);
            FailedRequest { size: entry.size, source: sites.list[site].source.clone() }
        });
        let sizes = self.segments.iter().map(|segment| segment.total_size);
        let about = Snapshot {
            device,
            reserved_bytes: sizes.fold(0, u64::saturating_add),
            history_entries: self.trace.len(),
            allocations_before_history: history.earlier,
            failed_allocations: failures().count(),
            last_failure,
            sites: sites.list,
        };
        let mut warnings = Vec::new();
        if self.trace.is_empty() {
            warnings.push(
                "the snapshot has no history, so these are the blocks that were live when it was \
                 taken; PyTorch keeps one after torch.cuda.memory._record_memory_history()"
                    .into(),
            );
        }
        if history.missed > 0 {
            warnings.push(format!(
                "the history lacks {} allocations or frees, as when recording is paused, so the \
                 peak may be wrong",
                history.missed
            ));
        }
        Reader { about, history, done: 0, ledger: Ledger::default(), warnings }
    }
}

//! The findings, for people.

use gpugc::Bytes;

use super::growth::Period;
use super::holders::Holder;
use super::launches::Launches;
use super::sizes::Class;
use super::survey::Findings;
use super::unfreed::Group;
use crate::log::Snapshot;
use crate::terminal;

const MOST_GROUPS: usize = 20;
const MOST_LIBRARY_LINES: usize = 5;
const LONGEST_BAR: u128 = 24;

pub(super) fn render(findings: &Findings) -> String {
    let Findings { totals, peak_line, peak_seconds, .. } = findings;
    let over = totals.log_seconds.map(|time| format!(", over {time:.3} s")).unwrap_or_default();
    let when = peak_seconds.map(|time| format!(", after {time:.3} s")).unwrap_or_default();
    let unit = totals.unit();
    let line = peak_line.map(|line| format!(" at {unit} {line}")).unwrap_or_default();
    let mut summary = vec![
        ("allocations", format!("{}{over}", totals.allocations)),
        ("peak live", format!("{}{line}{when}", size(totals.peak_live_bytes))),
        ("never freed", format!("{} ({})", totals.unfreed_allocations, size(totals.unfreed_bytes))),
    ];
    if let Some(found) = &findings.launches {
        let (count, milliseconds) = (found.launches, found.launch_seconds * 1e3);
        let (bytes, line) = (size(found.largest_launch_bytes), found.largest_launch_line);
        summary.extend([
            ("launches", format!("{count}, recorded as {milliseconds:.3} ms")),
            ("largest launch", format!("{bytes} at line {line}; no smaller budget can work")),
        ]);
    }
    summary.extend(totals.snapshot.iter().flat_map(about_snapshot));
    let mut text: String =
        summary.iter().map(|(label, value)| format!("{label:<16} {value}\n")).collect();
    text.extend(findings.launches.as_ref().map(bounds));
    // Without a history there is only one moment, so nothing grows and the peak is the end.
    let is_one_moment = totals.snapshot.as_ref().is_some_and(|it| it.history_entries == 0);
    match &findings.by_source {
        None => text += &unfreed(&findings.unfreed),
        Some(found) if is_one_moment => text += &holders("Live", &found.unfreed_by_source),
        Some(found) => {
            text += &holders("Live at the peak", &found.peak_by_source);
            text += &holders("Never freed", &found.unfreed_by_source);
        }
    }
    if !is_one_moment {
        text += &growth(&findings.growth, unit);
    }
    text + &sizes(&findings.sizes)
}

fn about_snapshot(snapshot: &Snapshot) -> Vec<(&'static str, String)> {
    let Snapshot { device, history_entries, allocations_before_history: earlier, .. } = snapshot;
    let reserved = size(snapshot.reserved_bytes);
    let mut lines = vec![("reserved", format!("{reserved} on device {device}, at the snapshot"))];
    if *history_entries > 0 {
        let text = format!("{history_entries} entries; {earlier} of the allocations are older");
        lines.push(("history", text));
    }
    if let Some(last) = &snapshot.last_failure {
        let (count, bytes, source) = (snapshot.failed_allocations, size(last.size), &last.source);
        let text = format!("{count}, the last for {bytes} at {source}");
        lines.push(("out of memory", terminal::escape(&text)));
    }
    lines
}

fn holders(title: &str, holders: &[Holder]) -> String {
    let (shown, rest) = holders.split_at(holders.len().min(MOST_GROUPS));
    // A line break in a name must not start a row.
    let row = |Holder { source, holding, .. }: &Holder, indent: &str| {
        let cells = [size(holding.bytes), holding.allocations.to_string()];
        (cells, terminal::escape(&format!("{indent}{source}")))
    };
    let rows = shown.iter().flat_map(|holder| {
        let parts = holder.library_lines.iter().take(MOST_LIBRARY_LINES);
        [row(holder, "")].into_iter().chain(parts.map(|part| row(part, "  of which in ")))
    });
    let title = format!("{title}, by the line that allocated it");
    table(&title, ["total", "count"], rows) + &more(rest.iter().map(|it| it.holding.bytes))
}

/// A line for the rows that a table leaves out, if there are any.
fn more(rest: impl ExactSizeIterator<Item = u64>) -> String {
    match rest.len() {
        0 => String::new(),
        count => format!("  and {count} more with {}; --json lists them all\n", size(rest.sum())),
    }
}

fn bounds(launches: &Launches) -> String {
    let rows = launches.budgets.iter().map(|bound| {
        let least = bound.least_loaded_bytes.map_or("a launch does not fit".into(), size);
        ([format!("{}x", bound.share), size(bound.budget_bytes), least], String::new())
    });
    table("The least that eviction must bring back", ["of peak", "budget", "least"], rows)
}

fn unfreed(groups: &[Group]) -> String {
    let (shown, rest) = groups.split_at(groups.len().min(MOST_GROUPS));
    let heads = ["total", "count", "bytes each", "stream", "first line", "last line"];
    let rows = shown.iter().map(|group| {
        let [count, each, first, last] =
            [group.allocations, group.size, group.first_line, group.last_line]
                .map(|number| number.to_string());
        ([size(group.bytes), count, each, group.stream.clone(), first, last], String::new())
    });
    table("Never freed, by size and stream", heads, rows) + &more(rest.iter().map(|it| it.bytes))
}

fn growth(periods: &[Period], unit: &str) -> String {
    let peak = periods.iter().map(|period| period.max_live_bytes).max().unwrap_or(0);
    // Starts are round numbers, so a few decimals show them all exactly.
    let starts = periods.iter().filter_map(|period| period.start_seconds);
    let decimals =
        starts.map(|start| start.to_string().split_once('.').map_or(0, |(_, digits)| digits.len()));
    let (title, decimals) = match decimals.max() {
        Some(decimals) => ("Live bytes over time", decimals.min(9)),
        None => ("Live bytes by row, since the log has no usable times", 0),
    };
    let rows = periods.iter().map(|period| {
        let from = period.start_seconds.map_or("-".into(), |start| format!("{start:.decimals$} s"));
        let [least, most, end] =
            [period.min_live_bytes, period.max_live_bytes, period.end_live_bytes].map(size);
        let (line, count) = (period.first_line.to_string(), period.allocations.to_string());
        ([from, line, count, least, end, most], bar(period.max_live_bytes, peak))
    });
    table(title, ["from", unit, "allocations", "least", "at end", "most"], rows)
}

fn sizes(classes: &[Class]) -> String {
    let most = classes.iter().map(|class| class.allocations).max().unwrap_or(0);
    let rows = classes.iter().map(|class| {
        let (from, below) = (size(class.min_size), size(class.max_size.saturating_add(1)));
        let cells = [from, below, class.allocations.to_string(), size(class.bytes)];
        (cells, bar(class.allocations, most))
    });
    table("Sizes", ["from", "below", "allocations", "total"], rows)
}

/// Each row is its cells, and a bar or a name. Without rows there is no table.
fn table<const N: usize>(
    title: &str,
    heads: [&str; N],
    rows: impl Iterator<Item = ([String; N], String)>,
) -> String {
    let rows: Vec<_> = [(heads.map(String::from), String::new())].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        return String::new();
    }
    let width = |column: usize| rows.iter().map(|(cells, _)| cells[column].len()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let mut text = format!("\n{title}\n");
    for (cells, bar) in &rows {
        let cells: String =
            cells.iter().zip(widths).map(|(cell, width)| format!("  {cell:>width$}")).collect();
        text += format!("{cells}  {bar}").trim_end();
        text.push('\n');
    }
    text
}

fn bar(value: u64, most: u64) -> String {
    "#".repeat((u128::from(value) * LONGEST_BAR).div_ceil(most.max(1).into()) as usize)
}

fn size(bytes: u64) -> String {
    Bytes(bytes as usize).to_string()
}

//! The findings, for people.

use gpugc::Bytes;

use super::growth::Period;
use super::launches::Launches;
use super::sizes::Class;
use super::survey::Findings;
use super::unfreed::Group;

const MOST_GROUPS: usize = 20;
const LONGEST_BAR: u128 = 24;

pub(super) fn render(findings: &Findings) -> String {
    let Findings { totals, peak_line, peak_seconds, .. } = findings;
    let over = totals.log_seconds.map(|time| format!(", over {time:.3} s")).unwrap_or_default();
    let when = peak_seconds.map(|time| format!(", after {time:.3} s")).unwrap_or_default();
    let line = peak_line.map(|line| format!(" at line {line}")).unwrap_or_default();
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
    let summary = summary.iter().map(|(label, value)| format!("{label:<16} {value}\n")).collect();
    let bounds = findings.launches.as_ref().map(bounds).unwrap_or_default();
    [summary, bounds, unfreed(&findings.unfreed), growth(&findings.growth), sizes(&findings.sizes)]
        .concat()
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
    let mut text = table("Never freed, by size and stream", heads, rows);
    if !rest.is_empty() {
        let bytes = size(rest.iter().map(|group| group.bytes).sum());
        text += &format!("  and {} more with {bytes}; --json lists them all\n", rest.len());
    }
    text
}

fn growth(periods: &[Period]) -> String {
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
    table(title, ["from", "line", "allocations", "least", "at end", "most"], rows)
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

/// Each row is its cells and a bar. Without rows there is no table.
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

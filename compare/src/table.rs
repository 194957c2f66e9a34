//! The results as Markdown.

use std::collections::{BTreeMap, BTreeSet};

use crate::peers::Contender;
use crate::results::{Cell, Results, Row, Series, Unit, quantile};

pub(crate) fn markdown(results: &Results) -> String {
    let mut about = vec![results.device.clone(), results.host.clone()];
    about.extend(results.versions.iter().cloned());
    let mut parts = vec![format!("On {}.", about.join("; "))];
    parts.extend(results.no_gpu.iter().map(|cause| {
        format!(
            "There is no GPU ({cause}), so gpugc ran alone: on the host back end, and on the \
             simulator where it fills, moves or evicts."
        )
    }));
    if !results.rows.is_empty() {
        parts.push(comparison(&results.rows));
        parts.push("Medians, ± half the distance between the quartiles.".into());
    }
    let kinds = results.scaling.chunk_by(|a, b| a.among == b.among);
    parts.extend(kinds.map(scaling));
    let notes = notes(results);
    parts.extend((!notes.is_empty()).then(|| notes.join("\n")));
    parts.join("\n\n") + "\n"
}

/// One row in short, for those who watch a run.
pub(crate) fn progress(row: &Row) -> String {
    let cells = row.cells.values().map(|one| cell(Some(one), row.unit));
    format!("{} {}", row.key, line(cells))
}

fn line(cells: impl IntoIterator<Item = String>) -> String {
    format!("| {} |", cells.into_iter().collect::<Vec<_>>().join(" | "))
}

fn comparison(rows: &[Row]) -> String {
    let columns: BTreeSet<_> = rows.iter().flat_map(|row| row.cells.keys().copied()).collect();
    let names = columns.iter().map(|contender| contender.name());
    let header = ["Workload"].into_iter().chain(names).chain(["gpugc is"]);
    let rule = format!("|---|{}---|", "--:|".repeat(columns.len()));
    let mut lines = vec![line(header.map(String::from)), rule];
    lines.extend(rows.iter().map(|row| {
        let cells = columns.iter().map(|contender| cell(row.cells.get(contender), row.unit));
        let title = format!("{}, {}", row.title, row.unit.label());
        line([title].into_iter().chain(cells).chain([standing(row)]))
    }));
    lines.join("\n")
}

fn cell(cell: Option<&Cell>, unit: Unit) -> String {
    match cell {
        None => String::new(),
        Some(Cell::Failed(_)) => "failed".into(),
        Some(Cell::Remark(remark)) => remark.clone(),
        Some(Cell::Samples(samples)) => match (unit, &samples[..]) {
            (Unit::TimesPeak, [times]) => times.to_string(),
            (_, [only]) => number(*only),
            _ => spread(samples).unwrap_or_default(),
        },
    }
}

fn spread(samples: &[f64]) -> Option<String> {
    let [low, median, high] = [0.25, 0.5, 0.75].map(|share| quantile(samples, share));
    Some(format!("{} ±{:.0}%", number(median?), 50.0 * (high? - low?) / median?))
}

fn standing(row: &Row) -> String {
    match (&row.baseline, row.overhead(), row.lead()) {
        (Some(baseline), Some(times), _) => {
            let bare = spread(&baseline.samples).unwrap_or_default();
            format!("**{times:.3}×** the time of {} ({bare})", baseline.name)
        }
        (_, _, Some((peer, times))) if !matches!(row.unit, Unit::Times | Unit::TimesPeak) => {
            format!("**{}×** as fast as {}", number(times), peer.name())
        }
        _ => String::new(),
    }
}

fn scaling(all: &[Series]) -> String {
    let sizes = all[0].points.iter().map(|&(size, _)| grouped(size as u64));
    let header = [format!("ns, among so many {}", all[0].among)].into_iter().chain(sizes);
    let rule = format!("|---|{}", "--:|".repeat(all[0].points.len() + 1));
    let mut lines = vec![line(header.chain(["Growth".into()])), rule];
    lines.extend(all.iter().map(|series| {
        let cells = series.points.iter().map(|(_, point)| cell(Some(point), Unit::Nanoseconds));
        let growth = series.points.first().zip(series.points.last()).and_then(|(first, last)| {
            Some(format!("{}×", number(last.1.median()? / first.1.median()?)))
        });
        line([series.title.clone()].into_iter().chain(cells).chain([growth.unwrap_or_default()]))
    }));
    lines.join("\n")
}

/// Every allocator that was missing and every cell that failed, with the reason.
fn notes(results: &Results) -> Vec<String> {
    let mut missing = BTreeMap::<_, Vec<_>>::new();
    for (contender, cause) in &results.missing {
        missing.entry(cause).or_default().push(contender.name());
    }
    let missing =
        missing.iter().map(|(cause, names)| format!("- Missing: {}: {cause}", names.join(", ")));
    let compared = results
        .rows
        .iter()
        .flat_map(|row| row.cells.iter().map(|(&contender, cell)| (contender, &row.title, cell)));
    let scaled = results.scaling.iter().flat_map(|series| {
        series.points.iter().map(|(_, cell)| (Contender::Gpugc, &series.title, cell))
    });
    let failed = compared.chain(scaled).filter_map(|(contender, title, cell)| match cell {
        Cell::Failed(cause) => {
            Some(format!("- Failed: {} in \"{title}\": {cause}", contender.name()))
        }
        _ => None,
    });
    missing.chain(failed).collect()
}

/// Three significant digits, or all those before the point.
pub(crate) fn number(value: f64) -> String {
    match value {
        99.95.. => grouped(value.round() as u64),
        9.995.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

fn grouped(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", grouped(value / 1000), value % 1000),
    }
}

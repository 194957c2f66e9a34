//! The parts that gpugc runs alone, each against the same work without it.

mod cycles;
mod eviction;
mod growth;
mod launch;
mod scaling;

use std::collections::BTreeSet;
use std::time::Instant;

use crate::Result;
use crate::peers::Contender;
use crate::results::{Baseline, Cell, Results, Row};

/// Takes the number of rounds, and adds what it measures.
type Part = fn(usize, &mut Results);

pub(crate) const PARTS: [(&str, Part); 7] = [
    ("launch", launch::measure),
    ("growth", growth::measure),
    ("cycles", cycles::measure),
    ("eviction", eviction::measure),
    ("scaling/arrays", scaling::arrays),
    ("scaling/streams", scaling::streams),
    ("scaling/pressure", scaling::pressure),
];

/// gpugc's samples, and the baseline's that were taken beside them.
type Paired = (Vec<f64>, Vec<f64>);

fn fill(mut row: Row, baseline: &str, measured: Result<Paired>) -> Row {
    let cell = match measured {
        Ok((ours, samples)) => {
            row.baseline =
                (!samples.is_empty()).then(|| Baseline { name: baseline.into(), samples });
            Cell::Samples(ours)
        }
        Err(error) => Cell::Failed(error.to_string()),
    };
    row.cells.insert(Contender::Gpugc, cell);
    row
}

/// Adds the row, with `remark` for each peer in the table.
fn add_unrivalled(results: &mut Results, mut row: Row, remark: &str) {
    let columns: BTreeSet<_> = results.rows.iter().flat_map(|row| row.cells.keys()).collect();
    for &contender in columns {
        row.cells.entry(contender).or_insert_with(|| Cell::Remark(remark.into()));
    }
    results.rows.push(row);
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

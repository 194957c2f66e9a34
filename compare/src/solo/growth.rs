//! A first growth to the whole budget, against `cuMemAllocAsync` with an empty pool.
//!
//! Mapping costs about the same for a page of any size, so this is measured with the default pages
//! and with large ones.

use super::{Paired, fill, seconds};
use crate::allocators::Cudarc;
use crate::peers::Contender;
use crate::player::Allocator;
use crate::results::{Cell, Results, Row, Unit};
use crate::{Result, device};

const BUDGET: usize = 1 << 30;
const BLOCK: usize = 16 << 20;

pub(super) fn measure(rounds: usize, results: &mut Results) {
    for (key, title, page) in [
        ("growth/default", "First growth to a budget of 1 GiB", None),
        ("growth/large-pages", "The same with pages of 32 MiB", Some(32 << 20)),
    ] {
        let mut row = Row::new(key, title, Unit::Milliseconds);
        match results.no_gpu {
            None => row = fill(row, "cuMemAllocAsync", sample(rounds, page)),
            Some(_) => _ = row.cells.insert(Contender::Gpugc, Cell::Remark("needs a GPU".into())),
        }
        results.rows.push(row);
    }
}

fn sample(rounds: usize, page: Option<usize>) -> Result<Paired> {
    // It keeps the device's context alive between the rounds.
    let _context = device::open()?;
    let round = || {
        let builder =
            page.into_iter().fold(device::with_budget(BUDGET)?, gpugc::Builder::page_size);
        Ok((milliseconds(builder.build()?)?, milliseconds(Cudarc::open(None)?)?))
    };
    round()?;
    (0..rounds).map(|_| round()).collect()
}

fn milliseconds<A: Allocator>(allocator: A) -> Result<f64> {
    let (stream, mut blocks) = (allocator.stream()?, Vec::new());
    let grow = |_| allocator.allocate(BLOCK, &stream).map(|block| blocks.push(block));
    Ok(1e3 * seconds(|| (0..BUDGET / BLOCK).try_for_each(grow))?)
}

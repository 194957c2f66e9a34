//! Evacuation: making a free span by moving the blocks that are in its way to other free spans.
//!
//! That moves fewer bytes than the span is long, where a slide may move many times as many, but it
//! needs free spans that those blocks fit in. Each of the longest free spans is extended upwards and
//! downwards to the wanted length, and the cheapest of those ranges whose blocks all fit is cleared.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Ladder;
use super::census::is_idle;
use crate::error::{OutOfMemory, Result};
use crate::log::event;
use crate::memory::Pool;
use crate::space::{Neighbourhood, Occupant, Space, SpanId};
use crate::tuning::{EVACUATION_SPANS, MOST_EVACUATED_BLOCKS};

impl Ladder {
    /// Makes a free span of `len`, if that can be done by moving fewer bytes than that.
    pub(super) fn evacuate(
        &self,
        pool: &mut Pool,
        len: usize,
        report: &mut OutOfMemory,
    ) -> Result<Option<SpanId>> {
        let space = &pool.pages.space;
        let mut longest: Vec<_> = space.longest_free().take(EVACUATION_SPANS).collect();
        let mut ranges: Vec<_> = (longest.iter())
            .flat_map(|&span| [true, false].map(|upwards| (span, upwards)))
            .filter_map(|(span, upwards)| space.extend(span, len, upwards, MOST_EVACUATED_BLOCKS))
            .filter(|range| range.used_bytes() < len)
            .collect();
        ranges.sort_by_cached_key(Neighbourhood::used_bytes);
        let plan = ranges.into_iter().find_map(|range| {
            let is_movable = |moves: &Vec<_>| {
                moves.iter().all(|(block, _): &(Occupant, _)| is_idle(&self.memory, block))
            };
            plan(space, range, &longest).filter(is_movable)
        });
        let Some(moves) = plan else { return Ok(None) };
        let mut moved = 0;
        for (block, target) in &moves {
            let Some(placed) = self.relocate(pool, block, longest[*target])? else { break };
            moved += block.len;
            // The plan puts nothing more in a span that has been used up.
            longest[*target] = pool.pages.space.free_after(placed).unwrap_or(placed);
        }
        event!(DEBUG, "compact", bytes = moved, blocks = moves.len());
        report.moved += moved;
        Ok(pool.pages.space.fits(len).next())
    }
}

/// Gives each block of the range, from the longest, the tightest of the free spans outside it, as a
/// position in `free`.
fn plan(
    space: &Space,
    mut range: Neighbourhood,
    free: &[SpanId],
) -> Option<Vec<(Occupant, usize)>> {
    let outside = free.iter().enumerate().filter(|(_, span)| !range.free.contains(span));
    let mut targets: BTreeSet<_> =
        outside.map(|(position, &span)| (space.len(span), position)).collect();
    range.blocks.sort_unstable_by_key(|block| Reverse(block.len));
    let place = |block: Occupant| {
        let &(len, position) = targets.range((block.len, 0)..).next()?;
        targets.remove(&(len, position));
        targets.insert((len - block.len, position));
        Some((block, position))
    };
    range.blocks.into_iter().map(place).collect()
}

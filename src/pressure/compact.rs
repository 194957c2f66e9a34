//! Compaction: moving arrays that nobody holds, so that the free bytes come together.
//!
//! A *window* is a run of neighbours that begins and ends with a free span. Sliding its blocks
//! down leaves one free span, at the cost of the bytes between. For each free span there is one
//! shortest window with enough free bytes; they are tried from the cheapest, and only then checked
//! for blocks that cannot move. *Packing* slides everything, across holes too.

use std::collections::BTreeSet;

use super::Ladder;
use super::census::is_idle;
use crate::error::{OutOfMemory, Result};
use crate::log::event;
use crate::memory::Pool;
use crate::space::{Cursor, Occupant, SpanId};
use crate::tuning::{MOVES_PER_EVICTION, SPANS_PER_REQUEST};

impl Ladder {
    /// Makes a free span of `len` by sliding or, failing that, by remapping free pages. With
    /// `cheap_only` it only moves blocks, and only where that costs less than evicting `len` would.
    pub(super) fn compact(
        &self,
        pool: &mut Pool,
        len: usize,
        cheap_only: bool,
        report: &mut OutOfMemory,
    ) -> Result<Option<SpanId>> {
        let order = &self.memory.order;
        pool.pages.map_all_room(len, order)?;
        if let Some(span) = pool.pages.space.fits(len).next() {
            return Ok(Some(span));
        }
        let slid = self.slide_to_fit(pool, len, cheap_only, report)?;
        if slid.is_some() || cheap_only {
            return Ok(slid);
        }
        let span = pool.pages.remap(len, order)?;
        Ok(span.inspect(|_| event!(DEBUG, "compact/remap", bytes = len)))
    }

    /// Makes a free span of `len` by moving blocks alone.
    pub(super) fn slide_to_fit(
        &self,
        pool: &mut Pool,
        len: usize,
        cheap_only: bool,
        report: &mut OutOfMemory,
    ) -> Result<Option<SpanId>> {
        if cheap_only && let Some(span) = self.evacuate(pool, len, report)? {
            return Ok(Some(span));
        }
        let Some(window) = self.cheapest_window(pool, len, cheap_only) else { return Ok(None) };
        let moved = self.slide(pool, &window)?;
        event!(DEBUG, "compact", bytes = moved, blocks = window.len());
        report.moved += moved;
        // A slide stops short if another thread guards one of its arrays meanwhile.
        Ok(pool.pages.space.fits(len).next())
    }

    /// The blocks of the window that moves the fewest bytes, in address order.
    fn cheapest_window(&self, pool: &Pool, len: usize, cheap_only: bool) -> Option<Vec<Occupant>> {
        let space = &pool.pages.space;
        let worthwhile =
            |moved: usize, gained: usize| !cheap_only || moved / MOVES_PER_EVICTION <= gained;
        // Among very many spans the average is a good guide, and much cheaper than the search.
        if space.free_span_count() > SPANS_PER_REQUEST
            && !worthwhile(space.used_bytes(), space.free_bytes())
        {
            return None;
        }
        let free = space.free_spans();
        let movable_after = |position: usize| {
            let blocks = space.occupants_after(free[position].0)?;
            blocks.iter().all(|block| is_idle(&self.memory, block)).then_some(blocks)
        };
        let ample = len.saturating_mul(free.len() / SPANS_PER_REQUEST).min(space.free_bytes() / 2);
        let mut between: Vec<Option<Vec<Occupant>>> = vec![None; free.len()];
        let mut blocked = BTreeSet::new();
        for wanted in [ample, len].into_iter().skip(usize::from(ample <= len)) {
            let mut windows = Vec::new();
            let (mut end, mut gathered) = (0, 0);
            for first in 0..free.len() {
                while gathered < wanted && end < free.len() {
                    (gathered, end) = (gathered + free[end].1.len(), end + 1);
                }
                if gathered >= wanted {
                    let cost = free[end - 1].1.end - free[first].1.start - gathered;
                    windows.extend(worthwhile(cost, wanted).then_some((cost, first, end - 1)));
                }
                gathered -= free[first].1.len();
            }
            windows.sort_unstable();
            for (_, first, last) in windows {
                if blocked.range(first..last).next().is_some() {
                    continue;
                }
                let obstacle = (first..last).find(|&position| {
                    if between[position].is_none() {
                        between[position] = movable_after(position);
                    }
                    between[position].is_none()
                });
                match obstacle {
                    Some(position) => _ = blocked.insert(position),
                    None => return Some(between.drain(first..last).flatten().flatten().collect()),
                }
            }
        }
        None
    }

    /// Moves each block into the free span before it. Returns the bytes moved.
    fn slide(&self, pool: &mut Pool, blocks: &[Occupant]) -> Result<usize> {
        let mut moved = 0;
        for block in blocks {
            let Some(target) = pool.pages.space.free_before(block.span) else { break };
            if self.relocate(pool, block, target)?.is_none() {
                break;
            }
            moved += block.len;
        }
        Ok(moved)
    }

    pub(super) fn relocate(
        &self,
        pool: &mut Pool,
        block: &Occupant,
        target: SpanId,
    ) -> Result<Option<SpanId>> {
        let (memory, space) = (&*self.memory, &mut pool.pages.space);
        memory
            .with_header(block, |_, state| state.relocate(target, block.owner, space, memory))
            .unwrap_or(Ok(None))
    }

    /// Moves every block that can move as far down as it will go, mapping pages under it where the
    /// budget or free pages elsewhere allow. Returns the bytes moved.
    pub(super) fn pack(&self, pool: &mut Pool) -> Result<usize> {
        if pool.pages.stranded() < pool.pages.limits.page {
            return Ok(0);
        }
        let blocks: Vec<_> = pool.pages.space.occupants().collect();
        let (mut cursor, mut moved) = (Cursor::Region(0), 0);
        for block in blocks.iter().filter(|block| is_idle(&self.memory, block)) {
            while let Some(gap) = pool.pages.space.gap(cursor) {
                let adjacent = gap.until == Some(block.span);
                let reachable = gap.len > 0 && (adjacent || gap.len >= block.len);
                let len = gap.len.min(block.len);
                let target = if reachable && pool.pages.back(gap.first, len, &self.memory.order)? {
                    Some(gap.first)
                } else if adjacent {
                    pool.pages.space.free_before(block.span)
                } else {
                    cursor = gap.next;
                    continue;
                };
                let placed =
                    target.map_or(Ok(None), |target| self.relocate(pool, block, target))?;
                moved += placed.map_or(0, |_| block.len);
                cursor = Cursor::After(placed.unwrap_or(block.span));
                break;
            }
        }
        event!(DEBUG, "compact/all", bytes = moved);
        Ok(moved)
    }
}

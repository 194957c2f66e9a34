//! Counts what is using each block, to decide what can move and to explain a failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::memory::{ArrayHeader, ArrayState, DeviceState, Group, Residency};
use crate::space::{Occupant, Pages};
use crate::thread;

#[derive(Clone, Copy, PartialEq, Eq)]
enum BlockUse {
    GuardedHere,
    GuardedElsewhere,
    Pinned,
    Idle,
    /// Another thread is giving the block to an array, or taking it away.
    InFlux,
}

fn use_of(memory: &DeviceState, occupant: &Occupant) -> BlockUse {
    let classify = |header: &Arc<ArrayHeader>, state: &mut ArrayState| {
        let is_own = |group: Group| group.holder.thread() == Some(thread::id());
        if state.is_pinned() {
            BlockUse::Pinned
        } else if state.borrows.groups().any(is_own) {
            BlockUse::GuardedHere
        } else if !state.borrows.is_empty() {
            BlockUse::GuardedElsewhere
        } else if header.is_owned(state) {
            BlockUse::Idle
        } else {
            BlockUse::InFlux
        }
    };
    memory.with_header(occupant, classify).unwrap_or(BlockUse::InFlux)
}

/// As [`use_of`] giving [`BlockUse::Idle`], in a time that does not grow with the array's guards.
pub(super) fn is_idle(memory: &DeviceState, occupant: &Occupant) -> bool {
    memory.with_header(occupant, |header, state| state.borrows.is_empty() && header.is_owned(state))
        == Some(true)
}

/// The bytes of each use.
#[derive(Default)]
pub(super) struct Census {
    pub(super) guarded_here: usize,
    pub(super) guarded_elsewhere: usize,
    pub(super) pinned: usize,
    pub(super) idle: usize,
    pub(super) in_flux: usize,
    /// The time spent waiting for other threads' uploads.
    pub(super) waited: Duration,
    /// The pages that guarded and pinned blocks touch.
    pub(super) held_pages: usize,
}

impl Census {
    pub(super) fn take(memory: &DeviceState, pages: &Pages) -> Self {
        let (mut census, mut counted_to) = (Self::default(), 0);
        for occupant in pages.space.occupants() {
            let mut usage = use_of(memory, &occupant);
            if usage == BlockUse::InFlux
                && let Some(header) = memory.table.get(occupant.owner)
                && matches!(header.lock().residency, Residency::InTransit)
            {
                // Who holds the array is known only once its upload has been queued.
                let start = Instant::now();
                drop(header.lock_settled());
                census.waited += start.elapsed();
                usage = use_of(memory, &occupant);
            }
            *match usage {
                BlockUse::GuardedHere => &mut census.guarded_here,
                BlockUse::GuardedElsewhere => &mut census.guarded_elsewhere,
                BlockUse::Pinned => &mut census.pinned,
                BlockUse::Idle => &mut census.idle,
                BlockUse::InFlux => &mut census.in_flux,
            } += occupant.len;
            if !matches!(usage, BlockUse::Idle | BlockUse::InFlux) {
                let touched = pages.space.touched_pages(occupant.span, pages.limits.page);
                census.held_pages += touched.end - touched.start.max(counted_to);
                counted_to = touched.end;
            }
        }
        census
    }

    /// The bytes that no eviction could give to a request, which may share a page with a held block
    /// at each of its ends.
    pub(super) fn certainly_held(&self, Pages { limits, .. }: &Pages) -> usize {
        let by_pages = self.held_pages.saturating_sub(2 * limits.page);
        if limits.virtual_memory { self.held().max(by_pages) } else { self.held() }
    }

    pub(super) fn held(&self) -> usize {
        self.guarded_here + self.guarded_elsewhere + self.pinned
    }
}

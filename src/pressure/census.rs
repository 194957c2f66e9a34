//! Counts what is using each block, to decide what can move and to explain a failure.

use std::sync::Arc;

use crate::memory::{ArrayHeader, ArrayState, DeviceState, Holder};
use crate::space::{Occupant, Pages};
use crate::thread;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    GuardedHere,
    GuardedElsewhere,
    Pinned,
    Idle,
    /// Another thread is giving the block to an array, or taking it away.
    InFlux,
}

pub(super) fn use_of(memory: &DeviceState, occupant: &Occupant) -> Use {
    let classify = |header: &Arc<ArrayHeader>, state: &mut ArrayState| {
        let held_by = |holder| state.borrows.iter().any(|record| record.holder == holder);
        if held_by(Holder::Pin) || held_by(Holder::Graph) {
            Use::Pinned
        } else if held_by(Holder::Guard(thread::id())) {
            Use::GuardedHere
        } else if !state.borrows.is_empty() {
            Use::GuardedElsewhere
        } else if header.handles() > 0 {
            Use::Idle
        } else {
            Use::InFlux
        }
    };
    memory.with_header(occupant, classify).unwrap_or(Use::InFlux)
}

/// The bytes of each use.
#[derive(Default)]
pub(super) struct Census {
    pub(super) guarded_here: usize,
    pub(super) guarded_elsewhere: usize,
    pub(super) pinned: usize,
    pub(super) idle: usize,
    pub(super) in_flux: usize,
    /// The pages that guarded and pinned blocks touch.
    pub(super) held_pages: usize,
}

impl Census {
    pub(super) fn take(memory: &DeviceState, pages: &Pages) -> Self {
        let (mut census, mut counted_to) = (Self::default(), 0);
        for occupant in pages.space.occupants() {
            let usage = use_of(memory, &occupant);
            if let Some(header) = memory.table.get(occupant.owner).filter(|_| usage == Use::InFlux)
            {
                // An upload can outlast the patience of a request, so that waits here instead.
                drop(header.lock_settled());
            }
            *match usage {
                Use::GuardedHere => &mut census.guarded_here,
                Use::GuardedElsewhere => &mut census.guarded_elsewhere,
                Use::Pinned => &mut census.pinned,
                Use::Idle => &mut census.idle,
                Use::InFlux => &mut census.in_flux,
            } += occupant.len;
            if !matches!(usage, Use::Idle | Use::InFlux) {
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

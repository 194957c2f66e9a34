//! Shows each call for guards to the eviction policy while it is learning, and to a log of uses.

use std::mem;
use std::sync::Arc;

use super::borrow::{Access, BorrowRequest, Purpose};
use super::state::StreamState;
use crate::error::Result;
use crate::memory::{Announcement, ArrayUse, Detour};

impl StreamState {
    /// Runs `open`, which opens these borrows. The copies that the policy then starts are queued
    /// behind the loads that this call needs.
    pub(super) fn with_uses_noted<R>(
        &self,
        wants: &[BorrowRequest],
        open: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let detours = self.memory.detours();
        if !detours.any() || !self.is_free_of_captures() {
            return open();
        }
        let (order, learning) = (&self.memory.order, detours.has(Detour::Learning));
        let uses = || wants.iter().filter(|want| !want.range.is_empty());
        if learning {
            if !self.is_adopted() {
                // With an event before each launch, a copy waits only for its array's last kernel.
                order.stamp_eagerly(self.id());
            }
            self.allocator.note_launch(uses().map(use_of).collect());
        }
        let opened = open()?;
        if learning {
            self.allocator.work_ahead();
        }
        // A pin may serve any number of launches.
        if detours.has(Detour::Logging) && uses().any(|want| want.purpose != Purpose::Pin) {
            let uses = uses().map(|want| (want.header.index, action(want.access)));
            self.memory.with_log(|log, _| log.guarded(uses, self.id(), order));
        }
        Ok(opened)
    }
}

fn action(access: Access) -> &'static str {
    match access {
        Access::Read => "read",
        Access::Write => "write",
        Access::Overwrite => "overwrite",
    }
}

fn use_of(want: &BorrowRequest) -> ArrayUse {
    let mut state = want.header.lock();
    let announcement = state.extras.as_mut().and_then(|extras| extras.announcement.as_mut());
    let announcement = announcement.map(|it| Announcement {
        steps: Arc::clone(&it.steps),
        is_fresh: mem::take(&mut it.is_fresh),
    });
    ArrayUse {
        index: want.header.index,
        generation: state.generation,
        len: state.capacity,
        leaves_dirty: want.access != Access::Read || state.residency.backing().is_none(),
        overwrites: want.access == Access::Overwrite,
        announcement,
    }
}

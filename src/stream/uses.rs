//! Shows each call for guards to the eviction policy while it is learning, and to a log of uses.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::borrow::{BorrowRequest, Purpose};
use super::state::StreamState;
use crate::error::Result;
use crate::memory::{Access, Announcement, ArrayUse, Detour, Uses};
use crate::order::Recording;
use crate::thread;
use crate::tuning::BYTES_BETWEEN_EVENTS;

impl StreamState {
    /// Runs `open`, which opens these borrows. The copies that the policy then starts are queued
    /// behind the loads that this call needs.
    pub(super) fn with_uses_noted<R>(
        &self,
        wants: &[BorrowRequest],
        open: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let detours = self.memory.detours();
        // A recomputation is no part of the program's own order.
        if !detours.any() || !self.is_free_of_captures() || thread::is_recomputing() {
            return open();
        }
        let learning = detours.has(Detour::Learning);
        let uses = || wants.iter().filter(|want| !want.range.is_empty());
        if learning {
            let uses: Uses = uses().map(use_of).collect();
            self.record_if_due(uses.iter().map(|used| used.len).fold(0, usize::saturating_add));
            self.allocator.note_launch(uses);
        }
        let opened = open()?;
        if learning {
            self.allocator.work_ahead();
        }
        // A pin may serve any number of launches.
        if detours.has(Detour::Logging) && uses().any(|want| want.purpose != Purpose::Pin) {
            let uses = uses().map(|want| (want.header.index, action(want.access)));
            self.memory.with_log(|log, _| log.guarded(uses, self.id(), &self.memory.order));
        }
        Ok(opened)
    }

    /// Counts the end of a pin as a use. The policy has passed over the array while it was pinned,
    /// and would not otherwise learn that it can be evicted again.
    pub(crate) fn note_unpinning(&self, want: &BorrowRequest) {
        if self.memory.detours().has(Detour::Learning) && !self.memory.driver().forked() {
            self.allocator
                .note_launch(Uses::from_iter([ArrayUse { ends_pin: true, ..use_of(want) }]));
        }
    }

    /// Records an event now and then, before a launch that touches `bytes`, so that a copy waits for
    /// little more than its own array's last kernel.
    fn record_if_due(&self, bytes: usize) {
        let touched = self.touched_since_event.load(Relaxed);
        let is_due = touched >= BYTES_BETWEEN_EVENTS
            && self.reference.adopted != Some(Recording::Eager)
            && self.is_capturing().is_ok();
        if is_due {
            self.memory.order.stamp_eagerly(self.id());
        }
        self.touched_since_event
            .store(if is_due { bytes } else { touched.saturating_add(bytes) }, Relaxed);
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
        ends_pin: false,
        announcement,
    }
}

//! Finds out whether a stream has an open guard, which a capture must know before it begins.
//!
//! Counting guards would slow the fast path, and visiting every array would slow each capture. So
//! an array is listed at its first guard, and a capture visits only the listed arrays and drops
//! those that have no guard. Until the first capture every array counts as listed, so other
//! programs pay nothing.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use super::DeviceState;
use super::header::ArrayHeader;
use super::state::ArrayState;
use crate::order::StreamRef;
use crate::shim::AtomicBool;
use crate::space::ArrayIndex;
use crate::sync::{Mutex, Rank};

pub(crate) struct GuardedArrays {
    lists_all: AtomicBool,
    /// Held for a whole visit, since the arrays are off the list meanwhile.
    visit: Mutex<()>,
    listed: Mutex<FxHashSet<ArrayIndex>>,
}

impl GuardedArrays {
    pub(super) fn new() -> Self {
        let (visit, listed) =
            (Mutex::with_default(Rank::GuardedVisit), Mutex::with_default(Rank::GuardedList));
        Self { lists_all: AtomicBool::new(true), visit, listed }
    }

    /// For a header that is entering the table, whose lock orders this against the first visit.
    pub(super) fn lists_all(&self) -> bool {
        self.lists_all.load(Relaxed)
    }

    /// A guard calls this before it checks for a capture, so that one of the two sees the other.
    pub(crate) fn list(&self, state: &mut ArrayState, index: ArrayIndex) {
        if !mem::replace(&mut state.listed_as_guarded, true) {
            self.listed.lock().insert(index);
        }
    }
}

impl DeviceState {
    pub(crate) fn has_open_guard(&self, stream: StreamRef) -> bool {
        let (guarded, mut found) = (&self.guarded, false);
        let _one_at_a_time = guarded.visit.lock();
        let visit = |header: Arc<ArrayHeader>| {
            let mut state = header.lock();
            state.listed_as_guarded = false;
            let guards: Vec<_> =
                state.borrows.groups().filter(|group| group.holder.is_guard()).collect();
            if !guards.is_empty() {
                guarded.list(&mut state, header.index);
            }
            found |= guards.iter().any(|group| group.stream == stream);
        };
        if guarded.lists_all.swap(false, Relaxed) {
            self.table.iter().for_each(visit);
        } else {
            let listed = mem::take(&mut *guarded.listed.lock());
            listed.into_iter().filter_map(|index| self.table.get(index)).for_each(visit);
        }
        found
    }
}

//! What arrays say about themselves, for reports.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::DeviceState;
use super::header::ArrayHeader;
use super::residency::Residency;
use super::state::ArrayState;
use crate::info::ArrayInfo;

impl ArrayHeader {
    /// Whether it is a live array that holds memory, on the device or the host.
    pub(crate) fn holds_data(&self, state: &ArrayState) -> bool {
        let alive = self.is_owned(state) || !state.borrows.is_empty();
        // A window that is off the device counts as part of its array.
        let is_counted = !state.is_window() || state.block().is_some();
        alive && is_counted && state.capacity > 0 && !matches!(state.residency, Residency::Freed)
    }

    pub(crate) fn describe(&self, state: &ArrayState) -> ArrayInfo {
        let source = self.source().map(|source| format!("{}:{}", source.file(), source.line()));
        ArrayInfo {
            bytes: state.capacity,
            label: state
                .extras
                .as_ref()
                .and_then(|extras| extras.label.as_deref())
                .map(String::from),
            source: source.unwrap_or_default(),
            resident: state.block().is_some(),
            handles: self.handles(),
            guarded: state.borrows.iter().any(|record| record.holder.is_guard()),
            pinned: state.is_pinned(),
            reloads: state.extras.as_ref().map_or(0, |extras| extras.reloads),
            recomputations: state.extras.as_ref().map_or(0, |extras| extras.recomputations),
            dropped: state.is_dropped(),
            retained: state.is_retained(),
            window: state.is_window(),
        }
    }
}

impl DeviceState {
    /// The largest arrays, those on the device first. `visit` sees every array on the way.
    pub(crate) fn largest_arrays(
        &self,
        count: usize,
        mut visit: impl FnMut(&ArrayState),
    ) -> Vec<ArrayInfo> {
        self.top_arrays(count, |state| {
            visit(state);
            Some((state.block().is_some(), state.capacity))
        })
    }

    /// The arrays that have come back most often, and of those the largest.
    pub(crate) fn most_reloaded_arrays(&self, count: usize) -> Vec<ArrayInfo> {
        self.top_arrays(count, |state| {
            Some((state.extras.as_ref()?.reloads, state.capacity))
                .filter(|&(reloads, _)| reloads > 0)
        })
    }

    /// The arrays that have been recomputed most often, and of those the largest.
    pub(crate) fn most_recomputed_arrays(&self, count: usize) -> Vec<ArrayInfo> {
        self.top_arrays(count, |state| {
            Some((state.extras.as_ref()?.recomputations, state.capacity))
                .filter(|&(times, _)| times > 0)
        })
    }

    fn top_arrays<K: Ord>(
        &self,
        count: usize,
        mut rank: impl FnMut(&ArrayState) -> Option<K>,
    ) -> Vec<ArrayInfo> {
        let mut top = BinaryHeap::new();
        for header in self.table.iter() {
            let state = header.lock();
            if header.holds_data(&state)
                && let Some(rank) = rank(&state)
            {
                top.push(Reverse((rank, Reverse(header.index))));
                if top.len() > count {
                    top.pop();
                }
            }
        }
        let describe = |Reverse((_, Reverse(index)))| {
            let header = self.table.get(index)?;
            let state = header.lock();
            header.holds_data(&state).then(|| header.describe(&state))
        };
        top.into_sorted_vec().into_iter().filter_map(describe).collect()
    }

    /// What the device has in use besides the runtime's pages. `None` on the host back end.
    pub(crate) fn foreign_bytes(&self) -> Option<usize> {
        let (driver, pool) = (self.driver(), self.pool());
        let total = driver.info().memory.filter(|_| driver.check().is_ok())?;
        let free = driver.in_cleanup(driver.call(|device| device.free_memory()))?;
        Some(total.saturating_sub(free).saturating_sub(pool.pages.reserved()))
    }
}

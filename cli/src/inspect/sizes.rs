//! A histogram of the requested sizes, by powers of two.

use std::collections::BTreeMap;

use serde::Serialize;

#[derive(Default, Serialize)]
pub(super) struct Class {
    pub(super) min_size: u64,
    pub(super) max_size: u64,
    pub(super) allocations: u64,
    pub(super) bytes: u64,
}

#[derive(Default)]
pub(super) struct Sizes(BTreeMap<u64, Class>);

impl Sizes {
    pub(super) fn add(&mut self, size: u64) {
        let min_size = size.checked_ilog2().map_or(0, |power| 1u64 << power);
        let max_size = min_size | min_size.saturating_sub(1);
        let class =
            self.0.entry(min_size).or_insert(Class { min_size, max_size, ..Class::default() });
        class.allocations += 1;
        class.bytes = class.bytes.saturating_add(size);
    }

    /// Those that are not empty, from the smallest size up.
    pub(super) fn classes(self) -> Vec<Class> {
        self.0.into_values().collect()
    }
}

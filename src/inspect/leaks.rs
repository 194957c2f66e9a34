//! What outlives a closure.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::report::{growth, section};
use crate::error::{Error, Result};
use crate::info::{ArrayInfo, ResourceInfo};
use crate::memory::ArrayHeader;
use crate::runtime::Runtime;
use crate::size::Bytes;

const ARRAYS_PRINTED: usize = 20;

/// What [`Runtime::check_leaks`] found.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Leaks {
    /// The arrays that were made meanwhile and are still alive, the largest first.
    pub arrays: Vec<ArrayInfo>,
    /// How many more resources of each kind there are, leaving out unused cache entries.
    pub resources: Vec<ResourceInfo>,
    /// The average growth, over the rounds after the first, in device memory that is not the
    /// runtime's. `None` with one round, and on the host back end. Other processes count too.
    pub foreign_growth_per_round: Option<isize>,
}

impl Leaks {
    /// Whether no array or resource outlived the closure, and the device's other memory did not
    /// grow.
    pub fn is_empty(&self) -> bool {
        self.arrays.is_empty()
            && self.resources.is_empty()
            && self.foreign_growth_per_round <= Some(0)
    }
}

impl Runtime {
    /// Runs `work` for some rounds, and lists what outlived it. It calls
    /// [`perform_gc`](Self::perform_gc) before and after, so garbage and caches do not count; what
    /// other threads make meanwhile does.
    ///
    /// ```
    /// # let rt = gpugc::Runtime::builder().build()?;
    /// # let stream = rt.stream()?;
    /// let mut kept = Vec::new();
    /// let leaks = rt.check_leaks(3, || kept.push(rt.zeros::<f32>(64, &stream)))?;
    /// assert_eq!(leaks.arrays.len(), 3, "{leaks}");
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    pub fn check_leaks(&self, rounds: usize, mut work: impl FnMut()) -> Result<Leaks> {
        if rounds == 0 {
            return Err(Error::bad_setting("rounds", "a leak check needs at least one"));
        }
        let memory = self.memory();
        self.perform_gc()?;
        let identity = |header: Arc<ArrayHeader>| {
            let state = header.lock();
            header.holds_data(&state).then_some((header.index, state.generation))
        };
        let old: FxHashSet<_> = memory.table.iter().filter_map(identity).collect();
        let old_resources: FxHashMap<_, _> =
            self.resources().by_kind().into_iter().map(|old| (old.kind.clone(), old)).collect();

        // The first round loads libraries and kernels, which is no leak.
        work();
        self.perform_gc()?;
        let warm = memory.foreign_bytes();
        (1..rounds).for_each(|_| work());
        self.perform_gc()?;

        let mut leaks = Leaks::default();
        for header in memory.table.iter() {
            let state = header.lock();
            if header.holds_data(&state)
                && !state.is_window()
                && !old.contains(&(header.index, state.generation))
            {
                leaks.arrays.push(header.describe(&state));
            }
        }
        leaks.arrays.sort_by_key(|array| Reverse(array.bytes));
        for mut kind in self.resources().by_kind() {
            if let Some(old) = old_resources.get(&kind.kind) {
                (kind.count, kind.bytes) =
                    (kind.count.saturating_sub(old.count), kind.bytes.saturating_sub(old.bytes));
            }
            leaks.resources.extend((kind.count > 0).then_some(kind));
        }
        let grown = growth(warm, memory.foreign_bytes());
        leaks.foreign_growth_per_round =
            grown.and_then(|bytes| bytes.checked_div(rounds as isize - 1));
        Ok(leaks)
    }
}

impl fmt::Display for Leaks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return writeln!(f, "Nothing leaked");
        }
        let title = format!("{} arrays are still alive", self.arrays.len());
        section(f, &title, &self.arrays[..self.arrays.len().min(ARRAYS_PRINTED)])?;
        section(f, "Resources that are still alive", &self.resources)?;
        match self.foreign_growth_per_round {
            Some(bytes @ 1..) => {
                writeln!(f, "Memory that is not ours grew by {} a round", Bytes(bytes as usize))
            }
            _ => Ok(()),
        }
    }
}

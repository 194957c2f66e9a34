//! When each array of a log will be used, and so the least that any eviction policy must load.
//!
//! The uses are kept in launch order, and each is linked to the next use of the same array. Nothing
//! is kept for a log without launches.

use std::collections::{BTreeMap, HashMap};
use std::iter;
use std::num::NonZeroUsize;

use crate::failure::Failure;
use crate::log::{Access, Launch};

struct Node {
    /// The index of its launch.
    launch: u64,
    bytes: u64,
    /// It needs the contents that an earlier use left.
    needs_contents: bool,
    next: Option<NonZeroUsize>,
}

/// A launch, by the bytes of its arrays.
#[derive(Clone, Copy, Default)]
pub(crate) struct Largest {
    pub(crate) bytes: u64,
    pub(crate) line: u64,
}

#[derive(Default)]
pub(crate) struct Schedule {
    uses: Vec<Node>,
    /// The first use of each array, by the line that allocated it.
    first: HashMap<u64, usize>,
    /// For each slot, the line that allocated the array last used there, and that use.
    latest: Vec<Option<(u64, usize)>>,
    launches: u64,
    nanoseconds: u128,
    largest: Largest,
}

impl Schedule {
    pub(crate) fn push(&mut self, launch: &Launch) -> Result<(), Failure> {
        let count = launch.uses.len();
        let reserved = self.uses.try_reserve(count).and_then(|()| self.first.try_reserve(count));
        reserved.map_err(|_| Failure::failed("out of host memory for the log's uses"))?;
        for used in &launch.uses {
            let index = self.uses.len();
            self.latest.resize(self.latest.len().max(used.slot + 1), None);
            let previous = self.latest[used.slot].replace((used.allocated_at, index));
            let previous = previous.filter(|&(line, _)| line == used.allocated_at);
            match previous {
                Some((_, previous)) => self.uses[previous].next = NonZeroUsize::new(index),
                None => _ = self.first.insert(used.allocated_at, index),
            }
            let needs_contents = previous.is_some() && used.access != Access::Overwrite;
            self.uses.push(Node {
                launch: self.launches,
                bytes: used.bytes,
                needs_contents,
                next: None,
            });
        }
        // The arrays are all live, and the reader refuses a log whose live bytes overflow.
        let bytes = launch.uses.iter().map(|used| used.bytes).sum();
        if bytes > self.largest.bytes || self.is_empty() {
            self.largest = Largest { bytes, line: launch.line };
        }
        self.launches += 1;
        self.nanoseconds += u128::from(launch.nanoseconds);
        Ok(())
    }

    /// Whether the log has no launches, and so is not a log of uses.
    pub(crate) fn is_empty(&self) -> bool {
        self.launches == 0
    }

    pub(crate) fn launches(&self) -> u64 {
        self.launches
    }

    /// The sum of the launches' recorded times.
    pub(crate) fn seconds(&self) -> f64 {
        self.nanoseconds as f64 / 1e9
    }

    /// The first of the largest launches.
    pub(crate) fn largest(&self) -> Largest {
        self.largest
    }

    /// The indices of the launches that use the array allocated at `line`, in rising order.
    pub(crate) fn launches_of(&self, line: u64) -> impl Iterator<Item = u64> {
        let first = self.first.get(&line).map(|&index| &self.uses[index]);
        iter::successors(first, |node| Some(&self.uses[node.next?.get()])).map(|node| node.launch)
    }

    /// The fewest bytes that can be loaded under `budget`, or `None` if a launch does not fit.
    ///
    /// This is Belady's rule applied to single bytes: evict those whose next use is furthest away.
    /// An array takes room only between two uses of which the second needs its contents. A runtime
    /// that evicts whole arrays, or has any fragmentation, can only load more.
    pub(crate) fn least_loaded_bytes(&self, budget: u64) -> Option<u64> {
        // The resident bytes of the arrays that are not in use, by the index of their next use.
        let mut idle = BTreeMap::<usize, u64>::new();
        let (mut idle_bytes, mut loaded, mut index) = (0, 0u64, 0);
        for uses in self.uses.chunk_by(|a, b| a.launch == b.launch) {
            let mut room = budget;
            for node in uses {
                let resident = idle.remove(&index).unwrap_or(0);
                if node.needs_contents {
                    loaded = loaded.saturating_add(node.bytes - resident);
                }
                idle_bytes -= resident;
                room = room.checked_sub(node.bytes)?;
                index += 1;
            }
            while idle_bytes > room
                && let Some(mut furthest) = idle.last_entry()
            {
                let cut = (idle_bytes - room).min(*furthest.get());
                idle_bytes -= cut;
                *furthest.get_mut() -= cut;
                if *furthest.get() == 0 {
                    furthest.remove();
                }
            }
            for node in uses {
                if let Some(next) = node.next
                    && self.uses[next.get()].needs_contents
                {
                    idle.insert(next.get(), node.bytes);
                    idle_bytes += node.bytes;
                }
            }
        }
        Some(loaded)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::log::Use;

    /// A word is a launch, and a letter an array of 10 bytes: read, or overwritten if a capital.
    fn schedule(launches: &str) -> Schedule {
        let used = |letter: u8| {
            let access = if letter.is_ascii_uppercase() { Access::Overwrite } else { Access::Read };
            let name = letter.to_ascii_lowercase();
            Use { access, slot: name.into(), allocated_at: name.into(), bytes: 10 }
        };
        let mut schedule = Schedule::default();
        for word in launches.split(' ') {
            let uses = word.bytes().map(used).collect();
            let launch = Launch { line: 1, at: Duration::ZERO, stream: 0, nanoseconds: 1, uses };
            schedule.push(&launch).unwrap();
        }
        schedule
    }

    #[test]
    fn the_bound_matches_cases_worked_by_hand() {
        for (launches, budget, least) in [
            ("A B C a b c", 30, Some(0)),
            // Only b goes, to make room for c. LRU would load all three.
            ("A B C a b c", 20, Some(10)),
            ("A B C a b c", 25, Some(5)),
            ("A B C a b c", 10, Some(30)),
            // Loading b pushes out a, and loading a pushes out c.
            ("A B C a b c a b c", 20, Some(30)),
            // A first use loads nothing, and an array with no more uses takes no room.
            ("a b c d a", 20, Some(0)),
            // Nor do contents that will be overwritten.
            ("A B C A b", 20, Some(0)),
            ("A B A", 10, Some(0)),
            // A launch needs all its arrays at once.
            ("A BC a", 20, Some(10)),
            ("A BC a", 19, None),
        ] {
            let found = schedule(launches).least_loaded_bytes(budget);
            assert_eq!(found, least, "{launches} in {budget}");
        }
    }

    #[test]
    fn lists_the_launches_of_each_array() {
        let schedule = schedule("A B  ab A");
        let launches =
            [b'a', b'b', b'c'].map(|name| Vec::from_iter(schedule.launches_of(name.into())));
        assert_eq!(launches, [&[0, 3, 4][..], &[1, 3], &[]]);
    }
}

//! Makes one device's complete list of allocations and frees.
//!
//! The history is a ring buffer that may have been started late, and the segments say what was
//! live at its end. A block is older than the history if the history frees it without allocating
//! it, or if it is in a segment and the history never names its address. Those blocks come first,
//! so that live bytes are right from the history's first entry on.
//!
//! A block is freed at `free_completed`, when its memory can be used again. One that still awaits
//! that is freed at the end, since the program did not leak it. Any other difference between the
//! history and the segments means that recording was paused, and the segments are believed.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::layout::{Segment, State, TraceAction, TraceEntry};
use super::sites::Sites;
use super::stack::Stack;
use crate::log::Action;

#[derive(Clone, Copy)]
pub(super) struct Change {
    pub(super) action: Action,
    pub(super) at: Duration,
    pub(super) address: u64,
    pub(super) bytes: u64,
    pub(super) stream: u64,
    pub(super) site: usize,
}

/// A block that a segment shows as live.
struct Active<'s, 'a> {
    bytes: u64,
    stream: u64,
    stack: Option<&'s Stack<'a>>,
    awaits_free: bool,
}

#[derive(Default)]
pub(super) struct History {
    pub(super) changes: Vec<Change>,
    /// The number of blocks that are older than the history.
    pub(super) earlier: usize,
    /// The number of allocations and frees that it must have missed.
    pub(super) missed: usize,
    pub(super) seconds: Option<f64>,
}

impl History {
    pub(super) fn of<'a>(
        segments: &[&Segment<'a>],
        trace: &[TraceEntry<'a>],
        sites: &mut Sites<'a>,
    ) -> Self {
        let mut history = Self::default();
        let (mut earlier, last_seen) = history.follow(trace, sites);
        let end = history.changes.last().map_or(Duration::ZERO, |change| change.at);
        let active = active_blocks(segments);
        let mut at_end = Vec::new();
        for (&address, seen) in &last_seen {
            let Seen::Live { index, awaits_free } = *seen else { continue };
            // A snapshot that was reduced to its history has no segments to compare with.
            let is_gone = !segments.is_empty() && !active.contains_key(&address);
            history.missed += usize::from(is_gone && !awaits_free);
            if is_gone || awaits_free && segments.is_empty() {
                at_end.push(Change { action: Action::Free, at: end, ..history.changes[index] });
            }
        }
        at_end.sort_unstable_by_key(|change| change.address);
        for (address, Active { bytes, stream, stack, awaits_free }) in active {
            let seen = last_seen.get(&address);
            let site = sites.number(stack, seen.is_none() && !trace.is_empty());
            let block = Change { action: Action::Allocate, at: end, address, bytes, stream, site };
            match seen {
                None => earlier.push(Change { at: Duration::ZERO, ..block }),
                Some(Seen::Freed) => {
                    history.missed += 1;
                    at_end.push(block);
                }
                // With `context="state"` only the segments have stacks.
                Some(&Seen::Live { index, .. }) if stack.is_some_and(|it| it.chosen.is_some()) => {
                    history.changes[index].site = site;
                }
                Some(Seen::Live { .. }) => {}
            }
            at_end.extend(awaits_free.then_some(Change { action: Action::Free, ..block }));
        }
        history.earlier = earlier.len();
        history.changes.splice(..0, earlier);
        history.changes.append(&mut at_end);
        history
    }

    /// Lists the history's own changes. Returns the older blocks that it frees, and how it leaves
    /// each address.
    fn follow<'a>(
        &mut self,
        trace: &[TraceEntry<'a>],
        sites: &mut Sites<'a>,
    ) -> (Vec<Change>, HashMap<u64, Seen>) {
        let (mut earlier, mut last_seen) = (Vec::new(), HashMap::new());
        let start = trace.first().and_then(|entry| entry.time_us);
        let start = start.filter(|_| trace.iter().all(|entry| entry.time_us.is_some()));
        let mut at = Duration::ZERO;
        for entry in trace {
            let &TraceEntry { addr: address, size: bytes, stream, .. } = entry;
            if let (Some(start), Some(now)) = (start, entry.time_us) {
                // The clock is the CPU's counter, which can differ a little between threads.
                at = at.max(Duration::from_micros(now.saturating_sub(start).max(0) as u64));
            }
            let free = Change { action: Action::Free, at, address, bytes, stream, site: 0 };
            match entry.action {
                TraceAction::Alloc => {
                    if let Some(&Seen::Live { index, .. }) = last_seen.get(&address) {
                        self.missed += 1;
                        self.changes.push(Change {
                            action: Action::Free,
                            at,
                            ..self.changes[index]
                        });
                    }
                    let site = sites.number(entry.frames.as_ref(), false);
                    let live = Seen::Live { index: self.changes.len(), awaits_free: false };
                    last_seen.insert(address, live);
                    self.changes.push(Change { action: Action::Allocate, site, ..free });
                }
                TraceAction::FreeRequested => {
                    if let Some(Seen::Live { awaits_free, .. }) = last_seen.get_mut(&address) {
                        *awaits_free = true;
                    }
                }
                TraceAction::FreeCompleted => match last_seen.insert(address, Seen::Freed) {
                    Some(Seen::Live { .. }) => self.changes.push(free),
                    Some(Seen::Freed) => self.missed += 1,
                    None => {
                        // The entry's own stack is usually that of the free, and would mislead.
                        let (site, at) = (sites.number(None, true), Duration::ZERO);
                        earlier.push(Change { action: Action::Allocate, at, site, ..free });
                        self.changes.push(free);
                    }
                },
                TraceAction::Oom | TraceAction::Other => {}
            }
        }
        self.seconds = start.and(self.changes.last()).map(|change| change.at.as_secs_f64());
        (earlier, last_seen)
    }
}

enum Seen {
    /// `index` is that of its allocation among the history's own changes.
    Live {
        index: usize,
        awaits_free: bool,
    },
    Freed,
}

fn active_blocks<'s, 'a>(segments: &[&'s Segment<'a>]) -> BTreeMap<u64, Active<'s, 'a>> {
    let mut active = BTreeMap::new();
    for segment in segments {
        let mut next = segment.address;
        for block in &segment.blocks {
            let address = block.address.unwrap_or(next);
            next = address.wrapping_add(block.size);
            if block.state != State::Inactive {
                let awaits_free = block.state == State::ActivePendingFree;
                let (bytes, stream, stack) = (block.requested(), segment.stream, block.stack());
                active.insert(address, Active { bytes, stream, stack, awaits_free });
            }
        }
    }
    active
}

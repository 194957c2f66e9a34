//! Vector clocks: which work is certain to be over before other work starts.
//!
//! Each stream owns a *component*, and each piece of work is stamped with its component and the
//! next tick of one counter for the whole device. A clock holds, for each component, the last tick
//! that it is ordered after. Two things keep clocks short:
//!
//! - What the host has learned precedes everything enqueued from now on. It is kept once, in
//!   [`Components`], and left out of the clocks.
//! - A dead stream's component goes to a new stream once no remembered access needs it. Ticks only
//!   grow, so what old clocks say of that component orders none of the new work.

use std::sync::Arc;

/// Names one piece of work. Tick 0 is "nothing yet".
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    pub(super) component: usize,
    pub(super) tick: u64,
}

#[derive(Default)]
pub(super) struct Components {
    now: u64,
    /// For each component, the last tick that the host knows to be over.
    known: Vec<u64>,
    /// Components of dead streams, which accesses may still refer to.
    retired: Vec<usize>,
    free: Vec<usize>,
    /// Stamps joined while dead streams may have lengthened clocks, which calls for a sweep.
    pub(super) effort: usize,
}

impl Components {
    /// The clock of a new stream.
    pub(super) fn open(&mut self) -> Clock {
        let component = self.free.pop().unwrap_or_else(|| {
            self.known.push(0);
            self.known.len() - 1
        });
        Clock { own: Stamp { component, tick: 0 }, others: Arc::default() }
    }

    pub(super) fn close(&mut self, clock: &Clock) {
        let list = if self.knows(clock.own) { &mut self.free } else { &mut self.retired };
        list.push(clock.own.component);
    }

    pub(super) fn count(&self) -> usize {
        self.known.len()
    }

    /// Frees the components of dead streams, except those that are `needed`.
    pub(super) fn recycle(&mut self, needed: &[bool]) {
        self.effort = 0;
        for component in self.retired.extract_if(.., |component| !needed[*component]) {
            // No access can tell the difference, and it lets clocks drop the component.
            self.known[component] = self.now;
            self.free.push(component);
        }
    }

    pub(super) fn knows(&self, stamp: Stamp) -> bool {
        self.known[stamp.component] >= stamp.tick
    }

    pub(super) fn knows_all(&self, clock: &Clock) -> bool {
        clock.stamps().all(|stamp| self.knows(stamp))
    }

    /// The host has seen the end of all that `clock` is ordered after.
    pub(super) fn learn(&mut self, clock: &mut Clock) {
        for Stamp { component, tick } in clock.stamps() {
            self.known[component] = self.known[component].max(tick);
        }
        if !clock.others.is_empty() {
            clock.others = Arc::default();
        }
    }
}

/// Cloning is cheap, so that recording an event is.
#[derive(Clone)]
pub(super) struct Clock {
    own: Stamp,
    /// Sorted by component, with one stamp for each.
    others: Arc<Vec<Stamp>>,
}

impl Clock {
    fn stamps(&self) -> impl Iterator<Item = Stamp> {
        self.others.iter().copied().chain([self.own])
    }

    /// Stamps the stream's next piece of work.
    pub(super) fn advance(&mut self, components: &mut Components) -> Stamp {
        components.now += 1;
        self.own.tick = components.now;
        self.own
    }

    /// Whether work enqueued at this clock starts after the stamped work has ended.
    pub(super) fn follows(&self, stamp: Stamp, components: &Components) -> bool {
        stamp.component == self.own.component
            || components.knows(stamp)
            || position(&self.others, stamp).is_ok_and(|at| self.others[at].tick >= stamp.tick)
    }

    pub(super) fn join(&mut self, other: &Self, components: &mut Components) {
        if !components.retired.is_empty() {
            components.effort += other.others.len();
        }
        // A stream that gathers from very many others must not pay for all of them at each wait.
        if other.others.len() * 16 <= self.others.len() {
            other.others.iter().for_each(|&stamp| self.raise(stamp, components));
        } else {
            self.others = Arc::new(merge(&self.others, &other.others, components));
        }
        self.raise(other.own, components);
    }

    fn raise(&mut self, stamp: Stamp, components: &Components) {
        if self.follows(stamp, components) {
            return;
        }
        let others = Arc::make_mut(&mut self.others);
        // Pruning only when the list is full, and then leaving room, spreads its cost.
        if others.len() == others.capacity() {
            others.retain(|&stamp| !components.knows(stamp));
            others.reserve_exact(others.len() + 1);
        }
        match position(others, stamp) {
            Ok(at) => others[at] = stamp,
            Err(at) => others.insert(at, stamp),
        }
    }
}

/// The later stamp of each component, without those that the host knows.
fn merge(mut left: &[Stamp], mut right: &[Stamp], components: &Components) -> Vec<Stamp> {
    let mut merged = Vec::with_capacity(left.len().max(right.len()) + 1);
    while let ([a, ..], [b, ..]) = (left, right) {
        let component = a.component.min(b.component);
        let mut tick = 0;
        if a.component == component {
            (tick, left) = (a.tick, &left[1..]);
        }
        if b.component == component {
            (tick, right) = (tick.max(b.tick), &right[1..]);
        }
        if !components.knows(Stamp { component, tick }) {
            merged.push(Stamp { component, tick });
        }
    }
    merged.extend(left.iter().chain(right).filter(|&&stamp| !components.knows(stamp)));
    merged
}

fn position(stamps: &[Stamp], stamp: Stamp) -> Result<usize, usize> {
    stamps.binary_search_by_key(&stamp.component, |other| other.component)
}

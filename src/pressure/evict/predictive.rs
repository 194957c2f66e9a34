//! The policy that evicts the array whose next use is predicted to be furthest away.
//!
//! Each use gives its array a forecast, from `history` or from an announcement in `schedule`. With
//! no evidence that is the time of the use itself, which makes this LRU. Resident arrays wait in
//! `candidates`, and evicted ones in a queue by the time of their next use, from which they are
//! prefetched.
//!
//! The history also says which arrays were evicted at this point of the program's last pass. Those
//! are written back at once, and only they may be evicted for a prefetch. So copying early causes
//! hardly any load that would not have happened.
//!
//! The policy is not told when an array dies. It finds out when it next looks at the array's slot.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::{iter, mem};

use hashlink::LinkedHashSet;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::candidates::{Candidate, Candidates, Cost};
use super::history::{Forecast, History, Predictor};
use super::policy::{EvictionPolicy, Learner, Prefetch, Shortage};
use super::prefetch_queue::PrefetchQueue;
use super::schedule::Schedule;
use crate::memory::{ArrayHeader, ArrayState, ArrayUse, DeviceState, Residency, Uses};
use crate::space::ArrayIndex;
use crate::tuning::{ABANDONED_WORTH, LONGEST_FORECAST, QUIET_LAUNCHES, RECENT_SHARE};

pub(crate) struct Predictive {
    /// The time, in launches.
    now: u64,
    last_shortage: u64,
    /// By array index.
    slots: Vec<Slot>,
    predictor: Predictor,
    schedule: Schedule,
    candidates: Candidates,
    /// The arrays of the latest launch, which become candidates at the next.
    in_use: Vec<ArrayIndex>,
    /// The arrays used just before that, the earliest first. Whatever took the block of one would
    /// have to wait for its kernel, so they become candidates only as later arrays displace them.
    recent: LinkedHashSet<ArrayIndex, FxBuildHasher>,
    recent_bytes: usize,
    /// Arrays that were added with no forecast, each with its recency.
    unranked: Vec<(u64, ArrayIndex)>,
    lacks_arrays: bool,
    write_backs: VecDeque<ArrayIndex>,
    prefetches: PrefetchQueue,
}

#[derive(Clone, Default)]
struct Slot {
    generation: u64,
    len: usize,
    is_dirty: bool,
    /// What dropping it costs, as last quoted or assumed. `None` if it would be spilled.
    dropping: Option<Cost>,
    /// It has been dropped, and the policy has not seen it come back.
    was_dropped: bool,
    was_ever_dropped: bool,
    history: History,
    forecast: Forecast,
    /// The recency that gave it its forecast, if no use has been seen since. Uses are not seen
    /// before the first shortage or in a capture.
    ranked_at: Option<u64>,
    place: Place,
}

/// Which of the policy's collections has the array.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Nowhere,
    InUse,
    Recent,
    Unranked,
    Candidates,
    Prefetches,
}

impl Slot {
    fn candidate(&self, index: ArrayIndex) -> Candidate {
        let cost = if let Some(cost) = self.dropping {
            cost
        } else if self.forecast.will_be_evicted {
            Cost::Planned
        } else if self.is_dirty {
            Cost::Dirty
        } else {
            Cost::Clean
        };
        Candidate { index, len: self.len, time: self.forecast.time, cost }
    }

    /// What dropping its array costs now, if eviction would drop it.
    fn quote(&self, header: &ArrayHeader) -> Option<Cost> {
        let state = header.lock();
        let copies = header.memory.lineage.cost(state.value?, state.price_of_copies())?;
        Some(Cost::of_recomputing(copies, !self.was_ever_dropped))
    }
}

/// The cost to assume until an array is quoted, if it may have a recipe. One that is still guarded
/// may be about to get one. Any other is ranked as it would be in a program with no recipes.
fn unquoted(state: &ArrayState, memory: &DeviceState) -> Option<Cost> {
    let (lineage, value) = (&memory.lineage, state.value);
    let may_be_computed =
        || !state.borrows.is_empty() || value.is_some_and(|it| lineage.is_computed(it));
    (lineage.has_recipes() && may_be_computed()).then_some(Cost::CHEAPEST)
}

/// A quote takes time, so only an array that is expected to be evicted gets one now.
fn cost_of_dropping(index: ArrayIndex, slot: &Slot, memory: &DeviceState) -> Option<Cost> {
    if !memory.lineage.has_recipes() {
        return None;
    }
    let header = memory.table.get(index)?;
    if slot.forecast.will_be_evicted {
        slot.quote(&header)
    } else {
        unquoted(&header.lock(), memory)
    }
}

impl Default for Predictive {
    fn default() -> Self {
        // Forecasts may lie before the start.
        let now = 2 * LONGEST_FORECAST;
        let (slots, predictor, schedule, candidates, in_use, unranked, write_backs, prefetches) =
            Default::default();
        Self {
            now,
            last_shortage: now,
            slots,
            predictor,
            schedule,
            candidates,
            in_use,
            recent: LinkedHashSet::default(),
            recent_bytes: 0,
            unranked,
            lacks_arrays: true,
            write_backs,
            prefetches,
        }
    }
}

impl Predictive {
    /// The array's slot, which is emptied first if it was a dead array's.
    fn slot(&mut self, index: ArrayIndex, generation: u64, len: usize) -> &mut Slot {
        if index as usize >= self.slots.len() {
            self.slots.resize(index as usize + 1, Slot::default());
        }
        let slot = &self.slots[index as usize];
        if (slot.generation, slot.len) != (generation, len) {
            self.move_to(Place::Nowhere, index);
            self.slots[index as usize] = Slot { generation, len, ..Slot::default() };
        }
        &mut self.slots[index as usize]
    }

    /// An array's forecast and cost may change only while it is in neither of the ordered
    /// collections. The two lists keep stale entries, which the place tells apart.
    fn move_to(&mut self, place: Place, index: ArrayIndex) {
        let slot = &mut self.slots[index as usize];
        match mem::replace(&mut slot.place, place) {
            Place::Candidates => self.candidates.remove(slot.candidate(index)),
            Place::Prefetches => self.prefetches.remove(slot.forecast.time, index),
            Place::Recent => {
                self.recent.remove(&index);
                self.recent_bytes -= slot.len;
            }
            _ => {}
        }
        match place {
            Place::Recent => {
                self.recent.insert(index);
                self.recent_bytes += slot.len;
            }
            Place::Candidates => self.candidates.insert(slot.candidate(index)),
            Place::Prefetches => self.prefetches.insert(&slot.forecast, index, slot.len, self.now),
            Place::InUse => self.in_use.push(index),
            Place::Nowhere | Place::Unranked => {}
        }
    }

    /// Whether the array's forecast comes from a history that has been repeating itself. A program
    /// that announces its uses is taken to have none.
    fn is_steady(&self, index: ArrayIndex) -> bool {
        self.slots[index as usize].forecast.may_prefetch && !self.schedule.has_begun()
    }

    /// Gives an array that the latest launch uses, at this `place` in it, a new forecast.
    fn note_use(&mut self, place: usize, used: &ArrayUse) {
        self.move_to(Place::InUse, used.index);
        let (slot, now) = (&mut self.slots[used.index as usize], self.now);
        slot.was_dropped = false;
        if slot.history.is_used_at(now) {
            slot.is_dirty |= used.leaves_dirty;
            return;
        }
        (slot.is_dirty, slot.ranked_at) = (used.leaves_dirty, None);
        let time = (now, self.prefetches.link_time());
        slot.forecast = self.predictor.note_use(&mut slot.history, place, used, time);
        used.announcement.iter().for_each(|it| self.schedule.correct(&mut slot.forecast, it, now));
    }

    fn release_in_use(&mut self, memory: &DeviceState) {
        for position in 0..self.in_use.len() {
            let index = self.in_use[position];
            let slot = &mut self.slots[index as usize];
            if slot.place == Place::InUse {
                slot.dropping = cost_of_dropping(index, slot, memory);
                let is_planned = slot.forecast.will_be_evicted && slot.dropping.is_none();
                self.write_backs.extend((slot.is_dirty && is_planned).then_some(index));
                // An array with a steady history will have a plan by the next pass, so it need not wait.
                let is_steady = self.is_steady(index);
                self.move_to(
                    if is_planned || is_steady { Place::Candidates } else { Place::Recent },
                    index,
                );
            }
        }
        self.in_use.clear();
        while self.recent_bytes > self.prefetches.capacity / RECENT_SHARE {
            self.release_recent();
        }
    }

    fn release_recent(&mut self) {
        if let Some(&earliest) = self.recent.front() {
            self.move_to(Place::Candidates, earliest);
        }
    }

    /// Gives the unranked arrays times in the order of their recency, as if each had had a launch
    /// of its own.
    fn rank(&mut self, memory: &DeviceState) {
        let mut unranked = mem::take(&mut self.unranked);
        unranked.sort_unstable_by_key(|&entry| Reverse(entry));
        for (age, (recency, index)) in (0..).zip(unranked) {
            let slot = &mut self.slots[index as usize];
            if slot.place == Place::Unranked {
                slot.ranked_at = Some(recency);
                slot.forecast = Forecast { time: self.now - age, ..Forecast::default() };
                self.move_to(Place::Candidates, index);
                self.read_announcement(index, memory);
            }
        }
    }

    /// Corrects an array's forecast by what it has announced.
    fn read_announcement(&mut self, index: ArrayIndex, memory: &DeviceState) {
        let Some(header) = memory.table.get(index) else { return };
        let state = header.lock();
        let Some(announcement) = state.announcement() else { return };
        let was = self.slot(index, state.generation, state.capacity).place;
        let stays = matches!(was, Place::InUse | Place::Recent);
        if !stays {
            self.move_to(Place::Nowhere, index);
        }
        let slot = &mut self.slots[index as usize];
        if slot.forecast.time == 0 {
            slot.forecast.time = self.now;
        }
        self.schedule.correct(&mut slot.forecast, announcement, self.now);
        match state.block() {
            _ if stays => {}
            Some(_) => self.move_to(Place::Candidates, index),
            None if slot.forecast.may_prefetch => self.move_to(Place::Prefetches, index),
            None => {}
        }
    }

    /// The candidate that may be evicted for the first prefetch in the queue.
    fn victim_for_prefetch(&self) -> Option<Candidate> {
        let (due, _) = self.prefetches.first().filter(|_| self.prefetches.may_evict())?;
        // The margin keeps two arrays from changing places again and again. It also keeps the victim
        // behind the first in the queue, which `end_prefetch` relies on.
        let late_enough = |it: &Candidate| it.time > due + due.saturating_sub(self.now);
        // If each load takes the block of the array just used, no planned victim is ever idle. One
        // more victim gives the loop the slack for its copies to overlap its kernels.
        let unplanned = || {
            let is_due =
                |it: &Candidate| self.is_steady(it.index) && self.prefetches.is_starved(self.now);
            self.candidates.last(Cost::Clean).filter(is_due)
        };
        self.candidates.last(Cost::Planned).or_else(unplanned).filter(late_enough)
    }

    /// Takes a candidate out. `None` if it is no longer the array that the slot describes, or if it
    /// has announced a use or had one that makes it less distant.
    fn take(
        &mut self,
        candidate: Candidate,
        memory: &DeviceState,
        last_pass: bool,
    ) -> Option<Arc<ArrayHeader>> {
        let index = candidate.index;
        let Slot { generation, ranked_at, .. } = self.slots[index as usize];
        if candidate.time < self.now && self.schedule.has_begun() {
            self.read_announcement(index, memory);
            let Slot { place, forecast, .. } = self.slots[index as usize];
            if place == Place::Candidates
                && (self.now + 1..2 * self.now - candidate.time).contains(&forecast.time)
            {
                return None;
            }
        }
        self.move_to(Place::Nowhere, index);
        let header = memory.table.get(index)?;
        let was_used = !last_pass && ranked_at.is_some_and(|recency| recency != header.recency());
        let state = header.lock();
        if was_used || state.generation != generation {
            drop(state);
            self.add(&header);
            return None;
        }
        let is_held = !last_pass && state.value.is_some_and(|value| memory.lineage.is_held(value));
        drop(state);
        if is_held {
            self.move_to(Place::InUse, index);
            return None;
        }
        // The cost of a drop rises as the array's inputs go, which nothing reports.
        let slot = &mut self.slots[index as usize];
        if let Some(assumed) = slot.dropping {
            slot.dropping = slot.quote(&header);
            if slot.dropping.is_none_or(|cost| cost.weight() > assumed.weight()) {
                self.move_to(Place::Candidates, index);
                return None;
            }
        }
        Some(header)
    }
}

impl EvictionPolicy for Predictive {
    fn add(&mut self, header: &ArrayHeader) {
        let state = header.lock();
        if header.is_owned(&state)
            && (state.block().is_some() || matches!(state.residency, Residency::InTransit))
        {
            let slot = self.slot(header.index, state.generation, state.capacity);
            if matches!(slot.place, Place::Nowhere | Place::Prefetches) {
                let was_dropped = mem::take(&mut slot.was_dropped);
                let is_dirty = state.is_dirty();
                self.move_to(Place::Nowhere, header.index);
                let slot = &mut self.slots[header.index as usize];
                (slot.is_dirty, slot.dropping) = (is_dirty, unquoted(&state, &header.memory));
                // It came back as the input of another, so its own next use is still to come.
                if was_dropped && slot.forecast.time > self.now {
                    slot.ranked_at = None;
                    return self.move_to(Place::Candidates, header.index);
                }
                self.move_to(Place::Unranked, header.index);
                self.unranked.push((header.recency(), header.index));
            }
        }
    }

    fn clear(&mut self) {
        self.lacks_arrays = true;
    }

    fn note_all_added(&mut self) {
        self.lacks_arrays = false;
    }

    fn take_victim(
        &mut self,
        memory: &DeviceState,
        shortage: Shortage,
        last_pass: bool,
    ) -> Option<Arc<ArrayHeader>> {
        (self.last_shortage, self.prefetches.capacity) = (self.now, shortage.capacity);
        if self.lacks_arrays {
            return None;
        }
        loop {
            self.rank(memory);
            match self.candidates.best(shortage, self.now) {
                Some(best) => {
                    if let Some(header) = self.take(best, memory, last_pass) {
                        return Some(header);
                    }
                }
                None if !self.recent.is_empty() => self.release_recent(),
                None if last_pass && !self.in_use.is_empty() => self.release_in_use(memory),
                None => return None,
            }
        }
    }

    fn note_eviction(&mut self, index: ArrayIndex, is_dropped: bool) {
        self.last_shortage = self.now;
        let slot = &mut self.slots[index as usize];
        (slot.history.was_evicted, slot.is_dirty) = (!is_dropped, false);
        (slot.dropping, slot.was_dropped) = (None, is_dropped);
        slot.was_ever_dropped |= is_dropped;
        if !is_dropped && slot.forecast.may_prefetch && slot.forecast.time > self.now {
            self.move_to(Place::Prefetches, index);
        }
    }

    fn as_learner(&mut self) -> Option<&mut dyn Learner> {
        Some(self)
    }
}

impl Learner for Predictive {
    fn note_launch(&mut self, uses: &Uses, memory: &DeviceState) -> bool {
        if self.now - self.last_shortage > QUIET_LAUNCHES + 4 * self.slots.len() as u64 {
            *self = Self::default();
            return false;
        }
        if let [used @ ArrayUse { ends_pin: true, .. }] = &uses[..] {
            // It has no place in that launch, so the length of its pin stands for one: that tells it from
            // other pins that end here. Counting down from the top avoids the real places.
            let now = self.now;
            let pinned_for =
                self.slot(used.index, used.generation, used.len).history.idle_time(now);
            self.note_use(usize::MAX - pinned_for as usize, used);
            return true;
        }
        self.write_backs.clear();
        self.release_in_use(memory);
        self.now += 1;
        let (now, had_begun) = (self.now, self.schedule.has_begun());
        let idle_times: SmallVec<[u64; 8]> = uses
            .iter()
            .map(|used| self.slot(used.index, used.generation, used.len).history.idle_time(now))
            .collect();
        self.predictor.begin_launch(idle_times.into_iter());
        self.schedule.note_launch(uses, now);
        self.prefetches
            .note_launch(uses.iter().map(|used| used.len).fold(0, usize::saturating_add), now);
        uses.iter().enumerate().for_each(|(place, used)| self.note_use(place, used));
        let announced = mem::take(&mut *memory.announced.lock());
        announced.into_iter().for_each(|index| self.read_announcement(index, memory));
        // Until now, announced steps could not be turned into times.
        if self.schedule.has_begun() && !had_begun {
            (0..self.slots.len())
                .for_each(|index| self.read_announcement(index as ArrayIndex, memory));
        }
        true
    }

    fn take_write_back(&mut self) -> Option<ArrayIndex> {
        let is_idle = |&index: &ArrayIndex| self.slots[index as usize].place == Place::Candidates;
        iter::from_fn(|| self.write_backs.pop_front()).find(is_idle)
    }

    fn next_prefetch(&mut self) -> Option<(ArrayIndex, usize)> {
        while let Some(index) = self.prefetches.overdue(self.now) {
            self.move_to(Place::Nowhere, index);
        }
        self.prefetches.next(self.now)
    }

    fn take_abandoned(&mut self, len: usize, memory: &DeviceState) -> Option<Arc<ArrayHeader>> {
        let (shortage, now) =
            (Shortage { len, block: len, capacity: self.prefetches.capacity }, self.now);
        let enough = ABANDONED_WORTH * self.victim_for_prefetch()?.worth(shortage, now);
        loop {
            let best = self.candidates.best(shortage, now);
            let best = best.filter(|it| it.time < now && it.worth(shortage, now) > enough)?;
            if let Some(header) = self.take(best, memory, false) {
                return Some(header);
            }
        }
    }

    fn take_victim_for_prefetch(&mut self, memory: &DeviceState) -> Option<Arc<ArrayHeader>> {
        loop {
            if let Some(header) = self.take(self.victim_for_prefetch()?, memory, false) {
                return Some(header);
            }
        }
    }

    fn end_prefetch(&mut self, outcome: Prefetch) {
        let Some((_, index)) = self.prefetches.first() else { return };
        match outcome {
            Prefetch::Started => {
                self.prefetches.note_start();
                self.move_to(Place::Candidates, index);
            }
            Prefetch::Unneeded => self.move_to(Place::Nowhere, index),
            Prefetch::NoRoom => self.prefetches.pause(self.now),
        }
    }
}

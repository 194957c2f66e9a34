//! The values, the recipes between them, and the counts that say which are still needed.
//!
//! A missing value is *pending* while a dropped array is waiting for it, directly or through other
//! missing values. The recipe of a pending value puts a *demand* on each of its inputs. One rule
//! holds at all times: a pending value has a recipe. So a value that is in demand may lose its
//! bytes only after `quote` has checked all that it would then need.
//!
//! A value that is not in demand may be lost at any time, and the values made from it find that
//! out at their next quote. So no value needs a list of those that use it. Changes spread through
//! a work list, and nothing recurses.

use std::any::Any;
use std::mem;
use std::num::NonZeroU32;
use std::sync::Arc;

use slab::Slab;
use smallvec::{SmallVec, smallvec};

use super::costs::{Costs, Kind};
use crate::space::ArrayIndex;
use crate::tuning::{DEAD_VALUES_KEPT, MOST_RECOMPUTED_STEPS, OPERANDS_PER_STEP};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ValueId(NonZeroU32);

impl ValueId {
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// Where a value's bytes are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Device,
    Host,
    Missing,
}

/// What an array holds between two writes.
pub(super) struct Value {
    pub(super) len: usize,
    /// The array that has it, or had it until it was dropped.
    pub(super) array: Option<ArrayIndex>,
    pub(super) place: Place,
    /// Its recipe, and its position among that recipe's operands.
    pub(super) recipe: Option<(u32, u32)>,
    /// The recipes that read it, and the calls that are working with it.
    pub(super) references: u32,
    /// The calls that have asked for it not to be dropped.
    pub(super) holds: u32,
    pub(super) demand: u32,
    pub(super) is_pending: bool,
    /// The program is done with its array, which exists only for the demand.
    pub(super) is_retained: bool,
    /// Its array is being overwritten without being loaded, so no new demand may come.
    pub(super) is_being_replaced: bool,
    /// The steps that the longest recomputation which needs it runs after it.
    pub(super) steps_after: u32,
    /// Once it is dead, about how many steps lead to it through dead values, its own included.
    dead_steps: u32,
    /// A dead reader's count leaves out this value's steps, so its death calls for a walk.
    has_dead_reader: bool,
    /// The last quote that met it.
    pub(super) visit: u64,
}

/// One array of a recipe. One that is updated in place is both an input and an output.
#[derive(Clone, Copy, Default)]
pub(crate) struct Operand {
    pub(crate) input: Option<ValueId>,
    pub(crate) output: Option<ValueId>,
}

/// A closure's signature and the closure, as a pair in one allocation. Only the layers above know
/// their types. Dropping it runs user code.
pub(crate) type Work = Arc<dyn AnyPair>;

/// As [`Any`], but each half is downcast by itself.
pub(crate) trait AnyPair: Send + Sync {
    fn parts(&self) -> (&dyn Any, &dyn Any);
}

impl<A: Any + Send + Sync, B: Any + Send + Sync> AnyPair for (A, B) {
    fn parts(&self) -> (&dyn Any, &dyn Any) {
        (&self.0, &self.1)
    }
}

pub(crate) struct Recipe {
    pub(crate) work: Work,
    pub(crate) operands: SmallVec<[Operand; 4]>,
    /// The device memory that running it takes.
    pub(crate) bytes: usize,
    pub(crate) kind: Kind,
    /// Its own time, if that was given or has been measured.
    pub(crate) seconds: Option<f32>,
}

impl Recipe {
    pub(super) fn steps(&self) -> u32 {
        self.operands.len().div_ceil(OPERANDS_PER_STEP) as u32
    }

    fn inputs(&self) -> impl Iterator<Item = ValueId> {
        self.operands.iter().filter_map(|operand| operand.input)
    }
}

pub(super) struct Node {
    pub(super) recipe: Recipe,
    /// Tells it from earlier ones in this slot.
    pub(super) serial: u64,
    pub(super) visit: u64,
    outputs: u32,
    pending_outputs: u32,
}

/// What a change leaves to be done once no lock is held.
pub(crate) enum Release {
    Work(Work),
    /// A retained array that may no longer be needed for this value.
    Array(ArrayIndex, ValueId),
}

#[derive(Default)]
pub(super) struct Graph {
    values: Slab<Value>,
    pub(super) recipes: Slab<Node>,
    pub(super) costs: Costs,
    pub(super) releases: Vec<Release>,
    /// Some thread is emptying `releases`.
    pub(super) is_releasing: bool,
    pub(super) pending: usize,
    /// The values that have an array.
    live: usize,
    /// The dead values that the last search had to keep, since live recipes read them.
    unforgotten: usize,
    pub(super) budget: usize,
    /// Numbers the recipes, the quotes and the walks.
    pub(super) clock: u64,
    changed: Vec<ValueId>,
}

impl std::ops::Index<ValueId> for Graph {
    type Output = Value;

    fn index(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }
}

impl std::ops::IndexMut<ValueId> for Graph {
    fn index_mut(&mut self, id: ValueId) -> &mut Value {
        &mut self.values[id.index()]
    }
}

impl Graph {
    pub(super) fn len(&self) -> usize {
        self.values.len()
    }

    fn dead(&self) -> usize {
        self.values.len() - self.live
    }

    /// A value on the device, with no recipe. `None` if there are four billion already.
    #[inline]
    pub(super) fn add_value(&mut self, array: ArrayIndex, len: usize) -> Option<ValueId> {
        let id = ValueId(NonZeroU32::new(u32::try_from(self.values.vacant_key() + 1).ok()?)?);
        self.live += 1;
        self.values.insert(Value {
            len,
            array: Some(array),
            place: Place::Device,
            recipe: None,
            references: 0,
            holds: 0,
            demand: 0,
            is_pending: false,
            is_retained: false,
            is_being_replaced: false,
            steps_after: 0,
            dead_steps: 0,
            has_dead_reader: false,
            visit: 0,
        });
        Some(id)
    }

    /// Takes over one reference to each of the recipe's values. Returns its slot and serial.
    #[inline]
    pub(super) fn add_recipe(&mut self, recipe: Recipe) -> (u32, u64) {
        // Each recipe has a value of its own, so their number fits too.
        let (slot, mut outputs) = (self.recipes.vacant_key() as u32, 0);
        for (position, operand) in (0..).zip(&recipe.operands) {
            if let Some(output) = operand.output {
                self[output].recipe = Some((slot, position));
                self.end_reference(output);
                outputs += 1;
            }
        }
        self.clock += 1;
        let serial = self.clock;
        self.recipes.insert(Node { recipe, serial, visit: 0, outputs, pending_outputs: 0 });
        self.propagate();
        (slot, serial)
    }

    /// Gives a missing value that has no array to one.
    pub(super) fn attach(&mut self, id: ValueId, array: ArrayIndex) {
        self.live += 1;
        self[id].array = Some(array);
    }

    /// Takes a value from its array, and so takes its bytes.
    pub(super) fn detach(&mut self, id: ValueId) {
        self.live -= 1;
        let value = &mut self[id];
        (value.array, value.place) = (None, Place::Missing);
        (value.is_retained, value.is_being_replaced) = (false, false);
        if value.demand == 0 && value.references > 0 {
            self.forget_if_too_long(id);
        }
        self.update(id);
        let dead = self.dead();
        self.unforgotten = self.unforgotten.min(dead);
        if dead > DEAD_VALUES_KEPT + MOST_RECOMPUTED_STEPS as usize * self.live
            && dead > self.values.capacity() / 4
            && dead > 2 * self.unforgotten
        {
            self.forget_the_dead();
        }
    }

    /// Ends a chain such as `x = f(x)` once no quote could follow it to its start.
    ///
    /// Adding up the inputs' counts is quick, but can be wrong. It counts a shared input twice, and it
    /// misses the history of one that outlived its reader, as the input of a network's layer does. So
    /// a walk decides when the sum is too large, and at each death that comes after a reader's.
    fn forget_if_too_long(&mut self, id: ValueId) {
        let Some((slot, _)) = self[id].recipe else { return };
        let steps = match self.sum_dead_steps(slot) {
            Some(sum) if sum >= MOST_RECOMPUTED_STEPS || self[id].has_dead_reader => {
                self.count_dead_steps(slot)
            }
            sum => sum,
        };
        match steps {
            Some(steps) => self[id].dead_steps = steps,
            None => self.forget_recipe(id),
        }
    }

    /// Adds a recipe's steps to its dead inputs' counts, and marks its live inputs. `None` if an input
    /// is lost, or if the recipe is too wide, which saves each of its many outputs from reading it all.
    fn sum_dead_steps(&mut self, slot: u32) -> Option<u32> {
        let recipe = &self.recipes[slot as usize].recipe;
        let own = Some(recipe.steps()).filter(|&steps| steps < MOST_RECOMPUTED_STEPS)?;
        recipe.inputs().try_fold(own, |sum, input| {
            let input = &mut self.values[input.index()];
            if input.array.is_some() {
                input.has_dead_reader = true;
                return Some(sum);
            }
            input.recipe.map(|_| sum + input.dead_steps)
        })
    }

    /// Walks back from a recipe through dead values. `None` if that takes too many steps, or if one of
    /// those values is lost.
    fn count_dead_steps(&mut self, slot: u32) -> Option<u32> {
        self.clock += 1;
        let (mut steps, mut slots): (_, SmallVec<[_; 16]>) = (0, smallvec![slot]);
        while let Some(slot) = slots.pop() {
            let node = &mut self.recipes[slot as usize];
            if mem::replace(&mut node.visit, self.clock) == self.clock {
                continue;
            }
            steps += node.recipe.steps();
            if steps >= MOST_RECOMPUTED_STEPS {
                return None;
            }
            for input in node.recipe.inputs().map(|input| &self.values[input.index()]) {
                if input.array.is_none() {
                    slots.push(input.recipe?.0);
                }
            }
        }
        Some(steps)
    }

    /// Bounds the chains that the counts above miss, whose values die from the last to the first.
    fn forget_the_dead(&mut self) {
        let dead = self.values.iter().filter(|(_, it)| it.array.is_none() && it.demand == 0);
        let ids = dead.filter_map(|(index, _)| NonZeroU32::new(index as u32 + 1).map(ValueId));
        ids.collect::<Vec<_>>().into_iter().for_each(|id| self.forget_recipe(id));
        self.propagate();
        self.unforgotten = self.dead();
    }

    /// The value has no array and no demand.
    fn forget_recipe(&mut self, id: ValueId) {
        self.set_pending(id, false);
        let Some((slot, position)) = self[id].recipe.take() else { return };
        let node = &mut self.recipes[slot as usize];
        node.recipe.operands[position as usize].output = None;
        node.outputs -= 1;
        if node.outputs == 0 {
            let recipe = self.recipes.remove(slot as usize).recipe;
            recipe.inputs().for_each(|input| self.end_reference(input));
            self.releases.push(Release::Work(recipe.work));
        }
    }

    #[inline]
    fn end_reference(&mut self, id: ValueId) {
        self[id].references -= 1;
        if self[id].references == 0 && self[id].array.is_none() {
            self.changed.push(id);
        }
    }

    /// Follows a change to a value's array, place or references through the graph.
    pub(super) fn update(&mut self, id: ValueId) {
        self.changed.push(id);
        self.propagate();
    }

    fn propagate(&mut self) {
        while let Some(id) = self.changed.pop() {
            let Some(value) = self.values.get_mut(id.index()) else { continue };
            let (is_missing, in_demand) = (value.place == Place::Missing, value.demand > 0);
            if !in_demand {
                value.steps_after = 0;
            }
            let Value { array, is_retained, references, .. } = *value;
            self.set_pending(id, is_missing && (in_demand || array.is_some() && !is_retained));
            match array {
                Some(array) if is_retained && (is_missing || !in_demand) => {
                    self.releases.push(Release::Array(array, id));
                }
                None if references == 0 => {
                    self.forget_recipe(id);
                    self.values.remove(id.index());
                }
                _ => {}
            }
        }
    }

    #[inline]
    fn set_pending(&mut self, id: ValueId, is_pending: bool) {
        if self[id].is_pending != is_pending {
            self.toggle_pending(id);
        }
    }

    fn toggle_pending(&mut self, id: ValueId) {
        let value = &mut self.values[id.index()];
        value.is_pending ^= true;
        let is_pending = value.is_pending;
        let change = if is_pending { 1 } else { -1 };
        self.pending = self.pending.wrapping_add_signed(change as isize);
        debug_assert!(value.recipe.is_some(), "a pending value has a recipe");
        let Some((slot, _)) = value.recipe else { return };
        let node = &mut self.recipes[slot as usize];
        node.pending_outputs = node.pending_outputs.wrapping_add_signed(change);
        // The first pending output adds the demand, and the last removes it.
        if node.pending_outputs == u32::from(is_pending) {
            for input in node.recipe.inputs() {
                let demand = &mut self.values[input.index()].demand;
                *demand = demand.wrapping_add_signed(change);
                self.changed.push(input);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_values_that_must_stay_are_not_searched_at_every_death() {
        let mut graph = Graph::default();
        let mut ids: Vec<_> = (0..=5000).map(|index| graph.add_value(index, 1).unwrap()).collect();
        ids.iter().for_each(|&id| graph[id].references = 1);
        let output = Operand { input: None, output: ids.pop() };
        let inputs = ids.iter().map(|&id| Operand { input: Some(id), output: None });
        let operands = inputs.chain([output]).collect();
        let work = Arc::new(((), ()));
        graph.add_recipe(Recipe { work, operands, bytes: 0, kind: 0, seconds: None });
        ids.iter().for_each(|&id| graph.detach(id));
        assert!((2500..5000).contains(&graph.unforgotten), "{}", graph.unforgotten);
    }

    #[test]
    fn a_recipe_that_is_too_wide_is_not_read_at_each_outputs_death() {
        let mut graph = Graph::default();
        let ids: Vec<_> = (0..1200).map(|index| graph.add_value(index, 1).unwrap()).collect();
        // An output's second reference stands for a reader.
        let (inputs, outputs) = ids.split_at(600);
        inputs.iter().for_each(|&id| graph[id].references = 1);
        outputs.iter().for_each(|&id| graph[id].references = 2);
        let operand = |(&input, &output)| Operand { input: Some(input), output: Some(output) };
        let operands = inputs.iter().zip(outputs).map(operand).collect();
        let work = Arc::new(((), ()));
        graph.add_recipe(Recipe { work, operands, bytes: 0, kind: 0, seconds: None });
        outputs.iter().for_each(|&id| graph.detach(id));
        assert!(graph.recipes.is_empty());
        assert!(graph.values.iter().all(|(_, value)| !value.has_dead_reader));
    }
}

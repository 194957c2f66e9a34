//! How arrays were made, so that they can be dropped and made again.
//!
//! A *value* is what an array holds between two writes, and a *recipe* makes some values from
//! others. A recipe keeps its inputs' values, and not their bytes: when an input dies or is written,
//! its value stays here as one that is missing. Only if a dropped array needs it, and it cannot be
//! made again cheaply, are its bytes *retained*, in an array that the program no longer sees.
//!
//! `graph` keeps count of what is needed, `quote` says what recomputing would cost, and `costs` and
//! `timing` measure that. The graph has one lock, which is taken under an array's. A value gains or
//! loses its bytes only under both, so an array and its value always agree.

mod costs;
mod graph;
mod quote;
mod timing;

use std::mem;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use smallvec::SmallVec;

pub(crate) use self::costs::Kind;
use self::graph::Graph;
pub(crate) use self::graph::{Operand, Place, Recipe, Release, ValueId, Work};
pub(crate) use self::timing::{Timed, Timing};
use crate::log;
use crate::space::ArrayIndex;
use crate::sync::{Mutex, Rank, SilentGuard};
use crate::trace::LaunchTimer;
use crate::tuning::{LOAD_COST, SPILL_COST};

/// Carries out what the graph cannot under its lock.
pub(crate) trait Releaser: Send + Sync {
    /// Calls [`Lineage::release_all`]. The thread holds no lock.
    fn release(&self);
}

pub(crate) struct Lineage {
    graph: Mutex<Graph>,
    timer: Mutex<LaunchTimer<Timed>>,
    releaser: Weak<dyn Releaser>,
    /// These three only let callers skip work, so loom need not see them.
    has_recipes: AtomicBool,
    has_quoted: AtomicBool,
    pending: AtomicUsize,
}

/// How dear a recomputation may be.
#[derive(Clone, Copy)]
pub(crate) enum Price {
    /// Cheaper than copying the value this many times.
    Copies(f64),
    Any,
}

impl Price {
    pub(crate) const SPILL: Self = Self::Copies(SPILL_COST);
    pub(crate) const LOAD: Self = Self::Copies(LOAD_COST);
}

/// Whether a value has left its dying array, and whether that left anything to release.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detached {
    No,
    WithNoReleases,
    /// The caller sees to it that [`Lineage::release_all`] is called.
    WithReleases,
}

/// What to do next about a value that is wanted back.
pub(crate) enum Next {
    /// It has its bytes, or nothing needs it any more.
    Done,
    MakeInput(ValueId),
    Run(Step),
}

/// A recipe whose inputs all have their bytes.
pub(crate) struct Step {
    pub(crate) work: Work,
    /// Each with the array that has its input.
    pub(crate) operands: SmallVec<[(Operand, Option<ArrayIndex>); 4]>,
    pub(crate) timed: Timed,
}

impl Lineage {
    pub(crate) fn new(releaser: Weak<dyn Releaser>, budget: usize) -> Self {
        let mut graph = Graph::default();
        graph.budget = budget;
        Self {
            graph: Mutex::new(Rank::Lineage, graph),
            timer: Mutex::with_default(Rank::RecipeTimer),
            releaser,
            has_recipes: false.into(),
            has_quoted: false.into(),
            pending: 0.into(),
        }
    }

    pub(crate) fn has_recipes(&self) -> bool {
        self.has_recipes.load(Relaxed)
    }

    /// Whether any array is dropped.
    #[inline]
    pub(crate) fn has_dropped(&self) -> bool {
        self.pending.load(Relaxed) > 0
    }

    pub(crate) fn value_count(&self) -> usize {
        self.graph.lock_silently().len()
    }

    pub(crate) fn set_budget(&self, budget: usize) {
        self.graph.lock_silently().budget = budget;
    }

    /// Makes a change, and has what it releases dealt with once this thread holds no lock.
    fn change<R>(&self, change: impl FnOnce(&mut Graph) -> R) -> R {
        let mut graph = self.graph.lock_silently();
        let result = change(&mut graph);
        self.pending.store(graph.pending, Relaxed);
        if !graph.releases.is_empty() && !graph.is_releasing {
            drop(graph);
            let releaser = Weak::clone(&self.releaser);
            log::emit(move || releaser.upgrade().iter().for_each(|it| it.release()));
        }
        result
    }

    /// Hands `release` everything that is waiting. What that releases in turn joins the same loop,
    /// so a chain of closures that own arrays is dropped without recursion.
    pub(crate) fn release_all(&self, mut release: impl FnMut(Release)) {
        let mut graph = self.graph.lock_silently();
        if mem::replace(&mut graph.is_releasing, true) {
            return;
        }
        while !graph.releases.is_empty() {
            let mut batch = mem::take(&mut graph.releases);
            drop(graph);
            batch.drain(..).for_each(&mut release);
            graph = self.graph.lock_silently();
            // The emptied vector goes back, so that the next release need not allocate.
            if graph.releases.is_empty() {
                graph.releases = batch;
            }
        }
        graph.is_releasing = false;
    }

    #[inline]
    pub(crate) fn lock(&self) -> LockedLineage<'_> {
        LockedLineage(self.graph.lock_silently())
    }

    pub(crate) fn is_computed(&self, id: ValueId) -> bool {
        self.graph.lock_silently()[id].recipe.is_some()
    }

    /// Takes a reference to a value, if it has a recipe.
    pub(crate) fn refer_if_computed(&self, id: ValueId) -> bool {
        let value = &mut self.graph.lock_silently()[id];
        value.references += u32::from(value.recipe.is_some());
        value.recipe.is_some()
    }

    pub(crate) fn end_references(&self, ids: impl IntoIterator<Item = ValueId>) {
        self.change(|graph| {
            for id in ids {
                graph[id].references -= 1;
                graph.update(id);
            }
        });
    }

    /// Takes over one reference to each of the recipe's values.
    #[inline]
    pub(crate) fn add_recipe(&self, recipe: Recipe) -> Timed {
        if !self.has_recipes() {
            self.has_recipes.store(true, Relaxed);
        }
        Timed::Recipe(recipe.kind, Some(self.change(|graph| graph.add_recipe(recipe))))
    }

    /// Keeps eviction from dropping a value, and its id valid, until [`end_holds`](Self::end_holds).
    /// Its array can still be written or die, and the value then goes on as any other in demand.
    pub(crate) fn hold(&self, id: ValueId) {
        self.graph.lock_silently().hold(id);
    }

    pub(crate) fn end_holds(&self, ids: &[ValueId]) {
        self.change(|graph| {
            for &id in ids {
                graph[id].holds -= 1;
                graph[id].references -= 1;
                graph.update(id);
            }
        });
    }

    pub(crate) fn is_held(&self, id: ValueId) -> bool {
        self.graph.lock_silently()[id].holds > 0
    }

    /// The cost of recomputing a value, in copies of it, if that is within the price.
    pub(crate) fn cost(&self, id: ValueId, price: Price) -> Option<f64> {
        self.has_quoted.store(true, Relaxed);
        let mut graph = self.graph.lock_silently();
        let most_seconds = graph.seconds_for(id, price);
        Some(graph.quote(id, most_seconds)?.seconds / graph.costs.of_copy(graph[id].len))
    }

    /// Returns whether the value's array may give up its bytes, which it then must.
    pub(crate) fn try_drop(&self, id: ValueId, price: Price) -> bool {
        self.has_quoted.store(true, Relaxed);
        self.change(|graph| {
            let dropped = graph[id].holds == 0 && graph.may_lose(id, price);
            if dropped {
                graph[id].place = Place::Missing;
                graph.update(id);
            }
            dropped
        })
    }

    /// Notes where the value's array has its bytes now.
    pub(crate) fn set_place(&self, id: ValueId, place: Place) {
        self.change(|graph| {
            (graph[id].place, graph[id].is_being_replaced) = (place, false);
            graph.update(id);
        });
    }

    /// The usual case of [`try_detach`](Self::try_detach), for a dying array.
    #[inline]
    pub(crate) fn detach_if_unneeded(&self, id: ValueId, array: ArrayIndex) -> Detached {
        let mut graph = self.graph.lock_silently();
        if graph[id].array != Some(array) || graph[id].demand > 0 || graph[id].is_pending {
            return Detached::No;
        }
        graph.detach(id);
        if graph.releases.is_empty() { Detached::WithNoReleases } else { Detached::WithReleases }
    }

    /// Takes a value from an array that is about to lose it, unless its bytes are needed. Returns
    /// whether it did.
    pub(crate) fn try_detach(&self, id: ValueId, array: ArrayIndex) -> bool {
        self.change(|graph| {
            let value = &graph[id];
            // One that is retained already stays until it is evicted, since it will be needed.
            let detached = value.array == Some(array)
                && (value.place == Place::Missing
                    || value.demand == 0
                    || !value.is_retained && graph.may_lose(id, Price::SPILL));
            if detached {
                graph.detach(id);
            }
            detached
        })
    }

    /// Takes a retained value from its array, which the only recipe that needs it is about to update
    /// in place. Returns whether it did.
    pub(crate) fn try_consume(&self, id: ValueId) -> bool {
        self.change(|graph| {
            let consumed =
                graph[id].is_retained && graph[id].demand == 1 && graph.may_lose(id, Price::Any);
            if consumed {
                graph.detach(id);
            }
            consumed
        })
    }

    /// Notes that `array` has the value's bytes, only for as long as they are in demand.
    pub(crate) fn retain(&self, id: ValueId, array: ArrayIndex) {
        self.change(|graph| {
            (graph[id].array, graph[id].is_retained) = (Some(array), true);
            graph.update(id);
        });
    }

    /// Called before an array that is off the device is overwritten. Returns false if its old
    /// contents are in demand and on the host, and so must be brought back first.
    pub(crate) fn try_replace(&self, id: ValueId) -> bool {
        let value = &mut self.graph.lock_silently()[id];
        let is_missing = value.place == Place::Missing;
        value.is_being_replaced |= value.demand == 0 && !is_missing;
        value.demand == 0 || is_missing
    }

    /// Says how to get a held value back. If `holds` is empty, it gets those of the value's recipe.
    pub(crate) fn next(&self, id: ValueId, holds: &mut Vec<ValueId>) -> Next {
        let graph = &mut *self.graph.lock_silently();
        let Some((slot, _)) = graph[id].recipe.filter(|_| graph[id].is_pending) else {
            return Next::Done;
        };
        let node = &graph.recipes[slot as usize];
        let (operands, serial) = (node.recipe.operands.clone(), node.serial);
        if holds.is_empty() {
            for value in operands.iter().flat_map(|it| [it.input, it.output]).flatten() {
                graph.hold(value);
                holds.push(value);
            }
        }
        let mut inputs = operands.iter().filter_map(|operand| operand.input);
        if let Some(missing) = inputs.find(|&input| graph[input].place == Place::Missing) {
            return Next::MakeInput(missing);
        }
        let recipe = &graph.recipes[slot as usize].recipe;
        let with_array = |it: &Operand| (*it, it.input.and_then(|input| graph[input].array));
        Next::Run(Step {
            work: Work::clone(&recipe.work),
            operands: operands.iter().map(with_array).collect(),
            timed: Timed::Recipe(recipe.kind, Some((slot, serial))),
        })
    }

    /// Offers a held value the bytes that have been recomputed into `array`. If it has no array, it
    /// takes that one as retained. Returns the array that should have them, if any.
    pub(crate) fn offer(&self, id: ValueId, array: ArrayIndex, place: Place) -> Option<ArrayIndex> {
        self.change(|graph| {
            if !graph[id].is_pending {
                return None;
            }
            if graph[id].array.is_none() {
                graph.attach(id, array);
                (graph[id].place, graph[id].is_retained) = (place, true);
                graph.update(id);
            }
            graph[id].array
        })
    }
}

/// Lets one call take several references under one lock. Its holder must not wait for an array's.
pub(crate) struct LockedLineage<'a>(SilentGuard<'a, Graph>);

impl LockedLineage<'_> {
    /// Takes a reference to a resident array's value, which is made first if it has none.
    #[inline]
    pub(crate) fn refer(
        &mut self,
        value: Option<ValueId>,
        array: ArrayIndex,
        len: usize,
    ) -> Option<ValueId> {
        let graph = &mut self.0;
        let id = value.or_else(|| graph.add_value(array, len))?;
        graph[id].references = graph[id].references.checked_add(1)?;
        Some(id)
    }
}

impl Graph {
    fn hold(&mut self, id: ValueId) {
        self[id].holds += 1;
        self[id].references += 1;
    }

    fn seconds_for(&self, id: ValueId, price: Price) -> f64 {
        match price {
            Price::Copies(copies) => copies * self.costs.of_copy(self[id].len),
            Price::Any => f64::INFINITY,
        }
    }

    /// If this returns true, the caller makes the value missing.
    fn may_lose(&mut self, id: ValueId, price: Price) -> bool {
        let quote = self.quote(id, self.seconds_for(id, price));
        quote.inspect(|quote| self.accept(quote)).is_some()
    }
}

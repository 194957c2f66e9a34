//! Operations that make or update arrays through recipes. To the model they are ordinary kernels.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use gpugc::{Output, ReadGuard, Stream, WriteGuard};

use crate::handles::View;
use crate::model::Effect;
use crate::op::{Part, Recipe};
use crate::world::{Queue, World};

/// Some of these are dearer than a spill of some arrays.
const COSTS: [Option<Duration>; 6] = [
    None,
    Some(Duration::ZERO),
    Some(Duration::ZERO),
    Some(Duration::ZERO),
    Some(Duration::from_nanos(500)),
    Some(Duration::MAX),
];

impl World<'_> {
    pub(crate) fn compute(&mut self, recipe: Recipe, evict: bool, on: &Queue) -> Option<()> {
        self.settings.recipes.then_some(())?;
        match recipe {
            Recipe::Generate { cells } => _ = self.make(cells, None, None, on),
            Recipe::Combine { first, second } => {
                let (first, second) = self.pair(first, second)?;
                self.make(first.span.len, Some(first), Some(second), on);
            }
            Recipe::Chain { from, links } => {
                let from = self.view(from)?;
                self.make(from.span.len, Some(from), None, on)?;
                for _ in 0..links {
                    self.observe();
                    let from = self.arrays.last()?.clone();
                    self.make(from.span.len, Some(from), None, on)?;
                    self.arrays.remove(self.arrays.len() - 2);
                }
            }
            Recipe::Update { to, from } => self.update(to, from, on)?,
        }
        if evict && !self.is_abandoning() {
            self.observe();
            self.evict(self.arrays.len().checked_sub(1)? as u8);
        }
        Some(())
    }

    /// A pattern, or else a copy of `first`, which is then mixed with `second` or stepped. `None` if
    /// that fails.
    fn make(
        &mut self,
        cells: usize,
        first: Option<View>,
        second: Option<View>,
        on: &Queue,
    ) -> Option<()> {
        let (span, rig, seed) = (self.model.add(cells), self.rig.clone(), self.seed());
        let inputs: Vec<_> = first.iter().chain(&second).collect();
        let reads = inputs.iter().map(|view| view.span.read());
        let forecast = self.forecast(&reads.chain([span.write()]).collect::<Vec<_>>(), on);
        let work = move |from: Vec<ReadGuard<u32>>, mut to: WriteGuard<u32>, stream: &Stream| {
            let Some(first) = from.first() else { return rig.fill(&mut to, seed, stream) };
            rig.copy(&mut to, first, stream)?;
            match from.get(1) {
                Some(second) => rig.mix(&mut to, second, stream),
                None => rig.step(&mut to, stream),
            }
        };
        let wants = inputs.iter().map(|view| view.array.reading()).collect::<Vec<_>>();
        let (rt, output) = (&self.rig.rt, Output::new(cells * self.model.cell_words));
        let made = match COSTS[seed as usize % COSTS.len()] {
            Some(cost) => rt.compute_with_cost(wants, output, cost, &on.stream, work),
            None => rt.compute(wants, output, &on.stream, work),
        };
        let Some(array) = self.judge(made, forecast) else {
            self.abandon_capture(on);
            return None;
        };
        let view = View { array, span };
        let start = first.as_ref().map_or(Effect::Fill(seed), |first| Effect::Copy(first.span));
        self.queued_unseen(&view, first.as_ref(), start, on);
        if first.is_some() {
            let end = second.as_ref().map_or(Effect::Step, |second| Effect::Mix(second.span));
            self.queued_unseen(&view, second.as_ref(), end, on);
        }
        self.keep(view);
        Some(())
    }

    fn update(&mut self, to: Part, from: Part, on: &Queue) -> Option<()> {
        let ((to, from), rig) = (self.pair(to, from)?, self.rig.clone());
        let forecast = self.forecast(&[from.span.read(), to.span.write()], on);
        let wants = (from.array.reading(), to.array.writing());
        let has_run = Arc::new(OnceLock::new());
        let ran = Arc::clone(&has_run);
        let (rt, cost) = (&self.rig.rt, Duration::ZERO);
        let updated =
            rt.compute_with_cost(wants, (), cost, &on.stream, move |(from, mut to), (), on| {
                ran.get_or_init(|| ());
                rig.mix(&mut to, &from, on)
            });
        if self.judge(updated, forecast).is_some() {
            self.queued_unseen(&to, Some(&from), Effect::Mix(from.span), on);
        } else {
            self.abandon_capture(on);
            if has_run.get().is_some() && !self.is_capturing(on) {
                self.granted(to.span.write(), on);
            }
        }
        Some(())
    }
}

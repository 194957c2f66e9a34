//! Operations that run kernels: through guards, pins, graphs and recipes.

use std::time::Duration;

use gpugc::{Backend, Output, ReadGuard, Result, Stream, WriteGuard};

use super::world::{Plan, View, World};
use crate::contents::{Cell, assert_cells};
use crate::model::{Access, Effect, Span};
use crate::op::Mode;
use crate::world::{pick, push};

const MOST_GUARDS: usize = 3;

enum Guard {
    Read(ReadGuard<'static, u32>),
    Write(WriteGuard<'static, u32>),
}

pub(super) struct Held {
    guard: Guard,
    pub(super) access: Access,
    pub(super) side: usize,
    stream: &'static Stream,
}

impl World<'_> {
    fn judge_guards<T>(&mut self, result: Result<T>, side: usize, of: &[Access]) -> Option<T> {
        of.iter().filter(|it| it.writes).for_each(|it| self.touch(it.span));
        let needs = of.iter().map(|it| self.room_for(it.span)).sum();
        self.judge(result, side, Plan { accesses: of, needs, needs_whole: false })
    }

    /// Applies a kernel's effect if it was launched.
    fn launched(&mut self, result: Result<()>, span: Span, effect: Effect) {
        match result {
            Ok(()) => self.model.apply(span, effect),
            Err(error) => assert!(self.faults.failed(), "{error}"),
        }
    }

    fn open(&mut self, view: &View, mode: Mode) -> Option<Held> {
        let (stream, side) = (self.stream(view.side), view.side);
        let access = Access { span: view.span, writes: mode != Mode::Read };
        let opened = match mode {
            Mode::Read => view.array.read(stream).map(Guard::Read),
            Mode::Write => view.array.write(stream).map(Guard::Write),
            Mode::Overwrite => view.array.overwrite(stream).map(Guard::Write),
        };
        let mut guard = self.judge_guards(opened, side, &[access])?;
        if view.span.len > 0 {
            self.totals.guards_on_windows += u64::from(!view.array.is_resident());
            let is_over = self.model.block_bytes(view.span.store) > self.budget(side);
            self.totals.guards_on_arrays_over_the_budget += u64::from(is_over);
        }
        if let (Mode::Overwrite, Guard::Write(guard)) = (mode, &mut guard) {
            self.model.apply(view.span, Effect::Set(Cell::UNSPECIFIED));
            let filled = self.sides[side].rig.fill(guard, self.seed(), stream);
            self.launched(filled, view.span, Effect::Fill(self.seed()));
        }
        Some(Held { guard, access, side, stream })
    }

    /// Steps what a guard writes. What one reads is compared, where the host can see it.
    fn run(&mut self, Held { guard, access, side, stream }: &mut Held) {
        let rig = &self.sides[*side].rig;
        match guard {
            Guard::Write(guard) => {
                self.launched(rig.step(guard, stream), access.span, Effect::Step)
            }
            Guard::Read(_) if rig.rt.backend() == Backend::Cuda => {}
            Guard::Read(guard) => match guard.host() {
                Ok(words) => {
                    assert_cells(words, self.model.cells(access.span), self.model.cell_words)
                }
                Err(error) => assert!(self.faults.failed(), "{error}"),
            },
        }
    }

    pub(super) fn kernel(&mut self, view: &View, mode: Mode) -> Option<()> {
        self.open(view, mode).into_iter().for_each(|mut held| self.run(&mut held));
        Some(())
    }

    pub(super) fn hold(&mut self, view: &View, mode: Mode) -> Option<()> {
        self.open(view, mode).into_iter().for_each(|it| push(&mut self.guards, it, MOST_GUARDS));
        Some(())
    }

    pub(super) fn use_guard(&mut self, choice: u8) -> Option<()> {
        let mut held = self.guards.remove(pick(&self.guards, choice)?);
        self.run(&mut held);
        self.guards.push(held);
        Some(())
    }

    pub(super) fn mix(&mut self, [to, from]: [View; 2]) -> Option<()> {
        self.mix_all(&to, &[from])
    }

    /// Mixes in two overlapping views of one array, as a stencil does.
    pub(super) fn stencil(&mut self, [to, from]: [View; 2]) -> Option<()> {
        let shift = 1 + usize::from(self.op.numbers[0] % 8);
        let len = to.span.len.checked_sub(shift)?;
        let shifted = [0, shift].map(|start| self.slice(&from, start, len));
        self.mix_all(&self.slice(&to, 0, len), &shifted)
    }

    fn mix_all(&mut self, to: &View, sources: &[View]) -> Option<()> {
        (to.side == sources[0].side).then_some(())?;
        let (stream, reads) = (self.stream(to.side), sources.iter().map(|it| it.span.read()));
        let accesses: Vec<_> = reads.chain([to.span.write()]).collect();
        let wants: Vec<_> = sources.iter().map(|view| view.array.reading()).collect();
        let opened = stream.guards((wants, to.array.writing()));
        if let Some((guards, mut target)) = self.judge_guards(opened, to.side, &accesses) {
            for (guard, from) in guards.iter().zip(sources) {
                let mixed = self.sides[to.side].rig.mix(&mut target, guard, stream);
                self.launched(mixed, to.span, Effect::Mix(from.span));
            }
        }
        Some(())
    }

    /// For a call that needs the view's whole array, which may have spare storage.
    fn judge_whole<T>(&mut self, result: Result<T>, view: &View) -> Option<T> {
        self.touch(view.span);
        let needs = self.storage(view.span.store) + self.model.page;
        self.judge(
            result,
            view.side,
            Plan { accesses: &[view.span.write()], needs, needs_whole: true },
        )
    }

    /// A pin may overlap guards, but its holder would then have to order its work with theirs.
    pub(super) fn pinned(&mut self, view: &View) -> Option<()> {
        self.guards.iter().all(|held| !held.access.span.overlaps(view.span)).then_some(())?;
        let stream = self.stream(view.side);
        if let Some(pin) = self.judge_whole(view.array.pin(stream), view) {
            // SAFETY: the pin names the stream and covers the view.
            let ran =
                unsafe { self.sides[view.side].rig.step_pinned(&pin, view.array.len(), stream) };
            self.launched(ran, view.span, Effect::Step);
        }
        Some(())
    }

    pub(super) fn captured(&mut self, view: &View) -> Option<()> {
        let (stream, rig) = (self.stream(view.side), self.sides[view.side].rig.clone());
        // The main model follows captures that fail.
        let is_in_use = self.guards.iter().any(|held| std::ptr::eq(held.stream, stream));
        (rig.rt.backend() != Backend::Host && !self.faults.is_armed() && !is_in_use)
            .then_some(())?;
        let graph = stream.capture(|| rig.step(&mut view.array.write(stream)?, stream));
        if self.judge_whole(graph.and_then(|graph| graph.launch(stream)), view).is_some() {
            self.model.apply(view.span, Effect::Step);
        }
        Some(())
    }

    /// Makes a stepped copy through a recipe, and drops it.
    pub(super) fn compute(&mut self, from: &View) -> Option<()> {
        let (side, rig) = (from.side, self.sides[from.side].rig.clone());
        let (rt, output) = (rig.rt.clone(), Output::new(from.array.len()));
        let work = move |from: ReadGuard<u32>, mut to: WriteGuard<u32>, stream: &Stream| {
            rig.copy(&mut to, &from, stream).and_then(|()| rig.step(&mut to, stream))
        };
        let wants = from.array.reading();
        let made = rt.compute_with_cost(wants, output, Duration::ZERO, self.stream(side), work);
        let (accesses, needs) = (&[from.span.read()], 2 * self.room_for(from.span));
        if let Some(array) = self.judge(made, side, Plan { accesses, needs, needs_whole: false }) {
            let span = self.model.add(from.span.len);
            self.model.apply(span, Effect::Copy(from.span));
            self.model.apply(span, Effect::Step);
            self.inputs.push(from.span.store);
            _ = array.evict();
            self.keep(View { array, span, side });
        }
        Some(())
    }
}

//! Operations that take guards and run kernels through them.

use std::rc::Rc;

use gpugc::{Backend, ReadGuard, Stream, WriteGuard};

use crate::contents::{Cell, assert_cells};
use crate::handles::View;
use crate::model::{Access, Effect, Span};
use crate::op::{Mode, Part};
use crate::verdict::{Forecast, Refusal};
use crate::world::{Queue, World, pick, push};

const MOST_GUARDS: usize = 5;

enum Guard {
    Read(ReadGuard<'static, u32>),
    Write(WriteGuard<'static, u32>),
}

/// An open guard. It borrows from the queue, which is declared later and so drops later.
pub(crate) struct Held {
    guard: Guard,
    pub(crate) access: Access,
    pub(crate) queue: Rc<Queue>,
}

impl Held {
    fn reader(&self) -> &ReadGuard<'static, u32> {
        match &self.guard {
            Guard::Read(guard) => guard,
            Guard::Write(guard) => guard,
        }
    }
}

impl World<'_> {
    /// Takes a guard. One that overwrites is filled at once.
    fn open(&mut self, view: &View, mode: Mode, queue: &Rc<Queue>) -> Option<Held> {
        // SAFETY: the stream is in an `Rc`, which `Held` keeps for longer than the guard.
        let stream: &'static Stream = unsafe { &*std::ptr::from_ref(&queue.stream) };
        let access = Access { span: view.span, writes: mode != Mode::Read };
        let forecast = self.forecast(&[access], queue);
        let opened = match mode {
            Mode::Read => view.array.read(stream).map(Guard::Read),
            Mode::Write => view.array.write(stream).map(Guard::Write),
            Mode::Overwrite => view.array.overwrite(stream).map(Guard::Write),
        };
        let mut held = Held { guard: self.judge(opened, forecast)?, access, queue: queue.clone() };
        self.locate(&[(view.span, held.reader().address())]);
        self.granted(access, queue);
        if let (Mode::Overwrite, Guard::Write(guard)) = (mode, &mut held.guard) {
            self.fill(guard, view.span, queue);
        }
        Some(held)
    }

    fn fill(&mut self, guard: &mut WriteGuard<u32>, span: Span, queue: &Queue) {
        let launched = self.rig.fill(guard, self.seed(), &queue.stream);
        let effect = match self.judge(launched, Forecast::SUCCESS) {
            Some(()) => Effect::Fill(self.seed()),
            None => Effect::Set(Cell::UNSPECIFIED),
        };
        self.queued(span, effect, queue);
    }

    fn run_step(&mut self, guard: &mut WriteGuard<u32>, span: Span, queue: &Queue) {
        if self.judge(self.rig.step(guard, &queue.stream), Forecast::SUCCESS).is_some() {
            self.queued(span, Effect::Step, queue);
        }
    }

    pub(crate) fn run_kernel(&mut self, view: &View, mode: Mode, queue: &Rc<Queue>) {
        if let Some(mut held) = self.open(view, mode, queue)
            && let (Mode::Write, Guard::Write(guard)) = (mode, &mut held.guard)
        {
            self.run_step(guard, view.span, queue);
        }
    }

    pub(crate) fn kernel(&mut self, part: Part, mode: Mode, queue: &Rc<Queue>) -> Option<()> {
        self.view(part).map(|view| self.run_kernel(&view, mode, queue))
    }

    pub(crate) fn hold(&mut self, part: Part, mode: Mode, queue: &Rc<Queue>) -> Option<()> {
        if let Some(held) = self.open(&self.view(part)?, mode, queue) {
            push(&mut self.guards, held, MOST_GUARDS);
        }
        Some(())
    }

    pub(crate) fn mix(&mut self, to: Part, from: Part, queue: &Queue) -> Option<()> {
        let (to, from) = self.pair(to, from)?;
        let accesses = [from.span.read(), to.span.write()];
        let forecast = self.forecast(&accesses, queue);
        let opened = queue.stream.guards((from.array.reading(), to.array.writing()));
        let Some((source, mut target)) = self.judge(opened, forecast) else {
            self.abandon_capture(queue);
            return Some(());
        };
        self.locate(&[(from.span, source.address()), (to.span, target.address())]);
        accesses.into_iter().for_each(|access| self.granted(access, queue));
        let launched = self.rig.mix(&mut target, &source, &queue.stream);
        if self.judge(launched, Forecast::SUCCESS).is_some() {
            self.queued(to.span, Effect::Mix(from.span), queue);
        }
        Some(())
    }

    /// The overwrite comes first, so that a later guard's failure has the most to undo.
    pub(crate) fn together(&mut self, parts: [Part; 3], queue: &Queue) -> Option<()> {
        let [a, b, c] = parts.map(|part| self.view(part));
        let (a, b, c) = (a?, b?, c?);
        let accesses = [a.span.write(), b.span.read(), c.span.write()];
        let forecast = self.forecast(&accesses, queue);
        let wants = (a.array.overwriting(), [b.array.reading()], vec![c.array.writing()]);
        let Some((mut x, [y], mut z)) = self.judge(queue.stream.guards(wants), forecast) else {
            self.abandon_capture(queue);
            return Some(());
        };
        self.locate(&[(a.span, x.address()), (b.span, y.address()), (c.span, z[0].address())]);
        accesses.into_iter().for_each(|access| self.granted(access, queue));
        self.fill(&mut x, a.span, queue);
        self.run_step(&mut z[0], c.span, queue);
        Some(())
    }

    /// Runs a kernel through a guard that has been open for a while. One that reads is mixed into
    /// another array.
    pub(crate) fn use_guard(&mut self, guard: u8, with: Part) -> Option<()> {
        let index = pick(&self.guards, guard)?;
        let (access, queue) = (self.guards[index].access, self.guards[index].queue.clone());
        self.disturb_pins(access.span, &queue);
        let (launched, to, effect) = if let Guard::Write(guard) = &mut self.guards[index].guard {
            (self.rig.step(guard, &queue.stream), access.span, Effect::Step)
        } else {
            let other = self.view(with).filter(|other| other.span.len >= access.span.len)?;
            let to = self.slice(&other, 0, access.span.len);
            let Some(mut held) = self.open(&to, Mode::Write, &queue) else { return Some(()) };
            let Guard::Write(target) = &mut held.guard else { unreachable!() };
            let launched = self.rig.mix(target, self.guards[index].reader(), &queue.stream);
            (launched, to.span, Effect::Mix(access.span))
        };
        if self.judge(launched, Forecast::SUCCESS).is_some() {
            self.queued(to, effect, &queue);
        }
        Some(())
    }

    pub(crate) fn check_guard(&mut self, guard: u8) -> Option<()> {
        let held = &self.guards[pick(&self.guards, guard)?];
        let span = held.access.span;
        let refusal = if self.rig.rt.backend() == Backend::Cuda {
            Some(Refusal::Unsupported)
        } else {
            (span.len > 0 && self.is_capturing(&held.queue)).then_some(Refusal::Capture)
        };
        let compare = |words| assert_cells(words, self.model.cells(span), self.model.cell_words);
        let checked = held.reader().host().map(compare);
        self.judge(checked, Forecast::only(refusal));
        Some(())
    }
}

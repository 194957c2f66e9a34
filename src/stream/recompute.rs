//! Makes dropped arrays again, on the stream that needs them.
//!
//! A stack holds the values that are still to be made, so a long chain needs no recursion. Each
//! *step* runs one recipe whose inputs all have their bytes, and guards only that recipe's arrays.
//! Between steps everything can be moved or spilled, but no input of a step on the stack is dropped.
//!
//! A step writes to new arrays, and their contents go to the dropped ones only once it has
//! succeeded. So a failure loses nothing, and two threads that need one array never wait for each
//! other: the second to finish throws its copy away.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Stream;
use super::borrow::{BorrowRequest, Purpose};
use super::raw_guard::RawGuard;
use super::recipe::{WorkRef, closure_error};
use crate::backend::{Direction, Transfer};
use crate::error::{Error, Result};
use crate::lineage::{Next, Operand, Step, ValueId};
use crate::memory::{Access, DeviceState, StepHandle};
use crate::thread::Recomputing;

/// Values that eviction may not drop until this does.
pub(super) struct Holds<'m> {
    memory: &'m DeviceState,
    values: Vec<ValueId>,
}

impl<'m> Holds<'m> {
    pub(super) fn new(memory: &'m DeviceState) -> Self {
        Self { memory, values: Vec::new() }
    }

    /// The caller holds the lock of the array that has the value.
    pub(super) fn add(&mut self, value: ValueId) {
        self.memory.lineage.hold(value);
        self.values.push(value);
    }
}

impl Drop for Holds<'_> {
    fn drop(&mut self) {
        if !self.values.is_empty() && !self.memory.driver().forked() {
            self.memory.lineage.end_holds(&self.values);
        }
    }
}

/// The arrays of one operand, while its step runs.
pub(super) struct Argument {
    /// The array that the closure gets.
    pub(super) array: StepHandle,
    /// The value that this must still have once it is guarded.
    pub(super) value: Option<ValueId>,
    /// For an update in place, the array and value that it starts as a copy of.
    pub(super) original: Option<(StepHandle, ValueId)>,
}

impl Stream {
    /// Runs `open`, which opens these borrows, after recomputing the arrays that are dropped.
    #[inline]
    pub(crate) fn with_recomputed<R>(
        &self,
        wants: &[BorrowRequest],
        mut open: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        let is_dropped = |want: &BorrowRequest| want.header.lock().is_dropped();
        let is_step = wants.first().is_some_and(|want| want.purpose == Purpose::Recompute);
        let mut recompute =
            self.memory().lineage.has_dropped() && !is_step && wants.iter().any(is_dropped);
        let mut holds = Holds::new(self.memory());
        loop {
            if recompute {
                self.recompute_wanted(wants, &mut holds)?;
            }
            match open() {
                Err(error) if error.is_dropped() && !is_step => recompute = true,
                opened => return opened,
            }
        }
    }

    pub(super) fn recompute_dropped(&self, want: &BorrowRequest) -> Result<()> {
        self.recompute_wanted(std::slice::from_ref(want), &mut Holds::new(self.memory()))
    }

    #[cold]
    fn recompute_wanted(&self, wants: &[BorrowRequest], holds: &mut Holds) -> Result<()> {
        let (memory, mut dropped) = (self.memory(), SmallVec::<[ValueId; 4]>::new());
        let stream_state = self.state(memory)?;
        let capturing = stream_state.is_capturing()?;
        for want in wants.iter().filter(|want| !want.range.is_empty()) {
            want.header.touch();
            let mut state = want.header.lock();
            let Some(value) = state.value.filter(|_| !state.is_freed()) else { continue };
            holds.add(value);
            if state.is_dropped() && want.needs_contents(&mut state, capturing) {
                dropped.push(value);
            }
        }
        // The work must not join a graph, which may never run.
        let aside = (capturing && !dropped.is_empty())
            .then(|| Self::owned(memory, Arc::clone(&stream_state.allocator)))
            .transpose()?;
        dropped.into_iter().try_for_each(|value| aside.as_ref().unwrap_or(self).recompute(value))
    }

    /// Gives a held value its bytes, if it is pending.
    fn recompute(&self, value: ValueId) -> Result<()> {
        let memory = self.memory();
        let _recomputing = Recomputing::begin().ok_or_else(|| {
            Error::recipe("closures guard arrays that are not their inputs, and nest too deeply")
        })?;
        // Each value holds those of its recipe until it has been made.
        let mut stack = vec![(value, Holds::new(memory))];
        while let Some((value, holds)) = stack.last_mut() {
            match memory.lineage.next(*value, &mut holds.values) {
                Next::Done => _ = stack.pop(),
                Next::MakeInput(input) => stack.push((input, Holds::new(memory))),
                Next::Run(step) => {
                    let value = *value;
                    let ran = self.run_step(&step);
                    let Step { work, .. } = step;
                    // The recipe may have left the lineage meanwhile.
                    memory.driver().contain("dropping a recipe", || drop(work));
                    if ran?.contains(&value) {
                        stack.pop();
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns the outputs to give up on, since their arrays are being overwritten. For the rest the
    /// caller asks the lineage again: they are made, unless another thread took an input away.
    fn run_step(&self, step: &Step) -> Result<Vec<ValueId>> {
        let work = &WorkRef::of(&step.work);
        let Some(mut arguments) = self.arguments(step, work) else { return Ok(Vec::new()) };
        let ran = match self.run_on_device(step, work, &mut arguments) {
            Err(Stop::NoRoom(error)) => self.run_on_host(work, &arguments, error),
            ran => ran,
        };
        match ran.and_then(|()| self.compare(work, &arguments)) {
            Ok(()) => {}
            Err(Stop::InputMoved) => return Ok(Vec::new()),
            Err(Stop::NoRoom(error) | Stop::Failed(error)) => return Err(error),
        }
        let outputs = step.operands.iter().map(|(operand, _)| operand.output).zip(&arguments);
        Ok(outputs.filter_map(|(value, it)| value.filter(|&id| !it.array.publish(id))).collect())
    }

    fn arguments(&self, step: &Step, work: &WorkRef) -> Option<SmallVec<[Argument; 4]>> {
        let memory = self.memory();
        let operands = step.operands.iter().zip(&work.parameters);
        let argument = operands.map(|(&(Operand { input, .. }, index), parameter)| {
            let input = match input {
                Some(value) => Some((StepHandle::to_value(memory, index?, value)?, value)),
                None => None,
            };
            Some(match input {
                Some((array, value)) if parameter.access == Access::Read => {
                    Argument { array, value: Some(value), original: None }
                }
                original => {
                    let array = StepHandle::blank(memory, parameter.capacity);
                    array.set_source(work.site.source);
                    Argument { array, value: None, original }
                }
            })
        });
        argument.collect()
    }

    fn run_on_device(
        &self,
        step: &Step,
        work: &WorkRef,
        arguments: &mut [Argument],
    ) -> Result<(), Stop> {
        for (argument, parameter) in arguments.iter_mut().zip(&work.parameters) {
            if let Some((original, _)) = argument.original.take_if(|(it, _)| it.try_consume()) {
                argument.array = original;
            } else if let Some((original, value)) = &argument.original {
                self.copy_original(original, *value, &argument.array, parameter.capacity)?;
                argument.original = None;
            }
        }
        let wants: SmallVec<[_; 4]> = (arguments.iter().zip(&work.parameters))
            .map(|(it, parameter)| request(&it.array, parameter.range.clone(), parameter.access))
            .collect();
        let mut guards = RawGuard::all(&wants, self)?;
        arguments.iter().try_for_each(|it| still_has(&it.array, it.value))?;
        guards.iter_mut().for_each(RawGuard::commit);
        let (memory, stream) = (self.memory(), self.state(self.memory())?.id());
        let timing = (work.site.cost.is_none())
            .then(|| memory.lineage.time_recipe(work.kind, work.bytes, stream, &memory.order))
            .flatten();
        let ran = work.run(guards, self);
        if let Some(timing) = timing.filter(|_| !memory.driver().forked()) {
            let timed = ran.is_ok().then_some(step.timed);
            memory.lineage.end_timing(timing, timed, stream, &memory.order);
        }
        ran.map_err(Stop::Failed)?;
        let written = arguments.iter().filter(|it| it.value.is_none());
        match written.into_iter().all(|it| it.array.lock().borrows.is_empty()) {
            true => Ok(()),
            false => {
                Err(Stop::Failed(closure_error(work.site.source, "forgot the guard of an output")))
            }
        }
    }

    fn copy_original(
        &self,
        from: &StepHandle,
        value: ValueId,
        to: &StepHandle,
        len: usize,
    ) -> Result<(), Stop> {
        let wants = [request(from, 0..len, Access::Read), request(to, 0..len, Access::Overwrite)];
        let guards = RawGuard::all(&wants, self)?;
        still_has(from, Some(value))?;
        let (from, to) = (guards[0].borrow.address, guards[1].borrow.address);
        let copy = Transfer { direction: Direction::Within, to, from, len };
        let stream = guards[0].stream_state.raw();
        // SAFETY: the guards keep both ranges valid, apart and ordered.
        Ok(self.memory().driver().call(|device| unsafe { device.copy(copy, stream) })?)
    }
}

/// Why a step did not finish.
pub(super) enum Stop {
    /// Another thread has written or freed the array of an input, whose value is now elsewhere.
    InputMoved,
    /// Its arrays do not fit beside those that are in use.
    NoRoom(Error),
    Failed(Error),
}

impl From<Error> for Stop {
    /// For the errors of the step's own guards, and not for its closure's.
    fn from(error: Error) -> Self {
        match error {
            Error::Conflict | Error::Freed => Self::InputMoved,
            _ if error.is_dropped() => Self::InputMoved,
            Error::OutOfMemory(_) => Self::NoRoom(error),
            _ => Self::Failed(error),
        }
    }
}

pub(super) fn request(
    array: &StepHandle,
    range: std::ops::Range<usize>,
    access: Access,
) -> BorrowRequest<'_> {
    BorrowRequest::new(array, range, access, Purpose::Recompute)
}

/// An array never gets a value back while it has a handle. So if it has the value now, it has had
/// it since the step took that handle.
pub(super) fn still_has(array: &StepHandle, value: Option<ValueId>) -> Result<(), Stop> {
    if value.is_none() || array.lock().value == value { Ok(()) } else { Err(Stop::InputMoved) }
}

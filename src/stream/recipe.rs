//! Runs a recipe for the first time, and records it in the lineage.
//!
//! The values are noted while the guards are open and before the closure runs, so they are exactly
//! what it reads and writes. The recipe is added once the closure has succeeded. If an array could
//! change unseen, as through a pin, the closure still runs and nothing is recorded.

use std::any::Any;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::Stream;
use super::borrow::{Access, BorrowRequest};
use super::raw_guard::{RawGuard, RawGuards};
use crate::error::{Error, Result, panic_message};
use crate::lineage::{Kind, Lineage, Operand, Recipe, Timed};
use crate::memory::{ArrayState, DeviceState, Source};

/// The lengths of the arrays and of the vectors among a call's arguments, in order.
pub(crate) type Shape = SmallVec<[usize; 6]>;

/// Gives the guards their types, and calls the closure with them.
pub(crate) type Call = for<'s> fn(&dyn Any, RawGuards<'s>, &[usize], &'s Stream) -> Result<()>;

/// A closure with all that is needed to call it again, but for the arrays.
pub(crate) struct Closure {
    pub(crate) code: Box<dyn Any + Send + Sync>,
    pub(crate) call: Call,
    pub(crate) shape: Shape,
    pub(crate) source: Source,
    /// In place of a measured one.
    pub(crate) cost: Option<Duration>,
}

pub(super) struct Work {
    pub(super) closure: Closure,
    pub(super) parameters: SmallVec<[Parameter; 4]>,
    pub(super) kind: Kind,
    pub(super) bytes: usize,
    /// Under stress, a hash of what it wrote the first time.
    pub(super) checksum: OnceLock<u64>,
}

pub(super) struct Parameter {
    pub(super) range: Range<usize>,
    pub(super) access: Access,
    pub(super) capacity: usize,
}

impl Closure {
    pub(super) fn run<'s>(&self, guards: RawGuards<'s>, stream: &'s Stream) -> Result<()> {
        crate::sync::assert_no_lock_is_held();
        let call = AssertUnwindSafe(|| (self.call)(&*self.code, guards, &self.shape, stream));
        let result = catch_unwind(call).unwrap_or_else(|payload| {
            Err(self.error(format_args!("panicked: {:?}", panic_message(payload))))
        });
        // A child that the closure forked must touch no lock.
        if stream.memory().driver().forked() { Err(Error::Forked) } else { result }
    }

    pub(super) fn error(&self, what: impl std::fmt::Display) -> Error {
        let (file, line) = (self.source.file().escape_debug(), self.source.line());
        Error::recipe(format_args!("the closure at {file}:{line} {what}"))
    }
}

/// A recipe's values, each with a reference that ends unless the recipe is added.
struct Draft<'a> {
    memory: &'a DeviceState,
    operands: SmallVec<[Operand; 4]>,
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if !self.operands.is_empty() && !self.memory.driver().forked() {
            let values = self.operands.iter().flat_map(|it| [it.input, it.output]);
            self.memory.lineage.end_references(values.flatten());
        }
    }
}

impl Stream {
    pub(crate) fn run_recipe(
        &self,
        wants: &[BorrowRequest],
        closure: Closure,
        stress: bool,
    ) -> Result<()> {
        let memory = self.memory();
        let stream_state = self.state(memory)?;
        if wants.iter().any(|want| !Arc::ptr_eq(&want.header.memory, memory)) {
            return Err(Error::Foreign("stream"));
        }
        let (lineage, order) = (&memory.lineage, &memory.order);
        // Opening a write takes the old value from its array, so that is noted first.
        let mut draft = Draft { memory, operands: wants.iter().map(old_value).collect() };
        let fast: Option<RawGuards> = wants.iter().map(|it| RawGuard::try_fast(it, self)).collect();
        let mut guards = fast.map_or_else(|| RawGuard::all(wants, self), Ok)?;
        guards.iter_mut().for_each(|guard| guard.borrow.commit());
        // A captured closure runs when its graph does, perhaps on other contents.
        let parameters = stream_state.is_free_of_captures().then(|| draft.complete(wants));
        let Some(parameters) = parameters.flatten() else {
            drop(draft);
            return closure.run(guards, self);
        };
        let (kind, bytes) = (kind_of(&closure, &parameters), bytes_of(&parameters));
        let timing = (closure.cost.is_none())
            .then(|| lineage.time_recipe(kind, bytes, stream_state.id(), order))
            .flatten();
        let seconds = closure.cost.map(|cost| cost.as_secs_f32());
        let work = Arc::new(Work { closure, parameters, kind, bytes, checksum: OnceLock::new() });
        let ran = work.closure.run(guards, self);
        let check = stress.then(|| (Arc::clone(&work), draft.operands.clone()));
        let timed: Option<Timed> = ran.is_ok().then(|| {
            let operands = std::mem::take(&mut draft.operands);
            lineage.add_recipe(Recipe { work, operands, bytes, kind, seconds })
        });
        if let Some(timing) = timing.filter(|_| !memory.driver().forked()) {
            lineage.end_timing(timing, timed, stream_state.id(), order);
        }
        ran?;
        check.map_or(Ok(()), |(work, operands)| self.check_recipe(&work, wants, &operands))
    }
}

/// An array that is updated in place has an input only if its old value could be made again.
fn old_value(want: &BorrowRequest) -> Operand {
    if want.access != Access::Write || want.range.is_empty() {
        return Operand::default();
    }
    let lineage = &want.header.memory.lineage;
    let computed = |state: &mut ArrayState| state.value.filter(|&it| lineage.refer_if_computed(it));
    Operand { input: want.header.with_state_unchanged(computed), output: None }
}

impl Draft<'_> {
    /// Notes the other values, once the guards are open. `None` if there can be no recipe.
    fn complete(&mut self, wants: &[BorrowRequest]) -> Option<SmallVec<[Parameter; 4]>> {
        let is_used = |want: &&BorrowRequest| !want.range.is_empty();
        let lacks_input = |(want, operand): (&BorrowRequest, &Operand)| {
            is_used(&want) && want.access == Access::Write && operand.input.is_none()
        };
        if wants.iter().filter(is_used).all(|want| want.access == Access::Read)
            || wants.iter().zip(&self.operands).any(lacks_input)
        {
            return None;
        }
        let lineage = &self.memory.lineage;
        let note = |(want, operand): (&BorrowRequest, &mut Operand)| {
            let capacity = match is_used(&want) {
                true => want.header.with_state_unchanged(|it| note(want, it, operand, lineage))?,
                false => 0,
            };
            Some(Parameter { range: want.range.clone(), access: want.access, capacity })
        };
        wants.iter().zip(&mut self.operands).map(note).collect()
    }
}

/// Gives an operand its value. Returns the array's capacity, or `None` if it could change unseen.
fn note(
    want: &BorrowRequest,
    state: &mut ArrayState,
    operand: &mut Operand,
    lineage: &Lineage,
) -> Option<usize> {
    let (is_read, is_alone) = (want.access == Access::Read, state.borrows.count() == 1);
    let is_safe = match operand.input {
        _ if state.is_freed() => false,
        _ if is_read => is_alone || !state.borrows.may_write(),
        // No other write may have come between the old value and this guard.
        Some(old) => is_alone && state.has_just_replaced(old),
        None => is_alone,
    };
    let value =
        lineage.refer(Some(state.value).filter(|_| is_safe)?, want.header.index, state.capacity)?;
    state.value = Some(value);
    *(if is_read { &mut operand.input } else { &mut operand.output }) = Some(value);
    Some(state.capacity)
}

fn kind_of(closure: &Closure, parameters: &[Parameter]) -> Kind {
    let mut hasher = FxBuildHasher.build_hasher();
    (*closure.code).type_id().hash(&mut hasher);
    parameters.iter().for_each(|parameter| hasher.write_usize(parameter.range.len()));
    hasher.finish()
}

/// An array that is updated in place may have to be copied first, so it counts twice.
fn bytes_of(parameters: &[Parameter]) -> usize {
    let bytes = |it: &Parameter| it.capacity << u32::from(it.access == Access::Write);
    parameters.iter().map(bytes).fold(0, usize::saturating_add)
}

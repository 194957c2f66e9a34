//! Runs a recipe for the first time, and records it in the lineage.
//!
//! The values are noted while the guards are open and before the closure runs, so they are exactly
//! what it reads and writes. The recipe is added once the closure has succeeded. If an array could
//! change unseen, as through a pin, the closure still runs and nothing is recorded.

use std::any::{Any, TypeId};
use std::hash::{BuildHasher, Hash, Hasher};
use std::mem;
use std::ops::{Deref, Range};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::Stream;
use super::borrow::BorrowRequest;
use super::raw_guard::RawGuards;
use super::stress::Stress;
use crate::error::{Error, Result, panic_message};
use crate::lineage::{self, Kind, LockedLineage, Operand, Recipe, Timing, ValueId};
use crate::memory::{Access, ArrayState, Source};
use crate::order::StreamId;

/// The lengths of the arrays and of the vectors among a call's arguments, in order.
pub(crate) type Shape = SmallVec<[usize; 6]>;

/// Gives the guards their types, and calls the closure with them.
pub(crate) type Call = for<'s> fn(&dyn Any, RawGuards<'s>, &[usize], &'s Stream) -> Result<()>;

/// What the call that made a recipe knows about its closure.
pub(crate) struct CallSite {
    pub(crate) call: Call,
    pub(crate) shape: Shape,
    pub(crate) source: Source,
    /// In place of a measured one.
    pub(crate) cost: Option<Duration>,
}

/// How to call a recipe's closure again.
pub(super) struct Signature {
    pub(super) site: CallSite,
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

/// A [`Work`](lineage::Work) whose signature has its type again.
pub(super) struct WorkRef<'a> {
    signature: &'a Signature,
    code: &'a dyn Any,
}

impl<'a> WorkRef<'a> {
    pub(super) fn of(work: &'a lineage::Work) -> Self {
        let (signature, code) = work.parts();
        Self { signature: signature.downcast_ref().expect("only this layer adds recipes"), code }
    }

    pub(super) fn run<'s>(&self, guards: RawGuards<'s>, stream: &'s Stream) -> Result<()> {
        let CallSite { call, shape, source, .. } = &self.site;
        stream.run_closure(source, || call(self.code, guards, shape, stream))
    }
}

impl Deref for WorkRef<'_> {
    type Target = Signature;

    fn deref(&self) -> &Signature {
        self.signature
    }
}

#[cold]
pub(super) fn closure_error(source: Source, what: impl std::fmt::Display) -> Error {
    let (file, line) = (source.file().escape_debug(), source.line());
    Error::recipe(format_args!("the closure at {file}:{line} {what}"))
}

impl Stream {
    /// Turns a panic into an error.
    #[inline]
    pub(crate) fn run_closure(
        &self,
        source: Source,
        closure: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        crate::sync::assert_no_lock_is_held();
        let result = catch_unwind(AssertUnwindSafe(closure)).unwrap_or_else(|payload| {
            Err(closure_error(source, format_args!("panicked: {:?}", panic_message(payload))))
        });
        // A child that the closure forked must touch no lock.
        if self.memory().driver().forked() { Err(Error::Forked) } else { result }
    }
}

/// A recipe during its first run. Each of its values has a reference, which ends unless the recipe
/// is added.
pub(crate) struct Draft<'a> {
    stream: &'a Stream,
    wants: &'a [BorrowRequest<'a>],
    operands: SmallVec<[Operand; 4]>,
    parameters: SmallVec<[Parameter; 4]>,
    kind: Kind,
    bytes: usize,
    timing: Option<(Timing, StreamId)>,
}

impl Drop for Draft<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.operands.is_empty() {
            self.abandon();
        }
    }
}

impl<'a> Draft<'a> {
    /// Called before the guards are opened, since opening a write takes the old value from its array.
    #[inline]
    pub(crate) fn new(wants: &'a [BorrowRequest<'a>], stream: &'a Stream) -> Self {
        let mut operands = SmallVec::new();
        wants
            .iter()
            .for_each(|want| operands.push(Operand { input: old_value(want), output: None }));
        Self {
            stream,
            wants,
            operands,
            parameters: SmallVec::new(),
            kind: 0,
            bytes: 0,
            timing: None,
        }
    }

    /// Notes the other values, once the guards are open. Returns whether there can be a recipe.
    pub(crate) fn complete(&mut self, code: TypeId, is_timed: bool) -> bool {
        let memory = self.stream.memory();
        // A captured closure runs when its graph does, perhaps on other contents.
        let stream_state = self.stream.state(memory).ok().filter(|it| it.is_free_of_captures());
        let Some(stream_state) = stream_state.filter(|_| self.note_values(code)) else {
            self.abandon();
            return false;
        };
        if is_timed {
            let stream = stream_state.id();
            let timing = memory.lineage.time_recipe(self.kind, self.bytes, stream, &memory.order);
            self.timing = timing.map(|timing| (timing, stream));
        }
        true
    }

    #[inline]
    fn note_values(&mut self, code: TypeId) -> bool {
        let (lineage, mut writes) = (&self.stream.memory().lineage, false);
        let mut kind = FxBuildHasher.build_hasher();
        code.hash(&mut kind);
        let mut locked = lineage.lock();
        for (want, operand) in self.wants.iter().zip(&mut self.operands) {
            let mut capacity = 0;
            if !want.range.is_empty() {
                // The lock order forbids waiting for an array while the lineage is locked.
                let mut state = match want.header.try_lock_fast() {
                    Some(state) => state,
                    None => {
                        drop(locked);
                        let state = want.header.lock_silently();
                        locked = lineage.lock();
                        state
                    }
                };
                match note(want, &mut state, operand, &mut locked) {
                    Some(noted) => capacity = noted,
                    None => return false,
                }
                writes |= want.access != Access::Read;
            }
            kind.write_usize(want.range.len());
            // An array that is updated in place may have to be copied first, so it counts twice.
            let blocks = if want.access == Access::Write { 2 } else { 1 };
            self.bytes = self.bytes.saturating_add(blocks * capacity);
            let range = want.range.clone();
            self.parameters.push(Parameter { range, access: want.access, capacity });
        }
        self.kind = kind.finish();
        writes
    }

    /// Adds a complete draft to the lineage, once its closure has succeeded.
    #[inline]
    pub(crate) fn record(
        &mut self,
        site: CallSite,
        code: impl Any + Send + Sync,
        stress: Option<Stress>,
    ) -> Result<()> {
        let seconds = site.cost.map(|cost| cost.as_secs_f32());
        let (parameters, kind, bytes) = (mem::take(&mut self.parameters), self.kind, self.bytes);
        let signature = Signature { site, parameters, kind, bytes, checksum: OnceLock::new() };
        self.add(Arc::new((signature, code)), seconds, stress)
    }

    fn add(
        &mut self,
        work: lineage::Work,
        seconds: Option<f32>,
        stress: Option<Stress>,
    ) -> Result<()> {
        let (memory, kind, bytes) = (self.stream.memory(), self.kind, self.bytes);
        let operands = mem::take(&mut self.operands);
        let check = stress.map(|stress| (stress, Arc::clone(&work), operands.clone()));
        let timed = memory.lineage.add_recipe(Recipe { work, operands, bytes, kind, seconds });
        if let Some((timing, stream)) = self.timing.take() {
            memory.lineage.end_timing(timing, Some(timed), stream, &memory.order);
        }
        let Some((stress, work, operands)) = check else { return Ok(()) };
        self.stream.check_recipe(&WorkRef::of(&work), self.wants, &operands, stress)
    }

    #[cold]
    fn abandon(&mut self) {
        let (memory, operands) = (self.stream.memory(), mem::take(&mut self.operands));
        if !memory.driver().forked() {
            if let Some((timing, stream)) = self.timing.take() {
                memory.lineage.end_timing(timing, None, stream, &memory.order);
            }
            let values = operands.iter().flat_map(|it| [it.input, it.output]);
            memory.lineage.end_references(values.flatten());
        }
    }
}

/// An array that is updated in place has an input only if its old value could be made again.
#[inline]
fn old_value(want: &BorrowRequest) -> Option<ValueId> {
    if want.access != Access::Write || want.range.is_empty() {
        return None;
    }
    let lineage = &want.header.memory.lineage;
    want.header
        .with_state_unchanged(|state| state.value.filter(|&it| lineage.refer_if_computed(it)))
}

/// Gives an operand its value. Returns the array's capacity, or `None` if it could change unseen.
#[inline]
fn note(
    want: &BorrowRequest,
    state: &mut ArrayState,
    operand: &mut Operand,
    lineage: &mut LockedLineage,
) -> Option<usize> {
    let is_alone = state.borrows.count() == 1;
    let (is_safe, noted) = match want.access {
        Access::Read => (is_alone || !state.borrows.may_write(), &mut operand.input),
        Access::Overwrite => (is_alone, &mut operand.output),
        // No other write may have come between the old value and this guard.
        Access::Write => (is_alone && state.has_just_replaced(operand.input?), &mut operand.output),
    };
    // An array with no block is guarded through a window.
    if !is_safe || state.is_freed() || state.block().is_none() {
        return None;
    }
    *noted = Some(lineage.refer(state.value, want.header.index, state.capacity)?);
    state.value = *noted;
    Some(state.capacity)
}

#[cfg(all(test, not(gpugc_loom)))]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;
    use crate::stream::RawGuard;
    use crate::{Backend, Runtime};

    /// loom cannot check this, since it lets a `try_lock` block.
    #[test]
    fn a_draft_lets_go_of_the_lineage_while_it_waits_for_an_array() {
        let rt = Runtime::builder().environment(false).backend(Backend::Host).build().unwrap();
        let (stream, lineage) = (rt.stream().unwrap(), &rt.memory().lineage);
        let [from, to] = [(); 2].map(|()| rt.zeros::<u8>(1, &stream).unwrap());
        let wants = [from.want(Access::Read), to.want(Access::Overwrite)];
        let mut draft = Draft::new(&wants, &stream);
        let _guards = RawGuard::all(&wants, &stream).unwrap();
        let locked = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                let _state = to.header().lock();
                locked.wait();
                while lineage.value_count() == 0 {
                    thread::yield_now();
                }
                assert_eq!(lineage.value_count(), 1);
            });
            locked.wait();
            assert!(draft.complete(TypeId::of::<()>(), false));
        });
        assert_eq!(lineage.value_count(), 2);
    }
}

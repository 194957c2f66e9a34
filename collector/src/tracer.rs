//! Follows edges, for the two tracing steps of trial deletion (see `collect`) and for `graph`.
//!
//! All work from a list of objects, so none recurses from one object into the next.

use std::{fmt, mem, ptr};

use crate::generations::{self, Epoch};
use crate::graph::Recorder;
use crate::object::{CANDIDATE, DEAD, KEY, OLD_SUSPECT, Object};
use crate::state::HeapState;
use crate::{Depth, Trace};

/// Container elements that a young collection visits in one object. Without a limit, a new vector
/// of all the old objects would make its pause grow with the old heap.
const YOUNG_ELEMENTS: usize = 8 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Count,
    Mark,
    Record,
}

/// Receives the edges that [`Trace::trace`] reports. Only a heap can make one.
pub struct Tracer {
    step: Step,
    /// Only compared, to recognise edges into other heaps.
    heap: *const HeapState,
    depth: Depth,
    epoch: Epoch,
    /// While counting, the traced set. While marking, the objects left to scan.
    work: Vec<Object>,
    marked: usize,
    elements_per_object: usize,
    elements_left: usize,
    /// Only while a graph is being copied. It then receives everything, and no header is written.
    recorder: Option<Box<Recorder>>,
}

impl Tracer {
    /// Traces one field of a value. `name` is for diagnostics and has no effect on collection.
    #[inline]
    pub fn field<T: Trace + ?Sized>(&mut self, name: &'static str, value: &T) {
        if self.recorder.is_some() { self.record_field(name, value) } else { value.trace(self) }
    }

    /// Reports that the value holds something outside the heap, which [`Heap::graph`] then lists
    /// under `id`. It has no effect on collection. An address makes an id that no other type uses.
    ///
    /// [`Heap::graph`]: crate::Heap::graph
    #[inline]
    pub fn leaf(&mut self, id: u64) {
        if let Some(recorder) = &mut self.recorder {
            recorder.leaf(id);
        }
    }

    #[cold]
    #[inline(never)]
    fn record_field<T: Trace + ?Sized>(&mut self, name: &'static str, value: &T) {
        self.recorder().fields.push(name);
        value.trace(self);
        self.recorder().fields.pop();
    }

    fn recorder(&mut self) -> &mut Recorder {
        self.recorder.as_mut().expect("a graph is being copied")
    }

    /// Traces each of `objects`, which are alive, into `recorder`.
    pub(crate) fn record(heap: &HeapState, recorder: Recorder, objects: &[Object]) -> Recorder {
        let mut tracer = Self::new(heap, Depth::Full);
        (tracer.step, tracer.recorder) = (Step::Record, Some(Box::new(recorder)));
        for &object in objects {
            tracer.recorder().begin(object);
            tracer.scan(object);
        }
        mem::take(tracer.recorder())
    }

    pub(crate) fn new(heap: &HeapState, depth: Depth) -> Self {
        let (elements_per_object, expected) = match depth {
            Depth::Young => (YOUNG_ELEMENTS, 0),
            Depth::Full => (usize::MAX, heap.counters.snapshot().live_objects),
        };
        Self {
            step: Step::Count,
            heap,
            depth,
            epoch: heap.generations.epoch(),
            marked: 0,
            work: Vec::with_capacity(expected),
            elements_per_object,
            elements_left: 0,
            recorder: None,
        }
    }

    /// Adds `object` and all that it reaches to the traced set, and counts their edges.
    #[inline]
    pub(crate) fn count_from(&mut self, object: Object) {
        let mut next = self.work.len();
        self.enlist(object);
        while let Some(&member) = self.work.get(next) {
            next += 1;
            self.scan(member);
            if member.is(KEY) {
                // An entry's value may be all that holds its key.
                member.heap().keys.for_each_entry(member, |entry| {
                    self.enlist(entry);
                });
            }
        }
    }

    /// Returns the traced set, in which only the garbage is still `CANDIDATE`, and how many of it
    /// were marked.
    pub(crate) fn mark(mut self) -> (Vec<Object>, usize) {
        self.step = Step::Mark;
        let traced = mem::take(&mut self.work);
        // Objects tend to point to earlier ones, so roots tend to come last.
        for &member in traced.iter().rev() {
            if self.marked == traced.len() {
                break;
            }
            let (strong, inside) = (member.strong.get() as usize, member.links.tally());
            assert!(inside <= strong, "a handle was traced twice");
            if inside < strong && member.is(CANDIDATE) {
                member.clear(CANDIDATE);
                self.marked += 1;
                self.mark_from(member);
            }
        }
        (traced, self.marked)
    }

    fn mark_from(&mut self, root: Object) {
        let mut next = Some(root);
        while let Some(object) = next {
            self.scan(object);
            if object.is(KEY) {
                // Entries that were reached before their key held their values back.
                object.heap().keys.for_each_entry(object, |entry| {
                    if !entry.is(CANDIDATE | DEAD) {
                        self.work.push(entry);
                    }
                });
            }
            next = self.work.pop();
        }
    }

    /// Puts `object` in the traced set if it may join, and says whether it is in.
    #[inline]
    fn enlist(&mut self, object: Object) -> bool {
        if object.is(CANDIDATE) {
            return true;
        }
        let too_old = self.depth == Depth::Young && !self.epoch.sees_young(object);
        if object.is(DEAD) || too_old || !ptr::eq(object.heap(), self.heap) {
            return false;
        }
        generations::clear_suspect(object);
        object.clear(OLD_SUSPECT);
        object.set(CANDIDATE);
        // SAFETY: it is alive and no longer a suspect, so in no list.
        unsafe { object.links.set_tally(0) };
        self.work.push(object);
        true
    }

    #[inline]
    fn scan(&mut self, object: Object) {
        self.elements_left = self.elements_per_object;
        // SAFETY: only live objects are scanned, and those have a value.
        unsafe { (object.kind.trace)(object, self) };
    }

    /// Reports one strong handle.
    #[inline]
    pub(crate) fn edge(&mut self, target: Object) {
        if self.step == Step::Count {
            if self.enlist(target) {
                // SAFETY: a member of the traced set is in no list.
                unsafe { target.links.set_tally(target.links.tally() + 1) };
            }
        } else if self.step == Step::Record {
            self.recorder().edge(target);
        } else if target.is(CANDIDATE) {
            target.clear(CANDIDATE);
            self.marked += 1;
            self.work.push(target);
        }
    }

    /// Reports a container's elements, which take about `cost` steps to visit. Both tracing steps
    /// make the same calls for an object, so both pass over the same containers.
    #[inline]
    pub(crate) fn elements<'a, T: Trace + 'a>(
        &mut self,
        cost: usize,
        elements: impl IntoIterator<Item = &'a T>,
    ) {
        // A type that needs no drop owns no handle, but it may have leaves.
        if (mem::needs_drop::<T>() || self.recorder.is_some())
            && let Some(left) = self.elements_left.checked_sub(cost)
        {
            self.elements_left = left;
            elements.into_iter().for_each(|element| element.trace(self));
        }
    }

    /// Reports a value that is reachable only if `key` is.
    pub(crate) fn ephemeron(&mut self, key: Object, value: &impl Trace) {
        if let Some(recorder) = &mut self.recorder {
            recorder.key(key);
        }
        if self.step != Step::Mark || !key.is(CANDIDATE) {
            value.trace(self);
        }
    }
}

impl fmt::Debug for Tracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracer").finish_non_exhaustive()
    }
}

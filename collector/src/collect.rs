//! One collection.
//!
//! 1. *Count.* Choose the traced set, and count for each member the handles to it that lie inside
//!    other members.
//! 2. *Mark.* A member with more handles than that has one outside: on the stack, in an old object,
//!    in another heap or in a skipped field. It is a root. Mark all that the roots reach.
//! 3. *Sweep.* Kill every unmarked member, and only then run their `Drop`s.
//!
//! This is sound for any traced set, which is why generations need no write barrier. A full
//! collection takes every object. A young one takes the young *suspects*, which have lost a handle
//! since they were last traced, and the young objects that they reach. That misses no young
//! garbage: moving a handle into an object takes a borrow of that object, so only a drop can cut a
//! cycle's last tie. A structure that is merely being built is never traced by young collections.

use std::cell::Cell;
use std::time::Instant;

use crate::object::{CANDIDATE, OLD, SUSPECT};
use crate::state::HeapState;
use crate::{Collection, Depth, Tracer, finalizer, release};

#[cold]
pub(crate) fn collect(heap: &HeapState, depth: Depth) -> Collection {
    if heap.is_blocked() {
        return Collection::default();
    }
    let report = heap.while_blocked(|| heap.remote.answer(depth, || run(heap, depth)));
    finalizer::run_due();
    report
}

fn run(heap: &HeapState, depth: Depth) -> Collection {
    let start = Instant::now();
    let (before, freed_before) = (heap.counters.snapshot(), heap.counters.total_freed());

    let tracing = AbortOnUnwind;
    let mut tracer = Tracer::new(heap, depth);
    let survivors = Cell::new(count(heap, depth, &mut tracer));
    let traced = tracer.mark();
    std::mem::forget(tracing);

    let traced_objects = traced.len();
    let garbage = (traced.into_iter()).filter(|object| object.is(CANDIDATE)).inspect(|object| {
        object.clear(CANDIDATE);
        survivors.set(survivors.get() - usize::from(!object.is(OLD)));
    });
    let mut promoted = 0;
    let promote = || promoted = heap.generations.promote(survivors.get());
    // SAFETY: a reference into an object is borrowed from a handle, that handle perhaps from another
    // object, and so on back to a handle outside the traced set. Its object is therefore marked.
    unsafe { release::sweep(garbage, promote) };

    let (after, pause) = (heap.counters.snapshot(), start.elapsed());
    heap.pacing.collected(depth, after.live_bytes);
    heap.counters.collected(depth, promoted, pause);
    Collection {
        ran: true,
        traced_objects,
        freed_objects: (heap.counters.total_freed() - freed_before) as usize,
        panics: (after.panics - before.panics) as usize,
        pause,
    }
}

/// Step 1. The same walk ages the young objects, and returns their number.
fn count(heap: &HeapState, depth: Depth, tracer: &mut Tracer) -> usize {
    let full = depth == Depth::Full;
    if full {
        // SAFETY: tracing neither allocates objects nor drops handles (rule 4 of `Trace`).
        unsafe { heap.generations.old() }.for_each(|object| tracer.count_from(object));
    }
    let mut young = 0;
    // SAFETY: as above.
    for object in unsafe { heap.generations.young() } {
        young += 1;
        object.grow_older();
        if full || object.is(SUSPECT) {
            tracer.count_from(object);
        }
    }
    young
}

/// Marks left half done would mislead the next collection of any heap on this thread.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        eprintln!("gpugc: a `Trace` implementation broke its safety rules; aborting");
        std::process::abort();
    }
}

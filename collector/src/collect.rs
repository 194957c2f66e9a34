//! One collection, by trial deletion: take away the handles that a set of objects hold to one another,
//! and see which objects still have a handle. The counts themselves are left as they are.
//!
//! 1. *Count.* Choose the traced set, and count for each member the handles to it that lie inside
//!    other members.
//! 2. *Mark.* A member with more handles than that has one outside: on the stack, in an old object,
//!    in another heap or in a skipped field. It is a root. Mark all that the roots reach.
//! 3. *Sweep.* Kill every unmarked member, and only then run their `Drop`s.
//!
//! Trial deletion is sound for any traced set, so generations need no write barrier. A full
//! collection takes every object. A young one takes the young *suspects*, which have lost a handle
//! since they were last traced, and the young objects that they reach. That misses no young
//! garbage: moving a handle into an object takes a borrow of that object, so only a drop can cut a
//! cycle's last tie. A structure that is merely being built is never traced by young collections.

use std::time::Instant;

use crate::object::CANDIDATE;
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
    match depth {
        // SAFETY: tracing neither allocates objects nor drops handles (rule 4 of `Trace`).
        Depth::Full => unsafe { heap.pool.for_each_object(|object| tracer.count_from(object)) },
        Depth::Young => {
            // Joining the traced set takes an object off the list.
            while let Some(suspect) = heap.generations.first_suspect() {
                tracer.count_from(suspect);
            }
        }
    }
    let (traced, marked) = tracer.mark();
    std::mem::forget(tracing);
    heap.generations.start_epoch(depth, before.allocated_objects);

    let traced_objects = traced.len();
    let garbage = (traced.into_iter())
        .filter(|object| object.is(CANDIDATE))
        .take(traced_objects - marked)
        .inspect(|object| object.clear(CANDIDATE));
    // SAFETY: a reference into an object is borrowed from a handle, that handle perhaps from another
    // object, and so on back to a handle outside the traced set. Its object is therefore marked.
    unsafe { release::sweep(garbage) };

    let (after, pause) = (heap.counters.snapshot(), start.elapsed());
    let may_hold_garbage = heap.generations.may_hold_garbage();
    heap.pacing.collected(depth, after.live_bytes, may_hold_garbage);
    heap.counters.collected(depth, pause);
    Collection {
        ran: true,
        traced_objects,
        freed_objects: (heap.counters.total_freed() - freed_before) as usize,
        panics: (after.panics - before.panics) as usize,
        pause,
    }
}

/// Marks left half done would mislead the next collection of any heap on this thread.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        eprintln!("gpugc: a `Trace` implementation broke its safety rules; aborting");
        std::process::abort();
    }
}

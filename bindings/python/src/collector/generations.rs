//! One run of Python's collector.
//!
//! Python promotes an object at each collection that it survives, and what the program is working on
//! is alive at every collection and dead soon after. Frequent collections would thus fill the oldest
//! generation, where only a full collection finds it. So a young collection here first moves the
//! middle generation back into the youngest, and nothing grows old by it. Once that has examined many
//! objects again, they are promoted as usual, which bounds the cost of those that live long.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gpugc::Depth;
use pyo3::prelude::*;
use pyo3::types::PyList;
use pyo3::{ffi, intern};

use super::flag::Raised;
use super::interpreter::{self, run_collector};

const MOST_REEXAMINED: usize = 50_000;
/// How long a full collection waits for one that is running.
const BUSY_PATIENCE: Duration = Duration::from_millis(500);
const NAP: Duration = Duration::from_millis(1);

thread_local! {
    static COLLECTING: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy)]
pub(super) struct Job {
    pub(super) depth: Depth,
    /// The program asked for it, or an allocation fails without it: `gc.disable()` does not stop it.
    pub(super) insistent: bool,
}

/// Whether this thread is inside [`collect_here`], as it is when a finalizer allocates.
pub(super) fn is_collecting() -> bool {
    COLLECTING.get()
}

/// Takes the GIL and collects on this thread. Returns whether the collection was made.
pub(super) fn collect_here(job: Job) -> bool {
    let _collecting = Raised::new(&COLLECTING);
    interpreter::enter(|py| collect(py, job)).unwrap_or(false)
}

fn collect(py: Python<'_>, job: Job) -> bool {
    let pending = PyErr::take(py);
    let made = try_collect(py, job).unwrap_or_else(|error| {
        error.write_unraisable(py, None);
        false
    });
    if let Some(pending) = pending {
        pending.restore(py);
    }
    made
}

fn try_collect(py: Python<'_>, job: Job) -> PyResult<bool> {
    let gc = &py.import(intern!(py, "gc"))?;
    if !job.insistent && !gc.call_method0(intern!(py, "isenabled"))?.is_truthy()? {
        return Ok(false);
    }
    if job.depth == Depth::Young {
        let generation = if rejuvenate(gc)? { 0 } else { 1 };
        return run_collector(gc, generation).map(|()| true);
    }
    let deadline = Instant::now() + BUSY_PATIENCE;
    loop {
        // `gc.collect` returns at once if a collection is running, and only the count shows that.
        let before = full_collections(gc)?;
        run_collector(gc, 2)?;
        let made = full_collections(gc)? != before;
        if made || Instant::now() >= deadline {
            return Ok(made);
        }
        py.detach(|| std::thread::sleep(NAP));
    }
}

fn full_collections(gc: &Bound<'_, PyModule>) -> PyResult<u64> {
    gc.call_method0("get_stats")?.get_item(-1)?.get_item("collections")?.extract()
}

/// Moves the middle generation into the youngest, unless it is time to promote it.
fn rejuvenate(gc: &Bound<'_, PyModule>) -> PyResult<bool> {
    static REEXAMINED: AtomicUsize = AtomicUsize::new(0);
    // No Python code runs while the list exists, so no other thread sees the extra references.
    let middle = gc.call_method1(intern!(gc.py(), "get_objects"), (1,))?.cast_into::<PyList>()?;
    if REEXAMINED.fetch_add(middle.len(), Relaxed) + middle.len() > MOST_REEXAMINED {
        REEXAMINED.store(0, Relaxed);
        return Ok(false);
    }
    for object in &middle {
        // SAFETY: the GIL is held, and the object is alive and tracked, as it is again afterwards.
        unsafe {
            if ffi::PyObject_GC_IsTracked(object.as_ptr()) != 0 {
                ffi::PyObject_GC_UnTrack(object.as_ptr().cast());
                ffi::PyObject_GC_Track(object.as_ptr().cast());
            }
        }
    }
    Ok(true)
}

//! Bounds the stack that resources take as they drop.
//!
//! A resource's value may own another resource, so drops nest. Up to a fixed depth they nest as
//! Rust's own do, which keeps their order. A deeper one is put on the thread's queue, and the
//! outermost drop runs it before it returns. So a chain of any length drops in a loop.
//!
//! A queued resource still has its slot and its charge. So a drop that runs short of either runs
//! the queue itself, and a resource that was made inside a drop, as a temporary is, may nest
//! deeper.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use crate::shim::thread_local;
use crate::tuning::DEEPEST_NESTED_DROP;

type Queue = VecDeque<Box<dyn FnOnce()>>;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    // It has no destructor, so that it still works while the thread exits.
    static DEFERRED: RefCell<ManuallyDrop<Queue>> =
        const { RefCell::new(ManuallyDrop::new(Queue::new())) };
}

/// Whether this thread is inside a resource's drop.
pub(super) fn is_in_drop() -> bool {
    DEPTH.with(Cell::get) > 0
}

/// Runs `destroy` now or, if drops are nested too deeply, before the outermost one returns.
pub(super) fn run_or_defer(made_in_drop: bool, destroy: impl FnOnce() + 'static) {
    let depth = DEPTH.with(Cell::get);
    if depth >= if made_in_drop { 2 * DEEPEST_NESTED_DROP } else { DEEPEST_NESTED_DROP } {
        return DEFERRED.with(|queue| queue.borrow_mut().push_back(Box::new(destroy)));
    }
    run_nested(destroy);
    if depth == 0 {
        run_deferred();
    }
}

/// Empties this thread's queue, if the depth allows. Returns whether it ran anything.
pub(super) fn run_deferred() -> bool {
    if DEPTH.with(Cell::get) >= DEEPEST_NESTED_DROP {
        return false;
    }
    let mut any = false;
    while let Some(destroy) = DEFERRED.with(|queue| queue.borrow_mut().pop_front()) {
        run_nested(destroy);
        any = true;
    }
    // Nothing else would free the queue's buffer.
    DEFERRED.with(|queue| queue.borrow_mut().shrink_to_fit());
    any
}

fn run_nested(destroy: impl FnOnce()) {
    struct Restore(usize);

    impl Drop for Restore {
        fn drop(&mut self) {
            DEPTH.with(|depth| depth.set(self.0));
        }
    }

    let _restore = Restore(DEPTH.with(|depth| depth.replace(depth.get() + 1)));
    destroy();
}

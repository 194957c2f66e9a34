//! Callbacks that follow an object's death.
//!
//! They wait in a table of the heap until their object dies, then in a queue of the thread until
//! no `Drop` or collection is in progress. Unlike a `Drop`, one can therefore collect.

use std::cell::{Cell, RefCell};
use std::mem::{self, ManuallyDrop};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::object::{HAS_FINALIZER, Object};
use crate::state::HeapState;
use crate::{Gc, release};

struct Finalizer {
    run: Box<dyn FnOnce()>,
    /// Where a panic is counted.
    heap: Rc<HeapState>,
}

thread_local! {
    // Without a destructor it works during thread exit. It holds no memory between runs.
    static DUE: RefCell<ManuallyDrop<Vec<Finalizer>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    static RUNNING: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub(crate) struct Finalizers(RefCell<FxHashMap<Object, Vec<Finalizer>>>);

impl Finalizers {
    pub(crate) fn make_due(&self, object: Object) {
        if let Some(finalizers) = self.0.borrow_mut().remove(&object) {
            DUE.with_borrow_mut(|due| due.extend(finalizers));
        }
    }
}

/// Runs `work` as soon as this thread is outside every `Drop` of an object.
pub(crate) fn defer(heap: &HeapState, work: impl FnOnce() + 'static) {
    let finalizer = Finalizer { run: Box::new(work), heap: heap.share() };
    DUE.with_borrow_mut(|due| due.push(finalizer));
    run_due();
}

#[inline]
pub(crate) fn run_due() {
    if !DUE.with_borrow(|due| due.is_empty()) {
        run_all();
    }
}

#[cold]
fn run_all() {
    // In either case an outer call will come back to the queue.
    if release::is_draining() || RUNNING.replace(true) {
        return;
    }
    loop {
        let batch = DUE.with_borrow_mut(|due| mem::take(&mut **due));
        if batch.is_empty() {
            break;
        }
        for Finalizer { run, heap } in batch {
            if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(run)) {
                heap.counters.panicked();
                release::discard(panic);
            }
        }
    }
    RUNNING.set(false);
}

impl<T: ?Sized> Gc<T> {
    /// Runs `finalizer` after the object has been dropped, once the drop or collection that freed
    /// it is over. An object's finalizers run in the order in which they were added.
    ///
    /// A finalizer may allocate and collect. A panic in it is caught and counted in
    /// [`HeapStats::panics`](crate::HeapStats::panics). Its captures are roots, so it must not
    /// capture the object.
    ///
    /// ```
    /// use gpugc_collector::{Gc, Heap};
    ///
    /// let heap = Heap::new();
    /// let (sender, closed) = std::sync::mpsc::channel();
    /// let file = heap.alloc(3);
    /// Gc::add_finalizer(&file, move || sender.send("closed").unwrap());
    /// drop(file);
    /// assert_eq!(closed.try_recv(), Ok("closed"));
    /// ```
    pub fn add_finalizer(this: &Self, finalizer: impl FnOnce() + 'static) {
        let object = this.object();
        if Gc::try_deref(this).is_none() {
            return defer(object.heap(), finalizer);
        }
        let finalizer = Finalizer { run: Box::new(finalizer), heap: object.heap().share() };
        object.set(HAS_FINALIZER);
        let mut table = object.heap().finalizers.0.borrow_mut();
        table.entry(object).or_default().push(finalizer);
    }
}

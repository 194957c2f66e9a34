use std::cell::RefCell;
use std::rc::Rc;

use gpugc_collector::{Gc, Heap};

use crate::support::*;

#[test]
fn finalizers_run_in_order_after_all_drops() {
    for cyclic in [false, true] {
        let heap = Heap::new();
        let log = Rc::new(RefCell::new(Vec::new()));
        let (parent, child) = (node(&heap), node(&heap));
        parent.link(&child);
        if cyclic {
            child.link(&parent);
        }
        for name in ["first", "second"] {
            let log = Rc::clone(&log);
            Gc::add_finalizer(&parent, move || log.borrow_mut().push(name));
        }
        let inner = Rc::clone(&log);
        child.on_drop(move |_| inner.borrow_mut().push("drop"));
        drop((child, parent));
        assert_eq!(log.borrow().is_empty(), cyclic);
        heap.collect();
        assert_eq!(*log.borrow(), ["drop", "first", "second"]);
    }
}

#[test]
fn a_finalizer_may_allocate_and_collect() {
    let heap = Heap::new();
    let (inner, (report, freed)) = (heap.clone(), shared());
    Gc::add_finalizer(&ring(&heap, 2), move || {
        drop(ring(&inner, 3));
        report.set(inner.collect().freed_objects);
    });
    assert_eq!((heap.collect().freed_objects, freed.get()), (2, 3));
}

#[test]
fn a_panic_in_a_finalizer_is_counted_and_the_next_still_runs() {
    let heap = Heap::new();
    let (object, (set, ran)) = (node(&heap), shared());
    Gc::add_finalizer(&object, || panic!("finalizer"));
    Gc::add_finalizer(&object, move || set.set(true));
    drop(object);
    assert_eq!((heap.stats().panics, ran.get()), (1, true));
}

#[test]
fn a_finalizer_added_to_a_dead_object_still_runs() {
    let heap = Heap::new();
    let (set, ran) = shared();
    ring(&heap, 2).on_drop(|me| Gc::add_finalizer(&me.first(), move || set.set(true)));
    heap.collect();
    assert!(ran.get());
}

#[test]
fn a_chain_of_finalizers_does_not_recurse() {
    on_small_stack(|| {
        let heap = Heap::new();
        let head = (0..50_000).fold(node(&heap), |next, _| {
            let object = node(&heap);
            Gc::add_finalizer(&object, move || drop(next));
            object
        });
        drop(head);
        assert_eq!(live(&heap), 0);
    });
}

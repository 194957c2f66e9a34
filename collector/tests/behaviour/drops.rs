//! `Drop` is safe code, so nothing that it does may harm the heap.

use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};

use gpugc_collector::{Gc, Heap};

use crate::support::*;

#[test]
fn all_garbage_is_dead_before_any_drop() {
    let heap = Heap::new();
    let (first, (count, checked)) = (ring(&heap, 2), shared::<u32>());
    for member in [first.first(), first] {
        let (weak, count) = (Gc::downgrade(&member.first()), count.clone());
        member.on_drop(move |me| {
            assert!(weak.upgrade().is_none() && Gc::try_deref(&me.first()).is_none());
            count.set(count.get() + 1);
        });
    }
    assert_eq!((heap.collect().panics, checked.get()), (0, 2));
}

#[test]
fn dereferencing_a_dead_neighbour_is_a_counted_panic() {
    let heap = Heap::new();
    ring(&heap, 3).on_drop(|me| drop(me.first().edges.take()));
    let report = heap.collect();
    assert_eq!((report.freed_objects, report.panics), (3, 1));
    assert_eq!(heap.stats().panics, 1);
    drop(ring(&heap, 2));
    assert_eq!(heap.collect().freed_objects, 2);
}

#[test]
fn a_handle_saved_from_a_drop_stays_dead() {
    let heap = Heap::new();
    let (save, saved) = shared();
    ring(&heap, 2).on_drop(move |me| save.set(Some(me.first())));
    assert_eq!(heap.collect().freed_objects, 2);

    let dead: Gc<Node> = saved.take().unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| dead.first())).is_err());
    assert!(Gc::downgrade(&dead).upgrade().is_none());
    ring(&heap, 1).link(&dead);
    assert_eq!(heap.collect().freed_objects, 1);
    drop(heap);
    assert_eq!(Gc::strong_count(&dead), 1);
}

#[test]
fn a_drop_in_a_collection_may_allocate_but_does_not_collect() {
    let heap = Heap::new();
    let (inner, (keep, kept)) = (heap.clone(), shared());
    ring(&heap, 2).on_drop(move |_| {
        inner.set_stress(true);
        keep.set(Some(ring(&inner, 3)));
        assert!(!inner.collect().ran);
    });
    let report = heap.collect();
    assert_eq!((report.freed_objects, report.panics), (2, 0));
    assert_eq!(heap.collect().freed_objects, 0);
    drop(kept);
    assert_eq!(heap.collect().freed_objects, 3);
}

#[test]
fn a_drop_by_count_may_collect_while_it_borrows_its_fields() {
    let heap = Heap::new();
    let (dying, inner) = (node(&heap), heap.clone());
    dying.link(&ring(&heap, 2));
    drop(ring(&heap, 3));
    dying.on_drop(move |me| {
        let edges = me.edges.borrow();
        let lent: &Node = &edges[0];
        assert_eq!(inner.collect().freed_objects, 3);
        lent.first();
    });
    drop(dying);
    assert_eq!(heap.collect().freed_objects, 2);
}

#[test]
fn a_queued_object_cannot_be_upgraded() {
    let heap = Heap::new();
    let (parent, child) = (node(&heap), node(&heap));
    let weak = Gc::downgrade(&child);
    parent.on_drop(move |_| {
        drop(child);
        assert!(weak.upgrade().is_none());
    });
    drop(parent);
    assert_eq!(live(&heap), 0);
}

fn panicking_family(heap: &Heap) -> Gc<Node> {
    let parent = node(heap);
    parent.on_drop(|_| panic!("parent"));
    for _ in 0..2 {
        let child = node(heap);
        child.on_drop(|_| panic!("child"));
        parent.link(&child);
    }
    parent
}

#[test]
fn the_first_panic_of_a_drop_by_count_reaches_the_caller() {
    let heap = Heap::new();
    let parent = panicking_family(&heap);
    let panic = catch_unwind(AssertUnwindSafe(|| drop(parent))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"parent"));
    assert_eq!((live(&heap), heap.stats().panics), (0, 3));
}

#[test]
fn drops_that_panic_during_unwinding_do_not_abort() {
    let panic = catch_unwind(|| {
        let heap = Heap::new();
        ring(&heap, 2).link(&panicking_family(&heap));
        let _parent = panicking_family(&heap);
        panic!("outer");
    });
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"outer"));
}

#[test]
fn a_panic_whose_payload_panics_stays_in_the_collection() {
    // Both payloads are empty, so the one that is forgotten leaks nothing.
    struct Payload;

    impl Drop for Payload {
        fn drop(&mut self) {
            panic_any(Payload);
        }
    }

    let heap = Heap::new();
    ring(&heap, 2).on_drop(|_| panic_any(Payload));
    assert_eq!(heap.collect().freed_objects, 2);
    assert!(heap.collect().ran);
}

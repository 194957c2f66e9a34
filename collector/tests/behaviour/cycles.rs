use std::cell::Cell;

use gpugc_collector::{Collection, Gc, Heap, Trace};

use crate::support::*;

#[test]
fn an_acyclic_object_dies_at_its_last_drop() {
    let heap = Heap::new();
    let (parent, child) = (node(&heap), node(&heap));
    parent.link(&child);
    drop(child);
    assert_eq!(live(&heap), 2);
    drop(parent);
    let stats = heap.stats();
    assert_eq!((stats.live_objects, stats.live_bytes), (0, 0));
    assert_eq!(stats.young_collections + stats.full_collections, 0);
}

#[test]
fn a_cycle_lives_exactly_as_long_as_a_handle_to_it() {
    let heap = Heap::new();
    let inside = ring(&heap, 3).first();
    inside.link(&node(&heap));
    assert_eq!(heap.collect().freed_objects, 0);
    drop(inside);
    let report = heap.collect();
    assert!(report.ran);
    assert_eq!((report.traced_objects, report.freed_objects), (4, 4));
    assert!(heap.stats().total_pause >= report.pause);
}

#[test]
fn upgrading_saves_garbage_until_it_is_found() {
    let heap = Heap::new();
    let weak = Gc::downgrade(&ring(&heap, 2));
    let saved = weak.upgrade().unwrap();
    assert_eq!(heap.collect().freed_objects, 0);
    drop(saved);
    assert_eq!(heap.collect().freed_objects, 2);
    assert!(weak.clone().upgrade().is_none());
}

#[test]
fn borrowed_cells_keep_what_they_lend() {
    let heap = Heap::new();
    let root = node(&heap);
    root.link(&ring(&heap, 2));
    {
        let edges = root.edges.borrow();
        let lent: &Node = &edges[0];
        assert_eq!(heap.collect().freed_objects, 0);
        assert_eq!(lent.edges.borrow().len(), 1);
    }
    let mut edges = root.edges.borrow_mut();
    assert_eq!(heap.collect().freed_objects, 0);
    edges.clear();
    assert_eq!(heap.collect().freed_objects, 2);
}

#[test]
fn a_forgotten_borrow_only_keeps_objects_alive() {
    let heap = Heap::new();
    let outer = ring(&heap, 1);
    let holder = node(&heap);
    holder.link(&ring(&heap, 2));
    std::mem::forget(holder.edges.borrow_mut());
    outer.link(&holder);
    drop((outer, holder));
    assert_eq!(heap.collect().freed_objects, 2);
    assert_eq!(heap.collect().freed_objects, 2);
}

#[test]
fn scopes_without_collection_nest_and_end_on_a_panic() {
    let heap = Heap::new();
    heap.set_stress(true);
    heap.without_collection(|| {
        heap.without_collection(|| drop(ring(&heap, 2)));
        drop(node(&heap));
        assert_eq!(heap.collect(), Collection::default());
        assert_eq!(live(&heap), 2);
    });
    let body = std::panic::AssertUnwindSafe(|| heap.without_collection(|| panic!("inside")));
    assert!(std::panic::catch_unwind(body).is_err());
    assert_eq!(heap.collect().freed_objects, 2);
}

#[test]
fn stress_collects_at_every_allocation_and_spares_the_new_value() {
    let heap = Heap::new();
    heap.set_stress(true);
    drop(ring(&heap, 2));
    let holder = heap.alloc(ring(&heap, 1));
    assert_eq!((live(&heap), heap.stats().full_collections), (2, 4));
    assert!(Gc::ptr_eq(&holder.first(), &*holder));
    heap.set_stress(false);
    drop(node(&heap));
    assert_eq!(heap.stats().full_collections, 4);
}

#[test]
fn ten_million_nodes_are_traced_and_dropped_on_a_small_stack() {
    #[derive(Trace)]
    struct Link(Cell<Option<Gc<Link>>>);

    const LENGTH: usize = 10_000_000;

    on_small_stack(|| {
        let heap = Heap::new();
        for cyclic in [false, true] {
            let tail = heap.alloc(Link(Cell::new(None)));
            let prepend = |next, _| heap.alloc(Link(Cell::new(Some(next))));
            let head = heap.without_collection(|| (1..LENGTH).fold(tail.clone(), prepend));
            tail.0.set(cyclic.then(|| head.clone()));
            drop(tail);
            assert_eq!(heap.collect().traced_objects, LENGTH);
            drop(head);
            assert_eq!(heap.collect().freed_objects, if cyclic { LENGTH } else { 0 });
            assert_eq!(live(&heap), 0);
        }
    });
}

use std::cell::RefCell;
use std::mem;
use std::sync::mpsc;

use gpugc_collector::{Gc, Heap, WeakMap};

use crate::support::*;

#[test]
fn the_last_handle_collects_once() {
    let heap = Heap::new();
    let (other, weak_heap) = (heap.clone(), heap.downgrade());
    let garbage = Gc::downgrade(&ring(&heap, 2));
    drop(heap);
    assert!(weak_heap.upgrade().is_some() && garbage.upgrade().is_some());
    drop(other);
    assert!(weak_heap.upgrade().is_none() && garbage.upgrade().is_none());
}

#[test]
fn objects_outlive_their_heap() {
    let heap = Heap::new();
    let parent = node(&heap);
    parent.link(&node(&heap));
    drop(heap);

    let map = WeakMap::new();
    map.insert(&parent.first(), 1);
    let child = Gc::downgrade(&parent.first());
    drop(parent);
    assert!(child.upgrade().is_none() && map.is_empty());
}

#[test]
fn an_edge_from_another_heap_is_a_root() {
    let (left, right) = (Heap::new(), Heap::new());
    let (a, b) = (ring(&left, 2), ring(&right, 3));
    a.link(&b);
    drop(b);
    assert_eq!(left.collect().traced_objects, 2);
    assert_eq!(right.collect().freed_objects, 0);
    drop(a);
    assert_eq!(left.collect_young().freed_objects, 2);
    assert_eq!(right.collect_young().freed_objects, 3);
}

#[test]
fn a_drop_in_one_heap_may_collect_another() {
    let (left, right) = (Heap::new(), Heap::new());
    ring(&right, 3).link(&node(&left));
    ring(&left, 2).on_drop(move |_| assert_eq!(right.collect().freed_objects, 3));
    assert_eq!((left.collect().panics, live(&left)), (0, 0));
}

#[test]
fn a_chain_through_many_heaps_drops_without_recursion() {
    on_small_stack(|| {
        let mut head = node(&Heap::new());
        for _ in 0..3_000 {
            let heap = Heap::new();
            let next = node(&heap);
            next.link(&head);
            next.on_drop(move |_| drop(heap));
            head = next;
        }
    });
}

#[test]
fn a_heap_dropped_inside_a_drop_still_frees_its_cycles() {
    let (outer, inner) = (Heap::new(), Heap::new());
    let globals = node(&inner);
    globals.link(&ring(&inner, 2));
    let cycle = Gc::downgrade(&globals.first());
    drop(outer.alloc((globals, inner)));
    assert!(cycle.upgrade().is_none());
}

#[test]
fn heaps_held_by_each_others_garbage_drop_without_recursion() {
    on_small_stack(|| {
        let mut head = Heap::new();
        let last = Gc::downgrade(&ring(&head, 1));
        for _ in 0..3_000 {
            let next = mem::take(&mut head);
            ring(&head, 1).on_drop(move |_| drop(next));
        }
        drop(head);
        assert!(last.upgrade().is_none());
    });
}

#[test]
fn thread_locals_may_hold_heaps_and_handles_at_exit() {
    thread_local! {
        static BEFORE: RefCell<Option<Gc<Node>>> = const { RefCell::new(None) };
        static HEAP: Heap = Heap::new();
        static AFTER: RefCell<Option<Gc<Node>>> = const { RefCell::new(None) };
    }

    let (sender, finalized) = mpsc::channel();
    let thread = std::thread::spawn(move || {
        // Destructors run in an order set by first use, so one handle goes on each side of the heap.
        BEFORE.set(None);
        let objects = HEAP.with(|heap| [node(heap), node(heap), ring(heap, 2)]);
        for object in &objects {
            let sender = sender.clone();
            Gc::add_finalizer(object, move || sender.send(()).unwrap());
        }
        let [before, after, _] = objects;
        BEFORE.set(Some(before));
        AFTER.set(Some(after));
    });
    thread.join().unwrap();
    assert_eq!(finalized.try_iter().count(), 3);
}

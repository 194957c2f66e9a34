//! The copy of the object graph.

use std::cell::Cell;
use std::mem;
use std::rc::Rc;

use gpugc_collector::{Gc, GcCell, GraphNode, Heap, Trace, Tracer, WeakHeap, WeakMap};

struct Leaf(u64);

// SAFETY: it reports no handle.
unsafe impl Trace for Leaf {
    fn trace(&self, tracer: &mut Tracer) {
        tracer.leaf(self.0);
    }
}

#[derive(Trace)]
struct Slot {
    value: Leaf,
}

#[derive(Trace)]
struct Scope {
    next: GcCell<Option<Gc<Scope>>>,
    vars: GcCell<Vec<Slot>>,
}

fn scope(heap: &Heap, id: u64, next: Option<Gc<Scope>>) -> Gc<Scope> {
    heap.alloc(Scope { next: next.into(), vars: vec![Slot { value: Leaf(id) }].into() })
}

fn reachable_leaves(graph: &[GraphNode]) -> Vec<u64> {
    let mut seen = vec![false; graph.len()];
    let mut work = Vec::from_iter((0..graph.len()).filter(|&node| graph[node].is_root));
    let mut leaves = Vec::new();
    while let Some(node) = work.pop() {
        if !mem::replace(&mut seen[node], true) {
            leaves.extend(graph[node].leaves.iter().map(|leaf| leaf.1));
            work.extend(graph[node].edges.iter().map(|edge| edge.1));
        }
    }
    leaves.sort();
    leaves
}

#[test]
fn names_types_fields_and_leaves() {
    let heap = Heap::new();
    let _root = scope(&heap, 1, Some(scope(&heap, 2, None)));
    let graph = heap.graph().unwrap();
    let root = graph.iter().find(|node| node.is_root).unwrap();
    assert!(root.type_name.ends_with("::Scope"));
    assert_eq!(root.leaves, [("vars.value".into(), 1)]);
    let (field, next) = &root.edges[0];
    assert_eq!((&**field, graph[*next].is_root), ("next", false));
}

#[test]
fn garbage_is_shown_and_left_for_the_next_collection() {
    let heap = Heap::new();
    let knot = scope(&heap, 1, None);
    *knot.next.borrow_mut() = Some(knot.clone());
    drop(knot);
    let graph = heap.graph().unwrap();
    assert_eq!((graph.len(), graph[0].is_root), (1, false));
    assert_eq!(heap.collect_young().freed_objects, 1);
}

#[test]
fn a_weak_map_value_needs_its_key() {
    let (heap, map) = (Heap::new(), WeakMap::new());
    let (first, second) = (scope(&heap, 1, None), scope(&heap, 2, None));
    map.insert(&second, scope(&heap, 3, Some(second.clone())));
    map.insert(&first, second);
    let dead = scope(&heap, 4, None);
    map.insert(&dead, scope(&heap, 5, Some(dead.clone())));
    drop(dead);
    assert_eq!(reachable_leaves(&heap.graph().unwrap()), [1, 2, 3]);
}

#[test]
fn a_long_chain_does_not_recurse() {
    let heap = Heap::new();
    let _head = (0..200_000).fold(None, |next, id| Some(scope(&heap, id, next)));
    assert_eq!(reachable_leaves(&heap.graph().unwrap()).len(), 200_000);
}

#[test]
fn there_is_none_during_a_collection() {
    #[derive(Trace)]
    struct Asker(GcCell<Option<Gc<Asker>>>, WeakHeap, Rc<Cell<bool>>);

    impl Drop for Asker {
        fn drop(&mut self) {
            self.2.set(self.1.upgrade().unwrap().graph().is_none());
        }
    }

    let (heap, refused) = (Heap::new(), Rc::new(Cell::new(false)));
    let asker = heap.alloc(Asker(None.into(), heap.downgrade(), Rc::clone(&refused)));
    *asker.0.borrow_mut() = Some(asker.clone());
    drop(asker);
    heap.collect();
    assert!(refused.get());
}

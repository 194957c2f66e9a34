use std::cell::Cell;
use std::rc::Rc;

use gpugc_collector::{Gc, GcCell, Heap, Trace};

/// An object with any number of edges, and something to do when it is dropped.
#[derive(Default, Trace)]
pub(crate) struct Node {
    pub(crate) edges: GcCell<Vec<Gc<Node>>>,
    #[trace(skip)]
    on_drop: Cell<Option<Hook>>,
}

type Hook = Box<dyn FnOnce(&Node)>;

impl Node {
    pub(crate) fn link(&self, to: &Gc<Node>) {
        self.edges.borrow_mut().push(to.clone());
    }

    pub(crate) fn first(&self) -> Gc<Node> {
        self.edges.borrow()[0].clone()
    }

    pub(crate) fn on_drop(&self, hook: impl FnOnce(&Node) + 'static) {
        self.on_drop.set(Some(Box::new(hook)));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(hook) = self.on_drop.take() {
            hook(self);
        }
    }
}

pub(crate) fn node(heap: &Heap) -> Gc<Node> {
    heap.alloc(Node::default())
}

/// A cycle of `length` objects, and a handle to one of them.
pub(crate) fn ring(heap: &Heap, length: usize) -> Gc<Node> {
    let first = node(heap);
    let mut last = first.clone();
    for _ in 1..length {
        let next = node(heap);
        last.link(&next);
        last = next;
    }
    last.link(&first);
    first
}

pub(crate) fn live(heap: &Heap) -> usize {
    heap.stats().live_objects
}

pub(crate) fn promote_all(heap: &Heap) {
    for _ in 0..4 {
        heap.collect_young();
    }
}

/// Two handles to one value: one for a hook to set, and one for the test to read.
pub(crate) fn shared<T: Default>() -> (Rc<Cell<T>>, Rc<Cell<T>>) {
    let cell = Rc::default();
    (Rc::clone(&cell), cell)
}

pub(crate) fn on_small_stack(body: impl FnOnce() + Send + 'static) {
    let thread = std::thread::Builder::new().stack_size(256 << 10);
    thread.spawn(body).unwrap().join().unwrap();
}

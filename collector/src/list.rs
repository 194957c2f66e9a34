//! Circular intrusive lists. A node leaves its list in constant time without knowing which it is in.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::NonNull;

pub(crate) struct Links {
    prev: Cell<NonNull<Links>>,
    next: Cell<NonNull<Links>>,
}

impl Links {
    pub(crate) const fn unlinked() -> Self {
        Self { prev: Cell::new(NonNull::dangling()), next: Cell::new(NonNull::dangling()) }
    }

    /// Lets a node that is in no list point to another, for a singly linked stack.
    #[inline]
    pub(crate) fn chain(&self, next: Option<NonNull<()>>) {
        self.next.set(next.map_or(NonNull::dangling(), NonNull::cast));
    }

    #[inline]
    pub(crate) fn chained(&self) -> Option<NonNull<()>> {
        let next = self.next.get();
        (next != NonNull::dangling()).then(|| next.cast())
    }
}

/// A type with [`Links`] inside.
///
/// # Safety
///
/// `OFFSET` is the offset of a field of type `Links`.
pub(crate) unsafe trait Node: Sized {
    const OFFSET: usize;
}

/// Every node in a list is allocated: the contract of `push_back`, on which the rest relies.
pub(crate) struct List<T> {
    /// Boxed, because nodes point to it and the list may move.
    sentinel: NonNull<Links>,
    nodes: PhantomData<NonNull<T>>,
}

impl<T: Node> List<T> {
    #[inline]
    pub(crate) fn first(&self) -> Option<NonNull<T>> {
        // SAFETY: the sentinel lives as long as the list.
        self.node(unsafe { self.sentinel.as_ref() }.next.get())
    }

    /// # Safety
    ///
    /// `node` is in this list.
    #[inline]
    pub(crate) unsafe fn after(&self, node: NonNull<T>) -> Option<NonNull<T>> {
        // SAFETY: a node in a list is allocated.
        self.node(unsafe { links(node).as_ref() }.next.get())
    }

    /// # Safety
    ///
    /// `node` is in no list. It and this list stay allocated until it is unlinked.
    #[inline]
    pub(crate) unsafe fn push_back(&self, node: NonNull<T>) {
        // SAFETY: the node, the sentinel and the last node are all allocated.
        unsafe {
            join(self.sentinel.as_ref().prev.get(), links(node));
            join(links(node), self.sentinel);
        }
    }

    /// Moves the nodes up to and including `last` to the back of `other`.
    ///
    /// # Safety
    ///
    /// `last` is in this list, and `other` is another list that lives as long as this one.
    pub(crate) unsafe fn move_front(&self, last: NonNull<T>, other: &Self) {
        // SAFETY: only sentinels and nodes in the two lists are touched.
        unsafe {
            let (first, last) = (self.sentinel.as_ref().next.get(), links(last));
            join(self.sentinel, last.as_ref().next.get());
            join(other.sentinel.as_ref().prev.get(), first);
            join(last, other.sentinel);
        }
    }

    #[inline]
    fn node(&self, links: NonNull<Links>) -> Option<NonNull<T>> {
        // SAFETY: all links but the sentinel lie `OFFSET` bytes into a `T`.
        (links != self.sentinel).then(|| unsafe { links.byte_sub(T::OFFSET) }.cast())
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        let sentinel = NonNull::from(Box::leak(Box::new(Links::unlinked())));
        // SAFETY: just allocated.
        unsafe { join(sentinel, sentinel) };
        Self { sentinel, nodes: PhantomData }
    }
}

impl<T> Drop for List<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and a list outlives its nodes.
        drop(unsafe { Box::from_raw(self.sentinel.as_ptr()) });
    }
}

/// # Safety
///
/// `node` is in a list.
#[inline]
pub(crate) unsafe fn unlink<T: Node>(node: NonNull<T>) {
    // SAFETY: the node and its neighbours are in a list, so allocated.
    unsafe {
        let links = links(node).as_ref();
        join(links.prev.get(), links.next.get());
    }
}

/// Goes by offset, not by reference, so that the pointer stays valid for the node's whole page.
///
/// # Safety
///
/// `node` is allocated.
#[inline]
unsafe fn links<T: Node>(node: NonNull<T>) -> NonNull<Links> {
    // SAFETY: the offset lies inside the node.
    unsafe { node.byte_add(T::OFFSET) }.cast()
}

/// # Safety
///
/// Both are allocated.
#[inline]
unsafe fn join(left: NonNull<Links>, right: NonNull<Links>) {
    // SAFETY: the caller's promise.
    unsafe {
        left.as_ref().next.set(right);
        right.as_ref().prev.set(left);
    }
}

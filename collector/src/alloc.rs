//! Makes objects: pass the safe point, reserve a slot, write the value, bring it alive.
//!
//! The collection comes first, while the value is still on the stack and its handles are roots.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::rc::Rc;

use crate::collect::collect;
use crate::kind::{self, Kind};
use crate::object::{DEAD, Header, Object};
use crate::state::HeapState;
use crate::{Gc, Heap, Trace, Weak, pool};

impl Heap {
    /// Moves `value` into the heap. Like all its variants, this is a safe point and may collect.
    #[inline]
    pub fn alloc<T: Trace + 'static>(&self, value: T) -> Gc<T> {
        self.alloc_charged(value, 0)
    }

    /// Like [`alloc`](Self::alloc), for a value that owns `bytes` of memory elsewhere. They count
    /// towards pacing and [`live_bytes`](crate::HeapStats::live_bytes) until it is dropped.
    ///
    /// ```
    /// let heap = gpugc_collector::Heap::new();
    /// let pixels = heap.alloc_charged(vec![0_u8; 1 << 20], 1 << 20);
    /// assert!(heap.stats().live_bytes > pixels.len());
    /// ```
    #[inline]
    pub fn alloc_charged<T: Trace + 'static>(&self, value: T, bytes: usize) -> Gc<T> {
        self.pace();
        sized(self.state(), value, bytes)
    }

    /// Makes an object that holds a weak handle to itself. The handle upgrades once this returns.
    ///
    /// ```
    /// use gpugc_collector::{Gc, Heap, Trace, Weak};
    ///
    /// #[derive(Trace)]
    /// struct Widget {
    ///     me: Weak<Widget>,
    /// }
    ///
    /// let heap = Heap::new();
    /// let widget = heap.alloc_cyclic(|me| Widget { me: me.clone() });
    /// assert!(Gc::ptr_eq(&widget, &widget.me.upgrade().unwrap()));
    /// ```
    pub fn alloc_cyclic<T: Trace + 'static>(&self, build: impl FnOnce(&Weak<T>) -> T) -> Gc<T> {
        self.pace();
        let object = reserve(self.state(), Kind::sized::<T>(), Layout::new::<T>(), 0);
        // SAFETY: it takes the new header's weak count, and so frees the slot if `build` panics.
        let weak = unsafe { Weak::from_value(object.value()) };
        let value = build(&weak);
        object.add_weak();
        // SAFETY: the slot was laid out for a `T`, and the count just added is the strong handles'.
        unsafe {
            object.value().write(value);
            activate(self.state(), object.value())
        }
    }

    /// Puts the elements in one object, with no indirection.
    ///
    /// ```
    /// use gpugc_collector::{Gc, Heap};
    ///
    /// let heap = Heap::new();
    /// let words: Gc<[Gc<str>]> = heap.alloc_slice(["a", "b"].map(|word| heap.alloc_str(word)));
    /// assert_eq!(&*words[1], "b");
    /// ```
    pub fn alloc_slice<T: Trace + 'static>(
        &self,
        elements: impl IntoIterator<Item = T>,
    ) -> Gc<[T]> {
        // The iterator may panic, collect or misstate its length, so it finishes first.
        let mut elements = Vec::from_iter(elements);
        self.pace();
        let layout = kind::slice_layout(&elements);
        let object = reserve(self.state(), Kind::slice::<T>(), layout, 0);
        // SAFETY: the slot was laid out for these elements, and the vector gives them up.
        unsafe {
            let source = NonNull::from(elements.as_slice()).cast::<T>();
            source.copy_to_nonoverlapping(object.value(), elements.len());
            kind::slice_length(object).write(elements.len());
            elements.set_len(0);
            activate(self.state(), kind::slice(object))
        }
    }

    /// Copies `text` into one object, with no indirection.
    pub fn alloc_str(&self, text: &str) -> Gc<str> {
        self.pace();
        // Text has nothing to trace or drop, so only its handles need its length.
        let layout = Layout::for_value(text);
        let object = reserve(self.state(), Kind::sized::<()>(), layout, 0);
        let bytes = NonNull::slice_from_raw_parts(object.value::<u8>(), text.len());
        // SAFETY: the slot was laid out for these bytes, which are UTF-8.
        unsafe {
            (NonNull::from(text).cast::<u8>()).copy_to_nonoverlapping(bytes.cast(), text.len());
            activate(self.state(), NonNull::new_unchecked(bytes.as_ptr() as *mut str))
        }
    }

    #[inline]
    fn pace(&self) {
        let heap = self.state();
        let (paced, requested) = (heap.pacing.due(), heap.remote.pending());
        if let Some(depth) = paced.max(requested) {
            collect(heap, depth);
        }
    }
}

/// Allocates without a safe point.
#[inline]
pub(crate) fn sized<T: Trace + 'static>(heap: &Rc<HeapState>, value: T, charge: usize) -> Gc<T> {
    let object = reserve(heap, Kind::sized::<T>(), Layout::new::<T>(), charge);
    // SAFETY: the slot was laid out for a `T`.
    unsafe {
        object.value().write(value);
        activate(heap, object.value())
    }
}

/// A header under construction, with room for a value after it.
#[inline]
fn reserve(heap: &Rc<HeapState>, kind: &'static Kind, value: Layout, charge: usize) -> Object {
    let slot = pool::take(heap, value, charge);
    // SAFETY: the slot is new, and stays until the header's weak count is dropped.
    unsafe {
        slot.header.write(Header::new(kind, slot.page_offset));
        Object::new(slot.header)
    }
}

/// # Safety
///
/// `value` has been written, as its kind expects, to a slot that `reserve` took from `heap`. The
/// caller hands over a weak count.
#[inline]
unsafe fn activate<T: ?Sized>(heap: &HeapState, value: NonNull<T>) -> Gc<T> {
    // SAFETY: the caller's promise.
    unsafe {
        let object = Object::of(value);
        object.clear(DEAD);
        object.strong.set(1);
        let bytes = object.page().object_bytes();
        heap.generations.add(object);
        heap.counters.allocated(bytes);
        heap.pacing.allocated(bytes);
        Gc::from_value(value)
    }
}

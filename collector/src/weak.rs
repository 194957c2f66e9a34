//! The weak handle.

use std::fmt;
use std::ptr::NonNull;

use crate::object::{DEAD, Object};
use crate::{Gc, Trace, Tracer};

/// A handle that does not keep its object alive. It keeps only the object's memory from reuse.
///
/// ```
/// use gpugc_collector::{Gc, Heap};
///
/// let heap = Heap::new();
/// let strong = heap.alloc(7);
/// let weak = Gc::downgrade(&strong);
/// assert_eq!(weak.upgrade().as_deref(), Some(&7));
///
/// drop(strong);
/// assert!(weak.upgrade().is_none());
/// ```
pub struct Weak<T: ?Sized> {
    value: Option<NonNull<T>>,
}

impl<T: ?Sized> Weak<T> {
    /// A handle to nothing.
    pub const fn new() -> Self {
        Self { value: None }
    }

    /// # Safety
    ///
    /// `value` points to the place of an object's value, and the caller hands over a weak count.
    pub(crate) unsafe fn from_value(value: NonNull<T>) -> Self {
        Self { value: Some(value) }
    }

    pub(crate) fn object(&self) -> Option<Object> {
        // SAFETY: this handle keeps the header allocated.
        self.value.map(|value| unsafe { Object::of(value) })
    }

    /// A strong handle, unless the object is dead or still under construction.
    ///
    /// Garbage that no collection has found yet is alive, and upgrading saves it.
    pub fn upgrade(&self) -> Option<Gc<T>> {
        let (value, object) = self.value.zip(self.object())?;
        (!object.is(DEAD)).then(|| {
            object.add_strong();
            // SAFETY: the count just added.
            unsafe { Gc::from_value(value) }
        })
    }

    /// Whether both handles refer to one object, or both to nothing.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        self.object() == other.object()
    }
}

impl<T: ?Sized> Default for Weak<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: ?Sized> Clone for Weak<T> {
    fn clone(&self) -> Self {
        if let Some(object) = self.object() {
            object.add_weak();
        }
        Self { value: self.value }
    }
}

impl<T: ?Sized> Drop for Weak<T> {
    fn drop(&mut self) {
        if let Some(object) = self.object() {
            // SAFETY: this handle's own count.
            unsafe { object.drop_weak() };
        }
    }
}

// SAFETY: it reports nothing.
unsafe impl<T: ?Sized> Trace for Weak<T> {
    #[inline]
    fn trace(&self, _: &mut Tracer) {}
}

impl<T: ?Sized> fmt::Debug for Weak<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(Weak)")
    }
}

//! The strong handle.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use crate::object::{DEAD, Object};
use crate::{Trace, Tracer, Weak};

/// Mutable state inside an object. The collector needs no write barrier, so a plain `RefCell` does.
///
/// A collection may run while the cell is borrowed. `Cell` and `OnceCell` are traced too.
pub type GcCell<T> = std::cell::RefCell<T>;

/// A handle to an object in a [`Heap`](crate::Heap): like `Rc`, but cycles are collected.
///
/// It stays on its thread. Comparing, hashing and printing go to the value; for identity, see
/// [`Gc::ptr_eq`] and [`ByAddress`](crate::ByAddress).
///
/// ```
/// use gpugc_collector::{Gc, Heap};
///
/// let heap = Heap::new();
/// let first = heap.alloc(String::from("shared"));
/// let second = first.clone();
/// assert_eq!(second.len(), 6);
/// assert!(Gc::ptr_eq(&first, &second));
/// ```
///
/// # Dead objects
///
/// A collection declares all its garbage dead before it runs any `Drop`. A `Drop` can therefore
/// meet a handle to a dead neighbour. It may clone, keep or drop that handle, but dereferencing it
/// panics; [`Gc::try_deref`] does not.
pub struct Gc<T: ?Sized> {
    value: NonNull<T>,
    owns: PhantomData<T>,
}

impl<T: ?Sized> Gc<T> {
    /// # Safety
    ///
    /// `value` points to an object's value, and the caller hands over a strong count.
    #[inline]
    pub(crate) unsafe fn from_value(value: NonNull<T>) -> Self {
        Self { value, owns: PhantomData }
    }

    #[inline]
    pub(crate) fn object(&self) -> Object {
        // SAFETY: this handle keeps the header allocated.
        unsafe { Object::of(self.value) }
    }

    /// The value, or `None` if the object is [dead](Gc#dead-objects).
    #[inline]
    pub fn try_deref(this: &Self) -> Option<&T> {
        if this.object().is(DEAD) {
            return None;
        }
        // SAFETY: a live object has its value, and cannot die while a handle to it is borrowed.
        Some(unsafe { this.value.as_ref() })
    }

    /// A handle that does not keep the object alive.
    pub fn downgrade(this: &Self) -> Weak<T> {
        this.object().add_weak();
        // SAFETY: the count just added.
        unsafe { Weak::from_value(this.value) }
    }

    /// Whether both handles refer to one object, whatever types they see it as.
    pub fn ptr_eq<U: ?Sized>(this: &Self, other: &Gc<U>) -> bool {
        ptr::addr_eq(Gc::as_ptr(this), Gc::as_ptr(other))
    }

    /// The value's address. It never changes, and no other object has it while a handle remains.
    pub fn as_ptr(this: &Self) -> *const T {
        this.value.as_ptr()
    }

    /// The number of `Gc` handles to the object, including any inside garbage.
    pub fn strong_count(this: &Self) -> usize {
        this.object().strong.get() as usize
    }
}

impl<T: ?Sized> Deref for Gc<T> {
    type Target = T;

    #[inline]
    #[track_caller]
    fn deref(&self) -> &T {
        Gc::try_deref(self).expect("this `Gc` is dead: a collection freed it as garbage")
    }
}

impl<T: ?Sized> Clone for Gc<T> {
    #[inline]
    fn clone(&self) -> Self {
        self.object().add_strong();
        // SAFETY: the count just added.
        unsafe { Self::from_value(self.value) }
    }
}

impl<T: ?Sized> Drop for Gc<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this handle's own count.
        unsafe { self.object().drop_strong() };
    }
}

// SAFETY: it reports the one count that it owns.
unsafe impl<T: ?Sized> Trace for Gc<T> {
    #[inline]
    fn trace(&self, tracer: &mut Tracer) {
        tracer.edge(self.object());
    }
}

impl<T: ?Sized> Unpin for Gc<T> {}

impl<T: ?Sized> AsRef<T> for Gc<T> {
    fn as_ref(&self) -> &T {
        self
    }
}

impl<T: ?Sized> Borrow<T> for Gc<T> {
    fn borrow(&self) -> &T {
        self
    }
}

impl<T: ?Sized + PartialEq> PartialEq for Gc<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: ?Sized + Eq> Eq for Gc<T> {}

impl<T: ?Sized + PartialOrd> PartialOrd for Gc<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        T::partial_cmp(self, other)
    }
}

impl<T: ?Sized + Ord> Ord for Gc<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        T::cmp(self, other)
    }
}

impl<T: ?Sized + Hash> Hash for Gc<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        T::hash(self, state);
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Gc<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Gc::try_deref(self) {
            Some(value) => value.fmt(f),
            None => f.write_str("(dead)"),
        }
    }
}

impl<T: ?Sized + fmt::Display> fmt::Display for Gc<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<T: ?Sized> fmt::Pointer for Gc<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Pointer::fmt(&self.value.cast::<()>(), f)
    }
}

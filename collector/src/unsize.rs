//! Trait objects on stable Rust, where only the standard library's pointers coerce by themselves.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use crate::Gc;

/// Turns a `Gc<T>` into a handle to a trait object or a slice, wherever `Box<T>` would coerce.
///
/// The object is still traced as a `T`, so the trait need not extend [`Trace`](trait@crate::Trace).
///
/// ```
/// use gpugc_collector::{Gc, Heap, unsize};
/// use std::fmt::Display;
///
/// let heap = Heap::new();
/// let shown: Gc<dyn Display> = unsize!(heap.alloc(7) => dyn Display);
/// assert_eq!(shown.to_string(), "7");
/// ```
#[macro_export]
macro_rules! unsize {
    ($gc:expr => $target:ty) => {
        match $crate::Gc::__into_raw($gc) {
            source => {
                // No cast, so the compiler allows only what keeps the address and the value.
                let target: *const $target = source;
                // SAFETY: it is the pointer from just above.
                unsafe { $crate::Gc::__from_raw(target) }
            }
        }
    };
}

impl<T: ?Sized> Gc<T> {
    #[doc(hidden)]
    pub fn __into_raw(this: Self) -> *const T {
        Gc::as_ptr(&ManuallyDrop::new(this))
    }

    /// # Safety
    ///
    /// `value` is a result of `__into_raw`, perhaps coerced, and is used only once.
    #[doc(hidden)]
    pub unsafe fn __from_raw(value: *const T) -> Self {
        // SAFETY: the pointer carries the count of the handle that it came from.
        unsafe { Gc::from_value(NonNull::new_unchecked(value.cast_mut())) }
    }
}

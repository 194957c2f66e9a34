//! Handles as keys, by identity.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::{Gc, Trace, Tracer};

/// A [`Gc`] that is compared and hashed by which object it refers to, not by the value.
///
/// ```
/// use gpugc_collector::{ByAddress, Heap};
/// use std::collections::HashSet;
///
/// let heap = Heap::new();
/// let (a, b) = (heap.alloc(1), heap.alloc(1));
/// let seen = HashSet::from([a.clone(), a, b].map(ByAddress));
/// assert_eq!(seen.len(), 2);
/// ```
pub struct ByAddress<T: ?Sized>(pub Gc<T>);

impl<T: ?Sized> Clone for ByAddress<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> PartialEq for ByAddress<T> {
    fn eq(&self, other: &Self) -> bool {
        Gc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: ?Sized> Eq for ByAddress<T> {}

impl<T: ?Sized> Hash for ByAddress<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.object().hash(state);
    }
}

impl<T: ?Sized> fmt::Debug for ByAddress<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ByAddress({:p})", self.0)
    }
}

// SAFETY: it reports its only field.
unsafe impl<T: ?Sized> Trace for ByAddress<T> {
    #[inline]
    fn trace(&self, tracer: &mut Tracer) {
        self.0.trace(tracer);
    }
}

//! Native functions with captures that the collector can see.

use std::fmt;

use crate::{Gc, Heap, Trace, Tracer, unsize};

/// A handle to a native function from `&A` to `R`, together with its traced captures.
///
/// What a Rust closure captures is hidden from the collector, so a cycle through it would leak.
/// Here the captures are a separate value, which the function receives on every call.
///
/// ```
/// use gpugc_collector::{Closure, Heap};
///
/// let heap = Heap::new();
/// let scale = heap.alloc(10);
/// let scaled_sum: Closure<[i32], i32> =
///     heap.alloc_closure(scale, |scale, terms: &[i32]| **scale * terms.iter().sum::<i32>());
/// assert_eq!(scaled_sum.call(&[1, 2]), 30);
/// ```
///
/// For another signature, declare a trait, implement it on a struct of captures, and use
/// [`unsize!`].
pub struct Closure<A: ?Sized, R>(Gc<dyn Call<A, R>>);

impl<A: ?Sized, R> Closure<A, R> {
    /// Calls the function. Panics if the closure is [dead](Gc#dead-objects).
    #[track_caller]
    pub fn call(&self, arguments: &A) -> R {
        self.0.call(arguments)
    }

    /// Whether both are clones of one closure.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        Gc::ptr_eq(&self.0, &other.0)
    }
}

impl Heap {
    /// Makes a [`Closure`]. Handles in `captures` are traced; any that `function` captures are roots.
    pub fn alloc_closure<C: Trace + 'static, A: ?Sized, R>(
        &self,
        captures: C,
        function: impl Fn(&C, &A) -> R + 'static,
    ) -> Closure<A, R> {
        Closure(unsize!(self.alloc(Bound { captures, function }) => dyn Call<A, R>))
    }
}

trait Call<A: ?Sized, R> {
    fn call(&self, arguments: &A) -> R;
}

struct Bound<C, F> {
    captures: C,
    function: F,
}

impl<C, A: ?Sized, R, F: Fn(&C, &A) -> R> Call<A, R> for Bound<C, F> {
    fn call(&self, arguments: &A) -> R {
        (self.function)(&self.captures, arguments)
    }
}

// SAFETY: it reports one field that it owns.
unsafe impl<C: Trace, F> Trace for Bound<C, F> {
    fn trace(&self, tracer: &mut Tracer) {
        tracer.field("captures", &self.captures);
    }
}

// SAFETY: it reports its only field.
unsafe impl<A: ?Sized, R> Trace for Closure<A, R> {
    #[inline]
    fn trace(&self, tracer: &mut Tracer) {
        self.0.trace(tracer);
    }
}

impl<A: ?Sized, R> Clone for Closure<A, R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<A: ?Sized, R> fmt::Debug for Closure<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Closure({:p})", self.0)
    }
}

//! The arrays that [`Runtime::compute`](crate::Runtime::compute) makes.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::Array;
use super::guard::WriteGuard;
use super::guard_set::{List, Stack, Wants, all_or_none};
use crate::error::Result;
use crate::memory::Access;
use crate::stream::Stream;

/// Asks [`Runtime::compute`](crate::Runtime::compute) for a new array.
pub struct Output<T> {
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Output<T> {
    /// One of `len` elements, all of which the closure sets.
    pub fn new(len: usize) -> Self {
        Self { len, element: PhantomData }
    }
}

impl<T> Clone for Output<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Output<T> {}

impl<T> fmt::Debug for Output<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output").field("len", &self.len).finish()
    }
}

/// Makes the arrays. Having no name outside seals [`Outputs`].
#[allow(unreachable_pub)]
pub trait Allocate {
    fn allocate<T: Pod>(&self, len: usize) -> Result<Array<T>>;
}

/// What [`Runtime::compute`](crate::Runtime::compute) makes: an [`Output`], a tuple, array or vector
/// of such, or `()`. The arrays and their guards come in the same shape. It cannot be implemented
/// elsewhere.
pub trait Outputs {
    /// The new arrays.
    type Arrays;
    /// Their guards, which the closure gets.
    type Guards<'s>;

    #[doc(hidden)]
    fn allocate(&self, with: &impl Allocate) -> Result<Self::Arrays>;

    #[doc(hidden)]
    fn try_fast<'s>(arrays: &Self::Arrays, stream: &'s Stream) -> Option<Self::Guards<'s>>;

    #[doc(hidden)]
    fn list<'a>(arrays: &'a Self::Arrays, list: &mut List<'a>);

    #[doc(hidden)]
    fn build<'s>(opened: &mut Stack<'s, '_>) -> Self::Guards<'s>;
}

impl<T: Pod> Outputs for Output<T> {
    type Arrays = Array<T>;
    type Guards<'s> = WriteGuard<'s, T>;

    #[inline]
    fn allocate(&self, with: &impl Allocate) -> Result<Array<T>> {
        with.allocate(self.len)
    }

    #[inline(always)]
    fn try_fast<'s>(array: &Array<T>, stream: &'s Stream) -> Option<WriteGuard<'s, T>> {
        array.overwriting().try_fast(stream)
    }

    #[inline]
    fn list<'a>(array: &'a Array<T>, list: &mut List<'a>) {
        list.push(array, Access::Overwrite);
    }

    #[inline]
    fn build<'s>(opened: &mut Stack<'s, '_>) -> WriteGuard<'s, T> {
        WriteGuard(opened.pop())
    }
}

impl<O: Outputs> Outputs for Vec<O> {
    type Arrays = Vec<O::Arrays>;
    type Guards<'s> = Vec<O::Guards<'s>>;

    fn allocate(&self, with: &impl Allocate) -> Result<Self::Arrays> {
        self.iter().map(|output| output.allocate(with)).collect()
    }

    fn try_fast<'s>(arrays: &Self::Arrays, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        arrays.iter().map(|arrays| O::try_fast(arrays, stream)).collect()
    }

    fn list<'a>(arrays: &'a Self::Arrays, list: &mut List<'a>) {
        list.shape.push(arrays.len());
        arrays.iter().for_each(|arrays| O::list(arrays, list));
    }

    fn build<'s>(opened: &mut Stack<'s, '_>) -> Self::Guards<'s> {
        (0..opened.next_len()).map(|_| O::build(opened)).collect()
    }
}

impl<O: Outputs, const N: usize> Outputs for [O; N] {
    type Arrays = [O::Arrays; N];
    type Guards<'s> = [O::Guards<'s>; N];

    fn allocate(&self, with: &impl Allocate) -> Result<Self::Arrays> {
        let made: Vec<_> = self.iter().map(|it| it.allocate(with)).collect::<Result<_>>()?;
        Ok(made.try_into().ok().expect("there is one for each output"))
    }

    fn try_fast<'s>(arrays: &Self::Arrays, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        all_or_none(arrays.each_ref().map(|arrays| O::try_fast(arrays, stream)))
    }

    fn list<'a>(arrays: &'a Self::Arrays, list: &mut List<'a>) {
        arrays.iter().for_each(|arrays| O::list(arrays, list));
    }

    fn build<'s>(opened: &mut Stack<'s, '_>) -> Self::Guards<'s> {
        std::array::from_fn(|_| O::build(opened))
    }
}

macro_rules! tuples {
    ($(($($part:ident $field:tt),*))+) => {$(
        #[allow(unused_variables, clippy::unused_unit, reason = "the first has no parts")]
        impl<$($part: Outputs),*> Outputs for ($($part,)*) {
            type Arrays = ($($part::Arrays,)*);
            type Guards<'s> = ($($part::Guards<'s>,)*);

            fn allocate(&self, with: &impl Allocate) -> Result<Self::Arrays> {
                Ok(($(self.$field.allocate(with)?,)*))
            }

            fn try_fast<'s>(arrays: &Self::Arrays, stream: &'s Stream) -> Option<Self::Guards<'s>> {
                Some(($($part::try_fast(&arrays.$field, stream)?,)*))
            }

            fn list<'a>(arrays: &'a Self::Arrays, list: &mut List<'a>) {
                $($part::list(&arrays.$field, list);)*
            }

            fn build<'s>(opened: &mut Stack<'s, '_>) -> Self::Guards<'s> {
                ($($part::build(opened),)*)
            }
        }
    )+};
}

tuples! {
    ()
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

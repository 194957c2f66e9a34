//! Several guards in one call, all or none.

use bytemuck::Pod;
use smallvec::SmallVec;

use super::Array;
use super::guard::{ReadGuard, WriteGuard};
use crate::error::Result;
use crate::memory::Access;
use crate::stream::{BorrowRequest, RawGuard, RawGuards, Shape, Stream};

/// Asks [`Stream::guards`] for a [`ReadGuard`]. Made by [`Array::reading`].
#[derive(Debug)]
pub struct Reading<'a, T>(&'a Array<T>);

/// Asks [`Stream::guards`] for a [`WriteGuard`]. Made by [`Array::writing`] and
/// [`Array::overwriting`].
#[derive(Debug)]
pub struct Writing<'a, T> {
    array: &'a Array<T>,
    overwrite: bool,
}

impl<T: Pod> Array<T> {
    /// [`read`](Self::read), for [`Stream::guards`].
    pub fn reading(&self) -> Reading<'_, T> {
        Reading(self)
    }

    /// [`write`](Self::write), for [`Stream::guards`].
    pub fn writing(&self) -> Writing<'_, T> {
        Writing { array: self, overwrite: false }
    }

    /// [`overwrite`](Self::overwrite), for [`Stream::guards`].
    pub fn overwriting(&self) -> Writing<'_, T> {
        Writing { array: self, overwrite: true }
    }
}

impl Stream {
    /// Takes several guards, all or none.
    ///
    /// If it has to wait for memory it holds none of them meanwhile, so threads that each need a
    /// large part of the budget cannot block one another.
    ///
    /// ```
    /// # let rt = gpugc::Runtime::builder().backend(gpugc::Backend::Host).build()?;
    /// # let stream = rt.stream()?;
    /// let (a, b) = (rt.array(vec![1, 2])?, rt.alloc::<i32>(2, &stream)?);
    /// let (from, mut to) = stream.guards((a.reading(), b.overwriting()))?;
    /// to.host()?.copy_from_slice(from.host()?);
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    #[inline(always)]
    pub fn guards<W: Wants>(&self, wants: W) -> Result<W::Guards<'_>> {
        let guards = match wants.try_fast(self) {
            Some(guards) => guards,
            None => self.guards_slowly(&wants)?,
        };
        Ok(guards)
    }

    #[cold]
    fn guards_slowly<W: Wants>(&self, wants: &W) -> Result<W::Guards<'_>> {
        let mut list = List::default();
        wants.list(&mut list);
        Ok(W::build(&mut Stack::new(RawGuard::all(&list.requests, self)?, &list.shape)))
    }
}

/// What [`Stream::guards`] takes: a [`Reading`] or a [`Writing`], or a tuple, array or vector of
/// such, or `()`. The guards come back in the same shape. It cannot be implemented elsewhere.
pub trait Wants {
    /// The guards.
    type Guards<'s>;

    #[doc(hidden)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>>;

    #[doc(hidden)]
    fn list<'a>(&'a self, list: &mut List<'a>);

    #[doc(hidden)]
    fn build<'s>(opened: &mut Stack<'s, '_>) -> Self::Guards<'s>;
}

#[allow(unreachable_pub, reason = "having no name outside seals `Wants`")]
#[derive(Default)]
pub struct List<'a> {
    pub(crate) requests: SmallVec<[BorrowRequest<'a>; 4]>,
    pub(crate) shape: Shape,
}

impl<'a> List<'a> {
    #[inline(always)]
    pub(super) fn push<T: Pod>(&mut self, array: &'a Array<T>, access: Access) {
        self.requests.push(array.want(access));
        self.shape.push(array.len());
    }
}

#[allow(unreachable_pub, reason = "having no name outside seals `Wants`")]
pub struct Stack<'s, 'l> {
    guards: smallvec::IntoIter<[RawGuard<'s>; 4]>,
    shape: std::slice::Iter<'l, usize>,
}

impl<'s, 'l> Stack<'s, 'l> {
    /// The guards were opened for a [`List`] with this shape.
    #[inline]
    pub(crate) fn new(guards: RawGuards<'s>, shape: &'l [usize]) -> Self {
        Self { guards: guards.into_iter(), shape: shape.iter() }
    }

    #[inline]
    pub(super) fn next_len(&mut self) -> usize {
        *self.shape.next().expect("each array and vector was listed with its length")
    }

    #[inline]
    pub(super) fn pop<T: Pod>(&mut self) -> ReadGuard<'s, T> {
        let raw = self.guards.next().expect("one guard was opened for each want");
        ReadGuard::new(raw, self.next_len())
    }
}

impl<T: Pod> Wants for Reading<'_, T> {
    type Guards<'s> = ReadGuard<'s, T>;

    #[inline(always)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        self.0.guard_fast(Access::Read, stream)
    }

    #[inline]
    fn list<'a>(&'a self, list: &mut List<'a>) {
        list.push(self.0, Access::Read);
    }

    fn build<'s>(opened: &mut Stack<'s, '_>) -> Self::Guards<'s> {
        opened.pop()
    }
}

impl<T: Pod> Wants for Writing<'_, T> {
    type Guards<'s> = WriteGuard<'s, T>;

    #[inline(always)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        self.array.guard_fast(Access::Write, stream).map(WriteGuard)
    }

    #[inline]
    fn list<'a>(&'a self, list: &mut List<'a>) {
        list.push(self.array, if self.overwrite { Access::Overwrite } else { Access::Write });
    }

    fn build<'s>(opened: &mut Stack<'s, '_>) -> Self::Guards<'s> {
        WriteGuard(opened.pop())
    }
}

impl<W: Wants> Wants for Vec<W> {
    type Guards<'s> = Vec<W::Guards<'s>>;

    #[inline(always)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        self.iter().map(|wants| wants.try_fast(stream)).collect()
    }

    #[inline]
    fn list<'a>(&'a self, list: &mut List<'a>) {
        list.shape.push(self.len());
        self.iter().for_each(|wants| wants.list(list));
    }

    fn build<'s>(opened: &mut Stack<'s, '_>) -> Self::Guards<'s> {
        (0..opened.next_len()).map(|_| W::build(opened)).collect()
    }
}

impl<W: Wants, const N: usize> Wants for [W; N] {
    type Guards<'s> = [W::Guards<'s>; N];

    #[inline(always)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        all_or_none(self.each_ref().map(|wants| wants.try_fast(stream)))
    }

    #[inline]
    fn list<'a>(&'a self, list: &mut List<'a>) {
        self.iter().for_each(|wants| wants.list(list));
    }

    fn build<'s>(opened: &mut Stack<'s, '_>) -> Self::Guards<'s> {
        std::array::from_fn(|_| W::build(opened))
    }
}

#[inline(always)]
pub(super) fn all_or_none<G, const N: usize>(each: [Option<G>; N]) -> Option<[G; N]> {
    each.iter().all(Option::is_some).then(|| each.map(|guards| guards.expect("all are there")))
}

macro_rules! tuples {
    ($(($($part:ident $field:tt),*))+) => {$(
        #[allow(unused_variables, clippy::unused_unit, reason = "the first has no parts")]
        impl<$($part: Wants),*> Wants for ($($part,)*) {
            type Guards<'s> = ($($part::Guards<'s>,)*);

            #[inline(always)]
            fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
                Some(($(self.$field.try_fast(stream)?,)*))
            }

            #[inline]
            fn list<'a>(&'a self, list: &mut List<'a>) {
                $(self.$field.list(list);)*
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

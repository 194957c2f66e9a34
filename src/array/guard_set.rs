//! Several guards in one call, all or none.

use bytemuck::Pod;
use smallvec::SmallVec;

use super::Array;
use super::guard::{ReadGuard, WriteGuard};
use crate::error::Result;
use crate::stream::{Access, BorrowRequest, RawGuard, RawGuards, Stream};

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
        let mut list = List(SmallVec::new());
        wants.list(&mut list);
        let mut opened = RawGuard::all(&list.0, self)?;
        opened.reverse();
        Ok(wants.build(&mut Stack(opened)))
    }
}

/// What [`Stream::guards`] takes: a [`Reading`] or a [`Writing`], or a tuple, array or vector of
/// such. The guards come back in the same shape. It cannot be implemented elsewhere.
pub trait Wants {
    /// The guards.
    type Guards<'s>;

    #[doc(hidden)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>>;

    #[doc(hidden)]
    fn list<'a>(&'a self, list: &mut List<'a>);

    #[doc(hidden)]
    fn build<'s>(&self, opened: &mut Stack<'s>) -> Self::Guards<'s>;
}

#[allow(unreachable_pub, reason = "having no name outside seals `Wants`")]
pub struct List<'a>(SmallVec<[BorrowRequest<'a>; 4]>);

#[allow(unreachable_pub, reason = "having no name outside seals `Wants`")]
pub struct Stack<'s>(RawGuards<'s>);

impl<'s> Stack<'s> {
    fn pop<T: Pod>(&mut self, array: &Array<T>) -> ReadGuard<'s, T> {
        ReadGuard::new(self.0.pop().expect("one guard was opened for each want"), array.len())
    }
}

impl<T: Pod> Wants for Reading<'_, T> {
    type Guards<'s> = ReadGuard<'s, T>;

    #[inline(always)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        self.0.guard_fast(Access::Read, stream)
    }

    fn list<'a>(&'a self, list: &mut List<'a>) {
        list.0.push(self.0.want(Access::Read));
    }

    fn build<'s>(&self, opened: &mut Stack<'s>) -> Self::Guards<'s> {
        opened.pop(self.0)
    }
}

impl<T: Pod> Wants for Writing<'_, T> {
    type Guards<'s> = WriteGuard<'s, T>;

    #[inline(always)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        self.array.guard_fast(Access::Write, stream).map(WriteGuard)
    }

    fn list<'a>(&'a self, list: &mut List<'a>) {
        list.0.push(self.array.want(if self.overwrite {
            Access::Overwrite
        } else {
            Access::Write
        }));
    }

    fn build<'s>(&self, opened: &mut Stack<'s>) -> Self::Guards<'s> {
        WriteGuard(opened.pop(self.array))
    }
}

impl<W: Wants> Wants for Vec<W> {
    type Guards<'s> = Vec<W::Guards<'s>>;

    #[inline(always)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        self.iter().map(|wants| wants.try_fast(stream)).collect()
    }

    fn list<'a>(&'a self, list: &mut List<'a>) {
        self.iter().for_each(|wants| wants.list(list));
    }

    fn build<'s>(&self, opened: &mut Stack<'s>) -> Self::Guards<'s> {
        self.iter().map(|wants| wants.build(opened)).collect()
    }
}

impl<W: Wants, const N: usize> Wants for [W; N] {
    type Guards<'s> = [W::Guards<'s>; N];

    #[inline(always)]
    fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
        let each = self.each_ref().map(|wants| wants.try_fast(stream));
        each.iter().all(Option::is_some).then(|| each.map(|guards| guards.expect("all are there")))
    }

    fn list<'a>(&'a self, list: &mut List<'a>) {
        self.iter().for_each(|wants| wants.list(list));
    }

    fn build<'s>(&self, opened: &mut Stack<'s>) -> Self::Guards<'s> {
        self.each_ref().map(|wants| wants.build(opened))
    }
}

macro_rules! tuples {
    ($(($($part:ident $field:tt),+))+) => {$(
        impl<$($part: Wants),+> Wants for ($($part,)+) {
            type Guards<'s> = ($($part::Guards<'s>,)+);

            #[inline(always)]
            fn try_fast<'s>(&self, stream: &'s Stream) -> Option<Self::Guards<'s>> {
                Some(($(self.$field.try_fast(stream)?,)+))
            }

            fn list<'a>(&'a self, list: &mut List<'a>) {
                $(self.$field.list(list);)+
            }

            fn build<'s>(&self, opened: &mut Stack<'s>) -> Self::Guards<'s> {
                ($(self.$field.build(opened),)+)
            }
        }
    )+};
}

tuples! {
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

//! Arrays: typed handles, views, and the guards through which their data is reached.

mod fast_path;
mod guard;
mod guard_set;
mod handle;
mod outputs;
mod pin;
mod release;
mod weak;

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;
use gpugc_collector::{Trace, Tracer};

pub use self::guard::{ReadGuard, WriteGuard};
pub(crate) use self::guard_set::{List, Stack};
pub use self::guard_set::{Reading, Wants, Writing};
pub(crate) use self::handle::{Allocated, Handle};
pub(crate) use self::outputs::Allocate;
pub use self::outputs::{Output, Outputs};
pub use self::pin::Pin;
pub use self::weak::WeakArray;
use crate::error::{Error, Result};
use crate::memory::{Access, ArrayHeader, DeviceState, Source};
use crate::space::{ALIGNMENT, Fit};
use crate::spill::Stored;
use crate::stream::{BorrowRequest, Purpose, RawGuard, Stream};

/// A managed array of plain elements, or a view of one.
///
/// Clones, views and casts share one storage, which dies with the last of them. The data has a
/// device address only inside a guard; between guards the runtime may move it or evict it.
///
/// ```
/// # let rt = gpugc::Runtime::builder().build()?;
/// # let stream = rt.stream()?;
/// let array = rt.zeros::<u32>(6, &stream)?;
/// array.slice(2..4)?.copy_from(&[7, 8], &stream)?;
/// assert_eq!(array.to_vec(&stream)?, [0, 0, 7, 8, 0, 0]);
/// # Ok::<(), gpugc::Error>(())
/// ```
pub struct Array<T> {
    pub(crate) handle: Handle,
    /// The view's offset, in bytes.
    start: usize,
    pub(crate) len: usize,
    pub(crate) extent: Extent,
    element: PhantomData<fn() -> T>,
}

/// How much of its storage a view covers, leaving out any that is spare. It is a whole word, since
/// an array with padding is moved through memory, and loading that stalls on the narrower stores.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
pub(crate) enum Extent {
    Whole,
    Part,
}

/// The bytes of `len` elements, if they can be an array.
#[inline]
pub(crate) fn byte_len<T>(len: usize) -> Result<usize> {
    if align_of::<T>() > ALIGNMENT {
        return Err(bad_element::<T>("its alignment is above 256"));
    }
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) if bytes <= isize::MAX as usize => Ok(bytes),
        _ => Err(Error::SizeOverflow { len, element_size: size_of::<T>() }),
    }
}

/// How many elements there are in `bytes`, which begin at the offset or address `start`.
pub(crate) fn elements_in<T>(start: usize, bytes: usize) -> Result<usize> {
    let len = (bytes.checked_div(size_of::<T>()).filter(|len| len * size_of::<T>() == bytes))
        .ok_or_else(|| bad_element::<T>("they are not a whole number of elements"))?;
    byte_len::<T>(len)?;
    if !start.is_multiple_of(align_of::<T>()) {
        return Err(bad_element::<T>("the view does not start on its alignment"));
    }
    Ok(len)
}

fn bad_element<T>(cause: &'static str) -> Error {
    Error::BadElement { element: type_name::<T>(), cause }
}

pub(crate) fn same_len(from: usize, to: usize) -> Result<()> {
    if from == to { Ok(()) } else { Err(Error::LengthMismatch { from, to }) }
}

impl<T: Pod> Array<T> {
    pub(crate) fn allocate(
        memory: &Arc<DeviceState>,
        len: usize,
        fit: Fit,
        stream: &Stream,
        source: Source,
    ) -> Result<Self> {
        Self::allocate_with(len, source, |bytes| Handle::allocate(memory, bytes, fit, stream))
    }

    #[inline(always)]
    pub(crate) fn allocate_with(
        len: usize,
        source: Source,
        allocate: impl FnOnce(usize) -> Allocated,
    ) -> Result<Self> {
        match allocate(byte_len::<T>(len)?) {
            Ok(handle) => Ok(Self::new(handle, len, source)),
            Err(error) => Err(*error),
        }
    }

    /// `data` has the bytes of `len` elements.
    #[track_caller]
    pub(crate) fn on_host(memory: &Arc<DeviceState>, data: Stored, len: usize) -> Self {
        Self::new(Handle::on_host(memory, data), len, Location::caller())
    }

    #[inline]
    fn new(handle: Handle, len: usize, source: Source) -> Self {
        handle.set_source(source);
        Self { handle, start: 0, len, extent: Extent::Whole, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A view of some elements. Guards on views that do not overlap do not conflict.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&before) => before.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.len => Ok(Self {
                start: self.start + start * size_of::<T>(),
                len: end - start,
                extent: if end - start == self.len { self.extent } else { Extent::Part },
                ..self.clone()
            }),
            _ => {
                let [start, end] = [start, end].map(|bound| bound.unwrap_or(usize::MAX));
                Err(Error::OutOfBounds { start, end, len: self.len })
            }
        }
    }

    /// The same bytes as elements of another type.
    pub fn cast<U: Pod>(&self) -> Result<Array<U>> {
        let len = elements_in::<U>(self.start, self.bytes().len())?;
        let Self { start, extent, .. } = *self;
        Ok(Array { handle: self.handle.clone(), start, len, extent, element: PhantomData })
    }

    /// Whether nothing else can see this storage: no clone, view, weak handle, guard, pin or graph.
    /// If so, updating it in place is invisible.
    pub fn is_unique(&self) -> bool {
        self.handle.lock_unless_forked().is_some_and(|state| {
            let unwatched =
                state.extras.as_ref().is_none_or(|extras| Arc::strong_count(&extras.watchers) == 1);
            self.handle.handles() == 1 && state.borrows.is_empty() && unwatched
        })
    }

    /// Whether the two are clones, views or casts of one array.
    pub fn shares_storage<U>(&self, other: &Array<U>) -> bool {
        Arc::ptr_eq(&self.handle, &other.handle)
    }

    /// Makes the array resident and holds it in place, with `stream` behind all earlier writes. For
    /// a view of an array that is not resident, it loads about the view.
    ///
    /// Fails with [`Error::Conflict`] if an open write guard overlaps it, unless the stream
    /// [waits](Stream::with_patience).
    #[inline(always)]
    pub fn read<'s>(&self, stream: &'s Stream) -> Result<ReadGuard<'s, T>> {
        self.guard(Access::Read, stream)
    }

    /// As [`read`](Self::read), and behind all earlier reads too. The contents are preserved.
    ///
    /// Fails with [`Error::Conflict`] if any open guard overlaps it.
    #[inline(always)]
    pub fn write<'s>(&self, stream: &'s Stream) -> Result<WriteGuard<'s, T>> {
        self.guard(Access::Write, stream).map(WriteGuard)
    }

    /// As [`write`](Self::write), for work that sets every element: their contents are unspecified,
    /// so those that are on the host are not uploaded.
    #[inline(always)]
    pub fn overwrite<'s>(&self, stream: &'s Stream) -> Result<WriteGuard<'s, T>> {
        self.guard(Access::Overwrite, stream).map(WriteGuard)
    }

    #[inline(always)]
    fn guard<'s>(&self, access: Access, stream: &'s Stream) -> Result<ReadGuard<'s, T>> {
        let raw = match RawGuard::try_fast(&self.want(access), stream) {
            Some(raw) => raw,
            None => self.open_and_commit(access, stream)?,
        };
        Ok(ReadGuard::committed(raw, self.len))
    }

    #[cold]
    fn open_and_commit<'s>(&self, access: Access, stream: &'s Stream) -> Result<RawGuard<'s>> {
        let mut raw = RawGuard::one(&self.want(access), stream)?;
        raw.commit();
        Ok(raw)
    }

    #[inline(always)]
    fn guard_fast<'s>(&self, access: Access, stream: &'s Stream) -> Option<ReadGuard<'s, T>> {
        Some(ReadGuard::committed(RawGuard::try_fast(&self.want(access), stream)?, self.len))
    }

    #[inline]
    pub(crate) fn want(&self, access: Access) -> BorrowRequest<'_> {
        let view_access = (self.extent == Extent::Part).then_some(access);
        let access = if view_access == Some(Access::Overwrite) { Access::Write } else { access };
        let (header, range, purpose) = (&*self.handle, self.bytes(), Purpose::Guard);
        BorrowRequest { header, range, access, view_access, purpose }
    }

    pub(crate) fn want_for_copy(&self, access: Access) -> BorrowRequest<'_> {
        BorrowRequest { purpose: Purpose::Copy, ..self.want(access) }
    }

    #[cfg(feature = "cufft")]
    pub(crate) fn byte_offset(&self) -> usize {
        self.start
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Range<usize> {
        self.start..self.start + self.len * size_of::<T>()
    }
}

impl<T> Array<T> {
    /// Names the array, with all its views, in reports.
    pub fn set_label(&self, label: &str) {
        if let Some(mut state) = self.handle.lock_unless_forked() {
            state.extras.get_or_insert_default().label = Some(label.into());
        }
    }

    pub(crate) fn header(&self) -> &Arc<ArrayHeader> {
        &self.handle
    }
}

impl<T> Clone for Array<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array<{}>[{}]", type_name::<T>(), self.len)
    }
}

// SAFETY: it holds no `Gc`, and reports none.
unsafe impl<T> Trace for Array<T> {
    /// `inspect::retainers` says what the two leaves are for.
    #[inline]
    fn trace(&self, tracer: &mut Tracer) {
        tracer.leaf(Arc::as_ptr(&self.handle).addr() as u64);
        tracer.leaf(std::ptr::from_ref(self).addr() as u64);
    }
}

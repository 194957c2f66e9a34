//! Guards: the only places where an array has an address.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;

use bytemuck::Pod;

use crate::backend::os;
use crate::error::{Error, Result};
use crate::stream::RawGuard;

/// Keeps an array resident and in place for reading on one stream, behind all earlier writes.
///
/// Queue the work, then drop the guard: that does not wait for the work, and the runtime orders
/// whatever comes next behind it. A guard that is forgotten leaks its array's block.
pub struct ReadGuard<'s, T> {
    pub(crate) raw: RawGuard<'s>,
    len: usize,
    element: PhantomData<T>,
}

impl<'s, T: Pod> ReadGuard<'s, T> {
    #[inline]
    pub(crate) fn new(mut raw: RawGuard<'s>, len: usize) -> Self {
        raw.commit();
        Self::committed(raw, len)
    }

    #[inline(always)]
    pub(super) fn committed(raw: RawGuard<'s>, len: usize) -> Self {
        Self { raw, len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address of the first element, or zero if there is none. It is valid for work
    /// that is queued on the guard's stream while the guard is open.
    pub fn address(&self) -> u64 {
        self.raw.borrow.address as u64
    }

    /// The elements, on the host back end or the simulator. Completes the stream's work first.
    pub fn host(&self) -> Result<&[T]> {
        // SAFETY: see `elements`. Only a guard that overlaps this one could write them.
        Ok(unsafe { self.elements(false)?.as_ref() })
    }

    /// The elements are mapped, aligned and initialised while the guard is open, any bytes are a
    /// valid `T`, and no queued work conflicts with this guard's access.
    fn elements(&self, write: bool) -> Result<NonNull<[T]>> {
        let (stream_state, address) = (&self.raw.stream_state, self.raw.borrow.address);
        let order = &stream_state.memory.order;
        order.driver.check()?;
        if !order.driver.info().addressable {
            return Err(Error::Unsupported("the host cannot address this device's memory"));
        }
        let Some(first) = NonNull::new(os::pointer(address).cast()) else {
            return Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), self.len));
        };
        stream_state.refuse_capture()?;
        order.finish(order.stamp(stream_state.id()))?;
        order
            .driver
            .call(|device| device.host_access(address, self.len * size_of::<T>(), write))?;
        Ok(NonNull::slice_from_raw_parts(first, self.len))
    }
}

/// Keeps an array resident and in place for writing on one stream, behind all earlier reads and
/// writes. It dereferences to a [`ReadGuard`], so it can serve as an input too.
///
/// ```
/// # let rt = gpugc::Runtime::builder().backend(gpugc::Backend::Host).build()?;
/// # let stream = rt.stream()?;
/// let array = rt.array(vec![1, 2])?;
/// let mut guard = array.write(&stream)?;
/// guard.host()?[0] = 7; // on a GPU, launch a kernel with the guard
/// assert!(matches!(array.read(&stream), Err(gpugc::Error::Conflict)));
/// drop(guard);
/// assert_eq!(array.read(&stream)?.host()?, [7, 2]);
/// # Ok::<(), gpugc::Error>(())
/// ```
pub struct WriteGuard<'s, T>(pub(crate) ReadGuard<'s, T>);

impl<T: Pod> WriteGuard<'_, T> {
    /// The elements, on the host back end or the simulator. Completes the stream's work first.
    pub fn host(&mut self) -> Result<&mut [T]> {
        // SAFETY: see `elements`. No other guard overlaps this one, and it is borrowed mutably.
        Ok(unsafe { self.0.elements(true)?.as_mut() })
    }
}

impl<'s, T> Deref for WriteGuard<'s, T> {
    type Target = ReadGuard<'s, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> fmt::Debug for ReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = format_args!("{:#x}", self.raw.borrow.address);
        f.debug_struct("ReadGuard").field("address", &address).field("len", &self.len).finish()
    }
}

impl<T> fmt::Debug for WriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteGuard").field(&self.0).finish()
    }
}

//! Transfers that overlap with kernels: pinned buffers, and tickets to wait on.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::guard::Open;
use super::hold::Access;
use super::memory::Memory;
use super::stream::Stream;
use super::{Array, byte_len, same_len};
use crate::backend::{Address, Direction, Transfer, os};
use crate::error::{Error, Result};
use crate::order::{Lane, Stamp};
use crate::space::{ALIGNMENT, Fenced};

/// A block of pinned memory that goes back to its pool when dropped.
pub(super) struct Pinned<M: Deref<Target = Memory>> {
    memory: M,
    fenced: Option<Fenced>,
}

impl<M: Deref<Target = Memory>> Pinned<M> {
    pub(super) fn new(memory: M, bytes: usize) -> Result<Self> {
        let take = || memory.staging.take_buffer(bytes.next_multiple_of(ALIGNMENT), &memory.order);
        Ok(Self { fenced: (bytes > 0).then(take).transpose()?, memory })
    }

    /// The first `len` elements, which must fit, once no transfer is using them. They are aligned
    /// and initialised, and stay valid as long as `self`.
    pub(super) fn elements<T: Pod>(&self, len: usize, write: bool) -> Result<NonNull<[T]>> {
        let order = &self.memory.order;
        order.driver.check()?;
        let mut first = NonNull::dangling();
        if let Some(Fenced { block, fences }) = &self.fenced {
            order.finish_all(fences)?;
            order.driver.call(|device| device.host_access(block.address, block.len, write))?;
            first = NonNull::new(os::pointer(block.address).cast()).unwrap_or(first);
        }
        Ok(NonNull::slice_from_raw_parts(first, len))
    }

    /// Queues a copy between the buffer's first `len` bytes and the device.
    ///
    /// # Safety
    ///
    /// They fit, `lane` is behind all conflicting work on the device's range, and the caller stamps
    /// that range afterwards.
    pub(super) unsafe fn transfer(
        &mut self,
        direction: Direction,
        device_address: Address,
        len: usize,
        lane: Lane,
    ) -> Result<Stamp> {
        let order = &self.memory.order;
        let Some(Fenced { block, fences }) = &mut self.fenced else {
            return Ok(Stamp::new(lane, 0));
        };
        let (to, from) = match direction {
            Direction::Up => (device_address, block.address),
            _ => (block.address, device_address),
        };
        order.wait_all(lane, fences)?;
        let copy = Transfer { direction, to, from, len };
        // SAFETY: the caller vouches for the device's side, and the fences order the buffer's.
        order.driver.call(|device| unsafe { device.copy(copy, order.stream(lane)) })?;
        let stamp = order.stamp_eagerly(lane);
        *fences = stamp.into();
        Ok(stamp)
    }
}

impl<M: Deref<Target = Memory>> Drop for Pinned<M> {
    fn drop(&mut self) {
        if let Some(fenced) = self.fenced.take().filter(|_| !self.memory.driver().forked()) {
            self.memory.staging.give(fenced);
        }
    }
}

/// A buffer of pinned host memory, which the device copies to and from at full speed while the host
/// goes on. Made by [`Runtime::staging`](crate::Runtime::staging), from a pool.
///
/// It may be reused or dropped at any time: the runtime orders that behind its transfers.
///
/// ```
/// # let rt = gpugc::Runtime::builder().build()?;
/// # let stream = rt.stream()?;
/// let (mut buffer, frame) = (rt.staging::<u8>(4)?, rt.alloc::<u8>(4, &stream)?);
/// buffer.host_mut()?.copy_from_slice(&[1, 2, 3, 4]); // a decoder writes here
/// frame.upload(&mut buffer, &stream)?;
/// let ticket = frame.download(&mut buffer, &stream)?;
/// ticket.wait()?;
/// assert_eq!(buffer.host()?, [1, 2, 3, 4]);
/// # Ok::<(), gpugc::Error>(())
/// ```
pub struct Staging<T> {
    pinned: Pinned<Arc<Memory>>,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Staging<T> {
    pub(crate) fn new(memory: &Arc<Memory>, len: usize) -> Result<Self> {
        let pinned = Pinned::new(Arc::clone(memory), byte_len::<T>(len)?)?;
        Ok(Self { pinned, len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements, after waiting for the buffer's last transfer.
    pub fn host(&self) -> Result<&[T]> {
        // SAFETY: see `elements`. A transfer or a write needs `self` borrowed mutably.
        Ok(unsafe { self.pinned.elements(self.len, false)?.as_ref() })
    }

    /// The elements to write, after waiting for the buffer's last transfer.
    pub fn host_mut(&mut self) -> Result<&mut [T]> {
        // SAFETY: see `elements`. `self` is borrowed mutably.
        Ok(unsafe { self.pinned.elements(self.len, true)?.as_mut() })
    }
}

impl<T> fmt::Debug for Staging<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Staging").field("len", &self.len).finish()
    }
}

impl<T: Pod> Array<T> {
    /// Queues a copy from a buffer of the same length, and returns at once.
    pub fn upload(&self, from: &mut Staging<T>, stream: &Stream) -> Result<Ticket> {
        same_len(from.len, self.len)?;
        self.transfer(Direction::Up, Access::Overwrite, from, stream)
    }

    /// Queues a copy to a buffer of the same length, and returns at once.
    pub fn download(&self, to: &mut Staging<T>, stream: &Stream) -> Result<Ticket> {
        same_len(self.len, to.len)?;
        self.transfer(Direction::Down, Access::Read, to, stream)
    }

    fn transfer(
        &self,
        direction: Direction,
        access: Access,
        buffer: &mut Staging<T>,
        stream: &Stream,
    ) -> Result<Ticket> {
        if !Arc::ptr_eq(&buffer.pinned.memory, &self.handle.memory) {
            return Err(Error::Foreign("staging buffer"));
        }
        let mut open = self.open_for_transfer(access, stream)?;
        let Open { hold, lane, .. } = &mut open;
        // SAFETY: the lengths agree, and the guard orders and stamps the array.
        let stamp = unsafe {
            buffer.pinned.transfer(direction, hold.address, self.bytes().len(), lane.id())
        }?;
        hold.commit();
        Ok(Ticket::new(&lane.memory, stamp))
    }
}

/// Stands for queued work. Dropping it neither waits nor cancels.
#[derive(Clone)]
pub struct Ticket {
    memory: Arc<Memory>,
    stamp: Stamp,
}

impl Ticket {
    pub(super) fn new(memory: &Arc<Memory>, stamp: Stamp) -> Self {
        Self { memory: Arc::clone(memory), stamp }
    }

    /// Whether the work has finished. Does not block.
    pub fn is_done(&self) -> Result<bool> {
        self.memory.driver().check()?;
        self.memory.order.poll(self.stamp)
    }

    /// Blocks until the work has finished.
    pub fn wait(&self) -> Result<()> {
        self.memory.driver().check()?;
        self.memory.order.finish(self.stamp)
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").finish_non_exhaustive()
    }
}

//! Transfers that overlap with kernels: page-locked buffers, and tickets to wait on.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::ticket::Ticket;
use crate::array::{Array, byte_len, same_len};
use crate::backend::Direction;
use crate::error::{Error, Result};
use crate::memory::{Access, DeviceState, HostBuffer};
use crate::stream::{RawGuard, Stream};

/// A buffer of page-locked host memory, which the device copies to and from at full speed while the
/// host goes on. Made by [`Runtime::staging`](crate::Runtime::staging), from a pool.
///
/// It may be reused or dropped at any time: the runtime orders that behind its transfers. It
/// serves the arrays of any runtime.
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
    buffer: HostBuffer<Arc<DeviceState>>,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Staging<T> {
    pub(crate) fn new(memory: &Arc<DeviceState>, len: usize) -> Result<Self> {
        let buffer = HostBuffer::new(Arc::clone(memory), byte_len::<T>(len)?)?;
        Ok(Self { buffer, len, element: PhantomData })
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
        Ok(unsafe { self.buffer.elements(self.len, false)?.as_ref() })
    }

    /// The elements to write, after waiting for the buffer's last transfer.
    pub fn host_mut(&mut self) -> Result<&mut [T]> {
        // SAFETY: see `elements`. `self` is borrowed mutably.
        Ok(unsafe { self.buffer.elements(self.len, true)?.as_mut() })
    }
}

impl<T> fmt::Debug for Staging<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Staging").field("len", &self.len).finish()
    }
}

impl<T: Pod> Array<T> {
    /// Queues a copy from a buffer of the same length, and returns at once. For more than the budget
    /// it is [`copy_from`](Self::copy_from).
    pub fn upload(&self, from: &mut Staging<T>, stream: &Stream) -> Result<Ticket> {
        same_len(from.len, self.len)?;
        self.transfer(Direction::Up, Access::Overwrite, from, stream)
    }

    /// Queues a copy to a buffer of the same length, and returns at once. For an array of over 64 KiB
    /// that is not resident, it is [`copy_to`](Self::copy_to).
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
        self.refuse_capture(stream)?;
        let (memory, len) = (&self.handle.memory, self.bytes().len());
        let is_own = Arc::ptr_eq(&buffer.buffer.memory, memory);
        buffer.buffer.memory.driver().check()?;
        // The device has no part in a copy within the host, and cannot reach another back end's buffer.
        let needs_host = !memory.order.is_peer_of(&buffer.buffer.memory.order)
            || len > memory.budget()
            || direction == Direction::Down && self.handle.lock().is_usable_in_parts(memory);
        if needs_host {
            return self.transfer_on_the_host(direction, buffer, stream);
        }
        let mut raw = match RawGuard::one(&self.want_for_copy(access), stream) {
            Err(Error::OutOfMemory(_)) if len > memory.band_len() => {
                return self.transfer_on_the_host(direction, buffer, stream);
            }
            raw => raw?,
        };
        let (address, on, buffer) =
            (raw.borrow.address, raw.stream_state.reference, &mut buffer.buffer);
        // SAFETY: the lengths agree, the runtimes are peers, and the guard orders and stamps the array.
        let stamp = unsafe {
            if is_own {
                buffer.transfer(direction, address, len, on.id)?
            } else {
                buffer.transfer_with_peer(direction, (address, len), (&memory.order, on))?;
                memory.order.stamp_eagerly(on.id)
            }
        };
        raw.commit();
        Ok(Ticket::new(memory, stamp))
    }

    /// Copies as for an ordinary slice, which needs no room for the whole array on the device.
    fn transfer_on_the_host(
        &self,
        direction: Direction,
        buffer: &mut Staging<T>,
        stream: &Stream,
    ) -> Result<Ticket> {
        match direction {
            Direction::Up => self.copy_from(buffer.host()?, stream)?,
            _ => self.copy_to(buffer.host_mut()?, stream)?,
        }
        stream.ticket()
    }
}

//! Host buffers that the device copies to and from.

use std::ops::Deref;
use std::ptr::NonNull;

use bytemuck::Pod;

use super::DeviceState;
use crate::backend::team::Team;
use crate::backend::{Address, DeviceInfo, Direction, Transfer, os};
use crate::error::Result;
use crate::order::{Stamp, StreamId};
use crate::space::{ALIGNMENT, Fenced};
use crate::tuning::{COPY_CHUNK, SMALLEST_IN_DOUBLE_CHUNKS};

/// A block of host memory for transfers, which goes back to its pool when dropped.
pub(crate) struct HostBuffer<M: Deref<Target = DeviceState>> {
    pub(crate) memory: M,
    fenced: Option<Fenced>,
}

impl<M: Deref<Target = DeviceState>> HostBuffer<M> {
    pub(crate) fn new(memory: M, bytes: usize) -> Result<Self> {
        let take = || memory.staging.take_buffer(bytes.next_multiple_of(ALIGNMENT), &memory.order);
        Ok(Self { fenced: (bytes > 0).then(take).transpose()?, memory })
    }

    /// The first `len` elements, which must fit, once no transfer is using them. They are aligned
    /// and initialised, and stay valid as long as `self`.
    pub(crate) fn elements<T: Pod>(&self, len: usize, write: bool) -> Result<NonNull<[T]>> {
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

    /// Zero if it is empty.
    pub(crate) fn address(&self) -> Address {
        self.fenced.as_ref().map_or(0, |fenced| fenced.block.address)
    }

    /// Whether kernels can reach it.
    pub(crate) fn is_page_locked(&self) -> bool {
        self.fenced.is_none() || self.memory.staging.is_page_locked(self.address())
    }

    /// Notes work on the buffer that follows all earlier work on it.
    pub(crate) fn note_work(&mut self, stamp: Stamp) {
        self.fenced.iter_mut().for_each(|fenced| fenced.fences = stamp.into());
    }

    /// Queues a copy between the buffer's first `len` bytes and the device.
    ///
    /// # Safety
    ///
    /// They fit, `stream` is behind all conflicting work on the device's range, and the caller
    /// stamps that range afterwards.
    pub(crate) unsafe fn transfer(
        &mut self,
        direction: Direction,
        device_address: Address,
        len: usize,
        stream: StreamId,
    ) -> Result<Stamp> {
        let order = &self.memory.order;
        let Some(Fenced { block, fences }) = &mut self.fenced else {
            return Ok(Stamp::new(stream, 0));
        };
        order.wait_all(stream, fences)?;
        let copy = Transfer::with_host(direction, block.address, device_address, len);
        // SAFETY: the caller vouches for the device's side, and the fences order the buffer's.
        order.driver.call(|device| unsafe { device.copy(copy, order.raw_stream(stream)) })?;
        let stamp = order.stamp_eagerly(stream);
        *fences = stamp.into();
        Ok(stamp)
    }
}

impl<M: Deref<Target = DeviceState>> Drop for HostBuffer<M> {
    fn drop(&mut self) {
        if let Some(fenced) = self.fenced.take().filter(|_| !self.memory.driver().forked()) {
            self.memory.staging.give(fenced);
        }
    }
}

/// The length of the chunks in which a slice of `len` bytes is copied.
pub(crate) fn chunk_len(len: usize) -> usize {
    if len < SMALLEST_IN_DOUBLE_CHUNKS { COPY_CHUNK } else { 2 * COPY_CHUNK }
}

/// Queues a copy to the device, and calls `queued` after each part. The caller has put `stream`
/// behind all work on the range, and stamps it afterwards.
pub(crate) fn upload_slice(
    memory: &DeviceState,
    bytes: &[u8],
    address: Address,
    stream: StreamId,
    mut queued: impl FnMut(),
) -> Result<()> {
    let (driver, raw) = (memory.driver(), memory.order.raw_stream(stream));
    let DeviceInfo { immediate, backed, .. } = *driver.info();
    let step = chunk_len(bytes.len());
    Team::with(if backed && !immediate { bytes.len() } else { 0 }, |team| {
        for (chunk, to) in bytes.chunks(step).zip((address..).step_by(step)) {
            let len = chunk.len();
            if immediate {
                let from = chunk.as_ptr().expose_provenance();
                let copy = Transfer { direction: Direction::Up, to, from, len };
                // SAFETY: the caller vouches for the target, and the copy is over when the call
                // returns.
                driver.call(|device| unsafe { device.copy(copy, raw) })?;
            } else {
                let mut buffer = HostBuffer::new(memory, len)?;
                let mut elements = buffer.elements(len, true)?;
                // SAFETY: the buffer is this function's alone and holds `len` bytes, and the caller
                // vouches for the target.
                unsafe {
                    if backed {
                        team.copy(elements.as_mut(), chunk);
                    }
                    buffer.transfer(Direction::Up, to, len, stream)?;
                }
            }
            queued();
        }
        Ok(())
    })
}

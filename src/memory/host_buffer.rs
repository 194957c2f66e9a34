//! Host buffers that the device copies to and from.

use std::ops::Deref;
use std::ptr::NonNull;

use bytemuck::Pod;

use super::DeviceState;
use crate::backend::team::Team;
use crate::backend::{Address, Direction, Rows, Transfer, os};
use crate::error::Result;
use crate::order::{Order, Stamp, StreamId, StreamRef};
use crate::space::{ALIGNMENT, Fenced};
use crate::spill::Stored;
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
        let rows = Rows { count: 1, to_pitch: len, from_pitch: len };
        // SAFETY: the caller's promise is the same.
        unsafe { self.transfer_rows(direction, (device_address, len), rows, stream) }
    }

    /// As [`transfer`](Self::transfer), for rows of `len` bytes.
    ///
    /// # Safety
    ///
    /// The same, for every row.
    pub(crate) unsafe fn transfer_rows(
        &mut self,
        direction: Direction,
        (device_address, len): (Address, usize),
        rows: Rows,
        stream: StreamId,
    ) -> Result<Stamp> {
        let order = &self.memory.order;
        let Some(Fenced { block, fences }) = &mut self.fenced else {
            return Ok(Stamp::new(stream, 0));
        };
        order.wait_all(stream, fences)?;
        let copy = Transfer::with_host(direction, block.address, device_address, len);
        let raw = order.raw_stream(stream);
        // SAFETY: the caller vouches for the device's side, and the fences order the buffer's.
        let queued = order.driver.call(|device| unsafe { device.copy_rows(copy, rows, raw) });
        // A failure may have left some of the rows queued.
        if queued.is_ok() || rows.count > 1 {
            *fences = order.stamp_eagerly(stream).into();
        }
        queued.map(|()| fences.of(stream))
    }

    /// As [`transfer`](Self::transfer), on a stream of the runtime that has `peer`.
    ///
    /// # Safety
    ///
    /// The same, and the two runtimes are peers.
    pub(crate) unsafe fn transfer_with_peer(
        &mut self,
        direction: Direction,
        (device_address, len): (Address, usize),
        (peer, stream): (&Order, StreamRef),
    ) -> Result<()> {
        let order = &self.memory.order;
        if let Some(Fenced { block, fences }) = &mut self.fenced {
            order.prepare_for_peers()?;
            let copy = Transfer::with_host(direction, block.address, device_address, len);
            // SAFETY: the caller vouches for the device's side, and the fences order the buffer's.
            *fences = unsafe { peer.copy_behind(copy, stream, order, fences) }?.into();
        }
        Ok(())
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
    if bytes.is_empty() || !memory.driver().info().immediate {
        let read = |offset, to: &mut [u8], team: &mut Team| {
            team.copy(to, &bytes[offset..offset + to.len()]);
            Ok(())
        };
        return upload_chunks(memory, (address, bytes.len()), stream, read, queued);
    }
    let (from, raw) = (bytes.as_ptr().expose_provenance(), memory.order.raw_stream(stream));
    let copy = Transfer { direction: Direction::Up, to: address, from, len: bytes.len() };
    // SAFETY: the caller vouches for the target, and the copy is over when the call returns.
    memory.driver().call(|device| unsafe { device.copy(copy, raw) }).inspect(|()| queued())
}

/// As [`upload_slice`]. It may read a file, so the caller holds no lock.
pub(super) fn upload_stored(
    memory: &DeviceState,
    stored: &Stored,
    address: Address,
    stream: StreamId,
) -> Result<()> {
    if let Stored::Memory(bytes) = stored {
        return upload_slice(memory, bytes, address, stream, || ());
    }
    let read = |offset, to: &mut [u8], team: &mut Team| stored.read(offset, to, team);
    upload_chunks(memory, (address, stored.len()), stream, read, || ())
}

/// `read` fills each chunk's buffer, given the chunk's offset.
#[inline]
fn upload_chunks(
    memory: &DeviceState,
    (address, len): (Address, usize),
    stream: StreamId,
    read: impl Fn(usize, &mut [u8], &mut Team) -> Result<()>,
    mut queued: impl FnMut(),
) -> Result<()> {
    let (backed, step) = (memory.driver().info().backed, chunk_len(len));
    Team::with(if backed { len } else { 0 }, |team| {
        for offset in (0..len).step_by(step) {
            let len = step.min(len - offset);
            let mut buffer = HostBuffer::new(memory, len)?;
            let mut elements = buffer.elements(len, true)?;
            // SAFETY: the buffer is this function's alone and holds `len` bytes, and the caller
            // vouches for the target.
            unsafe {
                if backed {
                    read(offset, elements.as_mut(), team)?;
                }
                buffer.transfer(Direction::Up, address + offset, len, stream)?;
            }
            queued();
        }
        Ok(())
    })
}

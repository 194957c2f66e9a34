//! Copies between arrays and ordinary slices.
//!
//! The driver never sees the caller's memory: it goes through page-locked buffers, a chunk at a
//! time. So a slice is free again when the call returns, and an upload waits for the stream only
//! once many chunks are on their way. For a large slice, a team of threads fills or empties
//! each buffer, while the calling thread alone talks to the driver.

use std::ops::Range;

use bytemuck::Pod;

use crate::array::{Array, same_len};
use crate::backend::team::{self, Team};
use crate::backend::{Direction, Transfer};
use crate::error::{Error, Result};
use crate::memory::{
    ArrayHeader, Backing, DeviceState, HostBuffer, Residency, chunk_len, upload_slice,
};
use crate::stream::{Access, RawGuard, Stream};
use crate::tuning::SMALLEST_PREFAULTED;

impl<T: Pod> Array<T> {
    /// Replaces the elements with a slice of the same length, in stream order.
    ///
    /// If the driver fails part-way through more than 8 MiB, only a prefix has been replaced.
    pub fn copy_from(&self, from: &[T], stream: &Stream) -> Result<()> {
        same_len(from.len(), self.len)?;
        let mut raw = self.open_for_transfer(Access::Overwrite, stream)?;
        let RawGuard { borrow, stream_state, .. } = &mut raw;
        let mut begun = false;
        let bytes = bytemuck::cast_slice(from);
        let copied =
            upload_slice(&stream_state.memory, bytes, borrow.address, stream_state.id(), || {
                begun = true
            });
        // After a failure part-way, an array that was not loaded keeps its old contents, which are
        // whole in its backing.
        if copied.is_ok() || begun && !borrow.header.lock().residency.is_unloaded() {
            borrow.commit();
        }
        copied
    }

    /// Copies the elements to a slice of the same length, waiting for earlier writes. An array
    /// that is not resident is read where it is.
    pub fn copy_to(&self, to: &mut [T], stream: &Stream) -> Result<()> {
        same_len(self.len, to.len())?;
        let bytes = bytemuck::cast_slice_mut(to);
        let stream_state = stream.state(&self.handle.memory)?;
        if !bytes.is_empty() {
            stream_state.refuse_capture()?;
        }
        if read_backing(&self.handle, self.bytes(), bytes)? {
            return Ok(());
        }
        download_slice(self.open_for_transfer(Access::Read, stream)?, bytes)
    }

    /// The elements, as [`copy_to`](Self::copy_to) gives them.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let refused = |()| Error::OutOfHostMemory {
            requested: self.bytes().len(),
            cause: "the host's allocator refused them",
        };
        let mut elements = bytemuck::try_zeroed_vec(self.len).map_err(refused)?;
        if self.bytes().len() >= SMALLEST_PREFAULTED && self.handle.memory.driver().is_usable() {
            team::fault_in(bytemuck::cast_slice_mut(&mut elements));
        }
        self.copy_to(&mut elements, stream)?;
        Ok(elements)
    }

    /// Queues a copy from another array of the same length, which must not overlap this one.
    pub fn copy_from_array(&self, from: &Self, stream: &Stream) -> Result<()> {
        same_len(from.len, self.len)?;
        let mut guards =
            RawGuard::all(&[from.want(Access::Read), self.want(Access::Overwrite)], stream)?;
        let (from, to, len) =
            (guards[0].borrow.address, guards[1].borrow.address, self.bytes().len());
        if len > 0 {
            let (copy, stream_state) =
                (Transfer { direction: Direction::Within, to, from, len }, &guards[0].stream_state);
            let driver = stream_state.memory.driver();
            // SAFETY: the guards keep both ranges valid, apart and ordered.
            let queued = driver.call(|device| unsafe { device.copy(copy, stream_state.raw()) });
            queued.inspect_err(|error| stream_state.fail_capture(error))?;
        }
        guards[1].borrow.commit();
        Ok(())
    }

    /// Queues work that sets every byte to zero.
    pub fn fill_zero(&self, stream: &Stream) -> Result<()> {
        let mut raw = RawGuard::one(&self.want(Access::Overwrite), stream)?;
        let (address, len, stream_state) =
            (raw.borrow.address, self.bytes().len(), &raw.stream_state);
        if len > 0 {
            let driver = stream_state.memory.driver();
            // SAFETY: the guard keeps the range valid and ordered.
            let queued =
                driver.call(|device| unsafe { device.zero(address, len, stream_state.raw()) });
            queued.inspect_err(|error| stream_state.fail_capture(error))?;
        }
        raw.borrow.commit();
        Ok(())
    }

    /// A graph would replay a transfer from page-locked memory that has since been reused.
    pub(super) fn open_for_transfer<'s>(
        &self,
        access: Access,
        stream: &'s Stream,
    ) -> Result<RawGuard<'s>> {
        if !self.bytes().is_empty() {
            stream.state(&self.handle.memory)?.refuse_capture()?;
        }
        RawGuard::one(&self.want(access), stream)
    }
}

/// Copies from a guard's range, with the next chunk on its way while one is read out.
fn download_slice(raw: RawGuard, bytes: &mut [u8]) -> Result<()> {
    let (memory, address, stream) =
        (&**raw.stream.memory(), raw.borrow.address, raw.stream_state.id());
    if memory.driver().info().immediate {
        let (to, len) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        let copy = Transfer { direction: Direction::Down, to, from: address, len };
        // SAFETY: the guard keeps the source valid, and the copy is over when the call returns.
        return memory.driver().call(|device| unsafe { device.copy(copy, raw.stream_state.raw()) });
    }
    let step = chunk_len(bytes.len());
    Team::with(bytes.len(), |team| {
        let mut read_out = |(buffer, chunk): (HostBuffer<&DeviceState>, &mut [u8])| {
            // SAFETY: the buffer is this function's alone, and as long as the chunk.
            let from = unsafe { buffer.elements(chunk.len(), false)?.as_ref() };
            team.copy(chunk, from);
            Ok(())
        };
        let mut on_its_way = None;
        for (chunk, from) in bytes.chunks_mut(step).zip((address..).step_by(step)) {
            let mut buffer = HostBuffer::new(memory, chunk.len())?;
            // SAFETY: the buffer is as long as the chunk, and the guard orders and stamps the array.
            unsafe { buffer.transfer(Direction::Down, from, chunk.len(), stream) }?;
            on_its_way.replace((buffer, chunk)).map_or(Ok(()), &mut read_out)?;
        }
        // Other threads may use the array, or its memory, while this one waits.
        drop(raw);
        on_its_way.map_or(Ok(()), read_out)
    })
}

/// Reads an array that is off the device, where it is. Returns false if it is not.
fn read_backing(header: &ArrayHeader, range: Range<usize>, to: &mut [u8]) -> Result<bool> {
    let (memory, order) = (&header.memory, &header.memory.order);
    loop {
        let state = header.lock_settled();
        let spill = match &state.residency {
            freed if freed.is_freed() => return Err(Error::Freed),
            _ if to.is_empty() => return Ok(true),
            Residency::Elsewhere(Backing::Original(data)) => {
                team::copy(to, &(**data).as_ref()[range]);
                return Ok(true);
            }
            Residency::Elsewhere(Backing::Spill(spill)) => spill,
            _ => return Ok(false),
        };
        let mut unfinished = spill.fences();
        order.prune(&mut unfinished);
        if unfinished.is_empty() {
            // SAFETY: the fences have passed, and the lock keeps new copies from starting.
            return unsafe { memory.spills.read(spill, range.start, to, order) }.map(|()| true);
        }
        drop(state);
        order.finish_all(&unfinished)?;
    }
}

//! Copies between arrays and ordinary slices.
//!
//! The driver never sees the caller's memory: it goes through page-locked buffers, a chunk at a
//! time. So a slice is free again when the call returns, and an upload waits for the stream only
//! once many chunks are on their way. For a large slice, a team of threads fills or empties
//! each buffer, while the calling thread alone talks to the driver.

use bytemuck::Pod;

use crate::array::{Array, WriteGuard, same_len};
use crate::backend::team;
use crate::backend::{Direction, Transfer};
use crate::error::{Error, Result};
use crate::memory::upload_slice;
use crate::stream::{Access, RawGuard, Stream, read_contents};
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
        read_contents(&self.want(Access::Read), bytemuck::cast_slice_mut(to), stream)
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

impl<T: Pod> WriteGuard<'_, T> {
    /// Replaces the elements with a slice of the same length, in the order of the guard's stream. It
    /// is [`Array::copy_from`] for code that has only the guard, such as a recipe.
    pub fn copy_from(&mut self, from: &[T]) -> Result<()> {
        same_len(from.len(), self.len())?;
        let RawGuard { borrow, stream_state, .. } = &self.0.raw;
        let (memory, bytes) = (&*stream_state.memory, bytemuck::cast_slice(from));
        memory.driver().check()?;
        if !bytes.is_empty() {
            stream_state.refuse_capture()?;
        }
        upload_slice(memory, bytes, borrow.address, stream_state.id(), || ())
    }
}

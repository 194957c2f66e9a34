//! Copies between arrays and ordinary slices.
//!
//! The driver never sees the caller's memory: it goes through page-locked buffers, a chunk at a
//! time. So a slice is free again when the call returns, and an upload waits for the stream only
//! once many chunks are on their way. For a large slice, a team of threads fills or empties
//! each buffer, while the calling thread alone talks to the driver.

use std::ops::Range;
use std::slice;

use bytemuck::Pod;

use super::bands::{lock_for_bands, overwrite_in_bands};
use crate::array::{Array, WriteGuard, same_len};
use crate::backend::{Device, team};
use crate::error::{Error, Result};
use crate::memory::{Access, upload_slice};
use crate::stream::{RawGuard, Stream, read_contents};
use crate::tuning::SMALLEST_PREFAULTED;

impl<T: Pod> Array<T> {
    /// Replaces the elements with a slice of the same length, in stream order. Like every copy, it
    /// [waits](crate::Builder::patience) for other threads' conflicting guards.
    ///
    /// If it fails part-way through more than 8 MiB, or through more than fits on the device, only a
    /// prefix has been replaced.
    pub fn copy_from(&self, from: &[T], stream: &Stream) -> Result<()> {
        same_len(from.len(), self.len)?;
        self.refuse_capture(stream)?;
        let (want, bytes) =
            (self.want_for_copy(Access::Overwrite), bytemuck::cast_slice::<T, u8>(from));
        let mut upload = |part: Range<usize>, raw: &mut RawGuard| {
            let (state, mut begun) = (&raw.stream_state, false);
            let copied =
                upload_slice(&state.memory, &bytes[part], raw.borrow.address, state.id(), || {
                    begun = true
                });
            if begun { raw.commit_after(copied) } else { copied }
        };
        stream
            .with_waiting(slice::from_ref(&want), || overwrite_in_bands(&want, stream, &mut upload))
    }

    /// Copies the elements to a slice of the same length, waiting for earlier writes. An array
    /// that is not resident is read where it is.
    pub fn copy_to(&self, to: &mut [T], stream: &Stream) -> Result<()> {
        same_len(self.len, to.len())?;
        read_contents(&self.want_for_copy(Access::Read), bytemuck::cast_slice_mut(to), stream)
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

    /// Queues work that sets every byte to zero.
    pub fn fill_zero(&self, stream: &Stream) -> Result<()> {
        let want = self.want_for_copy(Access::Overwrite);
        let stream_state = stream.state(&self.handle.memory)?;
        let mut zero = |part: Range<usize>, raw: &mut RawGuard| {
            let (address, raw_stream) = (raw.borrow.address, stream_state.raw());
            // SAFETY: the guard keeps the range valid and ordered.
            let zero =
                |device: &dyn Device| unsafe { device.zero(address, part.len(), raw_stream) };
            stream_state
                .memory
                .driver()
                .call(zero)
                .inspect_err(|error| stream_state.fail_capture(error))
        };
        stream.with_waiting(slice::from_ref(&want), || {
            // Zeros that would not stay on the device need no storage at all.
            if want.range.len() > stream_state.memory.budget()
                && let Some(lock) = lock_for_bands(&want, stream)?
            {
                lock.fill_zero(want.range.clone());
                return Ok(());
            }
            overwrite_in_bands(&want, stream, &mut zero)
        })
    }

    /// A graph would replay a transfer from page-locked memory that has since been reused.
    pub(super) fn refuse_capture(&self, stream: &Stream) -> Result<()> {
        let stream_state = stream.state(&self.handle.memory)?;
        if self.bytes().is_empty() { Ok(()) } else { stream_state.refuse_capture() }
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

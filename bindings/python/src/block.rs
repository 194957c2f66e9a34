//! Memory that another library holds by its address.
//!
//! A block that a foreign stream (see [`process`]) may use is ordered through the runtime's own
//! stream. The foreign stream first waits for the own stream. When the block is freed, the own stream
//! waits for all the work on the device, since the foreign stream may be gone by then.

use gpugc::{Array, Pin, Stream};

use crate::collector;
use crate::cuda::RawStream;
use crate::error::Result;
use crate::process::{self, Process};

/// A pin whose memory is reused only after the work of every stream that may have used it.
pub(crate) struct Block {
    /// `None` only in `drop`.
    pin: Option<Pin>,
    /// Whether a foreign stream may have used it.
    foreign: bool,
}

impl Block {
    /// New memory for use on `raw`. `adopted` is the same stream, or `None` if it is foreign.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    #[inline]
    pub(crate) unsafe fn allocate(
        process: &Process,
        bytes: usize,
        raw: RawStream,
        adopted: Option<&Stream>,
    ) -> Result<Self> {
        // Looking for memory makes driver calls that would spoil the capture, so this comes first.
        // SAFETY: the caller vouches for the stream.
        unsafe { process.refuse_capture(raw) }?;
        let stream = adopted.unwrap_or(&process.stream);
        let pin = collector::insist(|| process.rt.alloc_immovable(bytes, stream))?;
        match adopted {
            Some(_) => Ok(Self { pin: Some(pin), foreign: false }),
            // SAFETY: as above.
            None => unsafe { Self::for_foreign_streams(process, pin, Some(raw)) },
        }
    }

    /// Pins an array for foreign streams. It is ready for work on `first`, or else on any stream.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    pub(crate) unsafe fn lend(
        process: &Process,
        array: &Array<u8>,
        first: Option<RawStream>,
    ) -> Result<Self> {
        let pin = collector::insist(|| array.pin(&process.stream))?;
        // SAFETY: the caller vouches for the stream.
        unsafe { Self::for_foreign_streams(process, pin, first) }
    }

    /// # Safety
    ///
    /// The stream is alive.
    unsafe fn for_foreign_streams(
        process: &Process,
        pin: Pin,
        first: Option<RawStream>,
    ) -> Result<Self> {
        match (first, &process.cuda) {
            // SAFETY: the caller vouches for the stream.
            (Some(first), Some(cuda)) => unsafe { cuda.lead(first) }?,
            _ => process.stream.synchronize()?,
        }
        Ok(Self { pin: Some(pin), foreign: true })
    }

    pub(crate) fn address(&self) -> usize {
        self.pin.as_ref().map_or(0, |pin| pin.address() as usize)
    }

    /// Names one more stream that uses the block. `None` stands for a foreign one.
    pub(crate) fn record(&mut self, process: &Process, adopted: Option<&Stream>) -> Result<()> {
        if let Some(pin) = &mut self.pin {
            pin.record_stream(adopted.unwrap_or(&process.stream))?;
        }
        self.foreign |= adopted.is_none();
        Ok(())
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if self.foreign
            && let Some(process) = process::opened()
            && process.follow_foreign_streams().is_err()
        {
            // The driver failed or a graph is being captured. The program's next call reports that.
            process.free_later(self.pin.take());
        }
    }
}

//! Launches the kernel in `slide.cu`, for copies that overlap.
//!
//! The driver leaves an overlapping copy undefined. Cutting it into pieces no longer than the
//! distance would take millions of calls for a large block that moves a short way, and a failure
//! among them would leave the block half moved.

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::kernel::{Kernel, THREADS};
use crate::backend::Transfer;
use crate::error::Result;

const WORD: usize = 16;
const TILE: usize = THREADS as usize * 8 * WORD;

pub(super) struct Slide {
    kernel: Kernel,
    next_ticket: Mutex<u64>,
}

impl Slide {
    pub(super) fn load() -> Result<Self> {
        let kernel = Kernel::load(include_str!("slide.ptx"), c"slide")?;
        Ok(Self { kernel, next_ticket: Mutex::new(0) })
    }

    /// # Safety
    ///
    /// As for [`Device::copy`](crate::backend::Device::copy), and every launch is on one stream.
    pub(super) unsafe fn launch(&self, copy: Transfer, stream: sys::CUstream) -> Result<()> {
        let tiles = copy.len.div_ceil(TILE) as u32;
        let mut next_ticket = self.next_ticket.lock();
        let (words, distance) = (copy.len / WORD, (copy.from - copy.to) / WORD);
        let values = [copy.from as u64, words as u64, distance as u64, *next_ticket];
        // SAFETY: the kernel takes four 64-bit values, and touches only the caller's two ranges.
        unsafe { self.kernel.launch(tiles, values.each_ref(), stream) }?;
        *next_ticket += u64::from(tiles);
        Ok(())
    }
}

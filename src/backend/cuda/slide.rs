//! Launches the kernel in `slide.cu`, for copies that overlap.
//!
//! The driver leaves an overlapping copy undefined. Cutting it into pieces no longer than the
//! distance would take millions of calls for a large block that moves a short way, and a failure
//! among them would leave the block half moved.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::status::check;
use crate::backend::Transfer;
use crate::error::Result;

const PTX: &str = concat!(include_str!("slide.ptx"), "\0");
const THREADS: u32 = 256;
const WORD: usize = 16;
const TILE: usize = THREADS as usize * 8 * WORD;

pub(super) struct Slide {
    module: sys::CUmodule,
    function: sys::CUfunction,
    next_ticket: Mutex<u64>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Slide {}
// SAFETY: as above.
unsafe impl Sync for Slide {}

impl Slide {
    /// Loads the kernel into the current context. Waiting until it is needed would be too late:
    /// loading takes device memory.
    pub(super) fn load() -> Result<Self> {
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: both strings end in NUL, and the pointers are to live locals.
        unsafe {
            check("cuModuleLoadData", sys::cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            let status = sys::cuModuleGetFunction(&mut function, module, c"slide".as_ptr());
            check("cuModuleGetFunction", status)
                .inspect_err(|_| _ = sys::cuModuleUnload(module))?;
        }
        Ok(Self { module, function, next_ticket: Mutex::new(0) })
    }

    /// # Safety
    ///
    /// As for [`Device::copy`](crate::backend::Device::copy), and every launch is on one stream.
    pub(super) unsafe fn launch(&self, copy: Transfer, stream: sys::CUstream) -> Result<()> {
        let tiles = copy.len.div_ceil(TILE) as u32;
        let mut next_ticket = self.next_ticket.lock();
        let (words, distance) = (copy.len / WORD, (copy.from - copy.to) / WORD);
        let mut values = [copy.from as u64, words as u64, distance as u64, *next_ticket];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the kernel takes four 64-bit values, and touches only the caller's two ranges.
        let status = unsafe {
            sys::cuLaunchKernel(
                self.function,
                tiles,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                arguments,
                extra,
            )
        };
        check("cuLaunchKernel", status)?;
        *next_ticket += u64::from(tiles);
        Ok(())
    }

    /// # Safety
    ///
    /// No launch is running, and none follows.
    pub(super) unsafe fn unload(&self) -> Result<()> {
        // SAFETY: the module is loaded, and the caller has finished with it.
        check("cuModuleUnload", unsafe { sys::cuModuleUnload(self.module) })
    }
}

//! One of the back end's own kernels, loaded from PTX.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys;

use super::status::check;
use crate::error::Result;

/// The threads of each thread block.
pub(super) const THREADS: u32 = 256;

/// It is dropped with its context current, once no launch is running.
pub(super) struct Kernel {
    module: sys::CUmodule,
    function: sys::CUfunction,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Loads the kernel into the current context. Waiting until it is needed would be too late:
    /// loading takes device memory, and may wait for other kernels.
    pub(super) fn load(ptx: &str, name: &CStr) -> Result<Self> {
        let ptx = [ptx, "\0"].concat();
        let mut module = ptr::null_mut();
        // SAFETY: the text ends in NUL, and the pointer is to a live local.
        let status = unsafe { sys::cuModuleLoadData(&mut module, ptx.as_ptr().cast()) };
        check("cuModuleLoadData", status)?;
        let mut kernel = Self { module, function: ptr::null_mut() };
        // SAFETY: the module is loaded, and the pointer is to a live local.
        let status =
            unsafe { sys::cuModuleGetFunction(&mut kernel.function, module, name.as_ptr()) };
        check("cuModuleGetFunction", status).map(|()| kernel)
    }

    /// The driver copies the arguments before this returns.
    ///
    /// # Safety
    ///
    /// The arguments are the kernel's, and the memory that it touches is valid and ordered.
    pub(super) unsafe fn launch<T, const N: usize>(
        &self,
        blocks: u32,
        arguments: [&T; N],
        stream: sys::CUstream,
    ) -> Result<()> {
        let mut list = arguments.map(|value| ptr::from_ref(value).cast_mut().cast::<c_void>());
        let (function, list, extra) = (self.function, list.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller vouches for the kernel, and the driver only reads the arguments.
        let status = unsafe {
            sys::cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, list, extra)
        };
        check("cuLaunchKernel", status)
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and the runtime has waited for its streams.
        if let Err(error) = check("cuModuleUnload", unsafe { sys::cuModuleUnload(self.module) }) {
            crate::log::cleanup_error(&error);
        }
    }
}

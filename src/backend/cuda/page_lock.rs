//! Page-locked host memory.
//!
//! Nearly all the time of `cuMemHostAlloc` goes on faulting small pages in, on one thread. It is
//! several times faster to map huge pages, fault them in on many threads, and then register them.
//! Where the system or the driver refuses any of that, `cuMemHostAlloc` does the job.

use std::{ptr, slice};

use cudarc::driver::sys::{self, CUresult};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::status::{check, granted};
use crate::backend::{Address, os, team};
use crate::error::{Error, Result};

pub(super) struct PageLocked {
    can_register: bool,
    /// The buffers that are mappings of the back end's own, rather than the driver's.
    registered: Mutex<FxHashSet<Address>>,
}

impl PageLocked {
    pub(super) fn new(can_register: bool) -> Self {
        Self { can_register, registered: Mutex::default() }
    }

    pub(super) fn allocate(&self, len: usize) -> Result<Option<Address>> {
        if self.can_register
            && len >= os::HUGE_PAGE
            && let Some(address) = register(len)?
        {
            self.registered.lock().insert(address);
            return Ok(Some(address));
        }
        let mut at = ptr::null_mut();
        // SAFETY: the pointer is to a live local. The memory is not write-combined, as cudarc's is,
        // since the host reads downloads. It is portable, so that any device can copy it.
        let status = unsafe { sys::cuMemHostAlloc(&mut at, len, sys::CU_MEMHOSTALLOC_PORTABLE) };
        let made = granted("cuMemHostAlloc", status, CUresult::CUDA_ERROR_OUT_OF_MEMORY)?;
        Ok(made.then(|| at.expose_provenance()))
    }

    /// # Safety
    ///
    /// The range is a whole result of [`allocate`](Self::allocate), and nothing is using it.
    pub(super) unsafe fn free(&self, address: Address, len: usize) -> Result<()> {
        let start = os::pointer(address).cast();
        if !self.registered.lock().contains(&address) {
            // SAFETY: the driver allocated it, and the caller has finished with it.
            return check("cuMemFreeHost", unsafe { sys::cuMemFreeHost(start) });
        }
        // SAFETY: it was registered, and the caller has finished with it.
        check("cuMemHostUnregister", unsafe { sys::cuMemHostUnregister(start) })?;
        self.registered.lock().remove(&address);
        // SAFETY: it is a whole mapping, which the driver has let go of.
        unsafe { unmap(address, len) };
        Ok(())
    }
}

/// A new mapping that the driver has page-locked. Any error short of a fault is a refusal.
fn register(len: usize) -> Result<Option<Address>> {
    let Some(address) = os::allocate_for_device(len) else { return Ok(None) };
    let start = os::pointer(address);
    // SAFETY: the mapping is new, zeroed, `len` bytes long, and this function's alone.
    let status = unsafe {
        team::fault_in(slice::from_raw_parts_mut(start, len));
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP | sys::CU_MEMHOSTREGISTER_PORTABLE;
        sys::cuMemHostRegister_v2(start.cast(), len, flags)
    };
    let Err(error) = check("cuMemHostRegister", status) else { return Ok(Some(address)) };
    // SAFETY: it is a whole mapping, which the driver did not take.
    unsafe { unmap(address, len) };
    if matches!(error, Error::Fault(_)) { Err(error) } else { Ok(None) }
}

/// # Safety
///
/// As for [`os::release`].
unsafe fn unmap(address: Address, len: usize) {
    // SAFETY: the caller's promise is the same.
    if let Err(error) = unsafe { os::release(address, len) } {
        crate::log::cleanup_error(&error);
    }
}

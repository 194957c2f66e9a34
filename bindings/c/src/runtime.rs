//! Runtimes, and giving their memory back.

use gpugc::Runtime;

use crate::loaded::stay_loaded;
use crate::pointer::Out;
use crate::settings::{self, gpugc_settings};
use crate::status::{call, gpugc_status};
use crate::table::{self, Kind, Object};

/// The manager of one device's memory.
pub type gpugc_runtime = u64;

impl Object for Runtime {
    const KIND: Kind = Kind::Runtime;
}

/// Opens a device. `settings` may be null, for the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_runtime_create(
    settings: *const gpugc_settings,
    runtime: *mut gpugc_runtime,
) -> gpugc_status {
    call(|| {
        stay_loaded();
        // SAFETY: the header's contract.
        let (out, builder) =
            unsafe { (Out::new(runtime, "runtime")?, settings::builder(settings)?) };
        out.set(table::insert(builder.build()?)?);
        Ok(())
    })
}

/// Ends the handle. The runtime's streams, arrays, leases and blocks go on working; the call that
/// ends the last of them waits for the device and releases it. Its hooks stay attached, and may be
/// called, until they are detached.
#[unsafe(no_mangle)]
pub extern "C" fn gpugc_runtime_destroy(runtime: gpugc_runtime) -> gpugc_status {
    call(|| table::remove::<Runtime>(runtime).map(drop))
}

/// Gives dead blocks back to the driver, waiting for the work on them. `returned_bytes` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_purge_nursery(
    runtime: gpugc_runtime,
    returned_bytes: *mut usize,
) -> gpugc_status {
    // SAFETY: the header's contract.
    unsafe { give_back(runtime, returned_bytes, Runtime::purge_nursery) }
}

/// Gives back all that can be without evicting: calls the hooks, compacts, purges the nursery and
/// frees unused page-locked host memory. `returned_bytes` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_perform_gc(
    runtime: gpugc_runtime,
    returned_bytes: *mut usize,
) -> gpugc_status {
    // SAFETY: the header's contract.
    unsafe {
        give_back(runtime, returned_bytes, |runtime| Ok(runtime.perform_gc()?.returned_bytes))
    }
}

/// Changes the budget. Lowering it collects, compacts and evicts as needed; if what must stay does
/// not fit, it gives `GPUGC_ERROR_INVALID_ARGUMENT` and keeps the old budget.
#[unsafe(no_mangle)]
pub extern "C" fn gpugc_set_budget(runtime: gpugc_runtime, bytes: usize) -> gpugc_status {
    call(|| Ok(table::get::<Runtime>(runtime)?.set_budget(bytes)?))
}

/// # Safety
///
/// `returned_bytes` is null or can be written.
unsafe fn give_back(
    runtime: gpugc_runtime,
    returned_bytes: *mut usize,
    how: fn(&Runtime) -> gpugc::Result<usize>,
) -> gpugc_status {
    call(|| {
        // SAFETY: the caller vouches for it.
        let out = unsafe { Out::new(returned_bytes, "returned_bytes") }.ok();
        let bytes = how(&*table::get(runtime)?)?;
        if let Some(out) = out {
            out.set(bytes);
        }
        Ok(())
    })
}

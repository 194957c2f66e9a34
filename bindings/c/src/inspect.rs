//! What a runtime says about itself.

use std::ffi::c_char;

use gpugc::Runtime;

use crate::pointer::{Growing, Out, Versioned, c_string};
use crate::runtime::gpugc_runtime;
use crate::settings::{BACKENDS, GPUGC_BACKEND_AUTO, gpugc_backend};
use crate::status::{Failure, GPUGC_ERROR_INTERNAL, Result, call, gpugc_status};
use crate::table;

/// The device that a runtime opened. Texts are UTF-8, and cut to fit.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct gpugc_info {
    /// `sizeof(gpugc_info)`. The call lowers it to the bytes that it filled.
    pub size: usize,
    /// The back end in use.
    pub backend: gpugc_backend,
    /// The ordinal for `cudaSetDevice`, or zero on another back end.
    pub device: u32,
    /// The device's name.
    pub device_name: [c_char; 256],
    /// Why `GPUGC_BACKEND_AUTO` chose the host, or empty.
    pub fallback_reason: [c_char; 512],
}

// SAFETY: it starts with its size, and has only integers, with no padding.
unsafe impl Growing for gpugc_info {}

/// A runtime's counters. Bytes are those of blocks, which are multiples of 256.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct gpugc_stats {
    /// `sizeof(gpugc_stats)`. The call lowers it to the bytes that it filled.
    pub size: usize,
    /// The device memory of live arrays and blocks.
    pub live_bytes: usize,
    /// Dead memory that is kept for reuse.
    pub nursery_bytes: usize,
    /// The rest of what is reserved.
    pub free_bytes: usize,
    /// The device memory that the runtime holds: the sum of those three.
    pub reserved_bytes: usize,
    /// The most that it has held.
    pub peak_reserved_bytes: usize,
    /// The most that it may hold.
    pub budget_bytes: usize,
    /// The size of its pages.
    pub page_bytes: usize,
    /// The host's copies of evicted arrays, now.
    pub spilled_bytes: usize,
    /// The page-locked host memory that it holds, for spills and transfers.
    pub pinned_host_bytes: usize,
    /// Moved by compaction, in total.
    pub moved_bytes: usize,
    /// Taken off the device by eviction, in total.
    pub evicted_bytes: usize,
    /// Uploaded to make arrays resident, in total.
    pub loaded_bytes: usize,
    /// The times that an array or a block was given device memory.
    pub allocations: u64,
    /// Those of them that a nursery served.
    pub nursery_hits: u64,
    /// Driver calls for device memory or page-locked host memory.
    pub driver_allocations: u64,
    /// The times that the host has waited for the device.
    pub host_waits: u64,
    /// Young collections that the runtime has started.
    pub young_collections: u64,
    /// Full collections that the runtime has started.
    pub full_collections: u64,
    /// Driver errors in releasing and destroying, which those calls do not return.
    pub cleanup_errors: u64,
    /// The ordinary host memory that it holds for spills and transfers, where it could not
    /// page-lock more.
    pub pageable_host_bytes: usize,
    /// The part of `loaded_bytes` that was loaded before a lease asked for it.
    pub prefetched_bytes: usize,
    /// Copied to the host for eviction, or ahead of it, in total.
    pub written_back_bytes: usize,
    /// While arrays keep being evicted and coming back, a budget that would stop that. Otherwise
    /// zero.
    pub working_set_bytes: usize,
}

// SAFETY: as for `gpugc_info`.
unsafe impl Growing for gpugc_stats {}

/// The form of a report: `GPUGC_TEXT` or `GPUGC_JSON`.
pub type gpugc_format = u32;

/// Lines for a person to read.
pub const GPUGC_TEXT: gpugc_format = 1;
/// One JSON object.
pub const GPUGC_JSON: gpugc_format = 2;

/// Says which device the runtime opened. Set `info->size` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_get_info(
    runtime: gpugc_runtime,
    info: *mut gpugc_info,
) -> gpugc_status {
    // SAFETY: the header's contract.
    unsafe { fill(runtime, info, "info", info_of) }
}

/// Sums the counters. Set `stats->size` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_get_stats(
    runtime: gpugc_runtime,
    stats: *mut gpugc_stats,
) -> gpugc_status {
    // SAFETY: the header's contract.
    unsafe { fill(runtime, stats, "stats", stats_of) }
}

/// Says where the memory is, without collecting or moving anything. It visits every array. `text`
/// is UTF-8, and lasts until it is given to `gpugc_text_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_report(
    runtime: gpugc_runtime,
    format: gpugc_format,
    text: *mut *mut c_char,
) -> gpugc_status {
    call(|| {
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(text, "text") }?;
        let runtime = table::get::<Runtime>(runtime)?;
        let report = match format {
            GPUGC_TEXT => runtime.report().to_string(),
            GPUGC_JSON => serde_json::to_string(&runtime.report())
                .map_err(|error| Failure::new(GPUGC_ERROR_INTERNAL, error))?,
            other => {
                let message = format_args!("the format {other} is not GPUGC_TEXT or GPUGC_JSON");
                return Err(Failure::invalid(message));
            }
        };
        out.set(malloced(&report)?);
        Ok(())
    })
}

/// Frees a text from `gpugc_report`. It may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_text_free(text: *mut c_char) {
    // SAFETY: the header's contract, by which it is null or from `malloced`.
    unsafe { libc::free(text.cast()) }
}

fn malloced(text: &str) -> Result<*mut c_char> {
    // SAFETY: it reads no more than the length that it is given.
    let copy = unsafe { libc::strndup(text.as_ptr().cast(), text.len()) };
    if copy.is_null() { Err(Failure::no_host_memory(text.len())) } else { Ok(copy) }
}

/// # Safety
///
/// `to` is null, or can be written for as many bytes as its first field says.
unsafe fn fill<T: Growing>(
    runtime: gpugc_runtime,
    to: *mut T,
    name: &str,
    of: fn(&Runtime) -> T,
) -> gpugc_status {
    // SAFETY: the caller vouches for it.
    call(|| unsafe {
        let to = Versioned::new(to, name)?;
        to.clear();
        to.write(&of(&*table::get(runtime)?));
        Ok(())
    })
}

fn info_of(runtime: &Runtime) -> gpugc_info {
    let backend = BACKENDS.iter().find(|&&(_, backend)| backend == runtime.backend());
    gpugc_info {
        size: size_of::<gpugc_info>(),
        backend: backend.map_or(GPUGC_BACKEND_AUTO, |&(code, _)| code),
        device: runtime.cuda().map_or(0, |context| context.ordinal() as u32),
        device_name: c_string(runtime.device_name()),
        fallback_reason: c_string(runtime.fallback_reason().unwrap_or_default()),
    }
}

fn stats_of(runtime: &Runtime) -> gpugc_stats {
    let stats = runtime.stats();
    macro_rules! copy {
        ($($field:ident)+) => {
            gpugc_stats { size: size_of::<gpugc_stats>(), $($field: stats.$field),+ }
        };
    }
    copy! {
        live_bytes nursery_bytes free_bytes reserved_bytes peak_reserved_bytes budget_bytes
        page_bytes spilled_bytes pinned_host_bytes moved_bytes evicted_bytes loaded_bytes
        allocations nursery_hits driver_allocations host_waits young_collections full_collections
        cleanup_errors pageable_host_bytes prefetched_bytes written_back_bytes working_set_bytes
    }
}

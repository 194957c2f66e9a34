//! A runtime's settings.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use gpugc::{Backend, Builder, Eviction, Runtime};

use crate::pointer::{Growing, Versioned};
use crate::status::{Failure, GPUGC_ERROR_UNSUPPORTED, Result};

/// Where arrays live: one of `GPUGC_BACKEND_*`.
pub type gpugc_backend = u32;

/// CUDA if there is a driver and a device, else the host.
pub const GPUGC_BACKEND_AUTO: gpugc_backend = 0;
/// An NVIDIA GPU, through its primary context, which the CUDA runtime uses too.
pub const GPUGC_BACKEND_CUDA: gpugc_backend = 1;
/// Host memory. Work runs at once, and addresses are ordinary pointers.
pub const GPUGC_BACKEND_HOST: gpugc_backend = 2;
/// A simulated GPU. Work runs late: synchronize the stream before the host touches an address.
pub const GPUGC_BACKEND_SIM: gpugc_backend = 3;

pub(crate) const BACKENDS: [(gpugc_backend, Backend); 4] = [
    (GPUGC_BACKEND_AUTO, Backend::Auto),
    (GPUGC_BACKEND_CUDA, Backend::Cuda),
    (GPUGC_BACKEND_HOST, Backend::Host),
    (GPUGC_BACKEND_SIM, Backend::Sim),
];

/// Idle arrays never go to the host.
pub const GPUGC_FLAG_NO_EVICTION: u64 = 1;
/// Plain slabs, even if the device has virtual memory.
pub const GPUGC_FLAG_NO_VIRTUAL_MEMORY: u64 = 2;
/// `GPUGC_BUDGET` and the other environment variables do not override the settings.
pub const GPUGC_FLAG_NO_ENVIRONMENT: u64 = 4;
/// Every allocation calls the hooks, to expose an embedder's mistakes. Very slow.
pub const GPUGC_FLAG_STRESS: u64 = 8;

/// Evicts the least recently used arrays, rather than those predicted to be needed last.
pub const GPUGC_FLAG_EVICT_LRU: u64 = 16;
/// `log_file` also gets the arrays of each lease, and the time that its work takes.
pub const GPUGC_FLAG_LOG_USES: u64 = 32;

const ALL_FLAGS: u64 = GPUGC_FLAG_NO_EVICTION
    | GPUGC_FLAG_NO_VIRTUAL_MEMORY
    | GPUGC_FLAG_NO_ENVIRONMENT
    | GPUGC_FLAG_STRESS
    | GPUGC_FLAG_EVICT_LRU
    | GPUGC_FLAG_LOG_USES;

/// A runtime's settings. Zero is each field's default, so give 1 where you mean none.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct gpugc_settings {
    /// `sizeof(gpugc_settings)`.
    pub size: usize,
    /// Where arrays live.
    pub backend: gpugc_backend,
    /// The device's ordinal.
    pub device: u32,
    /// Any of `GPUGC_FLAG_*`, or-ed together.
    pub flags: u64,
    /// The device bytes that it may hold. By default the whole device, or half the host's memory.
    pub budget: usize,
    /// The page-locked host bytes that evicted arrays may take. By default half the host's memory on
    /// CUDA, else a quarter.
    pub spill_limit: usize,
    /// The device bytes to leave free for others. By default 128 MiB on CUDA, else none.
    pub headroom: usize,
    /// The dead bytes kept for each stream. By default only the budget limits them.
    pub nursery_limit: usize,
    /// A power of two up to 1 GiB. By default about 1/512 of the budget, up to 32 MiB.
    pub page_size: usize,
    /// How long an allocation waits for other threads' leases and hooks. By default 2000.
    pub patience_ms: u64,
    /// A thread purges the nursery after each such period with no allocation. By default never.
    pub idle_trim_ms: u64,
    /// A file to write every allocation and free to, for `gpugc replay`. By default none.
    pub log_file: *const c_char,
}

// SAFETY: it starts with its size, and has only integers and a pointer, with no padding.
unsafe impl Growing for gpugc_settings {}

/// # Safety
///
/// `settings` is null or as the header describes it.
pub(crate) unsafe fn builder(settings: *const gpugc_settings) -> Result<Builder> {
    if settings.is_null() {
        return Ok(Runtime::builder());
    }
    // SAFETY: the caller vouches for it.
    let settings = unsafe { Versioned::new(settings, "settings") }?.read()?;
    let gpugc_settings { backend, device, flags, log_file, .. } = settings;
    let Some(&(_, backend)) = BACKENDS.iter().find(|&&(code, _)| code == backend) else {
        return Err(Failure::invalid(format_args!("{backend} is not a GPUGC_BACKEND_*")));
    };
    if flags & !ALL_FLAGS != 0 {
        let message = format_args!("this version of gpugc has no flag {:#x}", flags & !ALL_FLAGS);
        return Err(Failure::new(GPUGC_ERROR_UNSUPPORTED, message));
    }
    let mut builder = Runtime::builder()
        .backend(backend)
        .device(device as usize)
        .evict(flags & GPUGC_FLAG_NO_EVICTION == 0)
        .virtual_memory(flags & GPUGC_FLAG_NO_VIRTUAL_MEMORY == 0)
        .environment(flags & GPUGC_FLAG_NO_ENVIRONMENT == 0)
        .stress(flags & GPUGC_FLAG_STRESS != 0)
        .log_uses(flags & GPUGC_FLAG_LOG_USES != 0);
    if flags & GPUGC_FLAG_EVICT_LRU != 0 {
        builder = builder.eviction(Eviction::Lru);
    }
    type Setter<T> = fn(Builder, T) -> Builder;
    let sizes: [(usize, Setter<usize>); 5] = [
        (settings.budget, Builder::budget),
        (settings.spill_limit, Builder::spill_limit),
        (settings.headroom, Builder::headroom),
        (settings.nursery_limit, Builder::nursery_limit),
        (settings.page_size, Builder::page_size),
    ];
    for (bytes, set) in sizes.into_iter().filter(|&(bytes, _)| bytes != 0) {
        builder = set(builder, bytes);
    }
    let times: [(u64, Setter<Duration>); 2] =
        [(settings.patience_ms, Builder::patience), (settings.idle_trim_ms, Builder::idle_trim)];
    for (milliseconds, set) in times.into_iter().filter(|&(milliseconds, _)| milliseconds != 0) {
        builder = set(builder, Duration::from_millis(milliseconds));
    }
    if !log_file.is_null() {
        // SAFETY: the caller vouches for it.
        builder =
            builder.log_file(OsStr::from_bytes(unsafe { CStr::from_ptr(log_file) }.to_bytes()));
    }
    Ok(builder)
}

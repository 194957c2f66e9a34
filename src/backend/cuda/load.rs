//! Finds the driver without panicking. cudarc panics when the library or a symbol is missing, so
//! both are looked for here first.

use std::sync::OnceLock;

use cudarc::driver::sys;
use libloading::Library;

use super::status::check;
use crate::error::{Error, Result};

const LIBRARY_NAMES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];
/// Every driver call that the back end makes is in this version.
const OLDEST_DRIVER: i32 = 12_000;

/// The number of devices, after loading and initialising the driver.
pub(crate) fn device_count() -> Result<usize> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    if let Err(cause) = LIBRARY.get_or_init(open_library) {
        return Err(Error::Unavailable(cause.as_str().into()));
    }
    let mut count = 0;
    // SAFETY: the library is loaded, and the pointer is to a live local.
    let counted = unsafe {
        check("cuInit", sys::cuInit(0))
            .and_then(|()| check("cuDeviceGetCount", sys::cuDeviceGetCount(&mut count)))
    };
    counted.map_err(|error| Error::Unavailable(error.to_string().into()))?;
    Ok(count as usize)
}

fn open_library() -> Result<Library, String> {
    // SAFETY: the CUDA driver's initialisers have no preconditions.
    let library = LIBRARY_NAMES.into_iter().find_map(|name| unsafe { Library::new(name) }.ok());
    let library = library.ok_or("no NVIDIA driver was found (libcuda.so.1 could not be loaded)")?;
    let mut version = 0;
    // SAFETY: this is the documented signature, and the call needs no initialisation.
    let status = unsafe {
        let symbol = library.get::<unsafe extern "C" fn(*mut i32) -> u32>("cuDriverGetVersion");
        symbol.map_err(|error| format!("libcuda is not a CUDA driver: {error}"))?(&mut version)
    };
    if status != 0 {
        return Err(format!("libcuda is a stub or broken (cuDriverGetVersion gave {status})"));
    }
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(format!("the driver is for CUDA {major}.{minor}, and 12.0 or later is needed"));
    }
    Ok(library)
}

//! Finds the driver without panicking. cudarc panics when the library or a symbol is missing, so
//! both are looked for here first.
//!
//! cudarc opens the library by itself, and tries `libcuda.so` first. That is also the name of the
//! toolkit's stub, which is for linking and fails every call. If the real driver is behind a stub,
//! an empty library is loaded that is named `libcuda.so` and depends on the real one. The loader
//! prefers a loaded library to any file, and looks for symbols in dependencies too, so cudarc's
//! calls reach the driver.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use super::status::check;
use crate::error::{Error, Result};

const LINKER_NAME: &str = "libcuda.so";
const SONAME: &str = "libcuda.so.1";
/// Where drivers are installed, in case a stub has taken both names.
const DRIVER_DIRECTORIES: [&str; 6] = [
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/lib/wsl/lib",
    "/usr/local/nvidia/lib64",
];
/// Every driver call that the back end makes is in this version.
const OLDEST_DRIVER: i32 = 12_000;

static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();

type EventElapsedTime = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;

/// cudarc, when built for CUDA 13, has only a later version of this call, which older drivers lack.
pub(super) fn event_elapsed_time() -> Option<EventElapsedTime> {
    // SAFETY: this is the documented signature, and the library is never closed.
    unsafe { LIBRARY.get()?.as_ref().ok()?.get("cuEventElapsedTime").ok().map(|symbol| *symbol) }
}

/// The number of devices, after loading and initialising the driver.
pub(crate) fn device_count() -> Result<usize> {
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
    // A library that is refused is closed at once: a stub's soname is the driver's, so it would
    // answer to that name for as long as it stayed loaded.
    let refused = match open(LINKER_NAME.as_ref()) {
        Some(Ok(driver)) => return Ok(driver),
        other => other.and_then(Result::err),
    };
    let (path, _driver) = match (open(SONAME.as_ref()), refused) {
        (None, None) => {
            return Err(format!("no NVIDIA driver was found ({SONAME} could not be loaded)"));
        }
        (None, Some(cause)) => return Err(cause),
        (Some(Ok(driver)), None) => return Ok(driver),
        (Some(Ok(driver)), Some(_)) => (SONAME.into(), driver),
        (Some(Err(cause)), _) => search_directories().ok_or(cause)?,
    };
    let hidden =
        |cause| format!("another libcuda hides the driver ({cause}); take it off the library path");
    let _alias = alias::load(LINKER_NAME, &path).map_err(|error| hidden(error.to_string()))?;
    // This is what cudarc will get. It is still the stub if other code has that open.
    let opened = open(LINKER_NAME.as_ref());
    opened.unwrap_or_else(|| Err(format!("{LINKER_NAME} could not be loaded"))).map_err(hidden)
}

/// The first working driver on the library path or in a usual place.
fn search_directories() -> Option<(PathBuf, Library)> {
    let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let directories = env::split_paths(&library_path).chain(DRIVER_DIRECTORIES.map(PathBuf::from));
    let mut paths = directories.map(|directory| directory.join(SONAME));
    paths.find_map(|path| open(&path)?.ok().map(|driver| (path, driver)))
}

/// The library if it is a usable driver, why it is not, or `None` if it cannot be loaded.
fn open(path: &Path) -> Option<Result<Library, String>> {
    // SAFETY: the CUDA driver's initialisers have no preconditions.
    let library = unsafe { Library::new(path) }.ok()?;
    Some(check_driver(&library).map(|()| library))
}

fn check_driver(library: &Library) -> Result<(), String> {
    let missing = |error| format!("libcuda is not a CUDA driver: {error}");
    let mut version = 0;
    // SAFETY: this is the documented signature, and the call needs no initialisation.
    let status = unsafe {
        let symbol = library.get::<unsafe extern "C" fn(*mut i32) -> u32>("cuDriverGetVersion");
        symbol.map_err(missing)?(&mut version)
    };
    if status != 0 {
        return Err(format!("libcuda is a stub or broken (cuDriverGetVersion gave {status})"));
    }
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(format!("the driver is for CUDA {major}.{minor}, and 12.0 or later is needed"));
    }
    // SAFETY: this is the documented signature, and the call may be repeated.
    let status =
        unsafe { library.get::<unsafe extern "C" fn(u32) -> u32>("cuInit").map_err(missing)?(0) };
    if status == CUresult::CUDA_ERROR_STUB_LIBRARY as u32 {
        return Err(format!("libcuda is a stub (cuInit gave {status})"));
    }
    Ok(())
}

/// Gives a loaded library a second name.
#[cfg(target_os = "linux")]
mod alias {
    use std::fs::File;
    use std::io::{self, Read, Write};
    use std::os::fd::{FromRawFd, IntoRawFd};
    use std::os::unix::ffi::OsStrExt;
    use std::path::Path;

    use bytemuck::{bytes_of, cast_slice};
    use libloading::Library;

    use crate::backend::os;

    const FILE_HEADER_BYTES: usize = 64;
    const PROGRAM_HEADER_BYTES: usize = 56;
    const SYMBOL_BYTES: usize = 24;

    const DT_NULL: usize = 0;
    const DT_NEEDED: usize = 1;
    const DT_STRTAB: usize = 5;
    const DT_SYMTAB: usize = 6;
    const DT_STRSZ: usize = 10;
    const DT_SYMENT: usize = 11;
    const DT_SONAME: usize = 14;

    /// Loads, from memory, a library whose soname is `name` and which depends on `target`.
    pub(super) fn load(name: &str, target: &Path) -> io::Result<Library> {
        let mut own_header = [0; FILE_HEADER_BYTES];
        File::open("/proc/self/exe")?.read_exact(&mut own_header)?;
        // SAFETY: the name ends in NUL.
        let descriptor = unsafe { libc::memfd_create(c"gpugc-alias".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is open, and nothing else owns it.
        let mut file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all(&elf(&own_header, name.as_bytes(), target.as_os_str().as_bytes()))?;
        // The loader remembers the path, so the descriptor stays open and its number is not reused.
        let path = format!("/proc/self/fd/{}", file.into_raw_fd());
        // SAFETY: the library has no code, and its dependency is already initialised.
        unsafe { Library::new(path) }.map_err(io::Error::other)
    }

    /// A 64-bit shared object with no code or symbols, for the same machine as `own_header`.
    fn elf(own_header: &[u8; FILE_HEADER_BYTES], soname: &[u8], needed: &[u8]) -> Vec<u8> {
        let strings = [b"\0", soname, b"\0", needed, b"\0"].concat();
        let symbols_at = FILE_HEADER_BYTES + 3 * PROGRAM_HEADER_BYTES;
        let strings_at = symbols_at + SYMBOL_BYTES;
        let dynamic_at = (strings_at + strings.len()).next_multiple_of(8);
        let dynamic = [
            [DT_SONAME, 1],
            [DT_NEEDED, soname.len() + 2],
            [DT_SYMTAB, symbols_at],
            [DT_SYMENT, SYMBOL_BYTES],
            [DT_STRTAB, strings_at],
            [DT_STRSZ, strings.len()],
            [DT_NULL, 0],
        ];
        let segments = [
            (libc::PT_LOAD, 0, dynamic_at + size_of_val(&dynamic), os::page_size()),
            (libc::PT_DYNAMIC, dynamic_at, size_of_val(&dynamic), 8),
            // Without this, the loader would make every stack executable.
            (libc::PT_GNU_STACK, 0, 0, 0),
        ];

        let mut file = own_header[..libc::EI_NIDENT].to_vec();
        file.extend(bytes_of(&libc::ET_DYN));
        file.extend(&own_header[18..24]); // e_machine, e_version
        file.extend_from_slice(cast_slice(&[0, FILE_HEADER_BYTES, 0])); // e_entry, e_phoff, e_shoff
        file.extend(&own_header[48..56]); // e_flags, e_ehsize, e_phentsize
        file.extend_from_slice(cast_slice(&[segments.len() as u16, 0, 0, 0])); // e_phnum, and no sections
        for (kind, at, len, alignment) in segments {
            file.extend_from_slice(cast_slice(&[kind, libc::PF_R | libc::PF_W]));
            file.extend_from_slice(cast_slice(&[at, at, at, len, len, alignment]));
        }
        // The symbol table has only its first entry, which is all zeroes.
        file.resize(strings_at, 0);
        file.extend(strings);
        file.resize(dynamic_at, 0);
        file.extend_from_slice(cast_slice(&dynamic));
        file
    }
}

#[cfg(not(target_os = "linux"))]
mod alias {
    pub(super) fn load(_: &str, _: &std::path::Path) -> std::io::Result<libloading::Library> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

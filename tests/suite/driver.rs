//! Finding the CUDA driver and reading its statuses, with mock libraries in a child process.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::process::Command;
use std::{env, fs};

use gpugc::cudarc::driver::{CudaContext, sys};
use gpugc::{Backend, Builder, Error, Runtime};
use tempfile::TempDir;

use crate::process::{again, role, succeed};

pub(crate) const DRIVER: &[&str] = &[];
const STUB: &[&str] = &["-DSTUB"];

/// A folder that has the mock library under each of `names`.
pub(crate) fn mock(flags: &[&str], names: &[&str]) -> TempDir {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (source, library) = (folder.path().join("mock.c"), folder.path().join("mock"));
    fs::write(&source, include_str!("../support/mock_driver.c")).unwrap();
    let mut cc = Command::new("cc");
    // The toolkit's stub has the driver's soname too.
    cc.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]).args(flags);
    assert!(cc.arg(source).arg("-o").arg(&library).status().unwrap().success());
    names.iter().for_each(|name| fs::hard_link(&library, folder.path().join(name)).unwrap());
    folder
}

/// Runs this test again, with the folders as its library path.
pub(crate) fn child(role: &str, folders: &[&TempDir]) -> Command {
    let mut command = again(role);
    let path = env::join_paths(folders.iter().map(|folder| folder.path())).unwrap();
    command.env("LD_LIBRARY_PATH", path);
    command
}

fn auto() -> Builder {
    Runtime::builder().environment(false)
}

#[test]
fn auto_falls_back_only_if_there_is_no_device_at_all() {
    match role().as_deref() {
        None => {
            let driver = mock(DRIVER, &["libcuda.so", "libcuda.so.1"]);
            for devices in ["0", "1", "2"] {
                succeed(child(devices, &[&driver]).env("MOCK_DEVICES", devices));
            }
        }
        Some("0") => {
            for ordinal in [0, 1] {
                let rt = auto().device(ordinal).build().unwrap();
                assert_eq!(rt.backend(), Backend::Host);
                assert!(rt.fallback_reason().unwrap().contains("MOCK_ERROR, 100"));
            }
        }
        Some(devices) => {
            let count: usize = devices.parse().unwrap();
            let last = auto().device(count - 1).build().unwrap();
            assert_eq!(last.device_name(), format!("mock {}", count - 1));
            for ordinal in [count, usize::MAX] {
                let error = auto().device(ordinal).build().unwrap_err();
                assert!(matches!(error, Error::Unavailable(_)), "{error}");
                assert!(error.to_string().contains(&format!("no device {ordinal} among")));
            }
        }
    }
}

#[test]
fn a_stub_does_not_hide_the_driver() {
    if let Some(role) = role() {
        assert_eq!(auto().build().unwrap().device_name(), "mock 0");
        assert_eq!(CudaContext::new(0).unwrap().name().unwrap(), "mock 0");
        let aliased = fs::read_to_string("/proc/self/maps").unwrap().contains("gpugc-alias");
        return assert_eq!(aliased, role == "hidden");
    }
    let names: [&[&str]; 2] = [&["libcuda.so"], &["libcuda.so", "libcuda.so.1"]];
    let stubs = names.map(|names| mock(STUB, names));
    let (bare, linked) = (mock(DRIVER, &["libcuda.so.1"]), mock(DRIVER, names[1]));
    for stub in &stubs {
        succeed(&mut child("hidden", &[stub, &bare]));
        succeed(&mut child("hidden", &[stub, &linked]));
        succeed(&mut child("hidden", &[&bare, stub]));
        succeed(&mut child("first", &[&linked, stub]));
    }
    // PyTorch has the driver open before the runtime looks for it.
    let loaded = bare.path().join("libcuda.so.1");
    succeed(child("hidden", &[&stubs[0], &bare]).env("LD_PRELOAD", loaded));
}

#[test]
fn a_stub_that_cudarc_already_has_open_is_reported() {
    if role().is_none() {
        let (stub, driver) = (mock(STUB, &["libcuda.so"]), mock(DRIVER, &["libcuda.so.1"]));
        return succeed(&mut child("open", &[&stub, &driver]));
    }
    // SAFETY: the call has no preconditions.
    assert_eq!(unsafe { sys::cuInit(0) }, sys::CUresult::CUDA_ERROR_STUB_LIBRARY);
    let rt = auto().build().unwrap();
    assert!(rt.fallback_reason().unwrap().contains("hides the driver"), "{rt:?}");
}

#[test]
fn a_status_becomes_the_right_error_whether_or_not_cudarc_names_it() {
    let Some(status) = role() else {
        let driver = mock(DRIVER, &["libcuda.so", "libcuda.so.1"]);
        for status in ["226", "700", "721", "810", "911", "906", "801", "653", "654"] {
            succeed(child(status, &[&driver]).env("MOCK_STATUS", status));
        }
        return;
    };
    let error = auto().build().unwrap_err();
    let has_number = error.to_string().contains(&status);
    let right = match &*status {
        "906" => matches!(error, Error::Capture(_)),
        // No version of CUDA has the last two.
        "801" | "653" | "654" => matches!(error, Error::Driver { .. }) && has_number,
        _ => matches!(error, Error::Fault(_)) && has_number,
    };
    assert!(right, "{error:?}");
}

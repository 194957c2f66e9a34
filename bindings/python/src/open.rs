//! Opens the runtime at its first use, and takes settings until then.

use std::path::PathBuf;

use gpugc::{Backend, Builder, Eviction};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::process::{self, Process};
use crate::settings::{Settings, Size, check_is_cuda};
use crate::{collector, cuda};

/// Locked while the runtime opens, so that a setting either takes effect or is refused.
static SETTINGS: Mutex<Settings> = Mutex::new(Settings::DEFAULT);

/// The runtime, opened if need be on the device that this thread is using.
pub(crate) fn runtime() -> Result<&'static Process> {
    get_or_open(cuda::current_device)
}

/// The runtime, for a library that wants memory on `device`.
#[inline]
pub(crate) fn on_device(device: i32) -> Result<&'static Process> {
    let ordinal = usize::try_from(device).ok();
    let process = get_or_open(|| ordinal)?;
    if ordinal != Some(process.device) {
        return Err(Error::SecondDevice { managed: process.device, asked: device });
    }
    Ok(process)
}

#[inline]
fn get_or_open(device: impl FnOnce() -> Option<usize>) -> Result<&'static Process> {
    process::opened().map_or_else(|| open(device()), Ok)
}

#[cold]
fn open(device: Option<usize>) -> Result<&'static Process> {
    process::refuse_fork()?;
    let settings = SETTINGS.lock();
    if let Some(process) = process::opened() {
        return Ok(process);
    }
    let device = settings.device.or(device).unwrap_or(0);
    Process::install(settings.open(device)?, device, collector::on_pressure)
}

/// Called once, before any thread can lock the settings.
pub(crate) fn watch_for_forks() {
    extern "C" fn in_child() {
        process::note_fork(SETTINGS.is_locked());
    }
    // SAFETY: the handler only uses atomics, which is async-signal-safe.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub(crate) fn configure(
    py: Python<'_>,
    budget: Option<Size>,
    backend: Option<&str>,
    device: Option<i64>,
    evict: Option<bool>,
    headroom: Option<Size>,
    spill_limit: Option<Size>,
    page_size: Option<Size>,
    log_file: Option<PathBuf>,
    eviction: Option<&str>,
) -> PyResult<()> {
    fn set<T>(builder: Builder, value: Option<T>, setter: fn(Builder, T) -> Builder) -> Builder {
        value.into_iter().fold(builder, setter)
    }
    let backend = backend.map(str::parse::<Backend>).transpose().map_err(Error::from)?;
    let eviction = eviction.map(str::parse::<Eviction>).transpose().map_err(Error::from)?;
    let device = device.map(usize::try_from).transpose();
    let device = device.map_err(|_| PyValueError::new_err("a device's number is not negative"))?;
    let bytes = |size: Option<Size>| size.map(|size| size.0);
    Ok(py.detach(|| {
        process::refuse_fork()?;
        let mut settings = SETTINGS.lock();
        if process::opened().is_some() {
            return Err(Error::AlreadyOpen);
        }
        let builder = set(settings.builder(), bytes(budget), Builder::budget);
        let builder = set(builder, evict, Builder::evict);
        let builder = set(builder, eviction, Builder::eviction);
        let builder = set(builder, bytes(headroom), Builder::headroom);
        let builder = set(builder, bytes(spill_limit), Builder::spill_limit);
        let builder = set(builder, bytes(page_size), Builder::page_size);
        settings.builder = Some(set(builder, log_file, Builder::log_file));
        settings.backend = backend.unwrap_or(settings.backend);
        settings.device = device.or(settings.device);
        Ok(())
    })?)
}

/// Rules out every back end but CUDA. Fails at once if another is already open or chosen.
#[pyfunction]
pub(crate) fn require_cuda(py: Python<'_>) -> Result<()> {
    py.detach(|| {
        process::refuse_fork()?;
        let mut settings = SETTINGS.lock();
        if let Some(process) = process::opened() {
            return check_is_cuda(&process.rt);
        }
        settings.require_cuda()
    })
}

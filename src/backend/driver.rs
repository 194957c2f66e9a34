//! The wrapper through which every call to a device goes.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::fork::Process;
use super::{Device, DeviceInfo, Previous};
use crate::error::{Error, Result};

/// Makes each call with the context current, keeps the first fault, and counts errors in cleanup.
pub(crate) struct Driver {
    device: ManuallyDrop<Arc<dyn Device>>,
    info: DeviceInfo,
    process: Process,
    fault: OnceLock<Error>,
    pub(crate) allocations: Counter,
    pub(crate) host_waits: Counter,
    pub(crate) cleanup_errors: Counter,
}

/// A statistic that is written only beside a driver call.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn increment(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Driver {
    pub(crate) fn new(device: Box<dyn Device>) -> Self {
        Self::around(device.into())
    }

    /// The same device for a thread that must not keep the runtime alive. The counters and the
    /// memory of a fault are not shared.
    pub(super) fn for_another_thread(&self) -> Self {
        Self::around(Arc::clone(&self.device))
    }

    fn around(device: Arc<dyn Device>) -> Self {
        Self {
            info: device.info().clone(),
            device: ManuallyDrop::new(device),
            process: Process::current(),
            fault: OnceLock::new(),
            allocations: Counter::default(),
            host_waits: Counter::default(),
            cleanup_errors: Counter::default(),
        }
    }

    pub(crate) fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// For a peer's call, which makes its own context current.
    pub(crate) fn raw(&self) -> &dyn Device {
        &**self.device
    }

    pub(crate) fn device<D: Device>(&self) -> Option<&D> {
        (&**self.device as &dyn Any).downcast_ref()
    }

    /// In a forked child no lock may be taken and no call made.
    #[inline]
    pub(crate) fn forked(&self) -> bool {
        !self.process.is_current()
    }

    /// Fails if the runtime can no longer be used.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_usable() { Ok(()) } else { Err(self.why_unusable()) }
    }

    #[inline]
    pub(crate) fn is_usable(&self) -> bool {
        !self.forked() && self.fault.get().is_none()
    }

    #[cold]
    fn why_unusable(&self) -> Error {
        self.fault.get().filter(|_| !self.forked()).map_or(Error::Forked, Error::clone)
    }

    #[inline]
    pub(crate) fn call<T>(&self, call: impl FnOnce(&dyn Device) -> Result<T>) -> Result<T> {
        self.check()?;
        self.call_despite_fault(call)
    }

    /// Makes a call that gives something back, which is worth trying after a fault too.
    /// Returns whether it succeeded.
    pub(crate) fn release(&self, call: impl FnOnce(&dyn Device) -> Result<()>) -> bool {
        !self.forked() && self.in_cleanup(self.call_despite_fault(call)).is_some()
    }

    /// Counts and logs an error that there is no caller to return to.
    pub(crate) fn in_cleanup<T>(&self, result: Result<T>) -> Option<T> {
        if let Err(error) = &result {
            self.cleanup_errors.increment();
            crate::log::cleanup_error(error);
        }
        result.ok()
    }

    /// Runs user code that has no caller to panic into, and counts a panic as an error in cleanup.
    pub(crate) fn contain(&self, what: &'static str, code: impl FnOnce()) {
        crate::sync::assert_no_lock_is_held();
        if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
            let text = crate::error::panic_message(payload);
            self.cleanup_errors.increment();
            crate::log::cleanup_error(&format_args!("{what} panicked: {text:?}"));
        }
    }

    #[inline]
    pub(crate) fn call_despite_fault<T>(
        &self,
        call: impl FnOnce(&dyn Device) -> Result<T>,
    ) -> Result<T> {
        let result = self.device.enter().and_then(|previous| {
            let entered = Entered(&**self.device, previous);
            call(entered.0)
        });
        result.map_err(|error| self.note(error))
    }

    /// As [`call`](Self::call), where a fault may be the other device's. If it is this one's, the next
    /// call finds it.
    pub(crate) fn call_with_peer(
        &self,
        call: impl FnOnce(&dyn Device) -> Result<()>,
    ) -> Result<()> {
        self.check()?;
        let entered = Entered(&**self.device, self.device.enter()?);
        call(entered.0)
    }

    #[cold]
    fn note(&self, error: Error) -> Error {
        match error {
            Error::Fault(_) => self.fault.get_or_init(|| error).clone(),
            other => other,
        }
    }
}

/// Leaves the context even if the call, which may be a user's, panics.
struct Entered<'a>(&'a dyn Device, Previous);

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.leave(self.1);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if !self.forked() {
            // SAFETY: this is the field's only drop, and its last use.
            unsafe { ManuallyDrop::drop(&mut self.device) }
        }
    }
}

//! Locks and atomics. loom replaces them under `--cfg gpugc_loom`.

#[cfg(not(gpugc_loom))]
mod lock;

use std::ops::{Deref, DerefMut};

#[cfg(not(gpugc_loom))]
pub(crate) use {
    std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize},
    std::thread::sleep,
    std::thread_local,
};

#[cfg(not(gpugc_loom))]
use self::lock as raw;
#[cfg(gpugc_loom)]
pub(crate) use self::modelled::*;
use crate::log::DeferredLogs;

/// A mutex that holds back log events, since their subscriber is user code.
#[derive(Default)]
pub(crate) struct Mutex<T>(raw::Mutex<T>);

pub(crate) type SilentGuard<'a, T> = raw::MutexGuard<'a, T>;

/// The fields drop in this order.
pub(crate) struct MutexGuard<'a, T> {
    guard: raw::MutexGuard<'a, T>,
    _logs: DeferredLogs,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(raw::Mutex::new(value))
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        let value = self.0.get_mut();
        #[cfg(gpugc_loom)]
        let value = value.unwrap();
        value
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { guard: self.lock_silently(), _logs: DeferredLogs::new() }
    }

    /// For code that logs nothing while it holds the lock.
    #[inline(always)]
    pub(crate) fn lock_silently(&self) -> SilentGuard<'_, T> {
        let guard = self.0.lock();
        #[cfg(gpugc_loom)]
        let guard = guard.unwrap();
        guard
    }

    /// As [`lock_silently`](Self::lock_silently), if that need not wait.
    #[inline(always)]
    pub(crate) fn try_lock_silently(&self) -> Option<SilentGuard<'_, T>> {
        let guard = self.0.try_lock();
        #[cfg(gpugc_loom)]
        let guard = guard.ok();
        guard
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

#[cfg(gpugc_loom)]
mod modelled {
    pub(crate) use loom::sync as raw;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

    pub(crate) fn sleep(_: std::time::Duration) {
        loom::thread::yield_now();
    }

    /// loom's macro does not take a `const` block.
    macro_rules! modelled_thread_local {
        ($(static $name:ident: $type:ty = const { $value:expr };)+) => {
            loom::thread_local! { $(static $name: $type = $value;)+ }
        };
    }
    pub(crate) use modelled_thread_local as thread_local;
}

//! The locks and atomics that loom replaces under `--cfg gpugc_loom`.

#[cfg(not(gpugc_loom))]
pub(crate) use {
    parking_lot::{Mutex, MutexGuard},
    std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize},
    std::thread::sleep,
    std::thread_local,
};

#[cfg(gpugc_loom)]
pub(crate) use modelled::*;

#[cfg(gpugc_loom)]
mod modelled {
    pub(crate) use loom::sync::MutexGuard;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

    /// loom's mutex with parking_lot's signatures.
    #[derive(Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock().ok()
        }
    }

    pub(crate) fn sleep(_: std::time::Duration) {
        loom::thread::yield_now();
    }

    /// loom's macro does not take a `const` block.
    macro_rules! modelled_thread_local {
        ($(#[$doc:meta])* static $name:ident: $type:ty = const { $value:expr };) => {
            loom::thread_local! { $(#[$doc])* static $name: $type = $value; }
        };
    }
    pub(crate) use modelled_thread_local as thread_local;
}

//! The locks, atomics and waits that order threads' work. loom's replace them under `--cfg
//! gpugc_loom`.
//!
//! Counters that order nothing use the standard library's atomics.

#[cfg(gpugc_loom)]
pub(crate) use self::modelled::*;
#[cfg(not(gpugc_loom))]
pub(crate) use self::real::*;

#[cfg(not(gpugc_loom))]
mod real {
    pub(crate) use std::hint::spin_loop;
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
    pub(crate) use std::thread::{sleep, yield_now};
    pub(crate) use std::thread_local;
    use std::time::Instant;

    pub(crate) use parking_lot::{Condvar, Mutex as ParkingMutex, MutexGuard as ParkingGuard};
    pub(crate) use spin::mutex::{SpinMutex, SpinMutexGuard};

    pub(crate) fn now() -> Instant {
        Instant::now()
    }
}

/// loom cannot model time, so here it stands still: no deadline passes, and a sleep only yields.
#[cfg(gpugc_loom)]
mod modelled {
    use std::ops::{Deref, DerefMut};
    use std::sync::LazyLock;
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::{Duration, Instant};

    pub(crate) use loom::hint::spin_loop;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
    pub(crate) use loom::thread::yield_now;

    pub(crate) use self::{Guard as ParkingGuard, Guard as SpinMutexGuard};
    pub(crate) use self::{Mutex as ParkingMutex, Mutex as SpinMutex};

    pub(crate) fn now() -> Instant {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        *START
    }

    pub(crate) fn sleep(_: Duration) {
        yield_now();
    }

    /// loom's mutex with the interface of parking_lot's and spin's, which can say if they are held.
    pub(crate) struct Mutex<T> {
        value: loom::sync::Mutex<T>,
        /// Not loom's atomic, which would triple the interleavings of every lock.
        held: std::sync::atomic::AtomicBool,
    }

    /// It is empty only during a wait.
    pub(crate) struct Guard<'a, T>(Option<loom::sync::MutexGuard<'a, T>>, &'a Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self { value: loom::sync::Mutex::new(value), held: false.into() }
        }

        pub(crate) fn get_mut(&mut self) -> &mut T {
            self.value.get_mut().unwrap()
        }

        pub(crate) fn is_locked(&self) -> bool {
            self.held.load(Relaxed)
        }

        pub(crate) fn lock(&self) -> Guard<'_, T> {
            self.guard(self.value.lock().unwrap())
        }

        pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
            self.value.try_lock().ok().map(|value| self.guard(value))
        }

        fn guard<'a>(&'a self, value: loom::sync::MutexGuard<'a, T>) -> Guard<'a, T> {
            self.held.store(true, Relaxed);
            Guard(Some(value), self)
        }
    }

    impl<T> Drop for Guard<'_, T> {
        fn drop(&mut self) {
            self.1.held.store(false, Relaxed);
        }
    }

    impl<T> Deref for Guard<'_, T> {
        type Target = T;

        fn deref(&self) -> &T {
            self.0.as_ref().unwrap()
        }
    }

    impl<T> DerefMut for Guard<'_, T> {
        fn deref_mut(&mut self) -> &mut T {
            self.0.as_mut().unwrap()
        }
    }

    pub(crate) struct Condvar(loom::sync::Condvar);

    impl Condvar {
        pub(crate) fn new() -> Self {
            Self(loom::sync::Condvar::new())
        }

        pub(crate) fn wait_until<T>(&self, guard: &mut Guard<T>, _: Instant) {
            guard.1.held.store(false, Relaxed);
            guard.0 = Some(self.0.wait(guard.0.take().unwrap()).unwrap());
            guard.1.held.store(true, Relaxed);
        }

        pub(crate) fn notify_all(&self) {
            self.0.notify_all();
        }
    }

    /// loom's macro does not take a `const` block.
    macro_rules! modelled_thread_local {
        ($($(#[$doc:meta])* static $name:ident: $type:ty = const { $value:expr };)+) => {
            loom::thread_local! { $($(#[$doc])* static $name: $type = $value;)+ }
        };
    }
    pub(crate) use modelled_thread_local as thread_local;
}

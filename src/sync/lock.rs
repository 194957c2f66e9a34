//! A lock that takes one atomic exchange, and is released by a plain store.
//!
//! An ordinary mutex needs a second exchange to learn whether anyone must be woken, and those
//! exchanges would be much of an allocation's time. Here nobody is woken. A waiter spins briefly,
//! then queues on an ordinary mutex, whose holder alone polls, with ever longer naps. Newcomers
//! join that queue while it is held, so a thread that locks again and again starves nobody.

use std::time::Duration;

use crate::shim::{ParkingMutex, SpinMutex, SpinMutexGuard, sleep, spin_loop, yield_now};

/// Each spin is twice as long as the last, which lets a busy holder keep the cache line. Under loom
/// there is only one, so that the models reach the queue.
const SPINS: u32 = if cfg!(gpugc_loom) { 1 } else { 8 };
const YIELDS: u32 = 32;
const LONGEST_NAP: Duration = Duration::from_micros(500);

/// The field order puts both flags on the same cache line as the start of the value.
#[repr(C)]
pub(super) struct Lock<T> {
    queue: ParkingMutex<()>,
    value: SpinMutex<T>,
}

impl<T> Lock<T> {
    pub(super) fn new(value: T) -> Self {
        Self { queue: ParkingMutex::new(()), value: SpinMutex::new(value) }
    }

    pub(super) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    #[inline(always)]
    pub(super) fn try_lock(&self) -> Option<SpinMutexGuard<'_, T>> {
        if self.queue.is_locked() { None } else { self.value.try_lock() }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> SpinMutexGuard<'_, T> {
        match self.try_lock() {
            Some(guard) => guard,
            None => self.wait(),
        }
    }

    #[cold]
    fn wait(&self) -> SpinMutexGuard<'_, T> {
        let poll = || if self.value.is_locked() { None } else { self.value.try_lock() };
        for round in 0..SPINS {
            (0..2 << round).for_each(|_| spin_loop());
            if !self.queue.is_locked()
                && let Some(guard) = poll()
            {
                return guard;
            }
        }
        let _head_of_the_queue = self.queue.lock();
        let mut round = 0u32;
        loop {
            if let Some(guard) = poll() {
                return guard;
            }
            match round.checked_sub(YIELDS) {
                None => yield_now(),
                Some(naps) => sleep((Duration::from_micros(10) * naps).min(LONGEST_NAP)),
            }
            round = round.saturating_add(1);
        }
    }
}

#[cfg(all(test, not(gpugc_loom)))]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_holder_that_never_pauses_starves_nobody() {
        let served = Lock::new(0);
        thread::scope(|scope| {
            let mut held = served.lock();
            for _ in 0..4 {
                scope.spawn(|| *served.lock() += 1);
            }
            while *held < 4 {
                thread::sleep(Duration::from_millis(1));
                drop(held);
                held = served.lock();
            }
        });
        assert_eq!(*served.lock(), 4);
    }
}

#[cfg(all(test, gpugc_loom))]
mod loom_models {
    use std::sync::Arc;

    use super::Lock;

    /// A lost update would show in the sum, and a waiter that is never served as a deadlock.
    #[test]
    fn three_threads_each_get_the_lock_once() {
        static QUEUED: std::sync::OnceLock<()> = std::sync::OnceLock::new();
        loom::model(|| {
            let sum = Arc::new(Lock::new(0));
            let add = |sum: &Lock<u32>| {
                let mut value = sum.lock();
                let before = *value;
                (0..4).for_each(|_| loom::thread::yield_now());
                if sum.queue.is_locked() {
                    QUEUED.get_or_init(|| ());
                }
                *value = before + 1;
            };
            let others = [(); 2].map(|()| Arc::clone(&sum));
            let others = others.map(|sum| loom::thread::spawn(move || add(&sum)));
            add(&sum);
            others.into_iter().for_each(|other| other.join().unwrap());
            assert_eq!(*sum.lock(), 3);
        });
        assert!(QUEUED.get().is_some(), "no waiter ever reached the queue");
    }
}

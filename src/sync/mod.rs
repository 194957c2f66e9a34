//! The runtime's mutex. It holds back log events, and in debug builds it checks the [lock
//! order](Rank).

mod lock;
mod rank;

use std::ops::{Deref, DerefMut};

use self::lock::Lock;
use self::rank::Held;
pub(crate) use self::rank::{Rank, Ranked, assert_no_lock_is_held};
use crate::log::DeferredLogs;
use crate::shim::SpinMutexGuard;

#[repr(C)]
pub(crate) struct Mutex<T> {
    lock: Lock<T>,
    rank: Ranked,
}

/// Defers log events until the lock is released, since their subscriber is user code.
pub(crate) struct MutexGuard<'a, T> {
    // The lock must be released before the events are emitted, and fields drop in this order.
    guard: SilentGuard<'a, T>,
    _logs: DeferredLogs,
}

/// A cheaper guard, for code that logs nothing while it holds the lock.
pub(crate) struct SilentGuard<'a, T> {
    guard: SpinMutexGuard<'a, T>,
    _held: Held,
}

impl<T> Mutex<T> {
    pub(crate) fn new(rank: Rank, value: T) -> Self {
        Self { lock: Lock::new(value), rank: Ranked::new(rank) }
    }

    pub(crate) fn with_default(rank: Rank) -> Self
    where
        T: Default,
    {
        Self::new(rank, T::default())
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.lock.get_mut()
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { guard: self.lock_silently(), _logs: DeferredLogs::new() }
    }

    #[inline(always)]
    pub(crate) fn lock_silently(&self) -> SilentGuard<'_, T> {
        let _held = self.rank.enter();
        SilentGuard { guard: self.lock.lock(), _held }
    }

    /// This never waits, so it may go against the lock order.
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(MutexGuard { guard: self.try_lock_silently()?, _logs: DeferredLogs::new() })
    }

    #[inline(always)]
    pub(crate) fn try_lock_silently(&self) -> Option<SilentGuard<'_, T>> {
        Some(SilentGuard { guard: self.lock.try_lock()?, _held: self.rank.enter_without_waiting() })
    }
}

macro_rules! guards {
    ($($guard:ident),+) => {$(
        impl<T> Deref for $guard<'_, T> {
            type Target = T;

            #[inline(always)]
            fn deref(&self) -> &T {
                &self.guard
            }
        }

        impl<T> DerefMut for $guard<'_, T> {
            #[inline(always)]
            fn deref_mut(&mut self) -> &mut T {
                &mut self.guard
            }
        }
    )+};
}

guards!(MutexGuard, SilentGuard);

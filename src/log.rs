//! `tracing` events that wait until the thread holds no runtime lock.
//!
//! A subscriber is user code: it may call back in, or wait for a lock of its own such as Python's.
//! Dropping a closure or the caller's data is user code too, and waits in the same list.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::shim::thread_local;

/// Set in the count of locks while events are waiting.
const WAITING: u32 = 1 << 31;

type Event = Box<dyn FnOnce()>;

thread_local! {
    static LOCKS: Cell<u32> = const { Cell::new(0) };
    /// It is empty while no lock is held. Having no destructor, it works while the thread exits.
    static EVENTS: ManuallyDrop<RefCell<Vec<Event>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// Logs a label with owned values: `event!(DEBUG, "evict", bytes = len)`.
macro_rules! event {
    ($level:ident, $label:expr $(, $name:ident = $value:expr)*) => {
        if tracing::Level::$level <= tracing::level_filters::LevelFilter::current() {
            let (label, $($name,)*) = ($label, $($value,)*);
            $crate::log::emit(move || tracing::event!(tracing::Level::$level, $($name,)* "{label}"));
        }
    };
}
pub(crate) use event;

/// Logs an error that there is no caller to return to.
pub(crate) fn cleanup_error(error: &impl fmt::Display) {
    event!(WARN, "cleanup/error", error = error.to_string());
}

#[cold]
#[inline(never)]
pub(crate) fn emit(event: impl FnOnce() + 'static) {
    if LOCKS.with(Cell::get) == 0 {
        return contained(event);
    }
    EVENTS.with(|events| events.borrow_mut().push(Box::new(event)));
    LOCKS.with(|locks| locks.set(locks.get() | WAITING));
}

/// Defers this thread's events until the last of these drops.
pub(crate) struct DeferredLogs(PhantomData<*const ()>);

impl DeferredLogs {
    #[inline]
    pub(crate) fn new() -> Self {
        LOCKS.with(|locks| locks.set(locks.get() + 1));
        Self(PhantomData)
    }
}

impl Drop for DeferredLogs {
    #[inline]
    fn drop(&mut self) {
        if LOCKS.with(|locks| locks.replace(locks.get() - 1)) == WAITING + 1 {
            flush();
        }
    }
}

#[cold]
fn flush() {
    LOCKS.with(|locks| locks.set(0));
    EVENTS.with(|events| events.take()).into_iter().for_each(contained);
}

/// A subscriber's panic must not unwind out of a drop, or past a block that has no owner yet.
fn contained(event: impl FnOnce()) {
    catch_unwind(AssertUnwindSafe(event)).unwrap_or_else(std::mem::forget);
}

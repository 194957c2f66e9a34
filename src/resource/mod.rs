//! Plans, streams and library handles, managed like arrays.
//!
//! A resource is counted against its kind's limit and charged to the budget until it is destroyed.
//! When its last handle drops it waits among the dead for its work to end, and whichever thread
//! next makes a resource or runs short of memory destroys it.

mod cache;
mod dead;
mod key;
mod kind;
mod nesting;
mod registry;
mod slot;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use gpugc_collector::{Trace, Tracer};

use self::cache::Lease;
use self::dead::DeadResource;
pub use self::kind::ResourceKind;
pub(crate) use self::registry::Resources;
use self::slot::Slot;
use crate::error::{Error, Result};
use crate::order::Stamp;
use crate::stream::{Stream, StreamUse};
use crate::sync::{Mutex, Rank};

/// Numbers a runtime's kinds, resources and cache entries in the order in which they were made.
type Serial = u64;

/// How resources reach the ladder. Its calls run collections, so the caller holds no lock.
pub(crate) trait Reclaimer: Send + Sync {
    fn resources(&self) -> &Arc<Resources>;
    /// Destroys resources until the limit gives a slot. Returns whether it did.
    fn take_slot(&self, limit: &dyn Limit) -> Result<bool>;
    /// Makes room in the budget, and adds to the charges.
    fn charge(&self, bytes: usize) -> Result<()>;
}

/// A kind's limit on how many resources exist at once.
pub(crate) trait Limit {
    /// Whether there is a slot, if need be after waiting for dead resources and destroying them.
    fn has_room(&self) -> bool;
    fn try_take_slot(&self) -> bool;
    /// Lets go of the least recently used cache entry that has no handle. Returns whether that made
    /// room.
    fn drop_oldest_unused(&self) -> bool;
}

/// A counted handle to a library's object. Made by a [`ResourceKind`].
///
/// After the last handle drops, on any thread, the value is dropped with the device's context
/// current, once the work queued under its guards has finished. A value must not own a
/// [`Runtime`](crate::Runtime) handle, a [`ResourceKind`] or an FFT planner: while it waits to be
/// destroyed, those would keep the runtime from ever ending.
pub struct Resource<T: Send + 'static> {
    shared: Arc<Shared<T>>,
    /// Only a cached resource has one. It drops last, so that an unused entry is the sole owner.
    lease: Option<Arc<Lease>>,
}

struct Shared<T: Send + 'static> {
    resources: Arc<Resources>,
    state: Mutex<State<T>>,
}

struct State<T> {
    /// `None` while a guard has it, and once it is destroyed.
    value: Option<Box<T>>,
    /// `None` once it is destroyed.
    slot: Option<Slot>,
    /// Each guard follows the one before, so the last one's stamp covers all the work.
    last_use: Stamp,
}

impl<T: Send + 'static> State<T> {
    fn take_dead(&mut self) -> Option<DeadResource> {
        let value = self.value.take()?;
        Some(DeadResource { value, last_use: self.last_use, slot: self.slot.take()? })
    }
}

fn conflict<T>() -> Error {
    Error::conflict(format_args!("a resource of type {}", std::any::type_name::<T>()))
}

impl<T: Send + 'static> Resource<T> {
    fn new(resources: &Arc<Resources>, value: T, slot: Slot) -> Self {
        let state =
            State { value: Some(Box::new(value)), slot: Some(slot), last_use: Stamp::default() };
        let shared =
            Shared { resources: Arc::clone(resources), state: Mutex::new(Rank::Resource, state) };
        Self { shared: Arc::new(shared), lease: None }
    }

    /// Takes the value for work on `stream`, which is put behind the work of earlier guards.
    ///
    /// Fails with [`Error::Conflict`] while another guard is open, and with [`Error::Capture`] on a
    /// stream that is capturing, since a graph would not keep the resource alive.
    pub fn guard<'a>(&'a self, stream: &'a Stream) -> Result<ResourceGuard<'a, T>> {
        let stream_use = stream.begin_use(&self.shared.resources.memory)?;
        let mut state = self.shared.state.lock();
        if state.slot.is_none() {
            return Err(Error::Destroyed);
        }
        stream_use.wait(&state.last_use.into())?;
        let value = Some(state.value.take().ok_or_else(conflict::<T>)?);
        Ok(ResourceGuard { shared: &self.shared, value, stream_use })
    }

    /// Waits for its work and destroys it now, though handles remain; they give
    /// [`Error::Destroyed`] from then on. Calling it twice is harmless.
    ///
    /// Inside the drops of 32 resources that own one another, the value's drop is put off until the
    /// outermost of those ends.
    ///
    /// Fails with [`Error::Conflict`] while a guard is open.
    pub fn destroy(&self) -> Result<()> {
        let resources = &self.shared.resources;
        resources.memory.driver().check()?;
        loop {
            let mut state = self.shared.state.lock();
            if state.slot.is_none() {
                return Ok(());
            }
            let last_use = state.last_use;
            if resources.memory.order.is_done(last_use) {
                let dead_resource = state.take_dead().ok_or_else(conflict::<T>)?;
                drop(state);
                resources.destroy(dead_resource);
                self.lease.iter().for_each(|lease| lease.remove_entry());
                return Ok(());
            }
            drop(state);
            resources.memory.order.finish(last_use)?;
        }
    }

    /// Whether [`destroy`](Self::destroy) has been called.
    fn is_destroyed(&self) -> bool {
        self.shared.state.lock().slot.is_none()
    }
}

impl<T: Send + 'static> Drop for Shared<T> {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        match state.take_dead() {
            Some(dead_resource) => self.resources.retire(dead_resource),
            // A forgotten guard has leaked the value, so it stays counted and charged.
            None => std::mem::forget(state.slot.take()),
        }
    }
}

impl<T: Send + 'static> Clone for Resource<T> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), lease: self.lease.clone() }
    }
}

impl<T: Send + 'static> fmt::Debug for Resource<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resource<{}>", std::any::type_name::<T>())
    }
}

// SAFETY: a `Send` value holds no `Gc`, and none is reported.
unsafe impl<T: Send + 'static> Trace for Resource<T> {
    fn trace(&self, _: &mut Tracer) {}
}

/// A resource's value, for queuing work on one stream. Made by [`Resource::guard`]. Dropping it
/// does not wait for the work, and forgetting it leaks the resource.
pub struct ResourceGuard<'a, T: Send + 'static> {
    shared: &'a Shared<T>,
    /// Taken out of the resource, so that user code runs under no lock. `None` only in the drop.
    value: Option<Box<T>>,
    stream_use: StreamUse<'a>,
}

impl<T: Send + 'static> Deref for ResourceGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_deref().expect("a guard has the value until it drops")
    }
}

impl<T: Send + 'static> DerefMut for ResourceGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_deref_mut().expect("a guard has the value until it drops")
    }
}

impl<T: Send + 'static> Drop for ResourceGuard<'_, T> {
    fn drop(&mut self) {
        if self.shared.resources.memory.driver().forked() {
            return std::mem::forget(self.value.take());
        }
        let stamp = self.stream_use.stamp();
        let mut state = self.shared.state.lock();
        (state.value, state.last_use) = (self.value.take(), stamp);
    }
}

impl<T: Send + 'static> fmt::Debug for ResourceGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ResourceGuard<{}>", std::any::type_name::<T>())
    }
}

//! Weak handles to arrays.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use gpugc_collector::{Trace, Tracer};

use super::handle::Handle;
use super::{Array, Extent};
use crate::memory::DeviceState;
use crate::space::ArrayIndex;

/// Names an array, or a view of one, without keeping it alive. Made by [`Array::downgrade`].
pub struct WeakArray<T> {
    memory: Weak<DeviceState>,
    index: ArrayIndex,
    generation: u64,
    watcher: Arc<()>,
    start: usize,
    len: usize,
    extent: Extent,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Array<T> {
    /// A handle that does not keep the array alive.
    pub fn downgrade(&self) -> WeakArray<T> {
        let (generation, watcher) =
            self.handle.lock_unless_forked().map_or_else(Default::default, |mut state| {
                (state.generation, Arc::clone(&state.extras.get_or_insert_default().watchers))
            });
        let (memory, index) = (Arc::downgrade(&self.handle.memory), self.handle.index);
        let Self { start, len, extent, element, .. } = *self;
        WeakArray { memory, index, generation, watcher, start, len, extent, element }
    }
}

impl<T: Pod> WeakArray<T> {
    /// The array, if some [`Array`] handle to it or a view of it still exists.
    pub fn upgrade(&self) -> Option<Array<T>> {
        let memory = self.memory.upgrade().filter(|memory| !memory.driver().forked())?;
        let handle = Handle::revive(memory.table.get(self.index)?, self.generation)?;
        let Self { start, len, extent, element, .. } = *self;
        Some(Array { handle, start, len, extent, element })
    }
}

impl<T> Clone for WeakArray<T> {
    fn clone(&self) -> Self {
        Self { memory: self.memory.clone(), watcher: Arc::clone(&self.watcher), ..*self }
    }
}

impl<T> fmt::Debug for WeakArray<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeakArray").field("len", &self.len).finish()
    }
}

// SAFETY: it holds no `Gc`, and reports none.
unsafe impl<T> Trace for WeakArray<T> {
    fn trace(&self, _: &mut Tracer) {}
}

//! The calls for collectors and libraries that live beside the runtime.

use std::hash::Hash;
use std::rc::Rc;
use std::sync::Arc;

use gpugc_collector::Heap;

use super::Runtime;
use crate::error::Result;
use crate::pressure::{Attached, Polled, Pressure, SharedHook};
use crate::resource::ResourceKind;

impl Runtime {
    /// Lets device pressure collect `heap`, until the result drops: at once when the pressure is on
    /// this thread, and otherwise at this thread's next safe point.
    pub fn attach(&self, heap: &Heap) -> Attached {
        if self.ladder.settings.stress {
            heap.set_stress(true);
        }
        self.ladder.collectors.attach_heap(heap)
    }

    /// As [`attach`](Self::attach), for another language's collector that belongs to this thread.
    ///
    /// The hook runs inside allocations, with no lock held, and may call the runtime; an allocation
    /// of its own calls no hook. A panic in it is caught, and counted as a cleanup error.
    ///
    /// ```
    /// # use std::{cell::RefCell, rc::Rc};
    /// # let rt = gpugc::Runtime::builder().budget(16 << 20).evict(false).build()?;
    /// # let stream = rt.stream()?;
    /// let garbage = Rc::new(RefCell::new(Vec::new()));
    /// let _attached = rt.attach_hook({
    ///     let garbage = garbage.clone();
    ///     move |_pressure| drop(garbage.take())
    /// });
    /// for _ in 0..100 {
    ///     let array = rt.alloc::<u8>(4 << 20, &stream)?;
    ///     garbage.borrow_mut().push(array);
    /// }
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    pub fn attach_hook(&self, hook: impl Fn(Pressure) + 'static) -> Attached {
        self.ladder.collectors.attach_hook(Rc::new(hook))
    }

    /// As [`attach_hook`](Self::attach_hook), for a collector that any thread can run. It is called
    /// by whichever thread is under pressure, so by several at once, and a call that has begun may
    /// outlast the result.
    pub fn attach_shared_hook(
        &self,
        hook: impl Fn(Pressure) + Send + Sync + 'static,
    ) -> SharedHook {
        self.ladder.collectors.attach_shared(Arc::new(hook))
    }

    /// As [`attach_hook`](Self::attach_hook), for a collector that cannot run inside an allocation.
    /// Pressure leaves a request, which [`Polled::poll`] takes.
    pub fn attach_polled(&self) -> Polled {
        self.ladder.collectors.attach_polled()
    }

    /// Runs any collection that another thread has asked of this thread's heaps and hooks.
    /// Allocating an array does so too; call this in long stretches that allocate nothing.
    pub fn safepoint(&self) {
        self.ladder.safepoint(0);
    }

    /// Runs a call that takes device memory behind the runtime's back, such as making a cuFFT plan.
    ///
    /// While it fails with an error that `is_exhaustion` accepts, more memory goes back to the
    /// driver and it is called again: first the nursery, then garbage, then cached resources and
    /// what compaction frees, then idle arrays if eviction is on. When nothing is left, its last
    /// error is returned.
    pub fn retry<T, E>(
        &self,
        call: impl FnMut() -> Result<T, E>,
        is_exhaustion: impl Fn(&E) -> bool,
    ) -> Result<T, E> {
        self.ladder.retry(call, is_exhaustion)
    }

    /// A new kind of resource, of which at most `limit` exist at once. Errors give its `name`.
    pub fn resource_kind<T: Send + 'static, K: Hash + Eq + Send + 'static>(
        &self,
        name: &str,
        limit: usize,
    ) -> Result<ResourceKind<T, K>> {
        ResourceKind::new(self.resource_owner.clone(), name, limit)
    }
}

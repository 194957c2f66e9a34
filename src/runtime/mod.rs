//! The runtime: the public calls.

mod builder;
mod compute;
mod embedding;
mod environment;
mod host_arrays;
mod streams;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;
use cudarc::driver::CudaContext;
use gpugc_collector::Heap;

pub use self::builder::{Backend, Builder};
use crate::array::{Allocated, Array, Handle, Pin};
use crate::backend::cuda::CudaDevice;
use crate::error::Result;
use crate::info::Stats;
use crate::memory::{DeviceState, Source};
use crate::pressure::{GcReport, Ladder, ResourceOwner};
use crate::resource::Resources;
use crate::space::Fit;
use crate::stream::{NOT_CUDA, Stream};
use crate::transfer::Staging;

/// Manages one device's memory. Clones are the same runtime.
///
/// Its arrays and streams may outlive it: the device is released with the last of them.
///
/// ```
/// let rt = gpugc::Runtime::builder().build()?;
/// let stream = rt.stream()?;
/// drop(rt.zeros::<f32>(1024, &stream)?);
/// assert_eq!(rt.stats().nursery_bytes, 4096);
/// rt.perform_gc()?;
/// assert_eq!(rt.stats().reserved_bytes, 0);
/// # Ok::<(), gpugc::Error>(())
/// ```
#[derive(Clone)]
pub struct Runtime {
    ladder: Arc<Ladder>,
    resource_owner: Arc<ResourceOwner>,
    backend: Backend,
    fallback: Option<Arc<str>>,
    foreign_at_start: Option<usize>,
}

impl Runtime {
    /// The default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The back end in use: never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The device's name.
    pub fn device_name(&self) -> &str {
        &self.memory().driver().info().name
    }

    /// Why [`Backend::Auto`] chose the host, if it did.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The cudarc context, for loading kernels.
    pub fn cuda(&self) -> Result<&Arc<CudaContext>> {
        self.memory().driver().check()?;
        let device = self.memory().driver().device::<CudaDevice>();
        device.map(CudaDevice::context).ok_or(NOT_CUDA)
    }

    /// A resident array of `len` elements with unspecified contents. It can be used on any stream,
    /// and soonest on `stream`.
    ///
    /// One that is larger than the budget starts off the device, and is used through views. That needs
    /// eviction, and a spill limit or a disk that could hold it.
    #[inline]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Array<T>> {
        self.allocate(len, Fit::Quick, stream)
    }

    /// `bytes` of device memory that stay at one address until the result drops, for code that
    /// expects a plain allocator. It is [`alloc`](Self::alloc) and [`Array::pin`], but placed with
    /// more care, since nothing can undo a poor choice.
    ///
    /// ```
    /// # let rt = gpugc::Runtime::builder().build()?;
    /// # let stream = rt.stream()?;
    /// let block = rt.alloc_immovable(1000, &stream)?;
    /// assert_eq!(block.address() % 256, 0);
    /// drop(block); // reused only behind the stream's work so far
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    #[track_caller]
    pub fn alloc_immovable(&self, bytes: usize, stream: &Stream) -> Result<Pin> {
        self.alloc_for_pin(bytes, stream)?.pin(stream)
    }

    /// The array that [`alloc_immovable`](Self::alloc_immovable) would pin. The Python package may
    /// later end the pin and let the contents be moved or evicted.
    #[doc(hidden)]
    #[track_caller]
    pub fn alloc_for_pin(&self, bytes: usize, stream: &Stream) -> Result<Array<u8>> {
        self.allocate(bytes, Fit::Tight, stream)
    }

    #[inline(always)]
    #[track_caller]
    fn allocate<T: Pod>(&self, len: usize, fit: Fit, stream: &Stream) -> Result<Array<T>> {
        self.allocate_for(Location::caller(), len, fit, stream)
    }

    #[inline(always)]
    fn allocate_for<T: Pod>(
        &self,
        source: Source,
        len: usize,
        fit: Fit,
        stream: &Stream,
    ) -> Result<Array<T>> {
        Array::allocate_with(len, source, |bytes| match fit {
            Fit::Quick if self.memory().timeline.is_none() => self.allocate_quickly(bytes, stream),
            _ => self.allocate_generally(source, bytes, fit, stream),
        })
    }

    /// It is not generic, so that each call of `alloc` adds little code.
    #[inline(never)]
    fn allocate_quickly(&self, bytes: usize, stream: &Stream) -> Allocated {
        self.ladder.safepoint(bytes);
        Handle::allocate(self.memory(), bytes, Fit::Quick, stream)
    }

    #[inline(never)]
    fn allocate_generally(
        &self,
        source: Source,
        bytes: usize,
        fit: Fit,
        stream: &Stream,
    ) -> Allocated {
        self.ladder.safepoint(bytes);
        let allocate = || {
            Handle::allocate(self.memory(), bytes, fit, stream).inspect(|it| it.set_source(source))
        };
        if self.memory().timeline.is_some() { self.sampled(allocate) } else { allocate() }
    }

    /// As [`alloc`](Self::alloc), with every byte set to zero on `stream`.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Array<T>> {
        let array = self.alloc(len, stream)?;
        array.fill_zero(stream)?;
        Ok(array)
    }

    /// A page-locked host buffer of `len` elements with unspecified contents.
    pub fn staging<T: Pod>(&self, len: usize) -> Result<Staging<T>> {
        self.memory().driver().check()?;
        let bytes = len.saturating_mul(size_of::<T>());
        self.ladder.safepoint(bytes);
        let staging = Staging::new(self.memory(), len)?;
        self.memory().traffic.host_data.ever.fetch_add(bytes as u64, Relaxed);
        Ok(staging)
    }

    /// The counters as they are now. All are zero in a forked child.
    pub fn stats(&self) -> Stats {
        self.memory().stats()
    }

    /// Makes [`Stats::peak_reserved_bytes`] start again from what is reserved now.
    pub fn reset_peak(&self) {
        if !self.memory().driver().forked() {
            let pages = &mut self.memory().pool().pages;
            pages.peak_reserved = pages.reserved();
        }
    }

    /// Gives dead blocks back to the driver, waiting for the work on them. Returns the bytes given
    /// back, which leaves out pages that live arrays share.
    pub fn purge_nursery(&self) -> Result<usize> {
        self.sampled(|| self.ladder.purge())
    }

    /// Gives back all that can be without evicting: collects this thread's heaps, asks the other
    /// threads to collect theirs, destroys dead and unused cached resources, compacts, purges the
    /// nursery, and gives back host memory: what is unused, the spills of arrays that are resident
    /// again, and what moving the other spills together frees.
    pub fn perform_gc(&self) -> Result<GcReport> {
        self.sampled(|| self.ladder.reclaim(false))
    }

    /// As [`perform_gc`](Self::perform_gc), and also evicts every array that no guard, pin or graph
    /// holds, as far as the spill limit allows, whether or not automatic eviction is on.
    pub fn release_all(&self) -> Result<GcReport> {
        self.sampled(|| self.ladder.reclaim(true))
    }

    /// Changes the budget. Lowering it purges, collects, compacts and evicts as needed; if the
    /// arrays that must stay do not fit, it fails and the budget stays as it was.
    pub fn set_budget(&self, bytes: usize) -> Result<()> {
        self.sampled(|| self.ladder.set_budget(bytes))
    }

    /// Samples the timeline before and after a call.
    #[cold]
    fn sampled<R>(&self, call: impl FnOnce() -> R) -> R {
        self.memory().sample();
        let result = call();
        self.memory().sample();
        result
    }

    pub(crate) fn heaps_here(&self) -> Vec<Heap> {
        self.ladder.collectors.heaps_here()
    }

    /// For safe points in code that must not keep the runtime alive.
    #[cfg(feature = "cufft")]
    pub(crate) fn weak_ladder(&self) -> std::sync::Weak<Ladder> {
        Arc::downgrade(&self.ladder)
    }

    pub(crate) fn resources(&self) -> &Resources {
        &self.ladder.resources
    }

    pub(crate) fn foreign_at_start(&self) -> Option<usize> {
        self.foreign_at_start
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Arc<DeviceState> {
        &self.ladder.memory
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime")
            .field("backend", &self.backend)
            .field("device", &self.device_name())
            .finish()
    }
}

//! A GPU-aware tracing garbage collector.
//!
//! gpugc owns both a program's object graph and its GPU memory. So it can collect under device
//! pressure, and move or evict arrays between uses: an allocation fails only when the arrays in use
//! at that moment do not fit.
//!
//! | To | Start at |
//! |---|---|
//! | choose a device and a budget | [`Runtime`], [`Builder`] |
//! | hold data | [`Array`] |
//! | run kernels and libraries on it | [`ReadGuard`], [`WriteGuard`], [`Stream`] |
//! | recompute arrays rather than spill them | [`Runtime::compute`] |
//! | use more data than fits | [`Array::slice`], [`Runtime::file_array`], [`Builder::disk`] |
//! | share arrays between threads and tasks | [`Stream::with_patience`], [`Ticket`] |
//! | overlap transfers with kernels | [`Staging`] |
//! | hold arrays in objects that form cycles | [`Heap`], [`Gc`], [`Runtime::attach`] |
//! | use another language's collector | [`Runtime::attach_hook`] |
//! | make room for libraries, and manage their handles | [`Runtime::retry`], [`ResourceKind`] |
//! | serve as another library's allocator | [`Runtime::alloc_immovable`], [`Runtime::adopt_raw_stream`] |
//! | find where the memory went | [`Runtime::report`], [`inspect`] |
//! | test without a GPU | [`sim`] |
//!
//! ```
#![doc = include_str!("../examples/quickstart.rs")]
//! ```

#[cfg(not(all(unix, target_pointer_width = "64")))]
compile_error!("gpugc needs a 64-bit Unix system");

mod array;
mod backend;
mod error;
mod info;
pub mod inspect;
mod interop;
mod lineage;
mod log;
#[cfg(all(test, gpugc_loom))]
mod loom_models;
mod memory;
mod nursery;
mod order;
mod pressure;
mod resource;
mod runtime;
mod shim;
mod size;
mod space;
mod spill;
mod stream;
mod sync;
mod table;
mod thread;
mod trace;
mod transfer;
mod tuning;

pub use gpugc_collector::bare::Trace;
pub use gpugc_collector::{
    ByAddress, Closure, Collection, Depth, Gc, GcCell, GraphNode, Heap, HeapStats, Remote, Request,
    Tracer, Weak, WeakHeap, WeakMap, unsize,
};
pub use gpugc_derive::RuntimeTrace as Trace;
pub use {bytemuck, cudarc};

pub use self::array::{
    Array, Output, Outputs, Pin, ReadGuard, Reading, Wants, WeakArray, WriteGuard, Writing,
};
pub use self::error::{Error, OutOfMemory, Result};
pub use self::info::{ArrayInfo, ResourceInfo, Stats};
pub use self::inspect::{Report, Timeline};
#[cfg(feature = "cufft")]
pub use self::interop::fft;
pub use self::interop::{CudaRead, CudaWrite, Launch};
pub use self::pressure::{Attached, Eviction, GcReport, Polled, Pressure, SharedHook};
pub use self::resource::{Resource, ResourceGuard, ResourceKind};
pub use self::runtime::{Backend, Builder, Runtime};
pub use self::size::Bytes;
pub use self::stream::{Graph, Stream};
pub use self::transfer::{Rectangle, Staging, Ticket};

/// The simulator behind [`Backend::Sim`], for testing without a GPU.
pub mod sim {
    pub use crate::backend::sim::{Call, SimStream, Simulator, SimulatorBuilder, Usage};
    pub use crate::interop::SimLaunch;
}

/// Runs the page's listings as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
struct EmbeddingPage;

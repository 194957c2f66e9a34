//! Streams, and what is ordered on them: borrows of arrays, recipes and graphs.

mod borrow;
mod borrow_set;
mod download;
mod fast_path;
mod footprint;
mod graph;
mod load;
mod partial;
mod raw_guard;
mod recipe;
mod recompute;
mod recompute_on_host;
mod state;
mod stress;
mod uses;
mod wait;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaStream;

pub(crate) use self::borrow::{Borrow, BorrowRequest, Purpose};
pub(crate) use self::download::{read_contents, read_locked};
pub use self::graph::Graph;
pub(crate) use self::partial::RangeLock;
pub(crate) use self::raw_guard::{RawGuard, RawGuards};
pub(crate) use self::recipe::{CallSite, Draft, Shape};
use self::state::ThreadStream;
pub(crate) use self::state::{StreamState, StreamUse};
pub(crate) use self::stress::Stress;
use crate::backend::RawStream;
use crate::backend::cuda::CudaDevice;
use crate::error::{Error, Result};
use crate::memory::{BlockAllocator, DeviceState, WaitState};
use crate::order::{KeepAlive, Recording, drop_owner};
use crate::sync::{Mutex, Rank};
use crate::thread::{self, ThreadId};
use crate::tuning::THREADS_KEPT;

pub(crate) const NOT_CUDA: Error = Error::Unsupported("only the CUDA back end has CUDA objects");

/// A queue of device work. Work on one stream runs in order, and the runtime orders work on
/// different streams wherever it touches the same array.
///
/// Made by [`Runtime::stream`](crate::Runtime::stream), or adopted from the caller with
/// [`Runtime::adopt_stream`](crate::Runtime::adopt_stream). Clones are the same stream.
///
/// ```
/// # let rt = gpugc::Runtime::builder().build()?;
/// # let stream = rt.stream()?;
/// let other = rt.stream()?;
/// let array = rt.alloc::<u8>(3, &stream)?;
/// array.copy_from(&[1, 2, 3], &stream)?;
/// assert_eq!(array.to_vec(&other)?, [1, 2, 3]); // `other` waits for the copy
/// # Ok::<(), gpugc::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    inner: Arc<Inner>,
    /// In place of the runtime's.
    patience: Option<Duration>,
}

struct Inner {
    states: States,
    cuda: Option<Arc<CudaStream>>,
    memory: Arc<DeviceState>,
}

enum States {
    One(Arc<StreamState>),
    /// CUDA's per-thread stream. The most recent thread is last.
    PerThread {
        keep: KeepAlive,
        allocator: Arc<dyn BlockAllocator>,
        states: Mutex<Vec<(ThreadId, Arc<StreamState>)>>,
    },
}

/// A caller's stream.
pub(crate) struct Adoption {
    pub(crate) stream: RawStream,
    /// cudarc's handle to it, of which `keep` holds a clone.
    pub(crate) cuda: Option<Arc<CudaStream>>,
    pub(crate) keep: KeepAlive,
    /// The per-thread stream ignores this, and records eagerly.
    pub(crate) events: Recording,
}

impl Stream {
    fn new(inner: Inner) -> Self {
        Self { inner: Arc::new(inner), patience: None }
    }

    /// A new stream, for a call that came with another runtime's.
    pub(crate) fn of(memory: &Arc<DeviceState>) -> Result<Self> {
        let allocator = memory.allocator.get().and_then(std::sync::Weak::upgrade);
        let gone = Error::Unsupported("the array's runtime and all its streams are gone");
        Self::owned(memory, allocator.ok_or(gone)?)
    }

    pub(crate) fn owned(
        memory: &Arc<DeviceState>,
        allocator: Arc<dyn BlockAllocator>,
    ) -> Result<Self> {
        let id = memory.order.open_owned()?;
        let device = memory.driver().device::<CudaDevice>();
        let cuda = device.and_then(|device| device.stream(memory.order.raw_stream(id)));
        let states = States::One(StreamState::new(memory, allocator, id, None));
        Ok(Self::new(Inner { states, cuda, memory: Arc::clone(memory) }))
    }

    pub(crate) fn adopted(
        memory: &Arc<DeviceState>,
        allocator: Arc<dyn BlockAllocator>,
        Adoption { stream, cuda, keep, events }: Adoption,
    ) -> Result<Self> {
        let states = if stream == RawStream::PER_THREAD {
            States::PerThread {
                keep,
                allocator,
                states: Mutex::with_default(Rank::PerThreadStreams),
            }
        } else {
            States::One(StreamState::adopt(memory, allocator, stream, keep, events)?)
        };
        Ok(Self::new(Inner { states, cuda, memory: Arc::clone(memory) }))
    }

    /// The cudarc stream, for cuBLAS handles, cuFFT plans and launches.
    ///
    /// Work on an array must be queued while its guard is open. Capture graphs through
    /// [`capture`](Self::capture) only: cudarc's own graphs keep no array in place.
    #[inline]
    pub fn cuda(&self) -> Result<&Arc<CudaStream>> {
        match &self.inner.cuda {
            Some(cuda) => Ok(cuda),
            None => Err(NOT_CUDA),
        }
    }

    #[inline]
    pub(crate) fn wait_state(&self) -> WaitState<'_> {
        WaitState::new(self.memory(), self.patience)
    }

    pub(crate) fn begin_use(&self, memory: &Arc<DeviceState>) -> Result<StreamUse<'_>> {
        StreamUse::begin(self.state(memory)?)
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Arc<DeviceState> {
        &self.inner.memory
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner, &other.inner)
    }

    /// The stream's state, unless each thread has its own.
    #[inline(always)]
    fn shared_state(&self) -> Option<&Arc<StreamState>> {
        match &self.inner.states {
            States::One(stream_state) => Some(stream_state),
            States::PerThread { .. } => None,
        }
    }

    /// As [`state`](Self::state), for the fast path: `None` in place of an error or a per-thread
    /// state.
    #[inline(always)]
    pub(crate) fn usable_state(&self, memory: &Arc<DeviceState>) -> Option<&StreamState> {
        self.shared_state()
            .map(|stream_state| &**stream_state)
            .filter(|stream_state| stream_state.serves(memory))
    }

    /// The stream's state for this thread, if the stream is of this runtime and the runtime is
    /// usable.
    #[inline(always)]
    pub(crate) fn state(&self, memory: &Arc<DeviceState>) -> Result<ThreadStream<'_>> {
        if !Arc::ptr_eq(memory, self.memory()) {
            return Err(Error::Foreign("stream"));
        }
        memory.driver().check()?;
        match &self.inner.states {
            States::One(stream_state) => Ok(ThreadStream::Borrowed(stream_state)),
            States::PerThread { keep, allocator, states } => {
                per_thread_state(memory, allocator, keep, states).map(ThreadStream::Shared)
            }
        }
    }
}

#[cold]
fn per_thread_state(
    memory: &Arc<DeviceState>,
    allocator: &Arc<dyn BlockAllocator>,
    keep: &KeepAlive,
    states: &Mutex<Vec<(ThreadId, Arc<StreamState>)>>,
) -> Result<Arc<StreamState>> {
    let mut known = states.lock();
    if let Some(position) = known.iter().rposition(|&(thread, _)| thread == thread::id()) {
        let stream_state = Arc::clone(&known[position].1);
        known[position..].rotate_left(1);
        return Ok(stream_state);
    }
    drop(known);
    let (allocator, keep) = (Arc::clone(allocator), Arc::clone(keep));
    let stream_state =
        StreamState::adopt(memory, allocator, RawStream::PER_THREAD, keep, Recording::Eager)?;
    let mut known = states.lock();
    known.push((thread::id(), Arc::clone(&stream_state)));
    // Closing a stream drops its owner, which is user code.
    let _dropped_after_the_lock = (known.len() > THREADS_KEPT).then(|| known.remove(0));
    drop(known);
    Ok(stream_state)
}

impl Drop for Inner {
    fn drop(&mut self) {
        // The stream's state must hold the last cudarc handle, so that it can destroy the stream in
        // the right context. In a forked child the stream must not be destroyed at all.
        let cuda = self.cuda.take();
        if self.memory.driver().forked() {
            std::mem::forget(cuda);
            if let States::PerThread { keep, .. } = &self.states {
                std::mem::forget(Arc::clone(keep));
            }
        } else if let States::PerThread { keep, .. } = &mut self.states {
            drop_owner((cuda, std::mem::replace(keep, Arc::new(()))), self.memory.driver());
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.memory().driver().info().name).finish()
    }
}

//! Streams, and the lanes behind them.

mod at_once;
mod borrow;
mod graph;
mod load;
mod raw_guard;
mod state;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::CudaStream;

pub(crate) use self::borrow::{Access, Hold, Purpose, Want};
pub use self::graph::Graph;
pub(crate) use self::load::{Granted, obtain};
pub(crate) use self::raw_guard::{Open, Opened};
use self::state::ThreadLane;
pub(crate) use self::state::{OpenLane, Visit};
use crate::backend::RawStream;
use crate::backend::cuda::CudaDevice;
use crate::error::{Error, Result};
use crate::memory::{Memory, Supply};
use crate::order::{Keep, Recording, drop_owner};
use crate::sync::Mutex;
use crate::thread::{self, ThreadId};

pub(crate) const NOT_CUDA: Error = Error::Unsupported("only the CUDA back end has CUDA objects");

/// The per-thread stream keeps lanes for this many threads; one that comes back gets a new lane.
const THREADS_KEPT: usize = 128;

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
pub struct Stream(Arc<Inner>);

struct Inner {
    lanes: Lanes,
    cuda: Option<Arc<CudaStream>>,
    memory: Arc<Memory>,
}

enum Lanes {
    One(Arc<OpenLane>),
    /// CUDA's per-thread stream. The most recent thread is last.
    PerThread {
        keep: Keep,
        supply: Arc<dyn Supply>,
        lanes: Mutex<Vec<(ThreadId, Arc<OpenLane>)>>,
    },
}

/// A caller's stream.
pub(crate) struct Adoption {
    pub(crate) stream: RawStream,
    /// If there is one, `keep` holds it too.
    pub(crate) cuda: Option<Arc<CudaStream>>,
    pub(crate) keep: Keep,
    /// The per-thread stream's are eager whatever this says.
    pub(crate) events: Recording,
}

impl Stream {
    pub(crate) fn owned(memory: &Arc<Memory>, supply: Arc<dyn Supply>) -> Result<Self> {
        let lane = memory.order.open_owned()?;
        let device = memory.driver().device::<CudaDevice>();
        let cuda = device.and_then(|device| device.stream(memory.order.stream(lane)));
        let lanes = Lanes::One(OpenLane::new(memory, supply, lane, None));
        Ok(Self(Arc::new(Inner { lanes, cuda, memory: Arc::clone(memory) })))
    }

    pub(crate) fn adopted(
        memory: &Arc<Memory>,
        supply: Arc<dyn Supply>,
        Adoption { stream, cuda, keep, events }: Adoption,
    ) -> Result<Self> {
        let lanes = if stream == RawStream::PER_THREAD {
            Lanes::PerThread { keep, supply, lanes: Mutex::default() }
        } else {
            Lanes::One(OpenLane::adopt(memory, supply, stream, keep, events)?)
        };
        Ok(Self(Arc::new(Inner { lanes, cuda, memory: Arc::clone(memory) })))
    }

    /// The cudarc stream, for cuBLAS handles, cuFFT plans and launches.
    ///
    /// Work on an array must be queued while its guard is open. Capture graphs through
    /// [`capture`](Self::capture) only: cudarc's own graphs keep no array in place.
    #[inline]
    pub fn cuda(&self) -> Result<&Arc<CudaStream>> {
        match &self.0.cuda {
            Some(cuda) => Ok(cuda),
            None => Err(NOT_CUDA),
        }
    }

    pub(crate) fn visit(&self, memory: &Arc<Memory>) -> Result<Visit<'_>> {
        let lane = self.lane(memory)?;
        // Counted first, so that a capture that is starting either sees the visit or is seen.
        *lane.visits.lock() += 1;
        let visit = Visit { lane, on_its_thread: PhantomData };
        visit.lane.refuse_capture().map(|()| visit)
    }

    #[inline]
    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.0.memory
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The lane, unless each thread has its own.
    #[inline(always)]
    pub(crate) fn one_lane(&self) -> Option<&Arc<OpenLane>> {
        match &self.0.lanes {
            Lanes::One(lane) => Some(lane),
            Lanes::PerThread { .. } => None,
        }
    }

    /// As [`lane`](Self::lane), where that would succeed and cost no count.
    #[inline(always)]
    pub(crate) fn sole_lane(&self, memory: &Arc<Memory>) -> Option<&OpenLane> {
        self.one_lane().map(|lane| &**lane).filter(|lane| lane.serves(memory))
    }

    /// This thread's lane, if the stream is of this runtime and the runtime is usable.
    #[inline(always)]
    pub(crate) fn lane(&self, memory: &Arc<Memory>) -> Result<ThreadLane<'_>> {
        if !Arc::ptr_eq(memory, self.memory()) {
            return Err(Error::Foreign("stream"));
        }
        memory.driver().check()?;
        match &self.0.lanes {
            Lanes::One(lane) => Ok(ThreadLane::Borrowed(lane)),
            Lanes::PerThread { keep, supply, lanes } => {
                per_thread_lane(memory, supply, keep, lanes).map(ThreadLane::Shared)
            }
        }
    }
}

#[cold]
fn per_thread_lane(
    memory: &Arc<Memory>,
    supply: &Arc<dyn Supply>,
    keep: &Keep,
    lanes: &Mutex<Vec<(ThreadId, Arc<OpenLane>)>>,
) -> Result<Arc<OpenLane>> {
    let mut known = lanes.lock();
    if let Some(position) = known.iter().rposition(|&(thread, _)| thread == thread::id()) {
        let lane = Arc::clone(&known[position].1);
        known[position..].rotate_left(1);
        return Ok(lane);
    }
    drop(known);
    let (supply, keep) = (Arc::clone(supply), Arc::clone(keep));
    let lane = OpenLane::adopt(memory, supply, RawStream::PER_THREAD, keep, Recording::Eager)?;
    let mut known = lanes.lock();
    known.push((thread::id(), Arc::clone(&lane)));
    if known.len() > THREADS_KEPT {
        known.remove(0);
    }
    Ok(lane)
}

impl Drop for Inner {
    fn drop(&mut self) {
        // The lane must have the last handle, to destroy the stream in the right context. In a
        // forked child nobody may.
        let cuda = self.cuda.take();
        if self.memory.driver().forked() {
            std::mem::forget(cuda);
            if let Lanes::PerThread { keep, .. } = &self.lanes {
                std::mem::forget(Arc::clone(keep));
            }
        } else if let Lanes::PerThread { keep, .. } = &mut self.lanes {
            drop_owner((cuda, std::mem::replace(keep, Arc::new(()))), self.memory.driver());
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.memory().driver().info().name).finish()
    }
}

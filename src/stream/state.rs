//! What the runtime keeps for one open stream.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::footprint::Footprint;
use crate::backend::RawStream;
use crate::error::{Error, Result};
use crate::memory::{BlockAllocator, DeviceState};
use crate::order::{
    FOREIGN_CAPTURE, Fences, KeepAlive, Recording, Stamp, StreamId, StreamRef, StreamSource,
};
use crate::shim::AtomicU64;
use crate::sync::{Mutex, Rank};
use crate::thread;

pub(super) const CAPTURING: Error = Error::Capture(
    "a stream that is capturing cannot wait, transfer, use a resource or start another",
);

/// An open stream. Dropping it closes the stream's nursery and clock.
pub(crate) struct StreamState {
    pub(crate) reference: StreamRef,
    pub(crate) memory: Arc<DeviceState>,
    /// The thread that is capturing a graph on it, or zero.
    pub(super) capturer: AtomicU64,
    /// How many [`StreamUse`]s there are.
    pub(crate) uses: Mutex<usize>,
    pub(super) footprint: Mutex<Footprint>,
    pub(crate) allocator: Arc<dyn BlockAllocator>,
    /// Only a hint, so threads may overwrite each other's sums.
    pub(super) touched_since_event: std::sync::atomic::AtomicUsize,
}

impl StreamState {
    pub(crate) fn new(
        memory: &Arc<DeviceState>,
        allocator: Arc<dyn BlockAllocator>,
        id: StreamId,
        adopted: Option<Recording>,
    ) -> Arc<Self> {
        static LIVES: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
        memory.nurseries.open(id);
        Arc::new(Self {
            reference: StreamRef { id, life: LIVES.fetch_add(1, Relaxed), adopted },
            memory: Arc::clone(memory),
            capturer: AtomicU64::new(0),
            uses: Mutex::with_default(Rank::StreamUses),
            footprint: Mutex::with_default(Rank::Footprint),
            allocator,
            touched_since_event: 0.into(),
        })
    }

    pub(crate) fn adopt(
        memory: &Arc<DeviceState>,
        allocator: Arc<dyn BlockAllocator>,
        raw: RawStream,
        keep: KeepAlive,
        events: Recording,
    ) -> Result<Arc<Self>> {
        let source =
            StreamSource::Adopted { stream: raw, _keep: keep, thread: thread::id(), events };
        Ok(Self::new(memory, allocator, memory.order.open(source)?, Some(events)))
    }

    #[inline]
    pub(crate) fn id(&self) -> StreamId {
        self.reference.id
    }

    /// Whether the stream is of this runtime, and the runtime is usable.
    #[inline(always)]
    pub(super) fn serves(&self, memory: &Arc<DeviceState>) -> bool {
        Arc::ptr_eq(memory, &self.memory) && memory.driver().is_usable()
    }

    #[inline]
    pub(super) fn is_adopted(&self) -> bool {
        self.reference.adopted.is_some()
    }

    #[inline]
    pub(crate) fn raw(&self) -> RawStream {
        self.memory.order.raw_stream(self.id())
    }

    /// Whether this thread is capturing on the stream. Any other capture is an error, since the
    /// work would join a graph that does not keep its arrays in place.
    #[inline]
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        if self.is_adopted()
            && self.memory.driver().call(|device| device.is_capturing(self.raw()))?
        {
            return Err(FOREIGN_CAPTURE);
        }
        match self.capturer.load(Relaxed) {
            0 => Ok(false),
            capturer if capturer == thread::id() => Ok(true),
            _ => Err(Error::Capture("another thread is capturing on this stream")),
        }
    }

    /// Whether no thread is capturing through `Stream::capture`.
    #[inline]
    pub(super) fn is_free_of_captures(&self) -> bool {
        self.capturer.load(Relaxed) == 0
    }

    pub(crate) fn refuse_capture(&self) -> Result<()> {
        if self.is_capturing()? { Err(CAPTURING) } else { Ok(()) }
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if !self.memory.driver().forked() {
            self.memory.nurseries.close(self.id());
            self.memory.order.close(self.id());
        }
    }
}

/// A stream's state for this thread. Only CUDA's per-thread stream needs a strong reference.
#[derive(Clone)]
pub(crate) enum ThreadStream<'s> {
    Borrowed(&'s Arc<StreamState>),
    Shared(Arc<StreamState>),
}

impl Deref for ThreadStream<'_> {
    type Target = Arc<StreamState>;

    #[inline]
    fn deref(&self) -> &Arc<StreamState> {
        match self {
            Self::Borrowed(stream) => stream,
            Self::Shared(stream) => stream,
        }
    }
}

/// Keeps a capture from beginning on a stream while a resource's guard or an upload is using it.
pub(crate) struct StreamUse<'s> {
    stream: ThreadStream<'s>,
    on_its_thread: PhantomData<*const ()>,
}

impl<'s> StreamUse<'s> {
    pub(crate) fn begin(stream: ThreadStream<'s>) -> Result<Self> {
        // Counting comes first, so that a capture that is starting either sees this or is seen.
        *stream.uses.lock() += 1;
        let begun = Self { stream, on_its_thread: PhantomData };
        begun.stream.refuse_capture().map(|()| begun)
    }

    pub(crate) fn wait(&self, fences: &Fences) -> Result<()> {
        self.stream.memory.order.wait_all(self.stream.id(), fences)
    }

    pub(crate) fn stamp(&self) -> Stamp {
        self.stream.reference.stamp(&self.stream.memory.order)
    }
}

impl Drop for StreamUse<'_> {
    fn drop(&mut self) {
        if !self.stream.memory.driver().forked() {
            *self.stream.uses.lock() -= 1;
        }
    }
}

//! Making streams, and adopting the caller's.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::Runtime;
use crate::backend::RawStream;
use crate::backend::sim::{SimDevice, SimStream};
use crate::error::{Error, Result};
use crate::order::Recording;
use crate::stream::{Adoption, Stream};

/// CUDA's other name for the null stream.
const CU_STREAM_LEGACY: usize = 1;

impl Runtime {
    /// A new stream. Up to 65,533 can exist at once.
    pub fn stream(&self) -> Result<Stream> {
        Stream::owned(self.memory(), self.ladder.clone())
    }

    /// The caller's stream, which may be the legacy or the per-thread default stream. Each guard on
    /// it records an event as it ends, so it is a little slower than [`stream`](Self::stream).
    pub fn adopt_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        if stream.context() != self.cuda()? {
            return Err(Error::Foreign("CUDA stream"));
        }
        let (cuda, keep) = (Some(Arc::clone(stream)), stream.clone());
        let stream = RawStream(stream.cu_stream().expose_provenance());
        self.adopt(Adoption { stream, cuda, keep, events: Recording::Eager })
    }

    /// As [`adopt_stream`](Self::adopt_stream), on the simulator.
    pub fn adopt_sim_stream(&self, stream: &SimStream) -> Result<Stream> {
        self.memory().driver().check()?;
        if !self.memory().driver().device::<SimDevice>().is_some_and(|own| stream.belongs_to(own)) {
            return Err(Error::Foreign("simulated stream"));
        }
        let keep = Arc::new(stream.clone());
        self.adopt(Adoption { stream: stream.raw(), cuda: None, keep, events: Recording::Eager })
    }

    /// The caller's `CUstream` or `cudaStream_t`, for serving as another library's allocator. On
    /// the host back end the handle is only a name. Adopt a stream once and clone the result, since
    /// each adoption has a nursery of its own.
    ///
    /// As on a stream that the runtime made, an event is recorded only when something has to wait,
    /// so ending a guard or a pin calls no driver. While the stream is capturing a graph, calls
    /// that would have to wait for its earlier work fail with [`Error::Capture`].
    ///
    /// `owner` is dropped, on any thread, once the last handle, guard and pin of the stream are
    /// gone and its last event is recorded. If a capture prevents that, the next purge tries again.
    /// Until then an owner that holds the runtime keeps it alive.
    ///
    /// # Safety
    ///
    /// The handle is a default stream or a stream of the runtime's context. It stays valid until
    /// `owner` is dropped, and for as long as any clone of [`Stream::cuda`] is used. No capture
    /// begins on it while another thread, the idle trim's included, is in a call of this runtime
    /// or of another on the same device.
    pub unsafe fn adopt_raw_stream(
        &self,
        raw: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        self.memory().driver().check()?;
        let stream = match raw.expose_provenance() {
            CU_STREAM_LEGACY => RawStream::LEGACY,
            handle => RawStream(handle),
        };
        // SAFETY: the caller vouches for the stream's context and its life.
        let cuda =
            self.cuda().ok().map(|context| unsafe { context.wrap_borrowed_stream(raw.cast()) });
        let keep = Arc::new((cuda.clone(), owner));
        self.adopt(Adoption { stream, cuda, keep, events: Recording::Lazy })
    }

    fn adopt(&self, adoption: Adoption) -> Result<Stream> {
        Stream::adopted(self.memory(), self.ladder.clone(), adoption)
    }
}

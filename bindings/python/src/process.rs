//! The process's one runtime, which is never closed, and the streams that it has adopted.
//!
//! Libraries free memory from static destructors, after the interpreter has gone, so everything that
//! a free needs is here and none of it is Python's.
//!
//! The runtime may record an event on an adopted stream at any time, so it adopts only streams that
//! are sure to stay alive. Any other stream is *foreign*, such as an `ExternalStream` or a DLPack
//! consumer's, and is used only during the call that names it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpugc::{Backend, Pin, Pressure, Runtime, SharedHook, Stream};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::cuda::{Context, RawStream};
use crate::error::Result;

static PROCESS: OnceLock<Process> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

pub(crate) struct Process {
    pub(crate) rt: Runtime,
    pub(crate) device: usize,
    /// For `gpugc.Array`, and in place of foreign streams.
    pub(crate) stream: Stream,
    /// `None` on a back end other than CUDA.
    pub(crate) cuda: Option<Context>,
    streams: Streams,
    _collector: SharedHook,
}

#[derive(Default)]
struct Streams {
    /// The adopted streams that last as long as the process.
    permanent: RwLock<FxHashMap<RawStream, &'static Stream>>,
    /// The legacy default stream is the commonest of those, so it is found without a lock.
    legacy: OnceLock<&'static Stream>,
    /// Freed pins that are kept until the runtime's stream can be made to wait for foreign streams.
    unfenced: Mutex<Vec<Pin>>,
}

impl Process {
    /// Makes `rt` the process's runtime. The caller holds the settings' lock, so this happens once.
    pub(crate) fn install(
        rt: Runtime,
        device: usize,
        on_pressure: fn(Pressure),
    ) -> Result<&'static Self> {
        let stream = rt.stream()?;
        let cuda =
            (rt.backend() == Backend::Cuda).then(|| Context::new(&rt, &stream)).transpose()?;
        let _collector = rt.attach_shared_hook(on_pressure);
        let streams = Streams::default();
        Ok(PROCESS.get_or_init(|| Self { rt, device, stream, cuda, streams, _collector }))
    }

    /// Adopts `raw` if it is never destroyed: it is a default stream, was adopted here before, or
    /// `is_permanent` says so. Gives `None` for any other stream.
    ///
    /// # Safety
    ///
    /// `is_permanent` is true only of a stream of this device that is never destroyed.
    #[inline]
    pub(crate) unsafe fn permanent_stream(
        &self,
        raw: RawStream,
        is_permanent: impl FnOnce() -> bool,
    ) -> Result<Option<&Stream>> {
        let Streams { permanent, legacy, .. } = &self.streams;
        let known = legacy.get().filter(|_| raw == RawStream::LEGACY).copied();
        let known = known.or_else(|| permanent.read().get(&raw).copied());
        if known.is_some() || !raw.is_default() && !is_permanent() {
            return Ok(known);
        }
        // SAFETY: the stream is never destroyed. The manual tells users when a capture may begin.
        let adopted = unsafe { self.rt.adopt_raw_stream(raw.handle().cast(), ()) }?;
        let kept = *permanent.write().entry(raw).or_insert_with(|| Box::leak(Box::new(adopted)));
        Ok(Some(if raw == RawStream::LEGACY { legacy.get_or_init(|| kept) } else { kept }))
    }

    /// Makes the runtime's stream wait for all the work on the device, then frees the kept pins.
    pub(crate) fn follow_foreign_streams(&self) -> Result<()> {
        let mut waiting = std::mem::take(&mut *self.streams.unfenced.lock());
        let fenced = self.cuda.as_ref().map_or(Ok(()), |cuda| cuda.follow_everything());
        fenced.inspect_err(|_| self.streams.unfenced.lock().append(&mut waiting))
    }

    /// Keeps a pin until [`Self::follow_foreign_streams`] succeeds, which it cannot during a capture.
    pub(crate) fn free_later(&self, pin: Option<Pin>) {
        self.streams.unfenced.lock().extend(pin);
    }

    /// Tries again to free the kept pins. Returns whether there were any.
    pub(crate) fn free_unfenced(&self) -> Result<bool> {
        let any = !self.streams.unfenced.lock().is_empty();
        if any { self.follow_foreign_streams().map(|()| true) } else { Ok(false) }
    }

    /// Fails if the stream is capturing a graph.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    #[inline]
    pub(crate) unsafe fn refuse_capture(&self, raw: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        self.cuda.as_ref().map_or(Ok(()), |cuda| unsafe { cuda.refuse_capture(raw) })
    }
}

/// The runtime, if it is open and this is not a forked child.
#[inline]
pub(crate) fn opened() -> Option<&'static Process> {
    PROCESS.get().filter(|_| !FORKED.load(Relaxed))
}

/// Called in a forked child. It uses only atomics, so it is async-signal-safe.
pub(crate) fn note_fork(was_opening: bool) {
    FORKED.fetch_or(PROCESS.get().is_some() || was_opening, Relaxed);
}

/// Fails in a child that was forked while the runtime was open or opening, since any lock may be held
/// there by a thread that no longer exists.
pub(crate) fn refuse_fork() -> Result<()> {
    if FORKED.load(Relaxed) { Err(gpugc::Error::Forked.into()) } else { Ok(()) }
}

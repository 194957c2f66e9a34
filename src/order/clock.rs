//! One stream's clock.
//!
//! Stamping only reads `now`. To cover a stamp with an event, the clock first ticks and then
//! records: whoever read the old tick had already queued their work, so the event follows it. The
//! latest events are kept, and a stamp uses the earliest that covers it, to wait for no more than
//! it must.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rustc_hash::FxHashMap;

use super::batch::Batch;
use super::stamp::StreamId;
use crate::backend::{Driver, RawEvent, RawGraph, RawStream, Transfer};
use crate::error::{Error, Result};
use crate::shim::{AtomicU64, AtomicUsize};
use crate::sync::{Mutex, Rank};
use crate::thread::{self, ThreadId};
use crate::tuning::{EVENTS_KEPT, LAST_TRIES};

pub(crate) const FOREIGN_CAPTURE: Error =
    Error::Capture("the stream is capturing, and not through Stream::capture");

/// Keeps a caller's stream alive. Its drop may be user code.
pub(crate) type KeepAlive = Arc<dyn Any + Send + Sync>;

/// When a stream's events are recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recording {
    /// With each stamp, since the stream may be destroyed or capturing later.
    Eager,
    /// When something has to wait for a stamp, and at the stream's end.
    Lazy,
}

/// The stream behind a clock.
pub(crate) enum StreamSource {
    /// Made by the runtime, which destroys it.
    Owned(RawStream),
    /// The caller's, with whatever keeps it alive.
    Adopted { stream: RawStream, _keep: KeepAlive, thread: ThreadId, events: Recording },
}

impl StreamSource {
    pub(super) fn stream(&self) -> RawStream {
        match *self {
            Self::Owned(stream) | Self::Adopted { stream, .. } => stream,
        }
    }

    /// A handle on which an event, recorded from this thread, follows the stream's work.
    fn stream_for_events(&self) -> RawStream {
        match *self {
            Self::Adopted { stream: RawStream::PER_THREAD, thread, .. }
                if thread != thread::id() =>
            {
                RawStream::LEGACY
            }
            _ => self.stream(),
        }
    }
}

/// An event that follows all work stamped up to `tick`.
#[derive(Clone, Copy)]
pub(super) struct Recorded {
    pub(super) tick: u64,
    pub(super) event: RawEvent,
}

#[repr(align(128))]
pub(super) struct Clock {
    now: AtomicU64,
    /// Work stamped up to this tick is known to have finished.
    done: AtomicU64,
    stream: AtomicUsize,
    events: Mutex<Events>,
    /// The latest tick of each other stream that this stream already waits for.
    pub(super) awaited: Mutex<FxHashMap<StreamId, u64>>,
}

#[derive(Default)]
struct Events {
    source: Option<StreamSource>,
    recorded: VecDeque<Recorded>,
    spare: Vec<RawEvent>,
    batch: Batch,
    /// Whether stamps may exist that no event covers.
    has_uncovered_stamps: bool,
    capturing: bool,
}

impl Clock {
    pub(super) fn new(always_done: bool) -> Self {
        Self {
            now: AtomicU64::new(1),
            done: AtomicU64::new(if always_done { u64::MAX } else { 0 }),
            stream: AtomicUsize::new(0),
            events: Mutex::with_default(Rank::Events),
            awaited: Mutex::with_default(Rank::Awaited),
        }
    }

    #[inline]
    pub(super) fn now(&self) -> u64 {
        self.now.load(SeqCst)
    }

    #[inline]
    pub(super) fn is_done(&self, tick: u64) -> bool {
        tick <= self.done.load(Acquire)
    }

    pub(super) fn note_done(&self, tick: u64) {
        self.done.fetch_max(tick, Release);
    }

    #[inline]
    pub(super) fn stream(&self) -> RawStream {
        RawStream(self.stream.load(Relaxed))
    }

    pub(super) fn start(&self, source: StreamSource) {
        self.awaited.lock().clear();
        self.stream.store(source.stream().0, Relaxed);
        let mut events = self.events.lock();
        events.has_uncovered_stamps = false;
        events.source = Some(source);
    }

    /// Records an event that covers every stamp, and releases the stream. After an error it can be
    /// tried again. The caller holds no lock.
    pub(super) fn stop(&self, driver: &Driver) -> Result<()> {
        let mut events = self.events.lock();
        let lazy = matches!(
            events.source,
            Some(StreamSource::Owned(_) | StreamSource::Adopted { events: Recording::Lazy, .. })
        );
        if events.has_uncovered_stamps || lazy {
            match self.tick_and_record(&mut events, driver) {
                // The device runs nothing more, so there is nothing to cover.
                Err(Error::Fault(_)) if !matches!(events.source, Some(StreamSource::Owned(_))) => {}
                recorded => _ = recorded?,
            }
        }
        if let Some(StreamSource::Owned(stream)) = events.source {
            driver.call(|device| device.destroy_stream(stream))?;
        }
        let source = events.source.take();
        drop(events);
        if let Some(adopted @ StreamSource::Adopted { .. }) = source {
            drop_owner(adopted, driver);
        }
        Ok(())
    }

    pub(super) fn has_stream(&self) -> bool {
        self.events.lock().source.is_some()
    }

    /// The newest event, unless it is known to be complete.
    pub(super) fn last_recorded(&self) -> Option<Recorded> {
        self.events.lock().recorded.back().copied().filter(|recorded| !self.is_done(recorded.tick))
    }

    /// The earliest event that covers `tick`, recording one if need be. `None` if the work is done.
    ///
    /// The event may be recorded again while the caller uses it, but only on this stream and later,
    /// so it still covers `tick`.
    pub(super) fn event_for(&self, tick: u64, driver: &Driver) -> Result<Option<Recorded>> {
        let mut events = self.events.lock();
        if self.is_done(tick) {
            return Ok(None);
        }
        let earliest = events.recorded.partition_point(|recorded| recorded.tick < tick);
        match events.recorded.get(earliest) {
            Some(recorded) => Ok(Some(*recorded)),
            None => self.tick_and_record(&mut events, driver),
        }
    }

    /// Records an event now, for a stream that may be destroyed or capturing later. If that fails,
    /// the stamp is covered later as any other would be.
    pub(super) fn stamp_eagerly(&self, driver: &Driver) -> u64 {
        let mut events = self.events.lock();
        let tick = self.now();
        if !events.capturing && !self.is_done(tick) {
            events.has_uncovered_stamps = true;
            driver.in_cleanup(self.tick_and_record(&mut events, driver));
        }
        tick
    }

    /// # Safety
    ///
    /// As for [`Order::copy_in_batch`](super::Order::copy_in_batch).
    pub(super) unsafe fn add_to_batch(&self, copy: Transfer, driver: &Driver) -> Result<()> {
        let mut events = self.events.lock();
        if !events.batch.can_take(&copy) {
            self.tick_and_record(&mut events, driver)?;
        }
        // SAFETY: recording an event empties the batch, and the caller vouches for the copy.
        unsafe { events.batch.push(copy) };
        Ok(())
    }

    pub(super) fn end_batch(&self, driver: &Driver) -> Result<()> {
        let mut events = self.events.lock();
        if !events.batch.is_empty() {
            self.tick_and_record(&mut events, driver)?;
        }
        Ok(())
    }

    /// Records an event that covers the present tick without ending it, so that stamps made
    /// during the capture need no call on the stream. No guard may be open on the stream.
    pub(super) fn begin_capture(&self, driver: &Driver) -> Result<()> {
        let mut events = self.events.lock();
        let begun = self
            .record(&mut events, self.now(), driver)
            .and_then(|_| driver.call(|device| device.begin_capture(self.stream())));
        events.capturing = begun.is_ok();
        begun.inspect_err(|_| _ = self.now.fetch_add(1, SeqCst))
    }

    pub(super) fn end_capture(&self, driver: &Driver) -> Result<RawGraph> {
        let mut events = self.events.lock();
        events.capturing = false;
        self.now.fetch_add(1, SeqCst);
        // The call ends the capture even if it fails, but entering the context can fail first, and
        // a stream that is left capturing would swallow all later work.
        let mut tries_left = LAST_TRIES;
        loop {
            tries_left -= 1;
            let ended = driver.call_despite_fault(|device| {
                tries_left = 0;
                device.end_capture(self.stream())
            });
            if tries_left == 0 {
                return ended;
            }
            driver.in_cleanup(ended);
        }
    }

    fn tick_and_record(&self, events: &mut Events, driver: &Driver) -> Result<Option<Recorded>> {
        self.record(events, self.now.fetch_add(1, SeqCst), driver)
    }

    fn record(&self, events: &mut Events, tick: u64, driver: &Driver) -> Result<Option<Recorded>> {
        let Some(stream) = events.source.as_ref().map(StreamSource::stream_for_events) else {
            // The stream is gone, and its last event follows all that it ever did.
            return Ok(events.recorded.back().copied());
        };
        while let Some(oldest) = events.recorded.front()
            && (events.recorded.len() >= EVENTS_KEPT || self.is_done(oldest.tick))
        {
            events.spare.push(oldest.event);
            events.recorded.pop_front();
        }
        driver.call(|device| {
            // The event would become part of the graph, and order nothing outside it.
            if device.is_capturing(stream)? {
                return Err(FOREIGN_CAPTURE);
            }
            events.batch.queue(device, stream)?;
            let event = events.spare.pop().map_or_else(|| device.create_event(), Ok)?;
            // The owner of a lazy stream may have begun to capture since that check.
            let lazy = matches!(
                events.source,
                Some(StreamSource::Adopted { events: Recording::Lazy, .. })
            );
            let recorded = device.record(event, stream).and_then(|()| {
                if lazy && device.is_capturing(stream)? { Err(FOREIGN_CAPTURE) } else { Ok(()) }
            });
            recorded.inspect_err(|_| events.spare.push(event))?;
            events.recorded.push_back(Recorded { tick, event });
            events.has_uncovered_stamps = false;
            Ok(Some(Recorded { tick, event }))
        })
    }

    /// Destroys the events, and the stream if `stop` could not.
    pub(super) fn destroy(&self, driver: &Driver) {
        let Events { source, recorded, spare, .. } = std::mem::take(&mut *self.events.lock());
        for event in recorded.iter().map(|recorded| recorded.event).chain(spare) {
            driver.release(|device| device.destroy_event(event));
        }
        match source {
            Some(StreamSource::Owned(stream)) => {
                driver.release(|device| device.destroy_stream(stream));
            }
            Some(adopted) => drop_owner(adopted, driver),
            None => {}
        }
    }
}

/// Drops what keeps a caller's stream alive. The caller holds no lock.
pub(crate) fn drop_owner(keep: impl Sized, driver: &Driver) {
    let mut keep = Some(keep);
    let mut drop_it = || driver.contain("dropping a stream's owner", || drop(keep.take()));
    // cudarc's drop switches the thread's context, which leaving a call switches back.
    if !driver.release(|_| {
        drop_it();
        Ok(())
    }) {
        drop_it();
    }
}

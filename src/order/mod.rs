//! Stream order: who must wait for whom.
//!
//! Each stream has an id and a logical clock, and memory carries [`Fences`]: the stamps of the work
//! that last touched it. A stream need not wait for its own stamps, since it runs in order. For
//! another stream's stamp the device waits on an event, which is recorded when it is first needed.
//!
//! An id and its clock outlive their stream, so that old stamps keep their meaning. A later stream
//! that gets the id continues the same clock, and starts behind the last event of the earlier one.

mod batch;
mod clock;
mod peer;
mod per_stream;
mod stamp;
mod stream_ref;

use std::collections::VecDeque;
use std::sync::OnceLock;

use self::clock::{Clock, Recorded};
pub(crate) use self::clock::{FOREIGN_CAPTURE, KeepAlive, Recording, StreamSource, drop_owner};
pub(crate) use self::per_stream::PerStream;
pub(crate) use self::stamp::{Fences, Stamp, StreamId};
pub(crate) use self::stream_ref::StreamRef;
use crate::backend::{Driver, RawGraph, RawStream, Transfer};
use crate::error::{Error, Result};
use crate::sync::{Mutex, Rank};
use crate::tuning::{BUSY_IDS_KEPT, LAST_TRIES};

pub(crate) struct Order {
    pub(crate) driver: Driver,
    clocks: PerStream<Clock>,
    closed: Mutex<VecDeque<StreamId>>,
    /// The stream that waits for other runtimes' copies of this one's memory.
    for_peers: OnceLock<StreamId>,
}

impl Order {
    pub(crate) fn new(driver: Driver) -> Self {
        let (closed, for_peers) = (Mutex::with_default(Rank::ClosedStreams), OnceLock::new());
        Self { driver, clocks: PerStream::new(), closed, for_peers }
    }

    /// Makes a stream, and gives it an id.
    pub(crate) fn open_owned(&self) -> Result<StreamId> {
        let raw = self.driver.call(|device| device.create_stream())?;
        self.open(StreamSource::Owned(raw))
            .inspect_err(|_| _ = self.driver.release(|device| device.destroy_stream(raw)))
    }

    pub(crate) fn open(&self, source: StreamSource) -> Result<StreamId> {
        let mut closed = self.closed.lock();
        let (crowded, oldest) = (closed.len() > BUSY_IDS_KEPT, closed.pop_front());
        drop(closed);
        let reused = oldest.filter(|&stream| {
            let handed_over = self.hand_over(stream, source.stream(), crowded);
            let declined = self.driver.in_cleanup(handed_over) != Some(true);
            if declined {
                self.closed.lock().push_back(stream);
            }
            !declined
        });
        let stream = reused.map_or_else(|| self.new_id(), Ok)?;
        self.clock(stream).start(source);
        Ok(stream)
    }

    fn new_id(&self) -> Result<StreamId> {
        let _one_at_a_time = self.closed.lock();
        let stream = u16::try_from(self.clocks.count())
            .map_err(|_| Error::Unsupported("a runtime has at most 65,536 streams at once"))?;
        self.clocks.push(Clock::new(self.driver.info().immediate));
        Ok(StreamId(stream))
    }

    /// Puts `raw` behind all the work of a closed stream, whose id it is to get. Unless `forced`,
    /// it declines if that would take a wait. Returns whether it did.
    fn hand_over(&self, stream: StreamId, raw: RawStream, forced: bool) -> Result<bool> {
        let clock = self.clock(stream);
        clock.stop(&self.driver)?;
        let Some(last) = clock.last_recorded() else { return Ok(true) };
        if self.query(stream, last)? {
            return Ok(true);
        }
        self.driver.call(|device| {
            // The legacy stream cannot even be asked while a blocking stream is capturing.
            let waits = forced
                && match device.is_capturing(raw) {
                    Err(Error::Capture(_)) => false,
                    capturing => !capturing?,
                };
            if waits {
                device.wait(raw, last.event)?;
            }
            Ok(waits)
        })
    }

    pub(crate) fn close(&self, stream: StreamId) {
        self.driver.in_cleanup(self.clock(stream).stop(&self.driver));
        self.closed.lock().push_back(stream);
    }

    /// Tries again to release the closed streams that could not be released at the time.
    pub(crate) fn stop_closed(&self) {
        // They are taken off the list, so that no id is given to a new stream meanwhile.
        let mut closed = self.closed.lock();
        let (running, stopped) =
            closed.iter().partition(|&&stream| self.clock(stream).has_stream());
        *closed = stopped;
        drop(closed);
        VecDeque::into_iter(running).for_each(|stream| self.close(stream));
    }

    #[inline]
    fn clock(&self, stream: StreamId) -> &Clock {
        self.clocks.get(stream)
    }

    /// The driver's handle to an open stream.
    #[inline]
    pub(crate) fn raw_stream(&self, stream: StreamId) -> RawStream {
        self.clock(stream).stream()
    }

    /// Covers the work queued so far.
    #[inline]
    pub(crate) fn stamp(&self, stream: StreamId) -> Stamp {
        Stamp::new(stream, self.clock(stream).now())
    }

    /// As [`stamp`](Self::stamp), for one of the first streams, whose clock takes no call to find.
    #[inline(always)]
    pub(crate) fn stamp_fast(&self, stream: StreamId) -> Option<Stamp> {
        Some(Stamp::new(stream, self.clocks.get_near(stream)?.now()))
    }

    /// As [`stamp`](Self::stamp), with the event recorded at once, so that it covers no later work.
    #[inline(never)]
    pub(crate) fn stamp_eagerly(&self, stream: StreamId) -> Stamp {
        Stamp::new(stream, self.clock(stream).stamp_eagerly(&self.driver))
    }

    /// Whether the work is known to have finished. Makes no call.
    #[inline]
    pub(crate) fn is_done(&self, stamp: Stamp) -> bool {
        self.clock(stamp.stream()).is_done(stamp.tick())
    }

    /// Whether `stream` is known to have nothing to wait for. Makes no call.
    #[inline]
    pub(crate) fn is_clear(&self, fences: &Fences, stream: StreamId) -> bool {
        fences.is_only(stream) || self.others_are_done(fences, stream)
    }

    #[inline(never)]
    fn others_are_done(&self, fences: &Fences, stream: StreamId) -> bool {
        fences.iter().all(|stamp| stamp.stream() == stream || self.is_done(stamp))
    }

    #[inline]
    pub(crate) fn prune(&self, fences: &mut Fences) {
        fences.retain(|stamp| !self.is_done(stamp));
    }

    /// Makes later work on `stream` follow the fences. The host does not wait.
    #[inline]
    pub(crate) fn wait_all(&self, stream: StreamId, fences: &Fences) -> Result<()> {
        if fences.is_only(stream) {
            return Ok(());
        }
        fences.iter().try_for_each(|stamp| self.wait(stream, stamp))
    }

    #[inline]
    pub(crate) fn wait(&self, stream: StreamId, stamp: Stamp) -> Result<()> {
        if stamp.stream() == stream || self.is_done(stamp) {
            return Ok(());
        }
        self.wait_across(stream, stamp)
    }

    fn wait_across(&self, stream: StreamId, stamp: Stamp) -> Result<()> {
        let mut awaited = self.clock(stream).awaited.lock();
        let awaited = awaited.entry(stamp.stream()).or_default();
        if *awaited < stamp.tick()
            && let Some(recorded) = self.event_for(stamp)?
        {
            self.driver.call(|device| device.wait(self.raw_stream(stream), recorded.event))?;
            *awaited = recorded.tick;
        }
        Ok(())
    }

    /// As [`wait`](Self::wait), for a stream that the runtime does not know.
    pub(crate) fn wait_on_foreign(&self, raw: RawStream, stamp: Stamp) -> Result<()> {
        let Some(recorded) = self.event_for(stamp)? else { return Ok(()) };
        self.driver.call(|device| device.wait(raw, recorded.event))
    }

    /// Asks the device whether the work has finished.
    pub(crate) fn poll(&self, stamp: Stamp) -> Result<bool> {
        if self.is_done(stamp) {
            return Ok(true);
        }
        self.event_for(stamp)?.map_or(Ok(true), |recorded| self.query(stamp.stream(), recorded))
    }

    /// Blocks the host until the work has finished.
    pub(crate) fn finish(&self, stamp: Stamp) -> Result<()> {
        if !self.is_done(stamp)
            && let Some(recorded) = self.event_for(stamp)?
        {
            self.finish_recorded(stamp.stream(), recorded)?;
        }
        Ok(())
    }

    pub(crate) fn finish_all(&self, fences: &Fences) -> Result<()> {
        fences.iter().try_for_each(|stamp| self.finish(stamp))
    }

    fn event_for(&self, stamp: Stamp) -> Result<Option<Recorded>> {
        self.clock(stamp.stream()).event_for(stamp.tick(), &self.driver)
    }

    fn query(&self, stream: StreamId, recorded: Recorded) -> Result<bool> {
        let complete = self.driver.call(|device| device.is_complete(recorded.event))?;
        if complete {
            self.clock(stream).note_done(recorded.tick);
        }
        Ok(complete)
    }

    fn finish_recorded(&self, stream: StreamId, recorded: Recorded) -> Result<()> {
        self.driver.host_waits.increment();
        self.driver.call(|device| device.synchronize(recorded.event))?;
        self.clock(stream).note_done(recorded.tick);
        Ok(())
    }

    /// Adds a small copy to the stream's batch, which is queued before the stream's next event.
    ///
    /// # Safety
    ///
    /// 1. The copy meets the rules of [`Device::copy_many`](crate::backend::Device::copy_many), as
    ///    if it were queued now.
    /// 2. The stream is the runtime's own, its copies all go one way, and the device is not
    ///    immediate.
    /// 3. Any other work on the stream comes after a call to [`end_batch`](Self::end_batch).
    pub(crate) unsafe fn copy_in_batch(&self, copy: Transfer, stream: StreamId) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.clock(stream).add_to_batch(copy, &self.driver) }
    }

    /// Queues the stream's batch if it has one, with an event that covers no later work.
    pub(crate) fn end_batch(&self, stream: StreamId) -> Result<()> {
        self.clock(stream).end_batch(&self.driver)
    }

    pub(crate) fn begin_capture(&self, stream: StreamId) -> Result<()> {
        self.clock(stream).begin_capture(&self.driver)
    }

    pub(crate) fn end_capture(&self, stream: StreamId) -> Result<RawGraph> {
        self.clock(stream).end_capture(&self.driver)
    }

    /// Stops every stream and waits for its work. Returns whether memory may now be released, which
    /// it also may after a fault, since the device then runs nothing.
    pub(crate) fn shut_down(&self) -> bool {
        let settle = |stream, clock: &Clock| {
            clock.stop(&self.driver)?;
            clock.last_recorded().map_or(Ok(()), |recorded| self.finish_recorded(stream, recorded))
        };
        let mut settled = true;
        for (index, clock) in self.clocks.iter().enumerate() {
            settled &= (0..LAST_TRIES).any(|_| {
                let result = settle(StreamId(index as u16), clock);
                matches!(result, Err(Error::Fault(_))) || self.driver.in_cleanup(result).is_some()
            });
            clock.destroy(&self.driver);
        }
        settled
    }
}

/// Polls fences for one pass over many blocks, and remembers unfinished work so as not to ask
/// about it twice.
pub(crate) struct Poller<'a> {
    order: &'a Order,
    /// The stream whose own stamps count as clear.
    own: Option<StreamId>,
    unfinished: Vec<Stamp>,
    met_a_capture: bool,
}

impl<'a> Poller<'a> {
    pub(crate) fn new(order: &'a Order, own: Option<StreamId>) -> Self {
        Self { order, own, unfinished: Vec::new(), met_a_capture: false }
    }

    /// Whether some stream could not be asked, because its owner is capturing on it.
    pub(crate) fn met_a_capture(&self) -> bool {
        self.met_a_capture
    }

    pub(crate) fn is_clear(&mut self, fences: &Fences) -> bool {
        fences.iter().all(|stamp| self.is_past(stamp))
    }

    /// A failed query counts as "not yet": the caller has other ways to get memory.
    pub(crate) fn is_past(&mut self, stamp: Stamp) -> bool {
        if Some(stamp.stream()) == self.own || self.order.is_done(stamp) {
            return true;
        }
        let precedes =
            |seen: &Stamp| seen.stream() == stamp.stream() && seen.tick() <= stamp.tick();
        if self.unfinished.iter().any(precedes) {
            return false;
        }
        let past = match self.order.poll(stamp) {
            Err(Error::Capture(_)) => {
                self.met_a_capture = true;
                false
            }
            polled => self.order.driver.in_cleanup(polled) == Some(true),
        };
        if !past {
            self.unfinished.push(stamp);
        }
        past
    }
}

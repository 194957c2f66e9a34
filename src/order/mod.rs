//! Stream order: who must wait for whom.
//!
//! Each stream has a lane with a logical clock, and memory carries [`Fences`]: the stamps of the
//! work that last touched it. A stamp of the same lane needs nothing, since a stream runs in
//! order. For a stamp of another lane the device waits on an event, recorded when first needed.
//!
//! A lane outlives its stream so that old stamps keep their meaning. Its next stream continues the
//! same clock, and starts behind the last event of the one before.

mod clock;
mod per_stream;
mod stamp;
mod stream_ref;

use std::collections::VecDeque;

use self::clock::{Clock, Mark};
pub(crate) use self::clock::{FOREIGN_CAPTURE, Keep, Recording, StreamSource, drop_owner};
pub(crate) use self::per_stream::ByLane;
pub(crate) use self::stamp::{Fences, Lane, Stamp};
pub(crate) use self::stream_ref::LaneRef;
use crate::backend::{Driver, RawGraph, RawStream};
use crate::error::{Error, Result};
use crate::sync::Mutex;

/// Past this many closed lanes, a new stream takes one even if it has to wait behind its work.
const BUSY_LANES_KEPT: usize = 32;
/// How often a call is tried that cannot be left for later: the end of a capture, or a wait when
/// the runtime ends, before its memory is leaked instead.
const LAST_TRIES: usize = 3;

pub(crate) struct Order {
    pub(crate) driver: Driver,
    clocks: ByLane<Clock>,
    closed: Mutex<VecDeque<Lane>>,
}

impl Order {
    pub(crate) fn new(driver: Driver) -> Self {
        Self { driver, clocks: ByLane::new(), closed: Mutex::default() }
    }

    /// Makes a stream, and gives it a lane.
    pub(crate) fn open_owned(&self) -> Result<Lane> {
        let stream = self.driver.call(|device| device.create_stream())?;
        self.open(StreamSource::Owned(stream))
            .inspect_err(|_| _ = self.driver.release(|device| device.destroy_stream(stream)))
    }

    pub(crate) fn open(&self, source: StreamSource) -> Result<Lane> {
        let mut closed = self.closed.lock();
        let (crowded, oldest) = (closed.len() > BUSY_LANES_KEPT, closed.pop_front());
        drop(closed);
        let reused = oldest.filter(|&lane| {
            let handed_over = self.hand_over(lane, source.stream(), crowded);
            let declined = self.driver.in_cleanup(handed_over) != Some(true);
            if declined {
                self.closed.lock().push_back(lane);
            }
            !declined
        });
        let lane = reused.map_or_else(|| self.new_lane(), Ok)?;
        self.clock(lane).start(source);
        Ok(lane)
    }

    fn new_lane(&self) -> Result<Lane> {
        let _one_at_a_time = self.closed.lock();
        let lane = u16::try_from(self.clocks.count())
            .map_err(|_| Error::Unsupported("a runtime has at most 65,536 streams at once"))?;
        self.clocks.push(Clock::new(self.driver.info().immediate));
        Ok(Lane(lane))
    }

    /// Puts `stream` behind all that a closed lane did. Unless `forced`, only if that is free.
    fn hand_over(&self, lane: Lane, stream: RawStream, forced: bool) -> Result<bool> {
        let clock = self.clock(lane);
        clock.stop(&self.driver)?;
        let Some(last) = clock.last_mark() else { return Ok(true) };
        if self.query(lane, last)? {
            return Ok(true);
        }
        self.driver.call(|device| {
            let waits = forced && !device.is_capturing(stream)?;
            if waits {
                device.wait(stream, last.event)?;
            }
            Ok(waits)
        })
    }

    pub(crate) fn close(&self, lane: Lane) {
        self.driver.in_cleanup(self.clock(lane).stop(&self.driver));
        self.closed.lock().push_back(lane);
    }

    /// Tries again to let go of the streams that could not be as their lanes closed.
    pub(crate) fn stop_closed(&self) {
        // Off the list, so that none is given to a new stream meanwhile.
        let mut closed = self.closed.lock();
        let (running, stopped) = closed.iter().partition(|&&lane| self.clock(lane).has_stream());
        *closed = stopped;
        drop(closed);
        VecDeque::into_iter(running).for_each(|lane| self.close(lane));
    }

    #[inline]
    fn clock(&self, lane: Lane) -> &Clock {
        self.clocks.get(lane)
    }

    /// The stream of an open lane.
    #[inline]
    pub(crate) fn stream(&self, lane: Lane) -> RawStream {
        self.clock(lane).stream()
    }

    /// Covers the work queued so far.
    #[inline]
    pub(crate) fn stamp(&self, lane: Lane) -> Stamp {
        Stamp::new(lane, self.clock(lane).now())
    }

    /// As [`stamp`](Self::stamp), for one of the first lanes, whose clock takes no call to find.
    #[inline(always)]
    pub(crate) fn stamp_at_once(&self, lane: Lane) -> Option<Stamp> {
        Some(Stamp::new(lane, self.clocks.get_near(lane)?.now()))
    }

    /// As [`stamp`](Self::stamp), with the event recorded at once, so that it covers no later work.
    #[inline(never)]
    pub(crate) fn stamp_eagerly(&self, lane: Lane) -> Stamp {
        Stamp::new(lane, self.clock(lane).stamp_eagerly(&self.driver))
    }

    /// Whether the work is known to have finished. Makes no call.
    #[inline]
    pub(crate) fn is_done(&self, stamp: Stamp) -> bool {
        self.clock(stamp.lane()).is_done(stamp.tick())
    }

    /// Whether `lane` is known to have nothing to wait for. Makes no call.
    #[inline]
    pub(crate) fn is_clear(&self, fences: &Fences, lane: Lane) -> bool {
        fences.is_only(lane) || self.others_are_done(fences, lane)
    }

    #[inline(never)]
    fn others_are_done(&self, fences: &Fences, lane: Lane) -> bool {
        fences.iter().all(|stamp| stamp.lane() == lane || self.is_done(stamp))
    }

    #[inline]
    pub(crate) fn prune(&self, fences: &mut Fences) {
        fences.retain(|stamp| !self.is_done(stamp));
    }

    /// Makes later work on `lane` follow the fences. The host does not wait.
    #[inline]
    pub(crate) fn wait_all(&self, lane: Lane, fences: &Fences) -> Result<()> {
        if fences.is_only(lane) {
            return Ok(());
        }
        fences.iter().try_for_each(|stamp| self.wait(lane, stamp))
    }

    #[inline]
    pub(crate) fn wait(&self, lane: Lane, stamp: Stamp) -> Result<()> {
        if stamp.lane() == lane || self.is_done(stamp) {
            return Ok(());
        }
        self.wait_across(lane, stamp)
    }

    fn wait_across(&self, lane: Lane, stamp: Stamp) -> Result<()> {
        let mut awaited = self.clock(lane).awaited.lock();
        let awaited = awaited.entry(stamp.lane()).or_default();
        if *awaited < stamp.tick()
            && let Some(mark) = self.mark(stamp)?
        {
            self.driver.call(|device| device.wait(self.stream(lane), mark.event))?;
            *awaited = mark.tick;
        }
        Ok(())
    }

    /// As [`wait`](Self::wait), for a stream that has no lane.
    pub(crate) fn wait_on_foreign(&self, stream: RawStream, stamp: Stamp) -> Result<()> {
        let Some(mark) = self.mark(stamp)? else { return Ok(()) };
        self.driver.call(|device| device.wait(stream, mark.event))
    }

    /// Asks the device whether the work has finished.
    pub(crate) fn poll(&self, stamp: Stamp) -> Result<bool> {
        if self.is_done(stamp) {
            return Ok(true);
        }
        self.mark(stamp)?.map_or(Ok(true), |mark| self.query(stamp.lane(), mark))
    }

    /// Blocks the host until the work has finished.
    pub(crate) fn finish(&self, stamp: Stamp) -> Result<()> {
        if !self.is_done(stamp)
            && let Some(mark) = self.mark(stamp)?
        {
            self.finish_mark(stamp.lane(), mark)?;
        }
        Ok(())
    }

    pub(crate) fn finish_all(&self, fences: &Fences) -> Result<()> {
        fences.iter().try_for_each(|stamp| self.finish(stamp))
    }

    fn mark(&self, stamp: Stamp) -> Result<Option<Mark>> {
        self.clock(stamp.lane()).mark(stamp.tick(), &self.driver)
    }

    fn query(&self, lane: Lane, mark: Mark) -> Result<bool> {
        let complete = self.driver.call(|device| device.is_complete(mark.event))?;
        if complete {
            self.clock(lane).note_done(mark.tick);
        }
        Ok(complete)
    }

    fn finish_mark(&self, lane: Lane, mark: Mark) -> Result<()> {
        self.driver.host_waits.increment();
        self.driver.call(|device| device.synchronize(mark.event))?;
        self.clock(lane).note_done(mark.tick);
        Ok(())
    }

    pub(crate) fn begin_capture(&self, lane: Lane) -> Result<()> {
        self.clock(lane).begin_capture(&self.driver)
    }

    pub(crate) fn end_capture(&self, lane: Lane) -> Result<RawGraph> {
        self.clock(lane).end_capture(&self.driver)
    }

    /// Stops every lane and waits for its work. Returns whether memory may now be released, which
    /// it also may after a fault, since the device then runs nothing.
    pub(crate) fn shut_down(&self) -> bool {
        let settle = |lane, clock: &Clock| {
            clock.stop(&self.driver)?;
            clock.last_mark().map_or(Ok(()), |mark| self.finish_mark(lane, mark))
        };
        let mut settled = true;
        for (index, clock) in self.clocks.iter().enumerate() {
            settled &= (0..LAST_TRIES).any(|_| {
                let result = settle(Lane(index as u16), clock);
                matches!(result, Err(Error::Fault(_))) || self.driver.in_cleanup(result).is_some()
            });
            clock.destroy(&self.driver);
        }
        settled
    }
}

/// Polls fences for one pass over many blocks, asking about a lane no more once it is behind.
pub(crate) struct Poller<'a> {
    order: &'a Order,
    /// The lane whose own stamps count as clear.
    own: Option<Lane>,
    unfinished: Vec<Stamp>,
    met_a_capture: bool,
}

impl<'a> Poller<'a> {
    pub(crate) fn new(order: &'a Order, own: Option<Lane>) -> Self {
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
        if Some(stamp.lane()) == self.own || self.order.is_done(stamp) {
            return true;
        }
        let precedes = |seen: &Stamp| seen.lane() == stamp.lane() && seen.tick() <= stamp.tick();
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

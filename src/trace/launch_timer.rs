//! Times launches for the log of uses, without making the host wait.
//!
//! An event is recorded when a launch's last guard has been opened, and another when its first is
//! dropped. The time between them is read once the device has passed both.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::backend::{Device, Driver, RawEvent, RawStream};
use crate::error::Result;
use crate::tuning::MOST_TIMED_LAUNCHES;

/// A point in a stream's work.
pub(super) struct Mark {
    /// `None` if it could not be recorded.
    event: Option<RawEvent>,
    /// This serves on a device with no clock, whose kernels run on the host.
    on_host: Instant,
}

#[derive(Default)]
pub(super) struct LaunchTimer {
    /// The events of each unfinished launch, and where its time belongs in the file.
    running: VecDeque<(RawEvent, RawEvent, u64)>,
    spare: Vec<RawEvent>,
}

impl LaunchTimer {
    pub(super) fn mark(&mut self, stream: RawStream, driver: &Driver) -> Mark {
        let has_room = self.running.len() < MOST_TIMED_LAUNCHES;
        let recorded = has_room.then(|| driver.call(|device| self.record(stream, device)));
        let event = recorded.and_then(|recorded| driver.in_cleanup(recorded)).flatten();
        Mark { event, on_host: Instant::now() }
    }

    fn record(&mut self, stream: RawStream, device: &dyn Device) -> Result<Option<RawEvent>> {
        if device.is_capturing(stream)? {
            return Ok(None);
        }
        let event = self.spare.pop().map_or_else(|| device.create_timed_event(), Ok)?;
        device.record(event, stream).inspect_err(|_| self.spare.push(event))?;
        Ok(Some(event))
    }

    pub(super) fn discard(&mut self, mark: Mark) {
        self.spare.extend(mark.event);
    }

    /// Returns the launch's time on the host. Its time on the device comes from
    /// [`take_finished`](Self::take_finished), with this `offset`.
    pub(super) fn add(&mut self, start: Mark, end: Mark, offset: u64) -> Duration {
        match (start.event, end.event) {
            (Some(start), Some(end)) => self.running.push_back((start, end, offset)),
            (start, end) => self.spare.extend(start.or(end)),
        }
        end.on_host - start.on_host
    }

    /// The oldest launch's offset and time, if it has finished.
    pub(super) fn take_finished(&mut self, driver: &Driver) -> Option<(u64, Option<Duration>)> {
        let &(start, end, offset) = self.running.front().filter(|_| driver.is_usable())?;
        let time = driver.call(|device| {
            device.is_complete(end)?.then(|| device.elapsed(start, end)).transpose()
        });
        let time = driver.in_cleanup(time).unwrap_or(Some(None))?;
        self.running.pop_front();
        self.spare.extend([start, end]);
        Some((offset, time))
    }

    pub(super) fn destroy(&mut self, driver: &Driver) {
        let running = self.running.drain(..).flat_map(|(start, end, _)| [start, end]);
        for event in running.chain(self.spare.drain(..)) {
            driver.release(|device| device.destroy_event(event));
        }
    }
}

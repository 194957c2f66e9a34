//! Times launches, without making the host wait.
//!
//! An event is recorded before a launch's work, and another after it. The time between them is read once the device has passed both.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::backend::{Device, Driver, RawEvent, RawStream};
use crate::error::Result;
use crate::tuning::MOST_TIMED_LAUNCHES;

/// A point in a stream's work.
pub(crate) struct Mark {
    /// `None` if it could not be recorded.
    event: Option<RawEvent>,
    /// This serves on a device with no clock, whose kernels run on the host.
    on_host: Instant,
}

/// `T` says what each time is for.
pub(crate) struct LaunchTimer<T> {
    /// The events of each unfinished launch.
    running: VecDeque<(RawEvent, RawEvent, T)>,
    spare: Vec<RawEvent>,
}

impl<T> Default for LaunchTimer<T> {
    fn default() -> Self {
        Self { running: VecDeque::new(), spare: Vec::new() }
    }
}

impl<T: Copy> LaunchTimer<T> {
    pub(crate) fn mark(&mut self, stream: RawStream, driver: &Driver) -> Mark {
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

    pub(crate) fn discard(&mut self, mark: Mark) {
        self.spare.extend(mark.event);
    }

    /// Returns the launch's time on the host. Its time on the device comes from
    /// [`take_finished`](Self::take_finished), with this `tag`.
    pub(crate) fn add(&mut self, start: Mark, end: Mark, tag: T) -> Duration {
        match (start.event, end.event) {
            (Some(start), Some(end)) => self.running.push_back((start, end, tag)),
            (start, end) => self.spare.extend(start.or(end)),
        }
        end.on_host - start.on_host
    }

    /// The oldest launch's tag and time, if it has finished.
    pub(crate) fn take_finished(&mut self, driver: &Driver) -> Option<(T, Option<Duration>)> {
        let &(start, end, tag) = self.running.front().filter(|_| driver.is_usable())?;
        let time = driver.call(|device| {
            device.is_complete(end)?.then(|| device.elapsed(start, end)).transpose()
        });
        let time = driver.in_cleanup(time).unwrap_or(Some(None))?;
        self.running.pop_front();
        self.spare.extend([start, end]);
        Some((tag, time))
    }

    pub(crate) fn destroy(&mut self, driver: &Driver) {
        let running = self.running.drain(..).flat_map(|(start, end, _)| [start, end]);
        for event in running.chain(self.spare.drain(..)) {
            driver.release(|device| device.destroy_event(event));
        }
    }
}

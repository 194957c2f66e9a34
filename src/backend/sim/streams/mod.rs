//! Streams, events and captures: the calls that order work.
//!
//! A stream is at a [`Point`], and an event is a copy of one. Waiting joins the event's point into
//! the stream's, so an event needs nothing more of its stream, which may be destroyed.

mod capture;
mod events;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, mem};

use rustc_hash::FxHashMap;

use self::events::Event;
use super::clock::{Clock, Components};
use super::queue::{JobId, Queue};
use super::work::Work;
use super::{Checked, Usage, violation};
use crate::backend::{RawEvent, RawGraph, RawStream};

/// A handle's bits from here up name its device.
const DEVICE_SHIFT: u32 = 48;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum StreamId {
    Legacy,
    Thread(u64),
    Created(RawStream),
}

impl StreamId {
    fn of(stream: RawStream) -> Self {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        // It has no destructor, so it still works while the thread's other locals are dropped.
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Relaxed));
        match stream {
            RawStream::LEGACY => Self::Legacy,
            RawStream::PER_THREAD => Self::Thread(THREAD.with(|thread| *thread)),
            created => Self::Created(created),
        }
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Legacy => f.write_str("the legacy stream"),
            Self::Thread(thread) => write!(f, "per-thread stream {thread}"),
            Self::Created(raw) => write!(f, "stream {:#x}", raw.0),
        }
    }
}

/// A place in a stream: what is ordered before it, and the job that has to run to reach it.
#[derive(Clone)]
pub(super) struct Point {
    pub(super) clock: Clock,
    pub(super) job: JobId,
}

pub(super) struct Streams {
    pub(super) components: Components,
    pub(super) queue: Queue,
    points: FxHashMap<StreamId, Point>,
    captures: FxHashMap<StreamId, (RawGraph, Vec<Work>)>,
    events: FxHashMap<RawEvent, Event>,
    graphs: FxHashMap<RawGraph, Arc<[Work]>>,
    /// The threads whose streams have been used since the legacy stream last was.
    busy_threads: BTreeSet<u64>,
    /// Only streams get a used handle, so that a destroyed event or graph is always noticed.
    spare_handles: Vec<RawStream>,
    last_handle: usize,
}

impl Streams {
    pub(super) fn new(seed: u64, ordinal: usize) -> Self {
        Self {
            components: Components::default(),
            queue: Queue::new(seed.wrapping_add((ordinal as u64) << 32)),
            points: FxHashMap::default(),
            captures: FxHashMap::default(),
            events: FxHashMap::default(),
            graphs: FxHashMap::default(),
            busy_threads: BTreeSet::new(),
            spare_handles: Vec::new(),
            last_handle: (ordinal + 1) << DEVICE_SHIFT,
        }
    }

    pub(super) fn count(&self, usage: Usage) -> Usage {
        let streams = self.points.keys().filter(|id| matches!(id, StreamId::Created(_))).count();
        Usage { streams, events: self.events.len(), graphs: self.graphs.len(), ..usage }
    }

    fn new_handle(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }

    fn unknown<T>(&self, what: &str, handle: usize) -> Checked<T> {
        if handle >> DEVICE_SHIFT == self.last_handle >> DEVICE_SHIFT {
            violation!("{what} {handle:#x} was destroyed");
        }
        violation!("{what} {handle:#x} was not created on this device")
    }

    fn identify(&self, stream: RawStream) -> Checked<StreamId> {
        match StreamId::of(stream) {
            id @ StreamId::Created(_) if !self.points.contains_key(&id) => {
                self.unknown("stream", stream.0)
            }
            id => Ok(id),
        }
    }

    /// Where a stream is now. The default streams come into being here.
    pub(super) fn point(&mut self, id: StreamId) -> (&mut Point, &mut Components, &mut Queue) {
        let start = || Point { clock: self.components.open(), job: JobId::default() };
        (self.points.entry(id).or_insert_with(start), &mut self.components, &mut self.queue)
    }

    fn follow(&mut self, id: StreamId, other: &Point) {
        let (point, components, queue) = self.point(id);
        point.clock.join(&other.clock, components);
        point.job = queue.join(point.job, other.job);
    }

    /// Prepares to put anything on a stream, with the order that the default streams imply.
    pub(super) fn enqueue_on(&mut self, stream: RawStream) -> Checked<StreamId> {
        let id = self.identify(stream)?;
        match id {
            _ if self.legacy_is_barred(id) => {
                violation!("the legacy stream would wait for a per-thread stream that is capturing")
            }
            StreamId::Legacy => {
                for thread in mem::take(&mut self.busy_threads) {
                    let point = self.point(StreamId::Thread(thread)).0.clone();
                    self.follow(id, &point);
                }
            }
            StreamId::Thread(thread) if !self.captures.contains_key(&id) => {
                let legacy = self.point(StreamId::Legacy).0.clone();
                self.follow(id, &legacy);
                self.busy_threads.insert(thread);
            }
            _ => {}
        }
        Ok(id)
    }

    /// Forgets the per-thread streams that are as good as new, since their threads may be gone.
    /// Returns how many streams are left.
    pub(super) fn sweep(&mut self) -> usize {
        self.points.retain(|id, point| {
            let StreamId::Thread(thread) = id else { return true };
            let settled = self.queue.has_run(point.job) && self.components.knows_all(&point.clock);
            if settled {
                self.components.close(&point.clock);
                self.busy_threads.remove(thread);
            }
            !settled
        });
        self.points.len()
    }

    pub(super) fn create_stream(&mut self) -> RawStream {
        let stream = self.spare_handles.pop().unwrap_or_else(|| RawStream(self.new_handle()));
        self.point(StreamId::Created(stream));
        stream
    }

    /// A capture on the stream is abandoned only if `force` is set.
    pub(super) fn destroy_stream(&mut self, stream: RawStream, force: bool) -> Checked<()> {
        let id = self.identify(stream)?;
        if !matches!(id, StreamId::Created(_)) {
            violation!("{id} cannot be destroyed");
        }
        if !force {
            self.forbid_capture(id)?;
        }
        self.captures.remove(&id);
        if let Some(point) = self.points.remove(&id) {
            self.components.close(&point.clock);
        }
        self.spare_handles.push(stream);
        Ok(())
    }
}

impl Point {
    fn poll(
        &mut self,
        components: &mut Components,
        queue: &mut Queue,
        paused: bool,
    ) -> Checked<bool> {
        if !paused {
            queue.progress()?;
        }
        let reached = queue.has_run(self.job);
        if reached {
            components.learn(&mut self.clock);
        }
        Ok(reached)
    }
}

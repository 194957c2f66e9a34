//! An upper bound for the time that compaction takes on the device.
//!
//! Moves are queued by the call that needs room, and the host does not wait for them. So each such
//! call starts on an idle device and, if it moved anything, is timed until the device is idle
//! again. That includes choosing what to move, and any mapping or eviction in the same call.

use std::time::{Duration, Instant};

use gpugc::{Runtime, Stream};

use crate::failure::Failure;

pub(super) struct MoveTimer {
    rt: Runtime,
    moved_bytes: usize,
    pub(super) total: Duration,
}

impl MoveTimer {
    pub(super) fn new(rt: &Runtime) -> Self {
        Self { rt: rt.clone(), moved_bytes: rt.stats().moved_bytes, total: Duration::ZERO }
    }

    /// Call before work that may need room.
    pub(super) fn start(&self, stream: &Stream) -> Result<Instant, Failure> {
        self.wait(stream).map(|()| Instant::now())
    }

    /// Call once that work has taken a guard, which puts `stream` behind the moves.
    pub(super) fn stop(&mut self, started: Instant, stream: &Stream) -> Result<(), Failure> {
        let moved_bytes = self.rt.stats().moved_bytes;
        if moved_bytes > self.moved_bytes {
            self.wait(stream)?;
            self.total += started.elapsed();
            self.moved_bytes = moved_bytes;
        }
        Ok(())
    }

    fn wait(&self, stream: &Stream) -> Result<(), Failure> {
        stream.synchronize()?;
        // The stream waits only for the moves that cleared its own block.
        if let Ok(context) = self.rt.cuda() {
            context.synchronize()?;
        }
        Ok(())
    }
}

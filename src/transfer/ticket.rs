//! Waiting for queued work.

use std::fmt;
use std::sync::Arc;

use crate::error::Result;
use crate::memory::DeviceState;
use crate::order::Stamp;
use crate::stream::Stream;

/// Stands for queued work. Dropping it neither waits nor cancels.
#[derive(Clone)]
pub struct Ticket {
    memory: Arc<DeviceState>,
    stamp: Stamp,
}

impl Ticket {
    pub(crate) fn new(memory: &Arc<DeviceState>, stamp: Stamp) -> Self {
        Self { memory: Arc::clone(memory), stamp }
    }

    /// Whether the work has finished. Does not block.
    pub fn is_done(&self) -> Result<bool> {
        self.memory.driver().check()?;
        self.memory.order.poll(self.stamp)
    }

    /// Blocks until the work has finished.
    pub fn wait(&self) -> Result<()> {
        self.memory.driver().check()?;
        let finished = self.memory.order.finish(self.stamp);
        self.memory.with_log(|log, driver| log.catch_up(driver));
        finished
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").finish_non_exhaustive()
    }
}

impl Stream {
    /// A ticket for all the work queued so far.
    pub fn ticket(&self) -> Result<Ticket> {
        let stream_state = self.state(self.memory())?;
        stream_state.refuse_capture()?;
        Ok(Ticket::new(
            &stream_state.memory,
            stream_state.memory.order.stamp_eagerly(stream_state.id()),
        ))
    }

    /// Blocks until all the work queued so far has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.ticket()?.wait()
    }
}

//! Waiting for queued work.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::error::Result;
use crate::memory::{Awaited, DeviceState};
use crate::order::Stamp;
use crate::stream::Stream;

/// Stands for queued work. Dropping it neither waits nor cancels.
///
/// It is also a [`Future`], on any executor: `stream.ticket()?.await?`. While any task awaits one, a
/// thread of the runtime polls the device.
pub struct Ticket {
    memory: Arc<DeviceState>,
    stamp: Stamp,
    awaited: Option<Arc<Awaited>>,
}

impl Clone for Ticket {
    fn clone(&self) -> Self {
        Self::new(&self.memory, self.stamp)
    }
}

impl Future for Ticket {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let awaited = self.awaited.take();
        if self.is_done()? {
            return Poll::Ready(Ok(()));
        }
        self.awaited = Some(self.memory.wake_after(self.stamp, context.waker(), awaited)?);
        Poll::Pending
    }
}

impl Ticket {
    pub(crate) fn new(memory: &Arc<DeviceState>, stamp: Stamp) -> Self {
        Self { memory: Arc::clone(memory), stamp, awaited: None }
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

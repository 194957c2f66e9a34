//! CUDA graphs that keep their arrays in place.
//!
//! A capturing stream must see no other call. So a capture starts by recording one event that
//! covers all the stream's stamps until it ends, and pressure on any thread waits on that. Guards
//! inside the capture wait for nothing, and are noted in its *footprint*. Each launch takes those
//! guards again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem};

use super::Stream;
use super::borrow::{BorrowRequest, Purpose};
use super::footprint::FootprintEntry;
use super::raw_guard::RawGuard;
use super::state::{CAPTURING, StreamState};
use crate::backend::RawGraph;
use crate::error::{Error, Result};
use crate::memory::DeviceState;
use crate::sync::{Mutex, Rank};
use crate::thread;

/// Captured work that can be launched many times. Every array that it uses stays alive and in
/// place until it drops. Made by [`Stream::capture`].
pub struct Graph {
    /// The driver's graphs are not thread-safe.
    raw: Mutex<RawGraph>,
    footprint: Vec<FootprintEntry>,
    memory: Arc<DeviceState>,
}

impl Stream {
    /// Captures the work that `work` queues on this stream, without running it.
    ///
    /// Inside, arrays can be allocated, guarded, freed and dropped as usual, but calls that wait
    /// or transfer to or from the host fail with [`Error::Capture`], as do guards that other
    /// threads take on this stream. No guard may be open on the stream beforehand. An array that is
    /// used only through an earlier [`Pin`](crate::Pin) is the caller's to keep and to order.
    ///
    /// A temporary whose first use inside is an [`overwrite`](crate::Array::overwrite) of all of it
    /// gives its block to later such arrays once it is dropped or freed.
    ///
    /// An allocation inside may collect, and work that a `Drop` then queues on this stream is
    /// captured too; [`Heap::without_collection`](crate::Heap::without_collection) rules that out.
    ///
    /// If the driver refuses a [`fill_zero`](crate::Array::fill_zero) or a
    /// [`copy_from_array`](crate::Array::copy_from_array) inside, the capture fails with that
    /// error, even if `work` ignores it.
    ///
    /// Adopted streams and the host back end cannot capture.
    ///
    /// ```
    /// # let rt = gpugc::Runtime::builder().backend(gpugc::Backend::Sim).build()?;
    /// # let stream = rt.stream()?;
    /// let (from, to) = (rt.zeros::<u8>(2, &stream)?, rt.zeros::<u8>(2, &stream)?);
    /// let graph = stream.capture(|| to.copy_from_array(&from, &stream))?;
    /// from.copy_from(&[4, 5], &stream)?;
    /// graph.launch(&stream)?;
    /// assert_eq!(to.to_vec(&stream)?, [4, 5]);
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    pub fn capture<E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let stream = self.state(self.memory())?;
        let capture = Capture::begin(&stream)?;
        work()?;
        Ok(capture.finish()?)
    }
}

/// A capture in progress. Dropping it abandons the graph.
struct Capture<'a>(&'a StreamState);

impl<'a> Capture<'a> {
    fn begin(stream: &'a StreamState) -> Result<Self> {
        if stream.is_adopted() {
            return Err(Error::Capture("only streams that the runtime made can capture"));
        }
        stream
            .capturer
            .compare_exchange(0, thread::id(), Relaxed, Relaxed)
            .map_err(|_| CAPTURING)?;
        // An upload turns into an open guard. Checking uploads first sees it as one or the other.
        let in_use = *stream.uses.lock() > 0;
        let begun = if in_use || stream.memory.has_open_guard(stream.reference) {
            Err(Error::Capture("a guard is already open on the stream"))
        } else {
            stream.memory.order.begin_capture(stream.id())
        };
        begun.map(|()| Self(stream)).inspect_err(|_| stream.capturer.store(0, Relaxed))
    }

    fn finish(self) -> Result<Graph> {
        let forked = self.0.memory.driver().forked();
        let failure = if forked { None } else { self.0.footprint.lock().failure.take() };
        match failure {
            Some(error) => Err(error),
            None => mem::ManuallyDrop::new(self).end(),
        }
    }

    fn end(&self) -> Result<Graph> {
        let (stream, order) = (self.0, &self.0.memory.order);
        if order.driver.forked() {
            return Err(Error::Forked);
        }
        let raw = order.end_capture(stream.id());
        let footprint = mem::take(&mut *stream.footprint.lock()).into_entries();
        // A guard or pin may outlive the capture, and it has not waited yet.
        for FootprintEntry { borrow, .. } in &footprint {
            let state = borrow.header.lock();
            let mut fences = state.usage.all();
            // Other streams' guards and pins that are still open have not stamped their work yet.
            state.borrows.groups().for_each(|group| fences.add(order.stamp(group.stream.id)));
            drop(state);
            let ordered =
                order.wait_all(stream.id(), &fences).or_else(|_| order.finish_all(&fences));
            order.driver.in_cleanup(ordered);
        }
        stream.capturer.store(0, Relaxed);
        Ok(Graph {
            raw: Mutex::new(Rank::Graph, raw?),
            footprint,
            memory: Arc::clone(&stream.memory),
        })
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        self.0.memory.driver().in_cleanup(self.end());
    }
}

impl Graph {
    /// Queues the captured work on a stream of the same runtime, ordered as if it took the
    /// capture's guards again.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let stream_state = stream.state(&self.memory)?;
        stream_state.refuse_capture()?;
        let wants: Vec<_> = self
            .footprint
            .iter()
            .map(|FootprintEntry { borrow, range, access, .. }| {
                BorrowRequest::new(&borrow.header, range.clone(), *access, Purpose::Launch)
            })
            .collect();
        let mut guards = RawGuard::all(&wants, stream)?;
        let raw = self.raw.lock();
        let driver = self.memory.driver();
        // SAFETY: the graph's arrays are where they were, and the guards order the work on them.
        driver.call(|device| unsafe { device.launch_graph(*raw, stream_state.raw()) })?;
        guards.iter_mut().for_each(RawGuard::commit);
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.memory.driver().release(|device| device.destroy_graph(*self.raw.lock()));
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("arrays", &self.footprint.len()).finish()
    }
}

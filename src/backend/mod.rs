//! What the runtime needs of a device: one trait, shaped like the CUDA driver.
//!
//! A back end makes no decisions. The rest of the crate calls it through [`Driver`], which makes
//! the context current and remembers a fault.

pub(crate) mod cuda;
mod driver;
pub(crate) mod exit;
mod fork;
pub(crate) mod host;
pub(crate) mod os;
mod page_locker;
pub(crate) mod sim;
pub(crate) mod team;

use std::any::Any;
use std::time::Duration;

pub(crate) use self::{driver::Driver, fork::Process, page_locker::PageLocker};

use crate::error::Result;
use crate::tuning::INTEGRATED_QUARTERS;

/// A device address, or the address of page-locked host memory.
pub(crate) type Address = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawStream(pub(crate) usize);

impl RawStream {
    /// The legacy default stream. Work on it waits for every per-thread stream, and they for it;
    /// the streams of [`Device::create_stream`] are independent of it.
    pub(crate) const LEGACY: Self = Self(0);
    /// Names a different stream on each thread.
    pub(crate) const PER_THREAD: Self = Self(2);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawEvent(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawGraph(pub(crate) usize);

/// What was current on the thread before [`Device::enter`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Previous(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// From the host memory of `allocate_page_locked` or `allocate_pageable` to the device.
    Up,
    /// From the device to such memory.
    Down,
    /// From the device to the device. The ranges may overlap only if the target is the lower, and
    /// then both addresses and the length are multiples of 256.
    Within,
}

#[derive(Clone, Debug)]
pub(crate) struct DeviceInfo {
    pub(crate) name: String,
    /// All of its memory, unless that is the host's.
    pub(crate) memory: Option<usize>,
    /// The same for all runtimes that compete for this device's memory. `None` if none do.
    pub(crate) identity: Option<usize>,
    /// The same for all devices that can wait for each other's events and copy each other's memory.
    pub(crate) family: usize,
    /// It shares the host's memory, so spilling frees none. The driver counts the page cache as
    /// used, so its figure for free memory says nothing about what it would give.
    pub(crate) integrated: bool,
    /// The budget when none is set.
    pub(crate) default_budget: usize,
    /// The headroom when none is set.
    pub(crate) default_headroom: usize,
    /// The smallest page: a power of two, and at least 256.
    pub(crate) granularity: usize,
    pub(crate) virtual_memory: bool,
    /// Device addresses are host addresses, so that a guard can give a slice.
    pub(crate) addressable: bool,
    /// Work is done by the time that its call returns, so that copies need no page-locked memory.
    pub(crate) immediate: bool,
    /// Copies carry bytes. If not, page-locked memory is never touched and costs the host nothing.
    pub(crate) backed: bool,
    /// The same program must make the same calls in the same order, so no background thread calls.
    pub(crate) repeatable: bool,
}

/// A device. Calls that obtain memory return `None` or `false` when there is none to be had.
/// A call that fails has no effect.
///
/// # Safety
///
/// For the implementer:
///
/// 1. Memory that is handed out is aligned to 256 bytes, overlaps no other, and stays valid until
///    it is given back. Where the host can reach it, it reads as initialised bytes.
/// 2. Work on a stream runs in order, after the events that the stream was told to wait for, and
///    is over once an event recorded after it is reported as complete.
///
/// For the caller of an `unsafe` method:
///
/// 1. Memory is given back once, exactly as it was obtained, after all work on it has finished.
/// 2. The ranges of a copy or a fill stay valid until the work has run, and the work is ordered
///    against every other access to them of which either one writes.
pub(crate) unsafe trait Device: Any + Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// Makes the device's context current on this thread. Every call below needs that.
    fn enter(&self) -> Result<Previous>;
    fn leave(&self, previous: Previous);

    fn free_memory(&self) -> Result<usize>;

    /// Reserves addresses, aligned to the granularity, with no memory behind them.
    fn reserve(&self, len: usize) -> Result<Option<Address>>;
    unsafe fn unreserve(&self, address: Address, len: usize) -> Result<()>;
    /// Puts one page behind reserved addresses that have none.
    unsafe fn map(&self, address: Address, len: usize) -> Result<bool>;
    /// Takes one page away. It does not wait for work on the page.
    unsafe fn unmap(&self, address: Address, len: usize) -> Result<()>;

    /// Allocates a plain slab.
    fn allocate(&self, len: usize) -> Result<Option<Address>>;
    unsafe fn free(&self, address: Address, len: usize) -> Result<()>;

    fn allocate_page_locked(&self, len: usize) -> Result<Option<Address>>;
    unsafe fn free_page_locked(&self, address: Address, len: usize) -> Result<()>;
    /// Ordinary host memory, for when no more can be page-locked. A copy to or from it is slower,
    /// and may block the host.
    fn allocate_pageable(&self, len: usize) -> Result<Option<Address>> {
        Ok(os::allocate(len))
    }
    unsafe fn free_pageable(&self, address: Address, len: usize) -> Result<()> {
        // SAFETY: the caller gives back a whole buffer that it has finished with.
        unsafe { os::release(address, len) }
    }
    /// Announces that the host is about to touch page-locked or device memory, for a back end that
    /// checks that all conflicting work is known to have finished.
    fn host_access(&self, _address: Address, _len: usize, _write: bool) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream>;
    /// Queued work still runs, and the handle may be given to the next stream.
    fn destroy_stream(&self, stream: RawStream) -> Result<()>;
    fn is_capturing(&self, stream: RawStream) -> Result<bool>;

    fn create_event(&self) -> Result<RawEvent>;
    /// An event that also notes when it completes, which makes it slower.
    fn create_timed_event(&self) -> Result<RawEvent> {
        self.create_event()
    }
    /// The time between two complete, timed events. `None` if the device has no clock.
    fn elapsed(&self, _start: RawEvent, _end: RawEvent) -> Result<Option<Duration>> {
        Ok(None)
    }
    fn destroy_event(&self, event: RawEvent) -> Result<()>;
    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()>;
    /// Makes later work on `stream` wait for the event as it is recorded now.
    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()>;
    /// As [`wait`](Self::wait), for an event of a device of the same family.
    fn wait_for_peer(&self, stream: RawStream, event: RawEvent, _peer: &dyn Device) -> Result<()> {
        self.wait(stream, event)
    }
    fn is_complete(&self, event: RawEvent) -> Result<bool>;
    /// Blocks the host until the event is complete.
    fn synchronize(&self, event: RawEvent) -> Result<()>;

    unsafe fn copy(&self, copy: Transfer, stream: RawStream) -> Result<()>;
    /// Queues many small copies, in no order, for about the cost of one. If it fails, some of them
    /// may have been queued.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), and also:
    ///
    /// 1. All go up or all go down, and the host's side is from `allocate_page_locked`.
    /// 2. Every address and length is a multiple of 256.
    /// 3. None writes bytes that another reads or writes.
    unsafe fn copy_many(&self, copies: &[Transfer], stream: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for each copy.
        copies.iter().try_for_each(|&copy| unsafe { self.copy(copy, stream) })
    }
    /// As [`copy`](Self::copy), where the host's side, or else the source, belongs to a device of the
    /// same family.
    unsafe fn copy_with_peer(
        &self,
        copy: Transfer,
        _peer: &dyn Device,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the copy.
        unsafe { self.copy(copy, stream) }
    }
    /// Makes a copy for each row, none of which overlaps another. `first` is that of the first row.
    unsafe fn copy_rows(&self, first: Transfer, rows: Rows, stream: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for each copy.
        rows.copies(first).try_for_each(|copy| unsafe { self.copy(copy, stream) })
    }
    unsafe fn zero(&self, address: Address, len: usize, stream: RawStream) -> Result<()>;

    /// Captures in the relaxed mode: only calls on this stream can invalidate the capture.
    fn begin_capture(&self, stream: RawStream) -> Result<()>;
    /// Ends the capture, even if it fails.
    fn end_capture(&self, stream: RawStream) -> Result<RawGraph>;
    /// The captured work counts as a copy does under the caller's second rule.
    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()>;
    /// Launches that are queued still run.
    fn destroy_graph(&self, graph: RawGraph) -> Result<()>;
}

/// A copy of at least one byte.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub(crate) direction: Direction,
    pub(crate) to: Address,
    pub(crate) from: Address,
    pub(crate) len: usize,
}

impl Transfer {
    /// A copy to the device if `direction` is [`Direction::Up`], and otherwise to the host.
    pub(crate) fn with_host(
        direction: Direction,
        host: Address,
        device: Address,
        len: usize,
    ) -> Self {
        let (to, from) = if direction == Direction::Up { (device, host) } else { (host, device) };
        Self { direction, to, from, len }
    }
}

/// How many rows a rectangle has, and the bytes from the start of one to the start of the next.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub(crate) count: usize,
    pub(crate) to_pitch: usize,
    pub(crate) from_pitch: usize,
}

impl Rows {
    fn copies(self, first: Transfer) -> impl Iterator<Item = Transfer> {
        (0..self.count).map(move |row| Transfer {
            to: first.to + row * self.to_pitch,
            from: first.from + row * self.from_pitch,
            ..first
        })
    }
}

impl DeviceInfo {
    /// Corrects the description of a GPU that shares the host's memory.
    fn into_integrated(self, host_memory: usize) -> Self {
        let default_budget = self.default_budget.min(host_memory) / 4 * INTEGRATED_QUARTERS;
        Self { integrated: true, memory: None, default_budget, ..self }
    }
}

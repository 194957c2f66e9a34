//! Host memory as a device. Work runs inside its call, so every event is always complete.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Address, Device, DeviceInfo, Previous, RawEvent, RawGraph, RawStream, Transfer, os};
use crate::error::{Error, Result};

const NO_GRAPHS: Error = Error::Unsupported("the host runs work at once, so it captures no graphs");

pub(crate) struct HostDevice {
    info: DeviceInfo,
    memory: usize,
    held: AtomicUsize,
}

impl HostDevice {
    pub(crate) fn new() -> Self {
        let memory = os::memory_limit();
        let info = DeviceInfo {
            name: "host memory".into(),
            memory: None,
            identity: None,
            family: 1,
            integrated: false,
            // The kernel kills a process that takes it all, rather than refuse.
            default_budget: memory / 2,
            default_headroom: 0,
            granularity: os::page_size(),
            virtual_memory: true,
            addressable: true,
            immediate: true,
            backed: true,
            repeatable: false,
        };
        Self { info, memory, held: AtomicUsize::new(0) }
    }

    fn took(&self, len: usize) {
        self.held.fetch_add(len, Relaxed);
    }

    fn gave(&self, len: usize) {
        self.held.fetch_sub(len, Relaxed);
    }
}

// SAFETY: memory comes from anonymous mappings, which are page-aligned, distinct and zeroed, and
// all work has finished when its call returns.
unsafe impl Device for HostDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn enter(&self) -> Result<Previous> {
        Ok(Previous(0))
    }

    fn leave(&self, _: Previous) {}

    fn free_memory(&self) -> Result<usize> {
        Ok(self.memory.saturating_sub(self.held.load(Relaxed)))
    }

    fn reserve(&self, len: usize) -> Result<Option<Address>> {
        Ok(os::reserve(len))
    }

    unsafe fn unreserve(&self, address: Address, len: usize) -> Result<()> {
        // SAFETY: the caller gives back a whole reservation that it has finished with.
        unsafe { os::release(address, len) }
    }

    unsafe fn map(&self, address: Address, len: usize) -> Result<bool> {
        // SAFETY: the caller names a page of its reservation.
        let mapped = unsafe { os::commit(address, len) };
        self.took(if mapped { len } else { 0 });
        Ok(mapped)
    }

    unsafe fn unmap(&self, address: Address, len: usize) -> Result<()> {
        // SAFETY: the caller gives back a page that it has finished with.
        unsafe { os::decommit(address, len) }.inspect(|()| self.gave(len))
    }

    fn allocate(&self, len: usize) -> Result<Option<Address>> {
        Ok(os::allocate(len).inspect(|_| self.took(len)))
    }

    unsafe fn free(&self, address: Address, len: usize) -> Result<()> {
        // SAFETY: the caller gives back a whole slab that it has finished with.
        unsafe { os::release(address, len) }.inspect(|()| self.gave(len))
    }

    fn allocate_page_locked(&self, len: usize) -> Result<Option<Address>> {
        Ok(os::allocate(len))
    }

    unsafe fn free_page_locked(&self, address: Address, len: usize) -> Result<()> {
        // SAFETY: the caller gives back a whole buffer that it has finished with.
        unsafe { os::release(address, len) }
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream::LEGACY)
    }

    fn destroy_stream(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn is_capturing(&self, _: RawStream) -> Result<bool> {
        Ok(false)
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(0))
    }

    fn destroy_event(&self, _: RawEvent) -> Result<()> {
        Ok(())
    }

    fn record(&self, _: RawEvent, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn wait(&self, _: RawStream, _: RawEvent) -> Result<()> {
        Ok(())
    }

    fn is_complete(&self, _: RawEvent) -> Result<bool> {
        Ok(true)
    }

    fn synchronize(&self, _: RawEvent) -> Result<()> {
        Ok(())
    }

    unsafe fn copy(&self, copy: Transfer, _: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and `ptr::copy` allows overlap.
        unsafe { ptr::copy(os::pointer(copy.from), os::pointer(copy.to), copy.len) };
        Ok(())
    }

    unsafe fn zero(&self, address: Address, len: usize, _: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { os::pointer(address).write_bytes(0, len) };
        Ok(())
    }

    fn begin_capture(&self, _: RawStream) -> Result<()> {
        Err(NO_GRAPHS)
    }

    fn end_capture(&self, _: RawStream) -> Result<RawGraph> {
        Err(NO_GRAPHS)
    }

    unsafe fn launch_graph(&self, _: RawGraph, _: RawStream) -> Result<()> {
        Err(NO_GRAPHS)
    }

    fn destroy_graph(&self, _: RawGraph) -> Result<()> {
        Err(NO_GRAPHS)
    }
}

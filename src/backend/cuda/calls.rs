//! Each method of [`Device`] as its driver calls.

use std::any::Any;
use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};

use super::status::{check, error, granted};
use super::{CudaDevice, location, make_current, restore};
use crate::backend::{
    Address, Device, DeviceInfo, Direction, Previous, RawEvent, RawGraph, RawStream, Rows,
    Transfer, os,
};
use crate::error::Result;

const NO_MEMORY: CUresult = CUresult::CUDA_ERROR_OUT_OF_MEMORY;
const NOT_READY: CUresult = CUresult::CUDA_ERROR_NOT_READY;
/// Every device's `CU_DEVICE_ATTRIBUTE_MAX_PITCH`.
const LARGEST_PITCH: usize = i32::MAX as usize;
const RELAXED: sys::CUstreamCaptureMode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// Calls the driver, and gives an error that names the call. With `unless STATUS`, that status
/// gives `false` instead.
macro_rules! driver {
    ($call:ident($($argument:expr),*)) => { driver!(@check, $call($($argument),*)) };
    ($call:ident($($argument:expr),*) unless $refusal:expr) => {
        driver!(@granted, $call($($argument),*), $refusal)
    };
    (@$judge:ident, $call:ident($($argument:expr),*) $(, $refusal:expr)?) => {{
        // SAFETY: in this file, pointers are to live locals, handles came from the driver and have
        // not been destroyed, and the callers of `unsafe` methods vouch for ranges of memory.
        let status = unsafe { sys::$call($($argument),*) };
        $judge(stringify!($call), status $(, $refusal)?)
    }};
}

fn handle<T>(raw: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(raw)
}

/// Runs calls that would otherwise invalidate a capture that other code began in the global mode.
pub(super) fn beside_captures<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = RELAXED;
    driver!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
    let result = calls();
    // The call has just succeeded, and failing now would hide a result that has taken effect.
    log(driver!(cuThreadExchangeStreamCaptureMode(&mut mode)));
    result
}

fn log(cleanup: Result<()>) {
    if let Err(error) = cleanup {
        crate::log::cleanup_error(&error);
    }
}

// SAFETY: these are the CUDA driver's own guarantees. Page-locked memory is cleared by the kernel.
unsafe impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn enter(&self) -> Result<Previous> {
        make_current(&self.context)
    }

    fn leave(&self, previous: Previous) {
        restore(previous);
    }

    fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        beside_captures(|| driver!(cuMemGetInfo_v2(&mut free, &mut total)))?;
        Ok(free)
    }

    fn reserve(&self, len: usize) -> Result<Option<Address>> {
        let mut address = 0;
        let reserved = beside_captures(
            || driver!(cuMemAddressReserve(&mut address, len, 0, 0, 0) unless NO_MEMORY),
        )?;
        Ok(reserved.then_some(address as Address))
    }

    unsafe fn unreserve(&self, address: Address, len: usize) -> Result<()> {
        beside_captures(|| driver!(cuMemAddressFree(address as u64, len)))
    }

    unsafe fn map(&self, address: Address, len: usize) -> Result<bool> {
        let (address, properties) = (address as u64, self.sharing.page_properties(&self.context));
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(&self.context), flags };
        beside_captures(|| {
            let mut page = 0;
            if !driver!(cuMemCreate(&mut page, len, &properties, 0) unless NO_MEMORY)? {
                return Ok(false);
            }
            let mapped = driver!(cuMemMap(address, len, 0, page, 0) unless NO_MEMORY);
            // The mapping keeps the page alive, so that unmapping is all it takes to free it.
            log(driver!(cuMemRelease(page)));
            if !mapped? {
                return Ok(false);
            }
            let usable = driver!(cuMemSetAccess(address, len, &access, 1) unless NO_MEMORY);
            match usable {
                Ok(true) => self.peers.add_page(address as Address, len),
                _ => log(driver!(cuMemUnmap(address, len))),
            }
            usable
        })
    }

    unsafe fn unmap(&self, address: Address, len: usize) -> Result<()> {
        beside_captures(|| driver!(cuMemUnmap(address as u64, len)))?;
        self.peers.remove_page(address);
        Ok(())
    }

    fn allocate(&self, len: usize) -> Result<Option<Address>> {
        let mut address = 0;
        let made = beside_captures(|| driver!(cuMemAlloc_v2(&mut address, len) unless NO_MEMORY))?;
        Ok(made.then_some(address as Address))
    }

    unsafe fn free(&self, address: Address, _: usize) -> Result<()> {
        beside_captures(|| driver!(cuMemFree_v2(address as u64)))
    }

    fn allocate_page_locked(&self, len: usize) -> Result<Option<Address>> {
        beside_captures(|| self.page_locked.allocate(len))
    }

    unsafe fn free_page_locked(&self, address: Address, len: usize) -> Result<()> {
        // SAFETY: the caller gives back a whole buffer that it has finished with.
        beside_captures(|| unsafe { self.page_locked.free(address, len) })
    }

    fn create_stream(&self) -> Result<RawStream> {
        let stream = self.context.new_stream().map_err(|e| error("cuStreamCreate", e))?;
        let raw = RawStream(stream.cu_stream().expose_provenance());
        self.streams.lock().insert(raw, stream);
        Ok(raw)
    }

    fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let last_handle = self.streams.lock().remove(&stream);
        drop(last_handle);
        // The handle is gone whatever the driver said; cudarc keeps any error for its next call.
        Ok(())
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        driver!(cuStreamIsCapturing(handle(stream.0), &mut status))?;
        Ok(status != none)
    }

    fn create_event(&self) -> Result<RawEvent> {
        let mut event = ptr::null_mut();
        driver!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(RawEvent(event.expose_provenance()))
    }

    fn create_timed_event(&self) -> Result<RawEvent> {
        let mut event = ptr::null_mut();
        driver!(cuEventCreate(&mut event, 0))?;
        Ok(RawEvent(event.expose_provenance()))
    }

    fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Option<Duration>> {
        let (Some(call), mut millis) = (super::load::event_elapsed_time(), 0.0) else {
            return Ok(None);
        };
        // SAFETY: the pointer is to a live local, and the events have not been destroyed.
        let mut status = || unsafe { call(&mut millis, handle(start.0), handle(end.0)) };
        beside_captures(|| check("cuEventElapsedTime", status()))?;
        Ok(Duration::try_from_secs_f32(millis / 1e3).ok())
    }

    fn destroy_event(&self, event: RawEvent) -> Result<()> {
        driver!(cuEventDestroy_v2(handle(event.0)))
    }

    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        driver!(cuEventRecord(handle(event.0), handle(stream.0)))
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        driver!(cuStreamWaitEvent(handle(stream.0), handle(event.0), 0))
    }

    fn is_complete(&self, event: RawEvent) -> Result<bool> {
        beside_captures(|| driver!(cuEventQuery(handle(event.0)) unless NOT_READY))
    }

    fn synchronize(&self, event: RawEvent) -> Result<()> {
        beside_captures(|| driver!(cuEventSynchronize(handle(event.0))))
    }

    unsafe fn copy(&self, copy: Transfer, stream: RawStream) -> Result<()> {
        let Transfer { direction, to, from, len } = copy;
        let stream = handle(stream.0);
        match direction {
            // A copy with pageable memory may wait, which a capture in the global mode forbids.
            Direction::Up => beside_captures(|| {
                driver!(cuMemcpyHtoDAsync_v2(to as u64, os::pointer(from).cast(), len, stream))
            }),
            Direction::Down => beside_captures(|| {
                driver!(cuMemcpyDtoHAsync_v2(os::pointer(to).cast(), from as u64, len, stream))
            }),
            Direction::Within if to.abs_diff(from) >= len => {
                driver!(cuMemcpyDtoDAsync_v2(to as u64, from as u64, len, stream))
            }
            // SAFETY: the caller vouches for the ranges, and only the stream that moves blocks
            // makes copies that overlap.
            Direction::Within => unsafe { self.kernels.slide.launch(copy, stream) },
        }
    }

    unsafe fn copy_many(&self, copies: &[Transfer], stream: RawStream) -> Result<()> {
        // SAFETY: the caller vouches for the ranges, and the kernel is loaded only where the device
        // can use the host's addresses.
        unsafe {
            match &self.kernels.gather {
                // A copy engine need not wait for room beside the program's kernels.
                Some(gather) if copies.len() > 1 => gather.launch(copies, handle(stream.0)),
                _ => copies.iter().try_for_each(|&copy| self.copy(copy, stream)),
            }
        }
    }

    unsafe fn copy_with_peer(
        &self,
        copy: Transfer,
        peer: &dyn Device,
        stream: RawStream,
    ) -> Result<()> {
        let Transfer { direction, to, from, len } = copy;
        if let (Direction::Within, Some(peer)) =
            (direction, (peer as &dyn Any).downcast_ref::<Self>())
            && !beside_captures(|| peer.peers.open(from..from + len, &peer.context, &self.context))?
        {
            // The driver goes through the host where it must, and still in stream order.
            let (own, other) = (self.context.cu_ctx(), peer.context.cu_ctx());
            return beside_captures(|| {
                driver!(cuMemcpyPeerAsync(
                    to as u64,
                    own,
                    from as u64,
                    other,
                    len,
                    handle(stream.0)
                ))
            });
        }
        // SAFETY: the caller vouches for the ranges, and this device can reach both.
        unsafe { self.copy(copy, stream) }
    }

    unsafe fn copy_rows(&self, first: Transfer, rows: Rows, stream: RawStream) -> Result<()> {
        use sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE as DEVICE, CU_MEMORYTYPE_HOST as HOST};
        // SAFETY: the caller vouches for each copy.
        let one_by_one =
            || rows.copies(first).try_for_each(|copy| unsafe { self.copy(copy, stream) });
        if rows.count == 1 || rows.to_pitch.max(rows.from_pitch) > LARGEST_PITCH {
            return one_by_one();
        }
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: if first.direction == Direction::Up { HOST } else { DEVICE },
            srcHost: os::pointer(first.from).cast(),
            srcDevice: first.from as u64,
            srcArray: ptr::null_mut(),
            srcPitch: rows.from_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: if first.direction == Direction::Down { HOST } else { DEVICE },
            dstHost: os::pointer(first.to).cast(),
            dstDevice: first.to as u64,
            dstArray: ptr::null_mut(),
            dstPitch: rows.to_pitch,
            WidthInBytes: first.len,
            Height: rows.count,
        };
        // The driver may refuse a pitch that it did not choose. Any other error comes again.
        beside_captures(|| driver!(cuMemcpy2DAsync_v2(&copy, handle(stream.0))))
            .or_else(|_| one_by_one())
    }

    unsafe fn zero(&self, address: Address, len: usize, stream: RawStream) -> Result<()> {
        driver!(cuMemsetD8Async(address as u64, 0, len, handle(stream.0)))
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        driver!(cuStreamBeginCapture_v2(handle(stream.0), RELAXED))
    }

    fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let (mut template, mut graph) = (ptr::null_mut(), ptr::null_mut());
        driver!(cuStreamEndCapture(handle(stream.0), &mut template))?;
        let made =
            beside_captures(|| driver!(cuGraphInstantiateWithFlags(&mut graph, template, 0)));
        log(driver!(cuGraphDestroy(template)));
        made.map(|()| RawGraph(graph.expose_provenance()))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        driver!(cuGraphLaunch(handle(graph.0), handle(stream.0)))
    }

    fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        beside_captures(|| driver!(cuGraphExecDestroy(handle(graph.0))))
    }
}

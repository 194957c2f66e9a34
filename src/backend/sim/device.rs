//! A simulated device behind the [`Device`] trait: each call is counted, may be made to fail, and
//! needs the device's context.

use std::any::Any;
use std::cell::Cell;

use super::call::Fate;
use super::gpu::Gpu;
use super::memory::{Kind, span};
use super::work::Work;
use super::{Call, Checked, Simulator, Stop, violation};
use crate::backend::{
    Address, Device, DeviceInfo, Previous, RawEvent, RawGraph, RawStream, Transfer,
};
use crate::error::{Error, Result};

thread_local! {
    /// The context that is current on this thread, or zero.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct SimDevice {
    simulator: Simulator,
    ordinal: usize,
    pub(super) context: usize,
    info: DeviceInfo,
}

impl Simulator {
    /// Opens a device. All that open the same one share its context.
    pub(crate) fn open(&self, ordinal: usize) -> Result<SimDevice> {
        let settings = self.settings();
        let context = self.context(ordinal)?;
        let info = DeviceInfo {
            identity: Some(context),
            family: context - ordinal,
            integrated: false,
            name: format!("simulated device {ordinal}"),
            memory: Some(settings.memory),
            default_budget: settings.memory,
            default_headroom: 0,
            granularity: settings.granularity,
            virtual_memory: settings.virtual_memory,
            addressable: settings.backed,
            immediate: false,
            backed: settings.backed,
            repeatable: true,
        };
        let info = if settings.integrated { info.into_integrated(usize::MAX) } else { info };
        Ok(SimDevice { simulator: self.clone(), ordinal, context, info })
    }
}

/// What a test has arranged for the call in hand.
#[derive(Clone, Copy)]
struct Conditions {
    refused: bool,
    paused: bool,
}

impl SimDevice {
    #[cfg(test)]
    pub(crate) fn simulator(&self) -> &Simulator {
        &self.simulator
    }

    /// Enqueues a kernel, which gets one slice for each range. If an output overlaps another
    /// range, the launch fails with [`Error::Conflict`]. If the kernel panics, the device faults.
    ///
    /// # Safety
    ///
    /// As for [`Device::copy`].
    pub(crate) unsafe fn launch(
        &self,
        stream: RawStream,
        inputs: &[(Address, usize)],
        outputs: &[(Address, usize)],
        kernel: impl Fn(&[&[u8]], &mut [&mut [u8]]) + Copy + Send + Sync + 'static,
    ) -> Result<()> {
        let (inputs, outputs, body) = (inputs.to_vec(), outputs.to_vec(), Box::new(kernel));
        self.call(Call::Launch, |gpu| gpu.submit(Work::Kernel { inputs, outputs, body }, stream))
    }

    fn call<T>(&self, call: Call, body: impl FnOnce(&mut Gpu) -> Checked<T>) -> Result<T> {
        self.call_with(call, |gpu, _| body(gpu))
    }

    fn call_with<T>(
        &self,
        call: Call,
        body: impl FnOnce(&mut Gpu, Conditions) -> Checked<T>,
    ) -> Result<T> {
        let mut state = self.simulator.lock();
        let fate = state.script.next(call);
        let conditions = Conditions { refused: fate == Fate::Refuse, paused: state.paused };
        state.perform(self.ordinal, call, |gpu| {
            match CURRENT.get() {
                current if current == self.context || call == Call::Enter => {}
                0 => violation!("no context is current on this thread"),
                _ => violation!("another device's context is current on this thread"),
            }
            if fate == Fate::Fail {
                let cause = "the simulator was told to fail this call".into();
                return Err(Stop::Failed(Error::Driver { call: call.name(), cause }));
            }
            body(gpu, conditions)
        })
    }

    /// The ordinal of a peer, unless it is this device.
    fn other_ordinal(&self, peer: &dyn Device) -> Option<usize> {
        (peer as &dyn Any)
            .downcast_ref::<Self>()
            .map(|it| it.ordinal)
            .filter(|&it| it != self.ordinal)
    }

    fn obtain(&self, call: Call, kind: Kind, len: usize) -> Result<Option<Address>> {
        self.call_with(
            call,
            |gpu, it| if it.refused { Ok(None) } else { gpu.memory.obtain(kind, len) },
        )
    }
}

// SAFETY: memory is a page-aligned, zeroed mapping of its own, or has distinct made-up addresses
// that the host cannot reach. A job runs after those that it waits for, and an event is complete
// only when its job has run.
unsafe impl Device for SimDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn enter(&self) -> Result<Previous> {
        self.call(Call::Enter, |_| Ok(()))?;
        Ok(Previous(CURRENT.replace(self.context)))
    }

    fn leave(&self, previous: Previous) {
        CURRENT.set(previous.0);
    }

    fn free_memory(&self) -> Result<usize> {
        // On an integrated device, the page cache has taken whatever was free.
        self.call(Call::FreeMemory, |gpu| {
            Ok(if self.info.integrated { 0 } else { gpu.memory.available() })
        })
    }

    fn reserve(&self, len: usize) -> Result<Option<Address>> {
        self.obtain(Call::Reserve, Kind::Reservation, len)
    }

    unsafe fn unreserve(&self, address: Address, len: usize) -> Result<()> {
        self.call(Call::Unreserve, |gpu| gpu.release(Kind::Reservation, address, len))
    }

    unsafe fn map(&self, address: Address, len: usize) -> Result<bool> {
        self.call_with(Call::Map, |gpu, it| Ok(!it.refused && gpu.memory.map(span(address, len)?)?))
    }

    unsafe fn unmap(&self, address: Address, len: usize) -> Result<()> {
        self.call(Call::Unmap, |gpu| gpu.unmap(address, len))
    }

    fn allocate(&self, len: usize) -> Result<Option<Address>> {
        self.obtain(Call::Allocate, Kind::Slab, len)
    }

    unsafe fn free(&self, address: Address, len: usize) -> Result<()> {
        self.call(Call::Free, |gpu| gpu.release(Kind::Slab, address, len))
    }

    fn allocate_page_locked(&self, len: usize) -> Result<Option<Address>> {
        self.obtain(Call::AllocatePinned, Kind::PageLocked, len)
    }

    unsafe fn free_page_locked(&self, address: Address, len: usize) -> Result<()> {
        self.call(Call::FreePinned, |gpu| gpu.release(Kind::PageLocked, address, len))
    }

    /// It is not the driver's memory, so no planned failure or fault applies.
    fn allocate_pageable(&self, len: usize) -> Result<Option<Address>> {
        let obtain = |gpu: &mut Gpu| gpu.memory.obtain(Kind::Pageable, len);
        self.simulator.lock().perform(self.ordinal, Call::AllocatePinned, obtain)
    }

    unsafe fn free_pageable(&self, address: Address, len: usize) -> Result<()> {
        let release = |gpu: &mut Gpu| gpu.release(Kind::Pageable, address, len);
        self.simulator.lock().perform(self.ordinal, Call::FreePinned, release)
    }

    fn host_access(&self, address: Address, len: usize, write: bool) -> Result<()> {
        self.call(Call::HostAccess, |gpu| gpu.host_access(address, len, write))
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.call(Call::CreateStream, |gpu| Ok(gpu.streams.create_stream()))
    }

    fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.call(Call::DestroyStream, |gpu| {
            let faulted = gpu.fault().is_some();
            gpu.streams.destroy_stream(stream, faulted)
        })
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        self.call(Call::IsCapturing, |gpu| gpu.streams.is_capturing(stream))
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.call(Call::CreateEvent, |gpu| Ok(gpu.streams.create_event()))
    }

    fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.call(Call::DestroyEvent, |gpu| gpu.streams.destroy_event(event))
    }

    fn record(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.call(Call::Record, |gpu| gpu.streams.record(event, stream))
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        self.call(Call::Wait, |gpu| gpu.streams.wait(stream, event))
    }

    fn wait_for_peer(&self, stream: RawStream, event: RawEvent, peer: &dyn Device) -> Result<()> {
        let Some(peer) = self.other_ordinal(peer) else { return self.wait(stream, event) };
        self.call(Call::Wait, |gpu| gpu.streams.enqueue_on(stream).map(drop))?;
        self.simulator.lock().perform(peer, Call::Wait, |gpu| gpu.streams.synchronize(event))
    }

    fn is_complete(&self, event: RawEvent) -> Result<bool> {
        self.call_with(Call::IsComplete, |gpu, it| gpu.streams.is_complete(event, it.paused))
    }

    fn synchronize(&self, event: RawEvent) -> Result<()> {
        self.call(Call::Synchronize, |gpu| gpu.streams.synchronize(event))
    }

    unsafe fn copy(&self, copy: Transfer, stream: RawStream) -> Result<()> {
        self.call(Call::Copy, |gpu| gpu.submit(Work::Copy(copy), stream))
    }

    unsafe fn copy_many(&self, copies: &[Transfer], stream: RawStream) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }
        self.call(Call::Copy, |gpu| gpu.submit(Work::Batch(copies.to_vec()), stream))
    }

    unsafe fn copy_with_peer(
        &self,
        copy: Transfer,
        peer: &dyn Device,
        stream: RawStream,
    ) -> Result<()> {
        let Some(peer) = self.other_ordinal(peer) else {
            // SAFETY: the caller's promise is the same.
            return unsafe { self.copy(copy, stream) };
        };
        // A copy in a graph would run after the loan had ended.
        self.call(Call::Copy, |gpu| {
            let stream = gpu.streams.enqueue_on(stream)?;
            gpu.streams.forbid_capture(stream)
        })?;
        self.simulator.lock().copy_with_peer(copy, stream, [self.ordinal, peer])
    }

    unsafe fn zero(&self, address: Address, len: usize, stream: RawStream) -> Result<()> {
        self.call(Call::Zero, |gpu| gpu.submit(Work::Zero(address, len), stream))
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        self.call(Call::BeginCapture, |gpu| gpu.streams.begin_capture(stream))
    }

    fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        self.call(Call::EndCapture, |gpu| gpu.streams.end_capture(stream)).inspect_err(|_| {
            self.simulator.lock().gpus[self.ordinal].streams.abandon_capture(stream);
        })
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        self.call(Call::LaunchGraph, |gpu| gpu.launch_graph(graph, stream))
    }

    fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        self.call(Call::DestroyGraph, |gpu| gpu.streams.destroy_graph(graph))
    }
}

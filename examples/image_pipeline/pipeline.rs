//! Frames through the device, on separate upload, compute and download streams.
//!
//! A frame is uploaded from its slot's buffer, filtered, and downloaded into the same buffer. All
//! of that is only queued, and the runtime orders the streams wherever they share an array. So
//! while one thread waits for its frame, the frames of other threads use the other streams.
//!
//! A slot keeps its buffer and its array until the size changes, and frames are queued one at a
//! time, so they all share two intermediates through the compute stream's nursery. Memory use
//! therefore does not depend on timing, and stops growing once every slot has been used. If the
//! budget is too small for all the slots, the runtime evicts the idle ones.

use std::sync::{Mutex, PoisonError};

use gpugc::{Array, Bytes, Runtime, Staging, Stream};

use crate::Result;
use crate::stages::{Shape, Stages};

pub(crate) struct Pipeline {
    rt: Runtime,
    budget: usize,
    stages: Stages,
    /// Upload, compute and download.
    streams: Mutex<[Stream; 3]>,
}

/// The memory of one frame in flight.
pub(crate) struct Slot {
    pub(crate) buffer: Staging<u8>,
    array: Option<Array<u8>>,
}

impl Pipeline {
    pub(crate) fn new(rt: &Runtime) -> Result<Self> {
        let streams = Mutex::new([rt.stream()?, rt.stream()?, rt.stream()?]);
        let (budget, stages) = (rt.stats().budget_bytes, Stages::load(rt)?);
        Ok(Self { rt: rt.clone(), budget, stages, streams })
    }

    /// Refuses a frame that can never fit, before any time is spent on decoding it.
    pub(crate) fn admit(&self, shape: Shape) -> Result<()> {
        let (needed, budget) = (Bytes(2 * shape.bytes()), Bytes(self.budget));
        if needed > budget {
            return Err(format!("a stage needs {needed}, but the budget is {budget}").into());
        }
        Ok(())
    }

    /// A slot for this shape: the one in `kept`, or else a new one that takes its place.
    pub(crate) fn slot<'a>(
        &self,
        shape: Shape,
        kept: &'a mut Option<Slot>,
    ) -> Result<&'a mut Slot> {
        self.admit(shape)?;
        let slot = match kept.take().filter(|slot| slot.buffer.len() == shape.bytes()) {
            Some(slot) => slot,
            None => Slot { buffer: self.rt.staging(shape.bytes())?, array: None },
        };
        Ok(kept.insert(slot))
    }

    /// Queues the work that replaces the frame in the slot's buffer with its result. The buffer's
    /// `host` waits for it.
    pub(crate) fn submit(&self, shape: Shape, slot: &mut Slot) -> gpugc::Result<()> {
        let streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        let [upload, compute, download] = &*streams;
        let frame = match slot.array.take() {
            Some(frame) => frame,
            None => self.rt.alloc(shape.bytes(), upload)?,
        };
        frame.upload(&mut slot.buffer, upload)?;
        self.stages.run(shape, &frame, &frame, compute)?;
        frame.download(&mut slot.buffer, download)?;
        slot.array = Some(frame);
        Ok(())
    }
}

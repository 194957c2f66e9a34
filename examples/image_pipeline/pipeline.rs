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
//!
//! A frame whose stages do not fit goes in bands of rows. Each stage looks one row up and down, so a
//! band is filtered with a *halo* of three more rows on each side, whose results are thrown away.

use std::sync::{Mutex, PoisonError};

use gpugc::{Array, Bytes, Runtime, Staging, Stats, Stream};

use crate::Result;
use crate::stages::{Shape, Stages};

const HALO: usize = 3;

/// A longer band would be no faster.
const LARGEST_BAND: usize = 64 << 20;

pub(crate) struct Pipeline {
    rt: Runtime,
    /// In whole pages.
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
        let Stats { budget_bytes, page_bytes, .. } = rt.stats();
        let budget = budget_bytes / page_bytes * page_bytes;
        Ok(Self { rt: rt.clone(), budget, stages: Stages::load(rt)?, streams })
    }

    /// Refuses a frame that can never fit, before any time is spent on decoding it.
    pub(crate) fn admit(&self, shape: Shape) -> Result<()> {
        let (needed, budget) = (Bytes(needed_for(shape.rows(0..3 * HALO))), Bytes(self.budget));
        if needed > budget {
            return Err(
                format!("a band of its rows needs {needed}, but the budget is {budget}").into()
            );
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
        if needed_for(shape) > self.budget {
            return self.filter_in_bands(shape, slot.buffer.host_mut()?, &streams);
        }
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

    fn filter_in_bands(
        &self,
        shape: Shape,
        frame: &mut [u8],
        [upload, compute, download]: &[Stream; 3],
    ) -> gpugc::Result<()> {
        let (height, row) = (shape.height() as usize, shape.rows(0..1).bytes());
        // Two bands and two intermediates are alive at once.
        let step = ((self.budget / 4).min(LARGEST_BAND) / row).max(3 * HALO) - 2 * HALO;
        let mut previous: Option<(Array<u8>, usize)> = None;
        for first in (0..height).step_by(step) {
            let rows = first.saturating_sub(HALO)..height.min(first + step + HALO);
            let band = self.rt.alloc(rows.len() * row, upload)?;
            band.copy_from(&frame[rows.start * row..rows.end * row], upload)?;
            self.stages.run(shape.rows(rows.clone()), &band, &band, compute)?;
            let kept = first - rows.start..height.min(first + step) - rows.start;
            // The band before may overwrite its rows only now that this halo has been read.
            let result = (band.slice(kept.start * row..kept.end * row)?, first * row);
            if let Some((result, start)) = previous.replace(result) {
                result.copy_to(&mut frame[start..][..result.len()], download)?;
            }
        }
        previous.map_or(Ok(()), |(result, start)| result.copy_to(&mut frame[start..], download))
    }
}

/// A stage has two arrays in use, and a block is a multiple of 256 bytes.
fn needed_for(shape: Shape) -> usize {
    2 * shape.bytes().next_multiple_of(256)
}

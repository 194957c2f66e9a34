//! One device: where work, the host's accesses and releases are checked against what came before.

use std::ops::Range;
use std::sync::Arc;

use super::memory::{Kind, Memory, Side, span};
use super::shadow::{Access, Shadow};
use super::streams::{StreamId, Streams};
use super::work::{Touch, Work};
use super::{Checked, SimulatorBuilder, violation};
use crate::backend::{Address, RawGraph, RawStream};

/// The least effort between two sweeps.
const SWEEP_FLOOR: usize = 256;

pub(super) struct Gpu {
    pub(super) memory: Memory,
    pub(super) streams: Streams,
    pub(super) shadow: Shadow,
    fault: Option<Arc<str>>,
    /// A multiple of what the last sweep left, so that sweeping costs a constant for each call.
    sweep_at: usize,
}

impl Gpu {
    pub(super) fn new(settings: &SimulatorBuilder, ordinal: usize) -> Self {
        Self {
            memory: Memory::new(settings, ordinal),
            streams: Streams::new(settings.seed, ordinal),
            shadow: Shadow::default(),
            fault: None,
            sweep_at: SWEEP_FLOOR,
        }
    }

    pub(super) fn fault(&self) -> Option<&Arc<str>> {
        self.fault.as_ref()
    }

    /// Stops the device for good, and returns its first fault. No work is in flight from here on.
    pub(super) fn halt(&mut self, cause: String) -> Arc<str> {
        self.streams.queue.clear();
        self.shadow = Shadow::default();
        self.fault.get_or_insert_with(|| cause.into()).clone()
    }

    /// Keeps the simulator's own memory bounded. It follows every call.
    pub(super) fn tidy(&mut self) -> Checked<()> {
        self.shadow.effort += 1;
        if self.shadow.effort + self.streams.components.effort > self.sweep_at {
            let left = self.streams.sweep() + self.shadow.sweep(&mut self.streams.components);
            self.sweep_at = SWEEP_FLOOR + 4 * left;
        }
        self.streams.queue.trim()
    }

    pub(super) fn submit(&mut self, work: Work, stream: RawStream) -> Checked<()> {
        let id = self.streams.enqueue_on(stream)?;
        if let Work::Batch(copies) = &work
            && let Some(address) = (copies.iter().flat_map(|copy| [copy.from, copy.to]))
                .find(|&address| self.memory.is_pageable(address))
        {
            violation!("a batch of copies touches {address:#x}, which is pageable");
        }
        let Some(captured) = self.streams.captured(id) else {
            return self.enqueue(Arc::new([work]), id, Work::name);
        };
        work.touches()?
            .iter()
            .try_for_each(|touch| check_mapped(&self.memory, touch, work.name()))?;
        captured.push(work);
        Ok(())
    }

    pub(super) fn launch_graph(&mut self, graph: RawGraph, stream: RawStream) -> Checked<()> {
        let work = self.streams.graph(graph)?;
        let id = self.streams.enqueue_on(stream)?;
        self.streams.forbid_capture(id)?;
        self.enqueue(work, id, |_| "a graph")
    }

    fn enqueue(
        &mut self,
        works: Arc<[Work]>,
        stream: StreamId,
        name: fn(&Work) -> &'static str,
    ) -> Checked<()> {
        let (point, components, queue) = self.streams.point(stream);
        let mut clock = point.clock.clone();
        let stamp = clock.advance(components);
        let ordered = |earlier| clock.follows(earlier, components);
        for work in works.iter() {
            for touch in work.touches()? {
                let access = Access { stamp, stream, by: name(work), write: touch.write };
                check_mapped(&self.memory, &touch, access.by)?;
                if let Some((other, at)) = self.shadow.conflict(&touch.range, touch.write, ordered)
                {
                    violation!("race on {at:#x?}: nothing orders {access} after {other}");
                }
                self.shadow.record(touch.range, access, ordered);
            }
        }
        point.clock = clock;
        // SAFETY: the ranges are backed and mapped, and every conflicting access is ordered before
        // this job. The shadow now bars later conflicts and releases until the job has run; an
        // attempt at either halts the device, which clears the queue.
        point.job = unsafe { queue.push(self.memory.is_backed().then_some(works), point.job) };
        Ok(())
    }

    pub(super) fn host_access(&mut self, address: Address, len: usize, write: bool) -> Checked<()> {
        if len == 0 {
            return Ok(());
        }
        let range = span(address, len)?;
        if self.memory.side(&range).is_none() {
            violation!(
                "the host touches {range:#x?}, which is unmapped, freed or not this device's"
            );
        }
        self.check_finished(&range, write, if write { "writes" } else { "reads" })
    }

    pub(super) fn unmap(&mut self, address: Address, len: usize) -> Checked<()> {
        let page = span(address, len)?;
        self.check_finished(&page, true, "unmaps")?;
        // SAFETY: all work on the page has run, or never will.
        unsafe { self.memory.unmap(page) }
    }

    pub(super) fn release(&mut self, kind: Kind, address: Address, len: usize) -> Checked<()> {
        let range = span(address, len)?;
        self.check_finished(&range, true, "gives back")?;
        // SAFETY: all work on the range has run, or never will.
        unsafe { self.memory.release(kind, range, self.fault.is_some()) }
    }

    fn check_finished(&mut self, range: &Range<Address>, write: bool, verb: &str) -> Checked<()> {
        let components = &self.streams.components;
        if let Some((other, at)) =
            self.shadow.conflict(range, write, |stamp| components.knows(stamp))
        {
            violation!("the host {verb} {at:#x?} before {other} is known to have finished");
        }
        Ok(())
    }
}

fn check_mapped(memory: &Memory, touch: &Touch, by: &str) -> Checked<()> {
    let side = memory.side(&touch.range);
    // The device reaches page-locked memory by the host's addresses.
    let is_mapped = side == Some(Side::Host) && !memory.is_pageable(touch.range.start);
    if side == Some(touch.side) || is_mapped && touch.may_be_host {
        return Ok(());
    }
    let verb = if touch.write { "writes" } else { "reads" };
    let side = if touch.side == Side::Host { "pinned" } else { "device" };
    violation!(
        "{by} {verb} {:#x?}, which is unmapped, freed or not this device's {side} memory",
        touch.range
    )
}

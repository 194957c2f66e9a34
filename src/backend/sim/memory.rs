//! What a device has handed out: reservations with their pages, slabs and page-locked buffers.
//!
//! Backed memory is the host's, at the same addresses. Unbacked device memory has made-up addresses
//! above any of the host's, in a window for each device.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Checked, SimulatorBuilder, Stop, Usage, violation};
use crate::backend::{Address, os};

/// The made-up addresses of one device.
const WINDOW: usize = 1 << 56;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Device,
    Host,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Reservation,
    Slab,
    PageLocked,
    Pageable,
}

/// The addresses of at least one byte.
pub(super) fn span(address: Address, len: usize) -> Checked<Range<Address>> {
    match address.checked_add(len) {
        _ if len == 0 => violation!("the size at {address:#x} is zero"),
        None => violation!("{len} bytes at {address:#x} overflow the address space"),
        Some(end) => Ok(address..end),
    }
}

/// The host's addresses behind a region, which go back when it is dropped.
struct Mapping(Address, usize);

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is a whole mapping, and a region is dropped only once no work can run on it.
        if let Err(error) = unsafe { os::release(self.0, self.1) } {
            crate::log::cleanup_error(&error);
        }
    }
}

struct Region {
    kind: Kind,
    end: Address,
    mapping: Option<Mapping>,
    /// The start and end of each page of a reservation.
    pages: BTreeMap<Address, Address>,
    /// The same with neighbours merged, so that checking a long range takes one lookup.
    runs: BTreeMap<Address, Address>,
}

pub(super) struct Memory {
    settings: SimulatorBuilder,
    regions: BTreeMap<Address, Region>,
    window: Address,
    /// Where the search for made-up addresses resumes.
    cursor: Address,
    foreign: usize,
    /// Only the counts of bytes are kept here.
    pub(super) usage: Usage,
}

impl Memory {
    pub(super) fn new(settings: &SimulatorBuilder, ordinal: usize) -> Self {
        let window = (ordinal + 1) * WINDOW;
        Self {
            settings: settings.clone(),
            regions: BTreeMap::new(),
            window,
            cursor: window,
            foreign: 0,
            usage: Usage::default(),
        }
    }

    pub(super) fn is_backed(&self) -> bool {
        self.settings.backed
    }

    pub(super) fn available(&self) -> usize {
        self.settings.memory - self.usage.device_bytes - self.foreign
    }

    pub(super) fn set_foreign(&mut self, bytes: usize) {
        self.foreign = bytes.min(self.available() + self.foreign);
    }

    /// Which memory holds all of `range`. It may cross pages, but not from region to region.
    pub(super) fn side(&self, range: &Range<Address>) -> Option<Side> {
        let (_, region) = self.regions.range(..=range.start).next_back()?;
        let (side, end) = match region.kind {
            Kind::Reservation => (Side::Device, *region.runs.range(..=range.start).next_back()?.1),
            Kind::Slab => (Side::Device, region.end),
            Kind::PageLocked | Kind::Pageable => (Side::Host, region.end),
        };
        (range.end <= end).then_some(side)
    }

    pub(super) fn is_pageable(&self, address: Address) -> bool {
        let below = self.regions.range(..=address).next_back();
        below.is_some_and(|(_, region)| region.kind == Kind::Pageable && address < region.end)
    }

    pub(super) fn obtain(&mut self, kind: Kind, len: usize) -> Checked<Option<Address>> {
        let granularity = self.settings.granularity;
        match kind {
            _ if len == 0 => violation!("the size is zero"),
            Kind::Reservation if !self.settings.virtual_memory => {
                violation!("the device has no virtual memory")
            }
            Kind::Reservation if !len.is_multiple_of(granularity) => {
                violation!("{len} bytes are not a multiple of the granularity, {granularity}")
            }
            Kind::Slab if len > self.available() => return Ok(None),
            _ => {}
        }
        let Some((start, mapping)) = self.place(kind, len) else { return Ok(None) };
        let (pages, runs) = Default::default();
        self.regions.insert(start, Region { kind, end: start + len, mapping, pages, runs });
        *self.counter(kind) += len;
        Ok(Some(start))
    }

    fn place(&mut self, kind: Kind, len: usize) -> Option<(Address, Option<Mapping>)> {
        let granularity = self.settings.granularity;
        if matches!(kind, Kind::Reservation | Kind::Slab) && !self.settings.backed {
            let start = self.gap(self.cursor, len).or_else(|| self.gap(self.window, len))?;
            self.cursor = start + len;
            Some((start, None))
        } else if kind == Kind::Reservation {
            let padded = len.checked_add(granularity)?;
            let base = os::reserve(padded)?;
            Some((base.next_multiple_of(granularity), Some(Mapping(base, padded))))
        } else {
            os::allocate(len).map(|start| (start, Some(Mapping(start, len))))
        }
    }

    /// The first free made-up addresses at or above `from`, which is inside no region.
    fn gap(&self, from: Address, len: usize) -> Option<Address> {
        let limit = self.window + WINDOW;
        let taken = self.regions.range(from..limit).map(|(&start, region)| (start, region.end));
        let mut free = from;
        for (start, end) in taken.chain([(limit, limit)]) {
            let aligned = free.checked_next_multiple_of(self.settings.granularity)?;
            if aligned.checked_add(len)? <= start {
                return Some(aligned);
            }
            free = end;
        }
        None
    }

    /// Gives a region back. Its pages go with it only if `force` is set.
    ///
    /// # Safety
    ///
    /// No queued work touches `range`.
    pub(super) unsafe fn release(
        &mut self,
        kind: Kind,
        range: Range<Address>,
        force: bool,
    ) -> Checked<()> {
        let region = self.regions.get(&range.start);
        let Some(region) = region.filter(|r| r.kind == kind && r.end == range.end) else {
            violation!("{range:#x?} is not exactly as it was obtained from this device, or is gone")
        };
        if !force && let Some((start, end)) = region.pages.first_key_value() {
            violation!("{range:#x?} still has the page {:#x?} mapped", start..end);
        }
        self.usage.device_bytes -= region.runs.iter().map(|(at, end)| end - at).sum::<usize>();
        *self.counter(kind) -= range.len();
        self.regions.remove(&range.start);
        Ok(())
    }

    pub(super) fn map(&mut self, page: Range<Address>) -> Checked<bool> {
        let (granularity, available) = (self.settings.granularity, self.available());
        if !(page.start | page.end).is_multiple_of(granularity) {
            violation!("{page:#x?} is not aligned to the granularity, {granularity}");
        }
        let region = self.reservation(&page)?;
        let below = region.runs.range(..page.end).next_back().map(|(&start, &end)| start..end);
        if below.as_ref().is_some_and(|run| run.end > page.start) {
            violation!("{page:#x?} overlaps a page that is already mapped");
        }
        // SAFETY: these are whole pages of the host, inside a live reservation.
        let commit = || unsafe { os::commit(page.start, page.len()) };
        if page.len() > available || (region.mapping.is_some() && !commit()) {
            return Ok(false);
        }
        let start = below.filter(|run| run.end == page.start).map_or(page.start, |run| run.start);
        let end = region.runs.remove(&page.end).unwrap_or(page.end);
        region.runs.insert(start, end);
        region.pages.insert(page.start, page.end);
        self.usage.device_bytes += page.len();
        Ok(true)
    }

    /// # Safety
    ///
    /// No queued work touches `page`.
    pub(super) unsafe fn unmap(&mut self, page: Range<Address>) -> Checked<()> {
        let region = self.reservation(&page)?;
        if region.pages.get(&page.start) != Some(&page.end) {
            violation!("{page:#x?} is not exactly one mapped page");
        }
        if region.mapping.is_some() {
            // SAFETY: the page is part of a live reservation, and the caller vouches for the rest.
            unsafe { os::decommit(page.start, page.len()) }.map_err(Stop::Failed)?;
        }
        region.pages.remove(&page.start);
        if let Some((&start, &end)) = region.runs.range(..=page.start).next_back() {
            region.runs.remove(&start);
            let rest = [(start, page.start), (page.end, end)];
            region.runs.extend(rest.into_iter().filter(|(start, end)| start < end));
        }
        self.usage.device_bytes -= page.len();
        Ok(())
    }

    fn reservation(&mut self, page: &Range<Address>) -> Checked<&mut Region> {
        match self.regions.range_mut(..=page.start).next_back() {
            Some((_, region)) if region.kind == Kind::Reservation && page.end <= region.end => {
                Ok(region)
            }
            _ => violation!("{page:#x?} is not inside a reservation of this device"),
        }
    }

    fn counter(&mut self, kind: Kind) -> &mut usize {
        match kind {
            Kind::Reservation => &mut self.usage.reserved_address_bytes,
            Kind::Slab => &mut self.usage.device_bytes,
            Kind::PageLocked => &mut self.usage.pinned_bytes,
            Kind::Pageable => &mut self.usage.pageable_bytes,
        }
    }
}

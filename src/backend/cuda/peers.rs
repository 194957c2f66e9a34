//! Lets other devices read the runtime's pages directly.
//!
//! A page is opened to a peer when that first copies from it. Opening every page to every peer in
//! advance would make mapping slower for programs that use one device.

use std::collections::BTreeMap;
use std::ops::Range;

use cudarc::driver::{CudaContext, sys};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::location;
use super::status::check;
use crate::backend::Address;
use crate::error::Result;

struct Page {
    end: Address,
    readers: SmallVec<[sys::CUdevice; 2]>,
}

/// The mapped pages, by their first addresses.
#[derive(Default)]
pub(super) struct PeerAccess(Mutex<BTreeMap<Address, Page>>);

impl PeerAccess {
    pub(super) fn add_page(&self, address: Address, len: usize) {
        self.0.lock().insert(address, Page { end: address + len, readers: SmallVec::new() });
    }

    pub(super) fn remove_page(&self, address: Address) {
        self.0.lock().remove(&address);
    }

    /// Opens the pages of a mapped range to `reader`. Returns false if the devices have no direct
    /// path, or the range is in a slab.
    pub(super) fn open(
        &self,
        range: Range<Address>,
        owner: &CudaContext,
        reader: &CudaContext,
    ) -> Result<bool> {
        let (device, mut has_path) = (reader.cu_device(), 1);
        if device != owner.cu_device() {
            // SAFETY: the pointer is to a live local, and the devices came from the driver.
            let status =
                unsafe { sys::cuDeviceCanAccessPeer(&mut has_path, device, owner.cu_device()) };
            check("cuDeviceCanAccessPeer", status)?;
        }
        let mut pages = self.0.lock();
        let first = pages.range(..=range.start).next_back().filter(|(_, it)| range.start < it.end);
        let Some((&first, _)) = first.filter(|_| has_path != 0) else { return Ok(false) };
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(reader), flags };
        for (&start, page) in pages.range_mut(first..range.end) {
            if device != owner.cu_device() && !page.readers.contains(&device) {
                // SAFETY: the range is one whole mapping, which the caller's copy keeps in place.
                let status =
                    unsafe { sys::cuMemSetAccess(start as u64, page.end - start, &access, 1) };
                // A device can have only so many peers, and the driver then copies through the host.
                if status != sys::CUresult::CUDA_SUCCESS {
                    return Ok(false);
                }
                page.readers.push(device);
            }
        }
        Ok(true)
    }
}

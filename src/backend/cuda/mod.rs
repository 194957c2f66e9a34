//! The CUDA driver, through cudarc.

mod calls;
mod gather;
mod kernel;
mod load;
mod page_lock;
mod peers;
mod sharing;
mod slide;
mod status;

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{CudaContext, CudaStream, sys};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::{
    gather::Gather, page_lock::PageLocked, peers::PeerAccess, sharing::Sharing, slide::Slide,
    status::check,
};
pub(crate) use self::{load::device_count, status::error};
use super::{DeviceInfo, Previous, RawStream};
use crate::error::{Error, Result};

/// The driver needs device memory of its own to launch kernels and to page-lock host memory.
const DEFAULT_HEADROOM: usize = 128 << 20;

pub(crate) struct CudaDevice {
    context: ManuallyDrop<Arc<CudaContext>>,
    info: DeviceInfo,
    kernels: ManuallyDrop<Kernels>,
    page_locked: PageLocked,
    sharing: Sharing,
    peers: PeerAccess,
    /// The streams made here. A caller may keep one alive after the runtime has let go of it.
    streams: Mutex<FxHashMap<RawStream, Arc<CudaStream>>>,
}

struct Kernels {
    slide: Slide,
    /// `None` if the device cannot reach page-locked memory at the host's addresses.
    gather: Option<Gather>,
}

impl Kernels {
    fn load(context: &CudaContext) -> Result<Self> {
        let host_pointers = has(context, Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)?
            && has(
                context,
                Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
            )?;
        Ok(Self { slide: Slide::load()?, gather: host_pointers.then(Gather::load).transpose()? })
    }
}

impl CudaDevice {
    /// Opens the primary context of a device.
    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            let cause = format!("there is no device {ordinal} among the {count} visible");
            return Err(Error::Unavailable(cause.into()));
        }
        let previous = Previous(current_context()?.addr());
        let context = CudaContext::new(ordinal).map_err(|e| error("cuDevicePrimaryCtxRetain", e));
        let device = context.and_then(Self::adopt);
        restore(previous);
        device
    }

    pub(crate) fn adopt(context: Arc<CudaContext>) -> Result<Self> {
        device_count()?;
        // The gather kernel reaches page-locked memory by the host's addresses.
        let same_addresses = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        let can_register = has(&context, Attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)?;
        let page_locked = PageLocked::new(can_register && has(&context, same_addresses)?);
        let previous = make_current(&context)?;
        let loaded = describe(&context).and_then(|info| {
            let sharing = Sharing::of(&context, &info)?;
            Ok((info, sharing, Kernels::load(&context)?))
        });
        restore(previous);
        let (info, sharing, kernels) = loaded?;
        let (context, kernels) = (ManuallyDrop::new(context), ManuallyDrop::new(kernels));
        let (peers, streams) = Default::default();
        Ok(Self { context, info, kernels, page_locked, sharing, peers, streams })
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }

    pub(crate) fn stream(&self, stream: RawStream) -> Option<Arc<CudaStream>> {
        self.streams.lock().get(&stream).cloned()
    }
}

impl Drop for CudaDevice {
    fn drop(&mut self) {
        let previous = make_current(&self.context);
        match &previous {
            // SAFETY: this is the field's only drop, and its last use.
            Ok(_) => unsafe { ManuallyDrop::drop(&mut self.kernels) },
            Err(error) => crate::log::cleanup_error(error),
        }
        self.streams.get_mut().clear();
        // SAFETY: this is the field's only drop, and its last use. It is dropped by hand because
        // cudarc's drop changes the thread's context.
        unsafe { ManuallyDrop::drop(&mut self.context) };
        if let Ok(previous) = previous {
            restore(previous);
        }
    }
}

/// The name and memory of a device, without making a context on it.
pub(crate) fn name_and_memory(ordinal: usize) -> Result<(String, usize)> {
    use cudarc::driver::result::device;
    let handle = device::get(ordinal as i32).map_err(|e| error("cuDeviceGet", e))?;
    let name = device::get_name(handle).map_err(|e| error("cuDeviceGetName", e))?;
    // SAFETY: the handle came from the driver.
    let memory = unsafe { device::total_mem(handle) }.map_err(|e| error("cuDeviceTotalMem", e))?;
    Ok((name, memory))
}

fn describe(context: &CudaContext) -> Result<DeviceInfo> {
    /// Whether the device has virtual memory management; the name changed between versions.
    const VIRTUAL_MEMORY: u32 = 102;
    let (name, memory) = name_and_memory(context.ordinal())?;
    let (mut virtual_memory, mut granularity) = (0, 2 << 20);
    // SAFETY: every version has this attribute, and the pointers are to live locals.
    unsafe {
        let attribute = std::mem::transmute::<u32, Attribute>(VIRTUAL_MEMORY);
        let status = sys::cuDeviceGetAttribute(&mut virtual_memory, attribute, context.cu_device());
        check("cuDeviceGetAttribute", status)?;
        if virtual_memory != 0 {
            let smallest = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            let page = page_properties(context);
            let status = sys::cuMemGetAllocationGranularity(&mut granularity, &page, smallest);
            check("cuMemGetAllocationGranularity", status)?;
        }
    }
    let integrated = has(context, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)?;
    let info = DeviceInfo {
        name,
        identity: Some(context.ordinal()),
        family: 0,
        integrated: false,
        memory: Some(memory),
        default_budget: memory,
        default_headroom: DEFAULT_HEADROOM,
        granularity,
        virtual_memory: virtual_memory != 0,
        addressable: false,
        immediate: false,
        backed: true,
        repeatable: false,
    };
    Ok(if integrated { info.into_integrated(super::os::memory_limit()) } else { info })
}

fn has(context: &CudaContext, attribute: Attribute) -> Result<bool> {
    Ok(context.attribute(attribute).map_err(|e| error("cuDeviceGetAttribute", e))? != 0)
}

fn location(context: &CudaContext) -> sys::CUmemLocation {
    // The second field is an `int` up to CUDA 13.1, and a union that starts with one after that.
    const _: () = assert!(memoffset::offset_of!(sys::CUmemLocation, type_) == 0);
    let fields = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, context.cu_device()];
    // SAFETY: in either form the struct is a valid location type followed by four plain bytes.
    unsafe { std::mem::transmute::<[i32; 2], sys::CUmemLocation>(fields) }
}

fn page_properties(context: &CudaContext) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(context),
        // SAFETY: zero is "none" or "invalid" in each of the struct's enums, and null elsewhere.
        ..unsafe { std::mem::zeroed() }
    }
}

#[inline]
fn current_context() -> Result<sys::CUcontext> {
    let mut current = ptr::null_mut();
    // SAFETY: the pointer is to a live local.
    check("cuCtxGetCurrent", unsafe { sys::cuCtxGetCurrent(&mut current) })?;
    Ok(current)
}

/// Unlike cudarc's `bind_to_thread`, this binds even if an earlier drop left an error behind.
#[inline]
fn make_current(context: &CudaContext) -> Result<Previous> {
    let current = current_context()?;
    if current == context.cu_ctx() {
        return Ok(Previous(0));
    }
    // SAFETY: the context is alive.
    check("cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(context.cu_ctx()) })?;
    Ok(Previous(current.expose_provenance()))
}

/// Puts back a context that the thread was using, so that a drop does not switch its device.
#[inline]
fn restore(previous: Previous) {
    if previous.0 != 0 {
        // SAFETY: the context was current on this thread a moment ago.
        let status = unsafe { sys::cuCtxSetCurrent(ptr::with_exposed_provenance_mut(previous.0)) };
        if let Err(error) = check("cuCtxSetCurrent", status) {
            crate::log::cleanup_error(&error);
        }
    }
}

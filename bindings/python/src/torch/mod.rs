//! The functions behind PyTorch's `CUDAPluggableAllocator`. They are not a public C interface.
//!
//! PyTorch checks no result, so an error is thrown as a C++ exception.

mod c10;
mod throw;

use std::ffi::{c_int, c_void};
use std::ptr;

use gpugc::Stream;
use parking_lot::Mutex;
use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use self::throw::or_throw;
use crate::block::Block;
use crate::collector::on_request;
use crate::cuda::RawStream;
use crate::error::Result;
use crate::open;
use crate::process::{self, Process};

/// The blocks that PyTorch holds, by address.
static BLOCKS: Mutex<FxHashMap<usize, Block>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// Finds out now, rather than at the first error, whether errors can be thrown.
#[pyfunction]
pub(crate) fn prepare_torch() -> Result<()> {
    throw::prepare()
}

fn adoption(process: &Process, raw: RawStream) -> Result<Option<&Stream>> {
    // SAFETY: PyTorch never destroys the streams of its pool.
    unsafe { process.permanent_stream(raw, || c10::is_current_and_pooled(process.device, raw)) }
}

/// Gives null only for no bytes, as PyTorch's own allocator does.
///
/// # Safety
///
/// The stream is alive, and the caller can be unwound.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn gpugc_torch_alloc(
    bytes: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    if bytes == 0 {
        return ptr::null_mut();
    }
    or_throw(|| {
        let (process, raw) = (open::on_device(device)?, RawStream::new(stream.expose_provenance()));
        // SAFETY: the caller vouches for the stream.
        let block = unsafe { Block::allocate(process, bytes, raw, adoption(process, raw)?) }?;
        let address = block.address();
        BLOCKS.lock().insert(address, block);
        Ok(ptr::with_exposed_provenance_mut(address))
    })
}

/// The stream is that of the allocation, and may have been destroyed since.
#[unsafe(no_mangle)]
extern "C" fn gpugc_torch_free(address: *mut c_void, _: usize, _: c_int, _: *mut c_void) {
    if process::opened().is_some() {
        let block = BLOCKS.lock().remove(&address.addr());
        drop(block);
    }
}

/// PyTorch also calls this for memory that it has borrowed, which is its lender's to look after.
#[unsafe(no_mangle)]
extern "C-unwind" fn gpugc_torch_record_stream(address: *mut c_void, stream: *mut c_void) {
    let Some(process) = process::opened() else { return };
    or_throw(|| {
        let adopted = adoption(process, RawStream::new(stream.expose_provenance()))?;
        let mut blocks = BLOCKS.lock();
        let block = blocks.get_mut(&address.addr());
        block.map_or(Ok(()), |block| block.record(process, adopted))
    });
}

/// `torch.cuda.empty_cache`.
#[unsafe(no_mangle)]
extern "C-unwind" fn gpugc_torch_empty_cache() {
    let Some(process) = process::opened() else { return };
    or_throw(|| {
        process.free_unfenced()?;
        Ok(process.rt.purge_nursery()?)
    });
}

/// `torch.cuda.set_per_process_memory_fraction`.
#[unsafe(no_mangle)]
extern "C-unwind" fn gpugc_torch_set_memory_fraction(fraction: f64, device: c_int) {
    or_throw(|| {
        let process = open::on_device(device)?;
        let Some(cuda) = &process.cuda else { return Ok(()) };
        let budget = (cuda.total_memory()? as f64 * fraction) as usize;
        Ok(on_request(|| process.rt.set_budget(budget))?)
    });
}

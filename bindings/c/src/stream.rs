//! Streams, made or adopted.

use std::ffi::c_void;
use std::ptr;

use gpugc::{Runtime, Stream};

use crate::finalizer::{UserData, gpugc_finalizer};
use crate::pointer::Out;
use crate::runtime::gpugc_runtime;
use crate::status::{Result, call, gpugc_status};
use crate::table::{self, Kind, Object};

/// A queue of device work, as one runtime knows it.
pub type gpugc_stream = u64;

/// It has its own `Runtime`, so that allocating looks up no handle that all threads share.
pub(crate) struct StreamObject {
    pub(crate) stream: Stream,
    pub(crate) runtime: Runtime,
    raw: usize,
}

impl Object for StreamObject {
    const KIND: Kind = Kind::Stream;
}

fn register(runtime: &Runtime, stream: Stream, raw: *mut c_void) -> Result<gpugc_stream> {
    table::insert(StreamObject { stream, runtime: runtime.clone(), raw: raw.expose_provenance() })
}

/// Makes a stream, which does not synchronize with CUDA's legacy default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_stream_create(
    runtime: gpugc_runtime,
    stream: *mut gpugc_stream,
) -> gpugc_status {
    call(|| {
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(stream, "stream") }?;
        let runtime = table::get::<Runtime>(runtime)?;
        let stream = runtime.stream()?;
        let raw = stream.cuda().map_or(ptr::null_mut(), |cuda| cuda.cu_stream().cast());
        out.set(register(&runtime, stream, raw)?);
        Ok(())
    })
}

/// Uses the caller's `cudaStream_t` or `CUstream`, which is of the device's primary context. Null
/// and `cudaStreamLegacy` are the legacy default stream, and `cudaStreamPerThread` each thread's.
/// Adopt a stream once and keep the handle: each adoption has a nursery of its own.
///
/// `raw` must stay valid until `finalizer(user)` is called, which follows the end of the handle and
/// of every lease and block on it. If `finalizer` is null, it must stay valid until all the runtime's
/// handles have ended. A failed call does not call `finalizer`.
///
/// Begin a graph's capture on `raw` only while no other thread is in a call of a runtime on that
/// device, and never with `idle_trim_ms` set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_stream_adopt(
    runtime: gpugc_runtime,
    raw: *mut c_void,
    finalizer: gpugc_finalizer,
    user: *mut c_void,
    stream: *mut gpugc_stream,
) -> gpugc_status {
    // SAFETY: the header's contract, by which `raw` is valid until `owner` drops.
    call(|| unsafe {
        let out = Out::new(stream, "stream")?;
        let runtime = table::get::<Runtime>(runtime)?;
        out.set(UserData::hand_over(user, finalizer, |owner| {
            register(&runtime, runtime.adopt_raw_stream(raw, owner)?, raw)
        })?);
        Ok(())
    })
}

/// The `cudaStream_t` to launch on: as it was adopted, or the one that was made, which lasts while
/// the handle or a lease or block on it does. One made on another back end than CUDA is null.
/// Do not destroy a stream that gpugc made, or capture a graph on it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_stream_raw(
    stream: gpugc_stream,
    raw: *mut *mut c_void,
) -> gpugc_status {
    call(|| {
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(raw, "raw") }?;
        out.set(ptr::with_exposed_provenance_mut(table::get::<StreamObject>(stream)?.raw));
        Ok(())
    })
}

/// Blocks until all the work queued so far has finished.
#[unsafe(no_mangle)]
pub extern "C" fn gpugc_stream_synchronize(stream: gpugc_stream) -> gpugc_status {
    call(|| Ok(table::get::<StreamObject>(stream)?.stream.synchronize()?))
}

/// Ends the handle. Queued work still runs, and leases and blocks on the stream stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn gpugc_stream_destroy(stream: gpugc_stream) -> gpugc_status {
    call(|| table::remove::<StreamObject>(stream).map(drop))
}

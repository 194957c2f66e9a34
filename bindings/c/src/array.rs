//! Movable arrays of bytes.

use std::ffi::{c_char, c_void};

use gpugc::{Array, Runtime};

use crate::pointer::{self, Out};
use crate::runtime::gpugc_runtime;
use crate::status::{Failure, Result, call, gpugc_status};
use crate::stream::{StreamObject, gpugc_stream};
use crate::table::{self, Kind, Object};

/// Bytes that the runtime may move or evict. They have an address only while they are acquired.
pub type gpugc_array = u64;

pub(crate) type ArrayObject = Array<u8>;

impl Object for ArrayObject {
    const KIND: Kind = Kind::Array;
}

/// Makes an array with unspecified contents, in the stream's runtime. It can be used on any of that
/// runtime's streams, and soonest on this one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_array_alloc(
    stream: gpugc_stream,
    bytes: usize,
    array: *mut gpugc_array,
) -> gpugc_status {
    // SAFETY: the header's contract.
    unsafe {
        create(array, || {
            let on = table::get::<StreamObject>(stream)?;
            Ok(usable_whole(on.runtime.alloc(bytes, &on.stream)?, &on)?)
        })
    }
}

/// This interface has no views, so an array that is larger than the budget is refused when it is made.
fn usable_whole(array: gpugc::Array<u8>, on: &StreamObject) -> gpugc::Result<gpugc::Array<u8>> {
    if !array.is_resident() {
        let gpugc::Stats { budget_bytes, page_bytes, .. } = on.runtime.stats();
        if array.len() > budget_bytes / page_bytes * page_bytes {
            array.read(&on.stream)?;
        }
    }
    Ok(array)
}

/// As `gpugc_array_alloc`, with every byte set to zero on the stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_array_zeros(
    stream: gpugc_stream,
    bytes: usize,
    array: *mut gpugc_array,
) -> gpugc_status {
    // SAFETY: the header's contract.
    unsafe {
        create(array, || {
            let on = table::get::<StreamObject>(stream)?;
            Ok(usable_whole(on.runtime.zeros(bytes, &on.stream)?, &on)?)
        })
    }
}

/// Makes an array from a copy of `data`, which is uploaded when it is first acquired.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_array_from_host(
    runtime: gpugc_runtime,
    data: *const c_void,
    bytes: usize,
    array: *mut gpugc_array,
) -> gpugc_status {
    // SAFETY: the header's contract.
    unsafe {
        create(array, || {
            let runtime = table::get::<Runtime>(runtime)?;
            let data = pointer::list(data.cast::<u8>(), bytes, "data")?;
            let mut copy = Vec::new();
            copy.try_reserve_exact(bytes).map_err(|_| Failure::no_host_memory(bytes))?;
            copy.extend_from_slice(data.as_ref());
            Ok(runtime.array(copy)?)
        })
    }
}

/// Replaces `bytes` of the array from `offset`, in stream order. `data` is free again on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_array_copy_in(
    stream: gpugc_stream,
    array: gpugc_array,
    offset: usize,
    data: *const c_void,
    bytes: usize,
) -> gpugc_status {
    call(|| {
        let (on, part) = (table::get::<StreamObject>(stream)?, part(array, offset, bytes)?);
        // SAFETY: the header's contract.
        let data = unsafe { pointer::list(data.cast::<u8>(), bytes, "data")?.as_ref() };
        Ok(part.copy_from(data, &on.stream)?)
    })
}

/// Copies `bytes` of the array from `offset` to `data`, waiting for earlier writes on any stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_array_copy_out(
    stream: gpugc_stream,
    array: gpugc_array,
    offset: usize,
    data: *mut c_void,
    bytes: usize,
) -> gpugc_status {
    call(|| {
        let (on, part) = (table::get::<StreamObject>(stream)?, part(array, offset, bytes)?);
        // SAFETY: the header's contract. The library only writes to it.
        let data = unsafe { pointer::list(data.cast::<u8>(), bytes, "data")?.as_mut() };
        Ok(part.copy_to(data, &on.stream)?)
    })
}

/// The size that the array was made with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_array_size(array: gpugc_array, bytes: *mut usize) -> gpugc_status {
    call(|| {
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(bytes, "bytes") }?;
        out.set(table::get::<ArrayObject>(array)?.len());
        Ok(())
    })
}

/// Names the array in reports and errors. The label is copied, and read as UTF-8.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_array_set_label(
    array: gpugc_array,
    label: *const c_char,
) -> gpugc_status {
    call(|| {
        // SAFETY: the header's contract.
        table::get::<ArrayObject>(array)?.set_label(&unsafe { pointer::text(label, "label") }?);
        Ok(())
    })
}

/// Says at which of your schedule's `count` `steps` the array will be used, so that eviction and
/// prefetching need not guess. Number the steps one by one, and keep counting from one graph to the
/// next. A later call replaces an earlier one. It is only a hint: a wrong one costs only time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpugc_array_announce(
    array: gpugc_array,
    count: usize,
    steps: *const u64,
) -> gpugc_status {
    call(|| {
        // SAFETY: the header's contract, by which the list has `count` elements.
        table::get::<ArrayObject>(array)?
            .announce(unsafe { pointer::elements(steps, count, "steps") }?);
        Ok(())
    })
}

/// Gives up the array's device memory now, or when its leases end. The handle stays, and must still
/// be destroyed. An array from `gpugc_array_from_host` that was never written is uploaded again at
/// its next use; any other gives `GPUGC_ERROR_FREED`. Calling it twice is harmless.
#[unsafe(no_mangle)]
pub extern "C" fn gpugc_unsafe_free(array: gpugc_array) -> gpugc_status {
    call(|| table::get::<ArrayObject>(array).map(|array| array.unsafe_free()))
}

/// Ends the handle. The memory is reused after the array's leases have ended, and behind their work.
#[unsafe(no_mangle)]
pub extern "C" fn gpugc_array_destroy(array: gpugc_array) -> gpugc_status {
    call(|| table::remove::<ArrayObject>(array).map(drop))
}

/// # Safety
///
/// `array` is null or can be written.
unsafe fn create(
    array: *mut gpugc_array,
    make: impl FnOnce() -> Result<ArrayObject>,
) -> gpugc_status {
    call(|| {
        // SAFETY: the caller vouches for it.
        let out = unsafe { Out::new(array, "array") }?;
        out.set(table::insert(make()?)?);
        Ok(())
    })
}

fn part(array: gpugc_array, offset: usize, bytes: usize) -> Result<ArrayObject> {
    Ok(table::get::<ArrayObject>(array)?.slice(offset..offset.saturating_add(bytes))?)
}

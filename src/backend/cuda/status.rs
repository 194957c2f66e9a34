//! Turns the driver's status codes into errors.
//!
//! The driver may be newer than the version that cudarc was built for, and return a status that
//! `CUresult` does not name. So a status is only compared or read as a number: it is never matched
//! against variants or printed with `Debug`, and its name comes from the driver.

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

use crate::error::{Error, Result};

/// The codes after which the context is unusable: an uncorrectable ECC or NVLink error, a contained
/// error, an illegal address, a timeout, a destroyed context, an assertion, the hardware
/// exceptions, a failed launch, leaked tensor memory, a terminated MPS client, and an external
/// device's error.
const STICKY: [u32; 16] =
    [214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

#[cold]
pub(crate) fn error(call: &'static str, error: DriverError) -> Error {
    let code = error.0 as u32;
    if code == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT as u32 {
        return Error::Capture("the legacy stream cannot be used while a blocking stream captures");
    }
    let cause = match (error.error_string(), error.error_name()) {
        (Ok(text), Ok(name)) => {
            format!("{} ({}, {code})", text.to_string_lossy(), name.to_string_lossy()).into()
        }
        _ => format!("status {code}, which the driver does not describe").into(),
    };
    if STICKY.contains(&code) { Error::Fault(cause) } else { Error::Driver { call, cause } }
}

#[inline]
pub(super) fn check(call: &'static str, status: CUresult) -> Result<()> {
    status.result().map_err(|status| error(call, status))
}

/// Whether a call succeeded, where `refusal` is an answer rather than an error.
pub(super) fn granted(call: &'static str, status: CUresult, refusal: CUresult) -> Result<bool> {
    if status == refusal { Ok(false) } else { check(call, status).map(|()| true) }
}

//! cudarc's own slices as a launch's arguments, and its errors as the runtime's.

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DriverError,
    PushKernelArg, SyncOnDrop, sys,
};

use super::Launch;
use crate::backend::cuda;
use crate::error::Error;

/// Orders a slice's use on a stream. Dropping the second part tells cudarc that the use is queued.
type Begin = for<'s> unsafe fn(*mut (), &'s CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'s>);

/// A slice that a launch has borrowed. It has no lifetime, since a launch must not need one to drop.
pub(super) struct SliceArgument {
    pub(super) position: usize,
    slice: *mut (),
    begin: Begin,
}

impl SliceArgument {
    /// # Safety
    ///
    /// The slice is still borrowed, and stays so until the result has dropped.
    pub(super) unsafe fn begin<'s>(
        &self,
        on: &'s CudaStream,
    ) -> (sys::CUdeviceptr, SyncOnDrop<'s>) {
        // SAFETY: `begin` was chosen for the slice's type, and the caller vouches for its life.
        unsafe { (self.begin)(self.slice, on) }
    }
}

/// What [`Launch::arg`] takes. `Kind` only keeps the implementations apart: cudarc could one day let
/// a slice pass for a plain value, so the compiler refuses to have both under one trait.
#[allow(unreachable_pub, reason = "having no name outside seals it")]
pub trait Argument<'a, Kind> {
    fn push_to(self, launch: &mut Launch<'a>);
}

#[allow(unreachable_pub)]
pub enum GuardOrValue {}

#[allow(unreachable_pub)]
pub enum Slice {}

impl<'a, A> Argument<'a, GuardOrValue> for A
where
    Launch<'a>: PushKernelArg<A>,
{
    #[inline(always)]
    fn push_to(self, launch: &mut Launch<'a>) {
        PushKernelArg::arg(launch, self);
    }
}

macro_rules! slices {
    ($($slice:ty, $method:ident, &$($mutable:ident)?;)+) => {$(
        impl<'a, T> Argument<'a, Slice> for &'a $($mutable)? $slice {
            fn push_to(self, launch: &mut Launch<'a>) {
                let begin: Begin = |slice, stream| {
                    // SAFETY: the pointer is `self`, which the caller of `begin` keeps borrowed for as
                    // long as the result lives. So the result's longer lifetime is never used.
                    unsafe {
                        let slice = &$($mutable)? *slice.cast::<$slice>();
                        std::mem::transmute::<(_, SyncOnDrop), (_, SyncOnDrop)>(slice.$method(stream))
                    }
                };
                let slice = std::ptr::NonNull::from(self).as_ptr().cast();
                launch.push_slice(|position| SliceArgument { position, slice, begin });
            }
        }
    )+};
}

slices! {
    CudaSlice<T>, device_ptr, &;
    CudaSlice<T>, device_ptr_mut, &mut;
    CudaView<'_, T>, device_ptr, &;
    CudaViewMut<'_, T>, device_ptr, &;
    CudaViewMut<'_, T>, device_ptr_mut, &mut;
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        const CALL: &str = "a call through cudarc";
        // cudarc panics if it is asked for a status's name with no driver to give it.
        match cuda::device_count() {
            Ok(_) => cuda::error(CALL, error),
            Err(_) => {
                Self::Driver { call: CALL, cause: format!("status {}", error.0 as u32).into() }
            }
        }
    }
}

macro_rules! library_errors {
    ($($feature:literal, $error:ty, $call:literal;)+) => {$(
        #[cfg(feature = $feature)]
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                Self::Driver { call: $call, cause: error.to_string().into() }
            }
        }
    )+};
}

library_errors! {
    "cublas", cudarc::cublas::result::CublasError, "a call to cuBLAS";
    "cufft", cudarc::cufft::result::CufftError, "a call to cuFFT";
    "nvrtc", cudarc::nvrtc::CompileError, "compiling with NVRTC";
}

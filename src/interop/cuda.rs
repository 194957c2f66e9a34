//! Guards as cudarc's device slices and kernel arguments.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, ptr};

use bytemuck::Pod;
use cudarc::driver::{
    CudaFunction, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, LaunchArgs,
    LaunchConfig, PushKernelArg, SyncOnDrop, result, sys,
};
use smallvec::SmallVec;

use super::slices::{Argument, SliceArgument};
use crate::array::{ReadGuard, WriteGuard, elements_in};
use crate::backend::{RawStream, cuda};
use crate::error::{Error, Result};
use crate::stream::{RawGuard, Stream};

/// A [`ReadGuard`] in the form that cudarc's copies, launches, cuBLAS and cuFFT take.
///
/// A safe cudarc call on another stream than the guard's is still ordered correctly, at the price
/// of blocking the host until that stream is idle. cudarc's launch builder does not show its
/// stream, so there it must be the guard's; [`Stream::launch`] checks that.
pub struct CudaRead<'g, T> {
    raw: &'g RawGuard<'g>,
    stream: &'g Arc<CudaStream>,
    len: usize,
    element: PhantomData<fn() -> T>,
}

/// A [`WriteGuard`] in the form that cudarc takes, as an output or an input. See [`CudaRead`].
pub struct CudaWrite<'g, T>(CudaRead<'g, T>);

impl<T: Pod> ReadGuard<'_, T> {
    /// The elements for cudarc, on the CUDA back end.
    pub fn cuda(&self) -> Result<CudaRead<'_, T>> {
        self.view(self.len())
    }

    /// As [`cuda`](Self::cuda), as elements of a type that cudarc knows and that is not `Pod`, such
    /// as cuFFT's `float2`.
    ///
    /// # Safety
    ///
    /// Any bytes are a valid `U`, and it has no padding.
    pub unsafe fn cuda_as<U: DeviceRepr>(&self) -> Result<CudaRead<'_, U>> {
        self.view(elements_in::<U>(self.raw.borrow.address, self.len() * size_of::<T>())?)
    }

    fn view<U>(&self, len: usize) -> Result<CudaRead<'_, U>> {
        self.raw.stream_state.memory.driver().check()?;
        Ok(CudaRead { raw: &self.raw, stream: self.raw.stream.cuda()?, len, element: PhantomData })
    }
}

impl<T: Pod> WriteGuard<'_, T> {
    /// The elements for cudarc, on the CUDA back end.
    pub fn cuda(&mut self) -> Result<CudaWrite<'_, T>> {
        self.0.cuda().map(CudaWrite)
    }

    /// As [`ReadGuard::cuda_as`], for writing.
    ///
    /// # Safety
    ///
    /// Any bytes are a valid `U`, and it has no padding.
    pub unsafe fn cuda_as<U: DeviceRepr>(&mut self) -> Result<CudaWrite<'_, U>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.cuda_as() }.map(CudaWrite)
    }
}

impl<T> fmt::Debug for CudaRead<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaRead").field("len", &self.len).finish()
    }
}

impl<T> fmt::Debug for CudaWrite<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaWrite").field("len", &self.0.len).finish()
    }
}

impl<'g, T> CudaRead<'g, T> {
    fn pointer<'a>(&self, user: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        let (raw, address) = (self.raw, self.raw.borrow.address as sys::CUdeviceptr);
        if user == &**self.stream || address == 0 {
            return (address, SyncOnDrop::Sync(None));
        }
        let order = &raw.stream_state.memory.order;
        // The guard's stream is behind the array's own fences too, unless it is capturing.
        let mut fences = raw.borrow.header.lock().usage.all();
        fences.add(order.stamp(raw.stream_state.id()));
        let raw = RawStream(user.cu_stream().expose_provenance());
        let ordered = fences.iter().try_for_each(|stamp| order.wait_on_foreign(raw, stamp));
        order.driver.in_cleanup(ordered.or_else(|_| order.finish_all(&fences)));
        // cudarc's other choice, an event, is skipped when its own tracking is off.
        order.driver.host_waits.increment();
        (address, SyncOnDrop::sync_stream(user))
    }

    fn argument(&self) -> &'g usize {
        &self.raw.borrow.address
    }
}

impl<T> DeviceSlice<T> for CudaRead<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl<T> DeviceSlice<T> for CudaWrite<'_, T> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream
    }
}

impl<T> DevicePtr<T> for CudaRead<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        self.pointer(stream)
    }
}

impl<T> DevicePtr<T> for CudaWrite<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        self.0.pointer(stream)
    }
}

impl<T> DevicePtrMut<T> for CudaWrite<'_, T> {
    fn device_ptr_mut<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        self.0.pointer(stream)
    }
}

/// A kernel launch that checks its guards' stream. Made by [`Stream::launch`].
pub struct Launch<'a> {
    stream: &'a Stream,
    function: &'a CudaFunction,
    arguments: SmallVec<[*mut c_void; 16]>,
    slices: Vec<SliceArgument>,
    wrong_stream: bool,
}

impl Stream {
    /// Starts a launch on this stream. Add its arguments with [`Launch::arg`].
    #[inline]
    pub fn launch<'a>(&'a self, function: &'a CudaFunction) -> Launch<'a> {
        let (arguments, slices) = Default::default();
        Launch { stream: self, function, arguments, slices, wrong_stream: false }
    }
}

impl<'a> Launch<'a> {
    /// Adds the next argument, by reference: a guard, a plain value, or cudarc's `CudaSlice`,
    /// `CudaView` or `CudaViewMut`. Those three are ordered as in cudarc's own launches.
    #[inline]
    pub fn arg<Kind>(&mut self, argument: impl Argument<'a, Kind>) -> &mut Self {
        argument.push_to(self);
        self
    }

    /// Queues the kernel, or fails with [`Error::WrongStream`] if a guard is another stream's.
    ///
    /// # Safety
    ///
    /// The arguments match the kernel's parameters, and the kernel stays within its guards' ranges
    /// and writes only through write guards and mutable slices. A graph keeps no slice alive or in
    /// order, so in a capture that is the caller's task for as long as the graph is launched.
    #[inline]
    pub unsafe fn run(&mut self, config: LaunchConfig) -> Result<()> {
        if self.wrong_stream {
            return Err(Error::WrongStream);
        }
        // SAFETY: the caller's promise is the same.
        unsafe {
            if self.slices.is_empty() { self.queue(config) } else { self.queue_with_slices(config) }
        }
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run).
    #[cold]
    unsafe fn queue_with_slices(&mut self, config: LaunchConfig) -> Result<()> {
        let stream = self.stream.cuda()?;
        self.stream.memory().driver().check()?;
        // SAFETY: the slices are borrowed for as long as `self`, and their uses end below.
        let uses: Vec<_> = self.slices.iter().map(|slice| unsafe { slice.begin(stream) }).collect();
        for (slice, (address, _)) in self.slices.iter().zip(&uses) {
            self.arguments[slice.position] = ptr::from_ref(address).cast_mut().cast();
        }
        // cudarc keeps the error of a wait that failed for its next call.
        stream.context().check_err()?;
        // SAFETY: the addresses outlive the call, and the caller vouches for the rest.
        unsafe { self.queue(config) }
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run), and every argument is in place.
    #[inline]
    unsafe fn queue(&mut self, config: LaunchConfig) -> Result<()> {
        let (function, stream) = (self.function.cu_function(), self.stream.cuda()?.cu_stream());
        let LaunchConfig { grid_dim, block_dim, shared_mem_bytes } = config;
        self.stream.memory().driver().call(|_| {
            let arguments = &mut self.arguments;
            // SAFETY: the arguments are borrowed for as long as `self`; the caller vouches for the
            // rest.
            unsafe {
                result::launch_kernel(
                    function,
                    grid_dim,
                    block_dim,
                    shared_mem_bytes,
                    stream,
                    arguments,
                )
            }
            .map_err(|error| cuda::error("cuLaunchKernel", error))
        })
    }

    /// Its address is filled in at each run.
    pub(super) fn push_slice(&mut self, slice: impl FnOnce(usize) -> SliceArgument) {
        self.slices.push(slice(self.arguments.len()));
        self.arguments.push(ptr::null_mut());
    }

    #[inline]
    fn push<V>(&mut self, value: &'a V) -> &mut Self {
        self.arguments.push(ptr::from_ref(value).cast_mut().cast());
        self
    }

    #[inline]
    fn push_guard<T>(&mut self, guard: &'a ReadGuard<T>) -> &mut Self {
        self.wrong_stream |= !guard.raw.stream.is(self.stream);
        self.push(&guard.raw.borrow.address)
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch").field("arguments", &self.arguments.len()).finish()
    }
}

// SAFETY: a `DeviceRepr` is passed as its bytes, and outlives the builder.
unsafe impl<'a, T: DeviceRepr> PushKernelArg<&'a T> for Launch<'a> {
    #[inline]
    fn arg(&mut self, value: &'a T) -> &mut Self {
        self.push(value)
    }
}

macro_rules! kernel_arguments {
    ($($argument:ty => $builder:ident, |$this:ident, $value:ident| $push:expr;)+) => {$(
        // SAFETY: it pushes a reference to a device address, which a guard keeps valid for as long
        // as the builder lives.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<$argument> for $builder<'a> {
            #[inline]
            fn arg(&mut self, $value: $argument) -> &mut Self {
                let $this = self;
                $push
            }
        }
    )+};
}

kernel_arguments! {
    &'b ReadGuard<'_, T> => Launch, |launch, guard| launch.push_guard(guard);
    &'b WriteGuard<'_, T> => Launch, |launch, guard| launch.push_guard(guard);
    &'b mut WriteGuard<'_, T> => Launch, |launch, guard| launch.push_guard(guard);
    &CudaRead<'b, T> => LaunchArgs, |launch, view| launch.arg(view.argument());
    &CudaWrite<'b, T> => LaunchArgs, |launch, view| launch.arg(view.0.argument());
    &mut CudaWrite<'b, T> => LaunchArgs, |launch, view| launch.arg(view.0.argument());
}

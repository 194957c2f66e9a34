//! cuFFT plans as managed resources, with their work areas in managed arrays. Needs the `cufft`
//! feature, and the cuFFT library at run time.
//!
//! ```no_run
//! use gpugc::fft::{Planner, Spec, Transform};
//!
//! # let rt = gpugc::Runtime::builder().build()?;
//! # let stream = rt.stream()?;
//! let planner = Planner::new(&rt, 64)?;
//! let signal = rt.array(vec![[1.0f32, 0.0]; 1024])?;
//! let plan = planner.cached::<f32>(&Spec::new(Transform::Forward, &[1024]))?;
//! plan.run_in_place(&signal.cast()?, &stream)?;
//! # Ok::<(), gpugc::Error>(())
//! ```

use std::marker::PhantomData;
use std::panic::Location;
use std::ptr;
use std::sync::{OnceLock, Weak};

use bytemuck::Pod;
use cudarc::cufft::sys::{self, cufftResult, cufftType};
use gpugc_collector::{Trace, Tracer};

use crate::array::Array;
use crate::backend::os::pointer;
use crate::error::{Error, Result};
use crate::pressure::Ladder;
use crate::resource::{Resource, ResourceKind};
use crate::runtime::Runtime;
use crate::space::Fit;
use crate::stream::Stream;
use crate::thread::{self, ThreadId};

/// What a plan is charged. cuFFT does not tell what it keeps besides the work area.
const PLAN_BYTES: usize = 256 << 10;
const LIBRARY_NAMES: [&str; 3] = ["libcufft.so", "libcufft.so.12", "libcufft.so.11"];

/// `f32` or `f64`. Arrays are given as these, a complex number being two.
pub trait Scalar: Pod + sealed::Sealed {}
impl Scalar for f32 {}
impl Scalar for f64 {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for f32 {}
    impl Sealed for f64 {}
}

/// A direction and a pair of types. As in cuFFT, no transform is normalised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transform {
    /// Complex to complex.
    Forward,
    /// Complex to complex.
    Inverse,
    /// Real to the first `n / 2 + 1` complex terms of the last dimension.
    RealForward,
    /// Those terms back to real. It overwrites its input.
    RealInverse,
}

/// A transform of a shape, on data with no gaps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    transform: Transform,
    shape: Vec<usize>,
    batch: usize,
}

impl Spec {
    /// `shape` has one to three dimensions, the last varying fastest.
    pub fn new(transform: Transform, shape: &[usize]) -> Self {
        Self { transform, shape: shape.to_vec(), batch: 1 }
    }

    /// Transforms this many signals that lie one after another.
    #[must_use]
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// The scalars in the input and the output.
    fn lengths(&self) -> Result<(usize, usize)> {
        let lengths =
            self.shape.split_last().filter(|_| self.shape.len() <= 3).and_then(|(&last, rest)| {
                let rows =
                    rest.iter().try_fold(self.batch, |rows, &size| rows.checked_mul(size))?;
                let real = rows.checked_mul(last).filter(|&real| real > 0 && real < 1 << 56)?;
                let half = rows * (last / 2 + 1) * 2;
                Some(match self.transform {
                    Transform::Forward | Transform::Inverse => (real * 2, real * 2),
                    Transform::RealForward => (real, half),
                    Transform::RealInverse => (half, real),
                })
            });
        let cause = || {
            format!(
                "{:?} times {} is empty, too large, or not of 1 to 3 dimensions",
                self.shape, self.batch
            )
        };
        lengths.ok_or_else(|| Error::bad_setting("FFT shape", cause()))
    }
}

struct RawPlan {
    handle: sys::cufftHandle,
    work_bytes: usize,
}

impl RawPlan {
    fn new(spec: &Spec, double: bool) -> Result<Self, Failure> {
        let kind = match (spec.transform, double) {
            (Transform::Forward | Transform::Inverse, false) => cufftType::CUFFT_C2C,
            (Transform::Forward | Transform::Inverse, true) => cufftType::CUFFT_Z2Z,
            (Transform::RealForward, false) => cufftType::CUFFT_R2C,
            (Transform::RealForward, true) => cufftType::CUFFT_D2Z,
            (Transform::RealInverse, false) => cufftType::CUFFT_C2R,
            (Transform::RealInverse, true) => cufftType::CUFFT_Z2D,
        };
        let mut shape: Vec<_> = spec.shape.iter().map(|&size| size as i64).collect();
        let (rank, batch, packed, mut handle) =
            (shape.len() as i32, spec.batch as i64, ptr::null_mut(), 0);
        // SAFETY: the pointers are to live locals, and null asks for the layout with no gaps.
        unsafe {
            check("cufftCreate", sys::cufftCreate(&mut handle))?;
            let mut plan = Self { handle, work_bytes: 0 };
            check("cufftSetAutoAllocation", sys::cufftSetAutoAllocation(handle, 0))?;
            let (shape, work) = (shape.as_mut_ptr(), &mut plan.work_bytes);
            let status = sys::cufftMakePlanMany64(
                handle, rank, shape, packed, 1, 0, packed, 1, 0, kind, batch, work,
            );
            check("cufftMakePlanMany64", status).map(|()| plan)
        }
    }
}

impl Drop for RawPlan {
    fn drop(&mut self) {
        // SAFETY: the plan is destroyed once, and as a resource only after its work.
        if let Err(error) = check("cufftDestroy", unsafe { sys::cufftDestroy(self.handle) }) {
            crate::log::cleanup_error(&error.into_error());
        }
    }
}

/// A call's name and its status.
struct Failure(&'static str, cufftResult);

impl Failure {
    /// Not `From`, since a feature that added one would change what callers' `?` can infer.
    fn into_error(self) -> Error {
        // cuFFT may return a status that cudarc's enum lacks, which `Debug` could not print.
        Error::Driver { call: self.0, cause: describe(self.1 as u32).into() }
    }
}

fn describe(status: u32) -> String {
    use cufftResult::*;
    let in_every_version = [
        CUFFT_INVALID_PLAN,
        CUFFT_ALLOC_FAILED,
        CUFFT_INVALID_TYPE,
        CUFFT_INVALID_VALUE,
        CUFFT_INTERNAL_ERROR,
        CUFFT_EXEC_FAILED,
        CUFFT_SETUP_FAILED,
        CUFFT_INVALID_SIZE,
        CUFFT_UNALIGNED_DATA,
        CUFFT_INVALID_DEVICE,
        CUFFT_NO_WORKSPACE,
        CUFFT_NOT_IMPLEMENTED,
        CUFFT_NOT_SUPPORTED,
    ];
    let named = in_every_version.into_iter().find(|&named| named as u32 == status);
    named.map_or_else(|| format!("status {status}"), |named| format!("{named:?}"))
}

fn check(call: &'static str, status: cufftResult) -> Result<(), Failure> {
    if status == cufftResult::CUFFT_SUCCESS { Ok(()) } else { Err(Failure(call, status)) }
}

/// Makes plans, never more than a limit at once. Clones share the limit and the cache.
#[derive(Clone, Debug)]
pub struct Planner {
    plans: ResourceKind<RawPlan, (Spec, bool, ThreadId)>,
    rt: Runtime,
}

impl Planner {
    /// Fails on other back ends than CUDA, and if the cuFFT library is missing.
    pub fn new(rt: &Runtime, limit: usize) -> Result<Self> {
        static LIBRARY: OnceLock<Option<libloading::Library>> = OnceLock::new();
        rt.cuda()?;
        // Looked for here, because cudarc would panic.
        // SAFETY: cuFFT's initialisers have no preconditions.
        let load = |name| unsafe { libloading::Library::new(name) }.ok();
        if LIBRARY.get_or_init(|| LIBRARY_NAMES.into_iter().find_map(load)).is_none() {
            return Err(Error::Unavailable("libcufft could not be loaded".into()));
        }
        Ok(Self { plans: rt.resource_kind("cuFFT plan", limit)?, rt: rt.clone() })
    }

    /// How many plans exist.
    pub fn count(&self) -> usize {
        self.plans.count()
    }

    /// A new plan, destroyed some time after its last handle drops.
    pub fn plan<F: Scalar>(&self, spec: &Spec) -> Result<Plan<F>> {
        let lengths = spec.lengths()?;
        Ok(self.wrap(spec, lengths, self.plans.create(PLAN_BYTES, || self.make::<F>(spec))?))
    }

    /// As [`plan`](Self::plan), from a cache of the most recently used. Each thread has its own
    /// entries, since two cannot run one plan at once.
    pub fn cached<F: Scalar>(&self, spec: &Spec) -> Result<Plan<F>> {
        let (lengths, key) = (spec.lengths()?, (spec.clone(), is_double::<F>(), thread::id()));
        Ok(self.wrap(spec, lengths, self.plans.cached(key, PLAN_BYTES, || self.make::<F>(spec))?))
    }

    fn make<F>(&self, spec: &Spec) -> Result<RawPlan> {
        use cufftResult::{
            CUFFT_ALLOC_FAILED, CUFFT_INTERNAL_ERROR, CUFFT_INVALID_PLAN, CUFFT_SETUP_FAILED,
        };
        // cuFFT has reported running out, of memory or of plans, as each of these.
        let exhaustion =
            [CUFFT_ALLOC_FAILED, CUFFT_INTERNAL_ERROR, CUFFT_INVALID_PLAN, CUFFT_SETUP_FAILED];
        // A collection between tries may switch the thread's context, so each enters it anew.
        let attempt =
            || match self.rt.memory().driver().call(|_| Ok(RawPlan::new(spec, is_double::<F>()))) {
                Ok(made) => made.map(Ok),
                Err(error) => Ok(Err(error)),
            };
        let made = self.rt.retry(attempt, |failure| exhaustion.contains(&failure.1));
        made.map_err(Failure::into_error)?
    }

    fn wrap<F>(&self, spec: &Spec, lengths: (usize, usize), raw: Resource<RawPlan>) -> Plan<F> {
        Plan {
            raw,
            ladder: self.rt.weak_ladder(),
            transform: spec.transform,
            lengths,
            scalar: PhantomData,
        }
    }
}

fn is_double<F>() -> bool {
    size_of::<F>() == size_of::<f64>()
}

/// A counted handle to a cuFFT plan. It runs on any stream, on one thread at a time, and not
/// inside a graph capture.
#[derive(Clone, Debug)]
pub struct Plan<F> {
    raw: Resource<RawPlan>,
    /// Not a `Runtime`, since a resource may own a plan. Any stream of the runtime keeps it alive.
    ladder: Weak<Ladder>,
    transform: Transform,
    lengths: (usize, usize),
    scalar: PhantomData<fn() -> F>,
}

impl<F: Scalar> Plan<F> {
    /// The scalars in the input.
    pub fn input_len(&self) -> usize {
        self.lengths.0
    }

    /// The scalars in the output.
    pub fn output_len(&self) -> usize {
        self.lengths.1
    }

    /// Queues the transform from one array to another that it does not overlap.
    #[track_caller]
    pub fn run(&self, input: &Array<F>, output: &Array<F>, stream: &Stream) -> Result<()> {
        expect(input, self.input_len()).and(expect(output, self.output_len()))?;
        self.with_work_area(stream, |plan, work| {
            // cuFFT uses the input of this one transform as scratch.
            let overwritten = self.transform == Transform::RealInverse;
            let reads = Vec::from_iter((!overwritten).then(|| input.reading()));
            let writes = Vec::from_iter(overwritten.then(|| input.writing()));
            let (read, written, to, work) =
                stream.guards((reads, writes, output.writing(), work.overwriting()))?;
            let from = read
                .first()
                .or(written.first().map(|guard| &**guard))
                .map_or(0, |guard| guard.address());
            // SAFETY: the guards are this stream's, and as long as the plan needs.
            unsafe { self.execute(plan, [from, to.address(), work.address()], stream) }
        })
    }

    /// Queues the transform within one array, as long as the longer of input and output. Real data
    /// then has each row padded to the `2 * (n / 2 + 1)` scalars of its terms.
    #[track_caller]
    pub fn run_in_place(&self, data: &Array<F>, stream: &Stream) -> Result<()> {
        expect(data, self.input_len().max(self.output_len()))?;
        self.with_work_area(stream, |plan, work| {
            let (data, work) = stream.guards((data.writing(), work.overwriting()))?;
            // SAFETY: the guards are this stream's, and as long as the plan needs.
            unsafe { self.execute(plan, [data.address(), data.address(), work.address()], stream) }
        })
    }

    /// Waits for the plan's work and destroys it now. See [`Resource::destroy`].
    pub fn destroy(&self) -> Result<()> {
        self.raw.destroy()
    }

    #[track_caller]
    fn with_work_area(
        &self,
        stream: &Stream,
        run: impl FnOnce(&RawPlan, &Array<u8>) -> Result<()>,
    ) -> Result<()> {
        let plan = self.raw.guard(stream)?;
        let (memory, bytes) = (stream.memory(), plan.work_bytes);
        if let Some(ladder) = self.ladder.upgrade() {
            ladder.safepoint(bytes);
        }
        memory.sample();
        let work = Array::allocate(memory, bytes, Fit::Quick, stream, Location::caller());
        memory.sample();
        run(&plan, &work?)
    }

    /// # Safety
    ///
    /// Guards of `stream` hold an input, an output and a work area of the plan's sizes there.
    unsafe fn execute(&self, plan: &RawPlan, addresses: [u64; 3], stream: &Stream) -> Result<()> {
        let ([from, to, work], handle) = (addresses.map(|at| pointer(at as usize)), plan.handle);
        let raw_stream = stream.cuda()?.cu_stream().cast();
        let sign = if self.transform == Transform::Forward { -1 } else { 1 };
        // SAFETY: the plan is alive and this thread's, and the caller vouches for the memory.
        let calls = || unsafe {
            check("cufftSetStream", sys::cufftSetStream(handle, raw_stream))?;
            if plan.work_bytes > 0 {
                check("cufftSetWorkArea", sys::cufftSetWorkArea(handle, work.cast()))?;
            }
            let status = match (self.transform, is_double::<F>()) {
                (Transform::RealForward, false) => {
                    sys::cufftExecR2C(handle, from.cast(), to.cast())
                }
                (Transform::RealForward, true) => sys::cufftExecD2Z(handle, from.cast(), to.cast()),
                (Transform::RealInverse, false) => {
                    sys::cufftExecC2R(handle, from.cast(), to.cast())
                }
                (Transform::RealInverse, true) => sys::cufftExecZ2D(handle, from.cast(), to.cast()),
                (_, false) => sys::cufftExecC2C(handle, from.cast(), to.cast(), sign),
                (_, true) => sys::cufftExecZ2Z(handle, from.cast(), to.cast(), sign),
            };
            check("cufftExec", status)
        };
        stream.memory().driver().call(|_| calls().map_err(Failure::into_error))
    }
}

/// cuFFT reads even real data as whole complex numbers, so a view must start on one.
fn expect<F: Scalar>(array: &Array<F>, len: usize) -> Result<()> {
    if array.len() != len {
        return Err(Error::LengthMismatch { from: array.len(), to: len });
    }
    if !array.byte_offset().is_multiple_of(2 * size_of::<F>()) {
        let cause = "the view does not start on a complex number";
        return Err(Error::BadElement { element: std::any::type_name::<F>(), cause });
    }
    Ok(())
}

// SAFETY: it holds no `Gc`, and reports none.
unsafe impl<F> Trace for Plan<F> {
    fn trace(&self, _: &mut Tracer) {}
}

//! The two kernels, each of which makes its result from a recipe.
//!
//! A closure owns only plain values and the library's handles. It gets its arrays as guards, and its
//! stream as an argument, since the runtime may call it again for another stream.

use std::sync::Arc;
use std::time::Duration;

use gpugc::cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use gpugc::cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use gpugc::cudarc::driver::{CudaFunction, LaunchConfig};
use gpugc::cudarc::nvrtc::Ptx;
use gpugc::{
    Array, Error, Output, ReadGuard, Resource, Result, Runtime, Stream, Trace, WriteGuard,
};

use crate::Fallible;

/// Stored row by row. It has from 1 to `i32::MAX` elements.
#[derive(Clone, Trace)]
pub(crate) struct Matrix {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) elements: Array<f32>,
}

#[derive(Clone, Copy)]
pub(crate) enum Zip {
    Add,
    Subtract,
    Multiply,
    /// The left element where the right is positive, and otherwise zero.
    Gate,
}

/// Which factor of a product is transposed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Transpose {
    Neither,
    Left,
    Right,
}

pub(crate) struct Device {
    pub(crate) rt: Runtime,
    pub(crate) stream: Stream,
    cuda: Option<Arc<Cuda>>,
    /// Tells the runtime that no result is worth recomputing, for comparison.
    spill_only: bool,
}

struct Cuda {
    zip: CudaFunction,
    blas: Resource<CudaBlas>,
}

type Inputs<'s> = [ReadGuard<'s, f32>; 2];

impl Device {
    pub(crate) fn new(rt: &Runtime, spill_only: bool) -> Fallible<Self> {
        let stream = rt.stream()?;
        let mut cuda = None;
        if let Ok(context) = rt.cuda() {
            let module = context.load_module(Ptx::from_src(include_str!("kernels.ptx")))?;
            let make = || -> Fallible<_> { Ok(CudaBlas::new(stream.cuda()?.clone())?) };
            let blas = rt.resource_kind::<_, ()>("cuBLAS handle", 1)?.create(0, make)?;
            cuda = Some(Arc::new(Cuda { zip: module.load_function("zip")?, blas }));
        }
        Ok(Self { rt: rt.clone(), stream, cuda, spill_only })
    }

    /// It stays on the host until a kernel needs it.
    pub(crate) fn matrix(
        &self,
        (rows, columns): (usize, usize),
        element: impl FnMut(usize) -> f32,
    ) -> Result<Matrix> {
        let elements = self.rt.array((0..len_of(rows, columns)?).map(element).collect())?;
        Ok(Matrix { rows, columns, elements })
    }

    /// `right` is repeated until it is as long as `left`, so it may be one row or one number.
    pub(crate) fn zip(&self, op: Zip, left: &Matrix, right: &Matrix) -> Result<Matrix> {
        let cuda = self.cuda.clone();
        self.compute([left, right], (left.rows, left.columns), move |[a, b], mut out, stream| {
            let Some(cuda) = &cuda else {
                let pairs = a.host()?.iter().zip(b.host()?.iter().cycle());
                out.host()?.iter_mut().zip(pairs).for_each(|(out, (&a, &b))| *out = op.apply(a, b));
                return Ok(());
            };
            let (op, b_len, len) = (op as u32, b.len() as u32, out.len() as u32);
            let mut launch = stream.launch(&cuda.zip);
            launch.arg(&op).arg(&a).arg(&b).arg(&b_len).arg(&mut out).arg(&len);
            // SAFETY: the arguments are the kernel's, `a` and `out` have `len` elements, and it
            // writes only to `out`.
            unsafe { launch.run(LaunchConfig::for_num_elems(len)) }
        })
    }

    pub(crate) fn product(&self, left: &Matrix, right: &Matrix, flip: Transpose) -> Result<Matrix> {
        // Each factor's rows and columns as the product sees them, and the strides along those.
        let seen = |of: &Matrix, is_flipped| match is_flipped {
            false => (of.rows, of.columns, [of.columns, 1]),
            true => (of.columns, of.rows, [1, of.columns]),
        };
        let (rows, inner, a_strides) = seen(left, flip == Transpose::Left);
        let (b_rows, columns, b_strides) = seen(right, flip == Transpose::Right);
        assert_eq!(inner, b_rows, "the factors' shapes do not match");
        // cuBLAS stores column by column, so it is asked for the transposed product.
        let config = GemmConfig {
            transa: if flip == Transpose::Right { CUBLAS_OP_T } else { CUBLAS_OP_N },
            transb: if flip == Transpose::Left { CUBLAS_OP_T } else { CUBLAS_OP_N },
            m: columns as i32,
            n: rows as i32,
            k: inner as i32,
            alpha: 1.0,
            lda: right.columns as i32,
            ldb: left.columns as i32,
            beta: 0.0,
            ldc: columns as i32,
        };
        let cuda = self.cuda.clone();
        self.compute([left, right], (rows, columns), move |[a, b], mut out, stream| {
            let Some(cuda) = &cuda else {
                let (a, b) = (a.host()?, b.host()?);
                for (index, out) in out.host()?.iter_mut().enumerate() {
                    let a = a[index / columns * a_strides[0]..].iter().step_by(a_strides[1]);
                    let b = b[index % columns * b_strides[1]..].iter().step_by(b_strides[0]);
                    *out = a.zip(b).take(inner).map(|(a, b)| a * b).sum();
                }
                return Ok(());
            };
            let mut blas = cuda.blas.guard(stream)?;
            // SAFETY: the handle and the arrays are guarded on this stream, and `config` has the
            // arrays' shapes.
            unsafe {
                blas.set_stream(stream.cuda()?.clone())?;
                Ok(blas.gemm(config, &b.cuda()?, &a.cuda()?, &mut out.cuda()?)?)
            }
        })
    }

    #[track_caller]
    fn compute(
        &self,
        inputs: [&Matrix; 2],
        (rows, columns): (usize, usize),
        work: impl Fn(Inputs, WriteGuard<f32>, &Stream) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Matrix> {
        let inputs = inputs.map(|input| input.elements.reading());
        let (output, stream) = (Output::new(len_of(rows, columns)?), &self.stream);
        let elements = match self.spill_only {
            false => self.rt.compute(inputs, output, stream, work),
            true => self.rt.compute_with_cost(inputs, output, Duration::MAX, stream, work),
        }?;
        Ok(Matrix { rows, columns, elements })
    }
}

impl Zip {
    fn apply(self, left: f32, right: f32) -> f32 {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Gate if right > 0.0 => left,
            Self::Gate => 0.0,
        }
    }
}

fn len_of(rows: usize, columns: usize) -> Result<usize> {
    let len = rows.checked_mul(columns).filter(|len| (1..=i32::MAX as usize).contains(len));
    len.ok_or(Error::Unsupported("a matrix has from 1 to 2,147,483,647 elements"))
}

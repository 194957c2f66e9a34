//! The kernels on managed arrays.
//!
//! Each is a recipe: a closure that gets guards, then queues a launch or loops over their slices.
//! Only those arrays must be resident. To make room the runtime may move or evict all others, or
//! drop them and call their closures again later.

use std::sync::Arc;

use gpugc::cudarc::driver::{CudaFunction, LaunchConfig};
use gpugc::cudarc::nvrtc::Ptx;
use gpugc::{Array, Launch, Output, ReadGuard, Reading, Result, Runtime, Stream, WriteGuard};

use crate::element::{Element, Op, Type};
use crate::error::Fallible;

const THREADS_PER_BLOCK: u32 = 256;
/// How many elements one pass of a reduction folds into one. It fixes the order of a sum.
const FAN_IN: usize = 64;

/// Runs kernels on arrays of at most `i32::MAX` elements.
pub(crate) struct Device {
    pub(crate) rt: Runtime,
    pub(crate) stream: Stream,
    /// Only on CUDA.
    kernels: Option<Arc<Kernels>>,
}

/// The vectors are indexed by [`Type`].
struct Kernels {
    iota: CudaFunction,
    map: Vec<CudaFunction>,
    fold: Vec<CudaFunction>,
    convert: Vec<Vec<CudaFunction>>,
}

pub(crate) enum Operand<T> {
    Scalar(T),
    Array(Array<T>),
}

/// What a closure keeps of an operand. Owning the array would keep that alive and shared.
#[derive(Clone, Copy)]
enum Source<T> {
    Scalar(T),
    Input,
    /// What the output held before. A read guard on it would conflict with the write guard.
    Output,
}

impl<T: Element> Operand<T> {
    fn source(&self) -> Source<T> {
        if let Self::Scalar(value) = self { Source::Scalar(*value) } else { Source::Input }
    }

    fn reading(&self) -> Vec<Reading<'_, T>> {
        if let Self::Array(array) = self { vec![array.reading()] } else { Vec::new() }
    }
}

impl Kernels {
    fn load(rt: &Runtime) -> Fallible<Option<Self>> {
        let Ok(context) = rt.cuda() else { return Ok(None) };
        let module = context.load_module(Ptx::from_src(include_str!("kernels.ptx")))?;
        let family = |name: &str| -> Fallible<Vec<_>> {
            Type::ALL.iter().map(|ty| Ok(module.load_function(&format!("{name}_{ty}"))?)).collect()
        };
        let convert = Type::ALL.iter().map(|from| family(&format!("convert_{from}")));
        Ok(Some(Self {
            iota: module.load_function("iota")?,
            map: family("map")?,
            fold: family("fold")?,
            convert: convert.collect::<Fallible<_>>()?,
        }))
    }
}

impl Device {
    pub(crate) fn new(rt: &Runtime) -> Fallible<Self> {
        Ok(Self { rt: rt.clone(), stream: rt.stream()?, kernels: Kernels::load(rt)?.map(Arc::new) })
    }

    /// The integers below `len`.
    pub(crate) fn iota(&self, len: usize) -> Result<Array<i32>> {
        let kernels = self.kernels.clone();
        self.rt.compute((), Output::new(len), &self.stream, move |(), mut out, stream| {
            let Some(kernels) = &kernels else {
                out.host()?.iter_mut().zip(0..).for_each(|(out, index)| *out = index);
                return Ok(());
            };
            // SAFETY: the arguments are the kernel's, and it writes the `len` elements of `out`.
            unsafe { run(stream.launch(&kernels.iota).arg(&out), &(len as u32)) }
        })
    }

    /// A new array of `op` of the operands' elements.
    pub(crate) fn map<T: Element>(
        &self,
        op: Op,
        operands: [Operand<T>; 2],
        len: usize,
    ) -> Result<Array<T>> {
        let (kernels, sources) = (self.kernels.clone(), operands.each_ref().map(Operand::source));
        let inputs = operands.each_ref().map(Operand::reading);
        self.rt.compute(inputs, Output::new(len), &self.stream, move |inputs, out, stream| {
            map(kernels.as_deref(), op, sources, inputs, out, stream)
        })
    }

    /// `left op= right`, in place.
    pub(crate) fn update<T: Element>(
        &self,
        left: &Array<T>,
        op: Op,
        right: &Operand<T>,
    ) -> Result<()> {
        let (kernels, sources) = (self.kernels.clone(), [Source::Output, right.source()]);
        let inputs = (right.reading(), left.writing());
        self.rt.compute(inputs, (), &self.stream, move |(right, out), (), stream| {
            map(kernels.as_deref(), op, sources, [Vec::new(), right], out, stream)
        })
    }

    pub(crate) fn convert<T: Element, U: Element>(&self, from: &Array<T>) -> Result<Array<U>> {
        let (kernels, output) = (self.kernels.clone(), Output::new(from.len()));
        self.rt.compute(from.reading(), output, &self.stream, move |from, mut out, stream| {
            let Some(kernels) = &kernels else {
                for (out, &element) in out.host()?.iter_mut().zip(from.host()?) {
                    *out = U::narrow(element.into());
                }
                return Ok(());
            };
            let kernel = &kernels.convert[T::TYPE as usize][U::TYPE as usize];
            // SAFETY: the arguments are the kernel's, the arrays are equally long, and it writes
            // only to `out`.
            unsafe { run(stream.launch(kernel).arg(&from).arg(&out), &(out.len() as u32)) }
        })
    }

    /// Combines all the elements, if there are any, in an order that depends only on their number.
    pub(crate) fn reduce<T: Element>(&self, op: Op, mut array: Array<T>) -> Result<Option<T>> {
        while array.len() > 1 {
            array = self.fold(op, &array)?;
        }
        Ok(array.to_vec(&self.stream)?.pop())
    }

    /// Cuts the array into at most [`FAN_IN`] rows, and combines each column from the top down.
    fn fold<T: Element>(&self, op: Op, from: &Array<T>) -> Result<Array<T>> {
        let (kernels, len) = (self.kernels.clone(), from.len().div_ceil(FAN_IN));
        let output = Output::new(len);
        self.rt.compute(from.reading(), output, &self.stream, move |from, mut out, stream| {
            let Some(kernels) = &kernels else {
                let ((first, rest), out) = (from.host()?.split_at(len), out.host()?);
                out.copy_from_slice(first);
                for row in rest.chunks(len) {
                    for (total, &element) in out.iter_mut().zip(row) {
                        *total = T::apply(op, *total, element);
                    }
                }
                return Ok(());
            };
            let (op, from_len, len) = (op as u32, from.len() as u32, len as u32);
            let mut launch = stream.launch(&kernels.fold[T::TYPE as usize]);
            // SAFETY: the arguments are the kernel's. It reads below `from_len`, which is at least
            // `len`, and writes the `len` elements of `out`.
            unsafe { run(launch.arg(&op).arg(&from).arg(&from_len).arg(&out), &len) }
        })
    }
}

/// Sets each element of `out` to `op` of the sources' elements.
fn map<T: Element>(
    kernels: Option<&Kernels>,
    op: Op,
    sources: [Source<T>; 2],
    inputs: [Vec<ReadGuard<T>>; 2],
    mut out: WriteGuard<T>,
    stream: &Stream,
) -> Result<()> {
    assert!(inputs.iter().flatten().all(|input| input.len() == out.len()));
    let Some(kernels) = kernels else {
        let [a, b] = inputs.each_ref().map(|input| input.first().map(ReadGuard::host));
        let (a, b) = (a.transpose()?, b.transpose()?);
        for (index, out) in out.host()?.iter_mut().enumerate() {
            let element = |source, slice: Option<&[T]>| match source {
                Source::Scalar(value) => value,
                _ => slice.map_or(*out, |slice| slice[index]),
            };
            *out = T::apply(op, element(sources[0], a), element(sources[1], b));
        }
        return Ok(());
    };
    let (op, null, unused, len) = (op as u32, 0u64, T::from(0), out.len() as u32);
    let mut launch = stream.launch(&kernels.map[T::TYPE as usize]);
    launch.arg(&op);
    for (source, input) in sources.iter().zip(&inputs) {
        match source {
            Source::Scalar(value) => launch.arg(&null).arg(value),
            Source::Input => launch.arg(&input[0]).arg(&unused),
            Source::Output => launch.arg(&out).arg(&unused),
        };
    }
    // SAFETY: the arguments are the kernel's, each array has `len` elements, and it writes only to
    // `out`.
    unsafe { run(launch.arg(&out), &len) }
}

/// Adds `len` as the last argument, and queues that many threads.
///
/// # Safety
///
/// As for [`Launch::run`].
unsafe fn run<'a>(launch: &mut Launch<'a>, len: &'a u32) -> Result<()> {
    // CUDA refuses an empty grid.
    if *len == 0 {
        return Ok(());
    }
    let config = LaunchConfig {
        grid_dim: (len.div_ceil(THREADS_PER_BLOCK), 1, 1),
        block_dim: (THREADS_PER_BLOCK, 1, 1),
        shared_mem_bytes: 0,
    };
    // SAFETY: the caller's promise is the same.
    unsafe { launch.arg(len).run(config) }
}

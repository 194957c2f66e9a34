//! An empty kernel with three guards, against `cuLaunchKernel` on the same three addresses.
//!
//! The difference is a few percent, so the three ways take turns in short batches. Each batch starts
//! on an idle stream and is too short to fill its queue, or the device's pace would hide the host's.

use std::ffi::c_void;

use cudarc::driver::{CudaFunction, LaunchConfig, result};
use cudarc::nvrtc::Ptx;
use gpugc::{Array, ReadGuard, Stream, WriteGuard};

use super::{fill, seconds};
use crate::results::{Results, Row, Target, Unit};
use crate::{Result, device};

const LAUNCHES_A_BATCH: usize = 100;
const BATCHES_A_ROUND: usize = 100;
const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

pub(super) fn measure(rounds: usize, results: &mut Results) {
    let measured = sample(rounds);
    let ways = [("launch/apart", "three guards"), ("launch/together", "three guards in one call")];
    for (way, (key, guards)) in ways.into_iter().enumerate() {
        let row = match results.no_gpu {
            None => Row::new(key, &format!("Empty kernel, {guards}"), Unit::Nanoseconds)
                .with_target(Target::AtMost(1.05)),
            Some(_) => Row::new(key, &format!("No kernel, {guards}"), Unit::Nanoseconds),
        };
        let paired = match &measured {
            Ok(samples) => Ok((samples[way].clone(), samples[2].clone())),
            Err(error) => Err(error.to_string().into()),
        };
        results.rows.push(fill(row, "raw pointers", paired));
    }
}

struct Bench {
    stream: Stream,
    arrays: [Array<f32>; 3],
    /// Without a GPU there is none, and only the guards are timed.
    kernel: Option<CudaFunction>,
}

/// Nanoseconds a launch: with separate guards, with guards in one call, and with none.
fn sample(rounds: usize) -> Result<[Vec<f64>; 3]> {
    let rt = device::open()?;
    let stream = rt.stream()?;
    let kernel = rt.cuda().ok().map(|context| {
        context.load_module(Ptx::from_src(include_str!("empty.ptx")))?.load_function("empty")
    });
    let array = || rt.zeros(1024, &stream);
    let bench =
        Bench { arrays: [array()?, array()?, array()?], kernel: kernel.transpose()?, stream };
    let ways = if bench.kernel.is_some() { 3 } else { 2 };
    let mut samples = [const { Vec::new() }; 3];
    // The first round warms up.
    for batch in 0..(rounds + 1) * BATCHES_A_ROUND {
        for way in (batch..batch + ways).map(|turn| turn % ways) {
            bench.stream.synchronize()?;
            let time = match (way, &bench.kernel) {
                (0, _) => nanoseconds_each(|| bench.apart())?,
                (2, Some(kernel)) => bench.time_raw(kernel)?,
                _ => nanoseconds_each(|| bench.together())?,
            };
            samples[way].extend((batch >= BATCHES_A_ROUND).then_some(time));
        }
    }
    Ok(samples)
}

fn nanoseconds_each(mut launch: impl FnMut() -> Result<()>) -> Result<f64> {
    let time = seconds(|| (0..LAUNCHES_A_BATCH).try_for_each(|_| launch()))?;
    Ok(time * 1e9 / LAUNCHES_A_BATCH as f64)
}

impl Bench {
    fn apart(&self) -> Result<()> {
        let ([to, left, right], stream) = (&self.arrays, &self.stream);
        self.launch(&mut to.write(stream)?, &left.read(stream)?, &right.read(stream)?)
    }

    fn together(&self) -> Result<()> {
        let [to, left, right] = &self.arrays;
        let (mut to, left, right) =
            self.stream.guards((to.writing(), left.reading(), right.reading()))?;
        self.launch(&mut to, &left, &right)
    }

    fn launch(
        &self,
        to: &mut WriteGuard<f32>,
        left: &ReadGuard<f32>,
        right: &ReadGuard<f32>,
    ) -> Result<()> {
        let Some(kernel) = &self.kernel else { return Ok(()) };
        // SAFETY: the kernel takes three pointers, and touches nothing.
        Ok(unsafe { self.stream.launch(kernel).arg(to).arg(left).arg(right).run(ONE_THREAD) }?)
    }

    fn time_raw(&self, kernel: &CudaFunction) -> Result<f64> {
        let mut addresses = [0; 3];
        for (address, array) in addresses.iter_mut().zip(&self.arrays) {
            *address = array.read(&self.stream)?.address();
        }
        let mut arguments =
            addresses.each_mut().map(|address| (&raw mut *address).cast::<c_void>());
        let stream = self.stream.cuda()?;
        stream.context().bind_to_thread()?;
        let (kernel, stream, one) = (kernel.cu_function(), stream.cu_stream(), (1, 1, 1));
        nanoseconds_each(|| {
            // SAFETY: the kernel takes three pointers, and touches nothing.
            Ok(unsafe { result::launch_kernel(kernel, one, one, 0, stream, &mut arguments) }?)
        })
    }
}

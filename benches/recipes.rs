//! The host's time to make an array with one short kernel: by hand, and through a recipe.
//!
//! Everything fits. The two ways take turns in short batches, each of which starts on an idle stream
//! and is too short to fill its queue, or the device's pace would hide the host's. Without a GPU
//! there is no kernel, which leaves only the runtime's own time.

#[path = "../tests/support/mod.rs"]
mod support;
mod timing;

use std::sync::Arc;
use std::time::Instant;

use gpugc::cudarc::driver::{CudaFunction, LaunchConfig};
use gpugc::{Array, Backend, Output, ReadGuard, Result, Stream, WriteGuard};

use crate::support::Rig;
use crate::timing::Spread;

const LAUNCHES: usize = 100;
const BATCHES: usize = 1000;
const WORDS: usize = 256;

/// A recipe's closure must own it, and so pays for a clone.
type Kernel = Arc<Option<CudaFunction>>;
type Way = fn(&Rig, &Kernel, [&Array<u32>; 2], &Stream) -> Result<Array<u32>>;

const BY_HAND: Way = |rig, kernel, [a, b], stream| {
    let made = rig.rt.alloc(WORDS, stream)?;
    let (inputs, to) = stream.guards(([a.reading(), b.reading()], made.overwriting()))?;
    launch(kernel, inputs, to, stream).map(|()| made)
};

const BY_RECIPE: Way = |rig, kernel, [a, b], stream| {
    let kernel = Arc::clone(kernel);
    let work = move |inputs: [ReadGuard<u32>; 2], to: WriteGuard<u32>, stream: &Stream| {
        launch(&kernel, inputs, to, stream)
    };
    rig.rt.compute([a.reading(), b.reading()], Output::new(WORDS), stream, work)
};

fn launch(
    kernel: &Kernel,
    [a, _b]: [ReadGuard<u32>; 2],
    mut to: WriteGuard<u32>,
    stream: &Stream,
) -> Result<()> {
    let Some(kernel) = &**kernel else { return Ok(()) };
    let (len, micros) = (WORDS as u64, 0u32);
    let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the arguments are the kernel's, and it touches `len` words of each array.
    unsafe { stream.launch(kernel).arg(&mut to).arg(&a).arg(&len).arg(&micros).run(config) }
}

fn main() -> Result<()> {
    let rig = Rig::new(Backend::Auto, |builder| builder);
    let kernel = Arc::new(rig.rt.cuda().is_ok().then(|| rig.kernel("mix")));
    let stream = rig.stream();
    println!("{}, ns a launch: median (least to most)", rig.rt.device_name());
    for (case, is_chain) in [("y = f(a, b)", false), ("x = f(x, b)", true)] {
        let new = || rig.rt.zeros::<u32>(WORDS, &stream);
        let (mut arrays, mut times) = ([[new()?, new()?], [new()?, new()?]], [vec![], vec![]]);
        for turn in 0..2 * BATCHES {
            let (way, [x, b]) = ([BY_HAND, BY_RECIPE][turn % 2], &mut arrays[turn % 2]);
            stream.synchronize()?;
            let start = Instant::now();
            for _ in 0..LAUNCHES {
                let made = way(&rig, &kernel, [x, b], &stream)?;
                if is_chain {
                    *x = made;
                }
            }
            times[turn % 2].push(start.elapsed().as_secs_f64() * 1e9 / LAUNCHES as f64);
        }
        let [by_hand, by_recipe] = times.map(Spread::of);
        let ratio = by_recipe.median / by_hand.median;
        println!("{case}: by hand {by_hand:.0}, through a recipe {by_recipe:.0}: {ratio:.3}x");
    }
    Ok(())
}

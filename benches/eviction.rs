//! The host's time for each use of an array in a program that is 10% over its budget, among 1,000 to
//! 100,000 arrays. It runs on the host back end with arrays of 256 bytes, so that copies take almost
//! no time and the figure is the policy's and the allocator's. Each is the best of three runs.

use std::time::Instant;

use gpugc::{Backend, Eviction, Result, Runtime};

const USES: usize = 500_000;
const BYTES: usize = 256;

type Pattern = fn(usize) -> usize;

const PATTERNS: [(&str, Pattern); 2] = [
    ("loop", |step| step),
    ("random", |step| (step * step).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32),
];

fn main() -> Result<()> {
    println!("ns for each use       1,000   10,000  100,000   ratio");
    for (name, pattern) in PATTERNS {
        for eviction in [Eviction::Predictive, Eviction::Lru] {
            let mut times = [f64::MAX; 3];
            for (best, count) in times.iter_mut().zip([1_000, 10_000, 100_000]) {
                for _ in 0..3 {
                    *best = best.min(nanoseconds_for_each_use(eviction, count, pattern)?);
                }
            }
            let ([few, some, many], case) = (times, format!("{name}, {eviction:?}"));
            println!("{case:18} {few:8.0} {some:8.0} {many:8.0} {:6.2}x", many / few);
        }
    }
    Ok(())
}

fn nanoseconds_for_each_use(eviction: Eviction, count: usize, pattern: Pattern) -> Result<f64> {
    let builder = Runtime::builder().environment(false).backend(Backend::Host).page_size(4096);
    let rt = builder.budget(count * BYTES * 10 / 11).eviction(eviction).build()?;
    let stream = rt.stream()?;
    let arrays = (0..count).map(|_| rt.zeros::<u8>(BYTES, &stream)).collect::<Result<Vec<_>>>()?;
    let used = |step| arrays[pattern(step) % count].read(&stream).map(drop);
    let warm_up = 4 * count;
    (0..warm_up).try_for_each(used)?;
    let start = Instant::now();
    (warm_up..warm_up + USES).try_for_each(used)?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / USES as f64)
}

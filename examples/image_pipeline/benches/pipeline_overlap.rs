//! How close three streams come to the speed of their slowest stage, on decoded 4K frames.
//!
//! It times upload, compute and download alone, then both copies at once, then the pipeline, which
//! allocates and drops every array for each frame. The cases take turns within each repeat, so that
//! a change in the machine's speed affects them alike. The copies slow each other down on most
//! links, so it also times a pipeline that repeats its filters until they are the slowest stage.

#[path = "../generate.rs"]
mod generate;
#[path = "../stages/mod.rs"]
#[allow(dead_code, reason = "only the example reads shapes from files")]
mod stages;

use std::error::Error;
use std::time::Instant;

use gpugc::{Array, Backend, Bytes, Runtime, Staging, Stream, Ticket};

use self::stages::{Shape, Stages};

/// Enough that filling and draining the pipeline adds about 1%.
const FRAMES: usize = 200;
const REPEATS: usize = 5;
const IN_FLIGHT: usize = 4;
const HEAVY_PASSES: usize = 6;
const SHAPE: Shape = Shape::UHD;

/// Queues one frame's work with the given pair of buffers, and returns a ticket for its end.
type Case = fn(&mut Bench, usize) -> gpugc::Result<Ticket>;

const CASES: [(&str, Case); 7] = [
    ("upload alone", Bench::upload),
    ("compute alone", Bench::compute::<1>),
    ("download alone", Bench::download),
    ("upload and download", Bench::both_copies),
    ("pipeline", Bench::pipeline::<1>),
    ("heavy compute alone", Bench::compute::<HEAVY_PASSES>),
    ("heavy pipeline", Bench::pipeline::<HEAVY_PASSES>),
];

struct Bench {
    rt: Runtime,
    stages: Stages,
    up: Stream,
    work: Stream,
    down: Stream,
    decoded: Vec<Staging<u8>>,
    results: Vec<Staging<u8>>,
    /// For the cases that allocate no input or output.
    input: Array<u8>,
    output: Array<u8>,
}

impl Bench {
    fn new(rt: Runtime) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let (up, work, down) = (rt.stream()?, rt.stream()?, rt.stream()?);
        let (mut decoded, mut results) = (Vec::new(), Vec::new());
        for number in 0..IN_FLIGHT {
            let mut frame = rt.staging(SHAPE.bytes())?;
            generate::draw(number as u32, frame.host_mut()?);
            decoded.push(frame);
            results.push(rt.staging(SHAPE.bytes())?);
        }
        let (input, output) = (rt.zeros(SHAPE.bytes(), &up)?, rt.zeros(SHAPE.bytes(), &work)?);
        Ok(Self { stages: Stages::load(&rt)?, rt, up, work, down, decoded, results, input, output })
    }

    fn upload(&mut self, slot: usize) -> gpugc::Result<Ticket> {
        self.input.upload(&mut self.decoded[slot], &self.up)
    }

    fn compute<const PASSES: usize>(&mut self, _: usize) -> gpugc::Result<Ticket> {
        (0..PASSES)
            .try_for_each(|_| self.stages.run(SHAPE, &self.input, &self.output, &self.work))?;
        self.work.ticket()
    }

    fn download(&mut self, slot: usize) -> gpugc::Result<Ticket> {
        self.output.download(&mut self.results[slot], &self.down)
    }

    fn both_copies(&mut self, slot: usize) -> gpugc::Result<Ticket> {
        self.upload(slot)?;
        self.download(slot)
    }

    fn pipeline<const PASSES: usize>(&mut self, slot: usize) -> gpugc::Result<Ticket> {
        let input = self.rt.alloc(SHAPE.bytes(), &self.up)?;
        input.upload(&mut self.decoded[slot], &self.up)?;
        let output = self.rt.alloc(SHAPE.bytes(), &self.work)?;
        (0..PASSES).try_for_each(|_| self.stages.run(SHAPE, &input, &output, &self.work))?;
        output.download(&mut self.results[slot], &self.down)
    }

    /// Milliseconds a frame.
    fn time(&mut self, case: Case) -> gpugc::Result<f64> {
        let mut tickets = [const { None::<Ticket> }; IN_FLIGHT];
        let start = Instant::now();
        for slot in (0..IN_FLIGHT).cycle().take(FRAMES) {
            tickets[slot].iter().try_for_each(Ticket::wait)?;
            tickets[slot] = Some(case(self, slot)?);
        }
        [&self.up, &self.work, &self.down].into_iter().try_for_each(Stream::synchronize)?;
        Ok(start.elapsed().as_secs_f64() * 1e3 / FRAMES as f64)
    }
}

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let rt = Runtime::builder().environment(false).budget(1 << 30).build()?;
    if rt.backend() != Backend::Cuda {
        println!("Skipped: this needs a GPU ({})", rt.fallback_reason().unwrap_or_default());
        return Ok(());
    }
    let mut bench = Bench::new(rt.clone())?;
    for (_, case) in CASES {
        bench.time(case)?;
    }
    let warm = rt.stats();
    let mut times = [[0.0; REPEATS]; CASES.len()];
    for repeat in 0..REPEATS {
        for (times, (_, case)) in times.iter_mut().zip(CASES) {
            times[repeat] = bench.time(case)?;
        }
    }

    let (device, size) = (rt.device_name(), Bytes(SHAPE.bytes()));
    println!("{device}: {REPEATS} repeats of {FRAMES} frames of {size}, {IN_FLIGHT} in flight");
    println!("{:20} {:>7} {:>7} {:>7}", "ms a frame", "median", "least", "most");
    for (times, (name, _)) in times.iter_mut().zip(CASES) {
        times.sort_by(f64::total_cmp);
        println!(
            "{name:20} {:7.3} {:7.3} {:7.3}",
            times[REPEATS / 2],
            times[0],
            times[REPEATS - 1]
        );
    }
    let [upload, compute, download, both, pipeline, heavy_compute, heavy] =
        times.map(|times| times[REPEATS / 2]);
    let (slowest, end) = (upload.max(compute).max(download), rt.stats());
    println!("pipeline / slowest stage: {:.3}", pipeline / slowest);
    println!("pipeline / upload and download: {:.3}", pipeline / both);
    println!("heavy pipeline / slowest stage: {:.3}", heavy / slowest.max(heavy_compute));
    println!("peak reserved: {}", Bytes(end.peak_reserved_bytes));
    let late = end.driver_allocations - warm.driver_allocations;
    println!("driver allocations after warm-up: {late}");
    Ok(())
}

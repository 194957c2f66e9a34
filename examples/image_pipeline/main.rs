//! Blurs, sharpens and finds the edges of images, on a GPU if there is one.
//!
//! `stages` and `pipeline` are the parts that show how to use gpugc; the rest deals with files and
//! threads. The manual is docs/image-pipeline.md.

mod codec;
mod generate;
mod jobs;
mod pipeline;
mod stages;
#[cfg(test)]
mod tests;
mod worker;

#[path = "../logging.rs"]
mod logging;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use clap::{Parser, value_parser};
use gpugc::{Backend, Bytes, Runtime, Stats};
use indicatif::ProgressBar;

use self::jobs::Job;
use self::pipeline::Pipeline;
use self::stages::Shape;
use self::worker::Worker;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Blurs, sharpens and finds the edges of PNG and JPEG images, and writes them as PNG.
#[derive(Parser)]
#[command(name = "image_pipeline")]
struct Options {
    /// Files, or folders of them. With none, it generates 4K frames
    #[arg(value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The folder to write to [default: out, where only the first generated frame is saved]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The most device memory to hold, such as 1GiB [default: what the device can give]
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,
    /// How many frames to generate
    #[arg(long, value_name = "N", default_value_t = 32, conflicts_with = "inputs")]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    frames: u32,
    /// auto, cuda, host or sim
    #[arg(long, value_name = "NAME", default_value_t)]
    backend: Backend,
    /// Also run each frame on the host back end, and fail if they differ by more than one level
    #[arg(long)]
    check: bool,
}

fn main() -> ExitCode {
    logging::init();
    let complain = |message: String| _ = writeln!(io::stderr(), "error: {message}");
    match run(&Options::parse(), &mut io::stdout(), complain) {
        Ok(0) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(cause) => {
            complain(cause.to_string());
            ExitCode::from(2)
        }
    }
}

/// Returns how many inputs failed. Each of them goes to `complain` as it happens.
fn run(options: &Options, log: &mut impl Write, complain: impl Fn(String) + Sync) -> Result<usize> {
    let rt = open_runtime(options, log)?;
    let pipeline = Pipeline::new(&rt)?;
    let (done, failed) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let fail = |message| {
        failed.fetch_add(1, Relaxed);
        complain(message);
    };

    let out = options.out.as_deref().unwrap_or(Path::new("out"));
    let jobs = if options.inputs.is_empty() {
        pipeline.admit(Shape::UHD).map_err(|cause| format!("4K frames do not fit: {cause}"))?;
        let (count, saved) = (options.frames, options.out.as_ref().map_or(1, |_| options.frames));
        let which = if saved < count { "only the first (--out saves all)" } else { "them" };
        writeln!(log, "No input: generating 4K frames, and saving {which}")?;
        jobs::generated(count, saved, out)
    } else {
        let mut skipped = Vec::new();
        let jobs = jobs::from_files(&options.inputs, out, &mut skipped, fail);
        for path in skipped {
            writeln!(log, "Skipping {}: only PNG and JPEG images are supported", path.display())?;
        }
        jobs
    };
    if jobs.is_empty() {
        return Ok(failed.into_inner());
    }
    fs::create_dir_all(out)
        .and_then(|()| tempfile::tempfile_in(out))
        .map_err(|cause| format!("cannot write to the folder {}: {cause}", out.display()))?;
    writeln!(log, "Writing to {}", out.display())?;

    // At least one frame for each stream, and no more than is worth page-locked memory.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let in_flight = cores.clamp(3, 16).min(jobs.len());
    let workers = (0..in_flight).map(|_| Worker::new(&pipeline, options.check));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;

    let (start, bar) = (Instant::now(), ProgressBar::new(jobs.len() as u64));
    let report = |job: &Job, outcome: Result<()>| {
        match outcome {
            Ok(()) => _ = done.fetch_add(1, Relaxed),
            Err(cause) => bar.suspend(|| fail(format!("{}: {cause}", job.source))),
        }
        bar.inc(1);
    };
    // Warm-up is one frame for each worker: after it, frames of the same size need no more memory.
    let (warm_up, rest) = jobs.split_at(in_flight);
    worker::run(&mut workers, warm_up, report);
    let warm = rt.stats();
    worker::run(&mut workers, rest, report);
    bar.finish_and_clear();

    let (done, failed, time) = (done.into_inner(), failed.into_inner(), start.elapsed());
    writeln!(log, "Frames: {done} done, {failed} failed, {in_flight} in flight, in {time:.2?}")?;
    if options.check {
        let levels = workers.iter().map(|worker| worker.largest_difference).fold(0, u16::max);
        writeln!(log, "Largest difference from the host back end: {levels} (1 level is allowed)")?;
    }
    summarise(&rt.stats(), &warm, in_flight, log)?;
    Ok(failed)
}

fn open_runtime(options: &Options, log: &mut impl Write) -> Result<Runtime> {
    let mut builder = Runtime::builder().backend(options.backend);
    if let Some(Bytes(budget)) = options.budget {
        builder = builder.budget(budget);
    }
    let rt = builder.build()?;
    let why = match (rt.fallback_reason(), options.backend, rt.backend()) {
        (Some(cause), ..) => format!(", because CUDA is not available: {cause}"),
        (None, Backend::Auto, Backend::Cuda) => ", because a driver and a device were found".into(),
        _ => String::new(),
    };
    writeln!(log, "Back end: {} ({}){why}", rt.backend(), rt.device_name())?;
    Ok(rt)
}

fn summarise(end: &Stats, warm: &Stats, warm_up: usize, log: &mut impl Write) -> io::Result<()> {
    let (peak, budget) = (Bytes(end.peak_reserved_bytes), Bytes(end.budget_bytes));
    let (hits, allocations) = (end.nursery_hits, end.allocations);
    let rate = 100.0 * hits as f64 / allocations.max(1) as f64;
    let (early, late) = (warm.driver_allocations, end.driver_allocations - warm.driver_allocations);
    writeln!(log, "Memory:")?;
    writeln!(log, "  peak reserved       {peak} of a budget of {budget}")?;
    writeln!(log, "  page-locked memory  {}", Bytes(end.pinned_host_bytes))?;
    writeln!(log, "  evicted             {}", Bytes(end.evicted_bytes))?;
    writeln!(log, "  nursery hit rate    {rate:.1}% ({hits} of {allocations} allocations)")?;
    writeln!(log, "  driver allocations  {late} after warm-up, {early} during it")?;
    writeln!(log, "  warm-up             the first {warm_up} of the frames, one for each worker")
}

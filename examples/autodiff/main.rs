//! Trains a deep MLP in less memory than its activations take, as a model for an array DSL. The
//! manual is docs/recipes.md.
//!
//! `device` shows how kernels become recipes, and `graph` that differentiation needs no checkpoints.

mod device;
mod graph;
#[path = "../logging.rs"]
mod logging;
mod mlp;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use gpugc::{Backend, Bytes, Heap, Runtime};

use self::device::Device;
use self::graph::Graph;
use self::mlp::{Mlp, Shape};

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

/// Trains a deep MLP, with cuBLAS on a GPU and plain loops on the host.
#[derive(Parser)]
#[command(name = "autodiff")]
struct Options {
    #[command(flatten)]
    shape: Shape,
    #[arg(long, default_value_t = 10)]
    steps: usize,
    /// The most device memory to hold, such as 20MiB [default: what the device can give]
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,
    /// auto, cuda or host
    #[arg(long, value_name = "NAME", default_value_t)]
    backend: Backend,
    /// Spill what does not fit, rather than recompute it
    #[arg(long)]
    spill_only: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    logging::init();
    run(&options).map_or_else(
        |cause| {
            _ = writeln!(io::stderr(), "error: {cause}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(options: &Options) -> Fallible<()> {
    let mut builder = Runtime::builder().backend(options.backend);
    if let Some(Bytes(budget)) = options.budget {
        builder = builder.budget(budget);
    }
    let (rt, heap, mut out) = (builder.build()?, Heap::new(), io::stdout());
    let _attached = rt.attach(&heap);
    let device = Device::new(&rt, options.spill_only)?;
    let graph = Graph::new(&device, &heap);
    let mut mlp = Mlp::new(&graph, options.shape)?;
    for step in 1..=options.steps {
        let start = Instant::now();
        let loss = mlp.step(&graph)?;
        // A float is printed with as many digits as tell it from its neighbours.
        writeln!(out, "step {step}: loss {loss}, {:.1} ms", start.elapsed().as_secs_f64() * 1e3)?;
    }
    let stats = rt.stats();
    let [peak, recomputed, spilled] =
        [stats.peak_reserved_bytes, stats.recomputed_bytes, stats.written_back_bytes].map(Bytes);
    let name = rt.device_name();
    Ok(writeln!(out, "{name}: peak {peak}, recomputed {recomputed}, spilled {spilled}")?)
}

//! A small array language, as a model for embedding gpugc. The manual is docs/interpreter.md.
//!
//! `value` shows what the collector needs, `eval` how a heap is attached, `vector` when to update
//! in place, and `device` how kernels get at arrays.

mod ast;
mod builtins;
mod commands;
mod device;
mod element;
mod error;
mod eval;
mod lexer;
#[path = "../logging.rs"]
mod logging;
mod parser;
mod repl;
#[cfg(test)]
mod tests;
mod value;
mod vector;

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use gpugc::{Backend, Bytes, Runtime};

use self::error::{Fallible, Stop};
use self::eval::Interpreter;

/// Runs a script in a small array language, or starts a REPL.
#[derive(Parser)]
#[command(name = "interpreter")]
struct Options {
    /// The file to run. With none, it reads from standard input
    script: Option<PathBuf>,
    /// The most device memory to hold, such as 16MiB [default: what the device can give]
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,
    /// auto, cuda, host or sim
    #[arg(long, value_name = "NAME", default_value_t)]
    backend: Backend,
    /// Fail rather than move idle arrays to the host
    #[arg(long)]
    no_evict: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    logging::init();
    let fail = |cause: &dyn std::error::Error| {
        _ = writeln!(io::stderr(), "error: {cause}");
        ExitCode::from(2)
    };
    eval::on_large_stack(|| run(&options).unwrap_or_else(|cause| fail(&*cause)))
        .unwrap_or_else(|cause| fail(&cause))
}

fn run(options: &Options) -> Fallible<ExitCode> {
    let mut builder = Runtime::builder().backend(options.backend).evict(!options.no_evict);
    if let Some(Bytes(budget)) = options.budget {
        builder = builder.budget(budget);
    }
    let (rt, mut out) = (builder.build()?, io::stdout());
    let mut vm = Interpreter::new(&rt, &mut out)?;
    let mut status = ExitCode::SUCCESS;
    if let Some(path) = &options.script {
        let name = path.display();
        let source = fs::read(path).map_err(|cause| format!("cannot read {name}: {cause}"))?;
        match parser::parse(&source, 1).and_then(|program| vm.run(&program, false)) {
            Ok(()) | Err(Stop::Quit) => {}
            Err(error) => {
                writeln!(io::stderr(), "error: {name}, {error}")?;
                status = ExitCode::FAILURE;
            }
        }
    } else if io::stdin().is_terminal() {
        let (backend, device) = (rt.backend(), rt.device_name());
        writeln!(vm.out, "Back end: {backend} ({device}). Type :help for help.")?;
        repl::on_terminal(&mut vm)?;
    } else {
        repl::on_pipe(&mut vm, io::stdin().lock(), &mut io::stderr())?;
    }
    // Kernels whose results were never read may still be running, and may yet fail.
    vm.device.stream.synchronize()?;
    Ok(status)
}

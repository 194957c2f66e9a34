//! Prints the runtime's `tracing` events on standard error, if `RUST_LOG` asks for them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io};

use tracing_subscriber::EnvFilter;

use crate::terminal;

static PRINTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn print_if_asked() {
    let wanted = env::var_os("RUST_LOG").unwrap_or_default();
    let wanted = wanted.to_string_lossy();
    if wanted.trim().is_empty() {
        return;
    }
    match EnvFilter::builder().parse(wanted.trim()) {
        Ok(filter) => {
            let printer = tracing_subscriber::fmt()
                .with_env_filter(filter)
                .with_ansi(false)
                .with_writer(io::stderr);
            // Reporting a closed pipe on that same pipe would panic.
            let installed = printer.log_internal_errors(false).try_init();
            PRINTED.store(installed.is_ok(), Ordering::Relaxed);
        }
        // It may be meant for another program, so it does not stop this one.
        Err(error) => terminal::say(&format!("warning: RUST_LOG is ignored: {error}")),
    }
}

pub(crate) fn are_printed() -> bool {
    PRINTED.load(Ordering::Relaxed)
}

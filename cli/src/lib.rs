//! The `gpugc` command. It is a library only so that the comparison can share its log reader: the
//! public names are no interface, and may change in any release.

#![doc(hidden)]

mod devices;
mod events;
mod failure;
mod inspect;
mod log;
mod page;
mod replay;
mod schedule;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use self::failure::Failure;
pub use self::log::read_whole as read_log;

/// Tools for gpugc, a GPU memory manager that collects, moves and evicts arrays.
#[derive(Parser)]
#[command(name = "gpugc", version)]
#[command(after_help = "Exit status: 0 done, 1 out of memory or failed verification, 2 bad input.")]
enum Command {
    /// Run an allocation log in RMM's CSV format, or a PyTorch memory snapshot, under a memory budget
    Replay(replay::Options),
    /// Show what a log or a snapshot never frees, its peak, its growth and its sizes
    Inspect(inspect::Options),
    /// List the back ends that can be used, and why any cannot
    Devices,
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    events::print_if_asked();
    let output = match Command::try_parse() {
        Ok(Command::Replay(options)) => replay::run(&options),
        Ok(Command::Inspect(options)) => inspect::run(&options),
        Ok(Command::Devices) => Ok(devices::list()),
        Err(help) if !help.use_stderr() => Ok(help.to_string()),
        Err(misuse) => {
            // The message repeats arguments, which a shell may have made from file names.
            misuse.to_string().lines().for_each(terminal::say);
            return ExitCode::from(Failure::BAD_INPUT);
        }
    };
    match output.and_then(|text| terminal::print(&text)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            terminal::say(&format!("error: {}", failure.message));
            ExitCode::from(failure.status)
        }
    }
}

//! The `gpugc` command.

fn main() -> std::process::ExitCode {
    gpugc_cli::run()
}

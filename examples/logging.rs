//! Prints the runtime's decisions when `RUST_LOG` is set, as in `RUST_LOG=gpugc=debug`.

use tracing_subscriber::EnvFilter;

pub(crate) fn init() {
    if std::env::var_os("RUST_LOG").is_some() {
        let builder = tracing_subscriber::fmt().with_env_filter(EnvFilter::from_default_env());
        builder.with_ansi(false).with_writer(std::io::stderr).init();
    }
}

//! Runs the `gpugc` binary as a user would.

mod bad_logs;
mod flags;
mod recorded;
mod saved_logs;
mod support;
mod verified;

//! Runs the `gpugc` binary as a user would.

mod bad_logs;
mod bad_snapshots;
mod events;
mod flags;
mod inspect;
mod pages;
mod recorded;
mod released_log;
mod saved_logs;
mod snapshots;
mod support;
mod uses;
mod verified;
mod written_logs;

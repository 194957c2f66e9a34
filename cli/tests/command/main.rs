//! Runs the `gpugc` binary as a user would.

mod bad_logs;
mod events;
mod flags;
mod inspect;
mod pages;
mod recorded;
mod released_log;
mod saved_logs;
mod support;
mod uses;
mod verified;
mod written_logs;

//! Settings from the environment, which override the builder's.

use std::env::{self, VarError};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::builder::Builder;
use crate::error::{Error, Result};
use crate::size;

impl Builder {
    pub(super) fn apply_environment(mut self) -> Result<Self> {
        if let Some(backend) = setting("GPUGC_BACKEND", super::builder::parse_backend)? {
            self = self.backend(backend);
        }
        if let Some(budget) = setting("GPUGC_BUDGET", size::parse)? {
            self = self.budget(budget);
        }
        if let Some(stress) = setting("GPUGC_STRESS", parse_switch)? {
            self = self.stress(stress);
        }
        if let Some(path) = env::var_os("GPUGC_LOG_FILE").filter(|path| !path.is_empty()) {
            self = self.log_file(own_file(path.into()));
        }
        Ok(self)
    }
}

/// The process's first runtime gets `log.csv`, and later ones `log.1.csv` and so on.
fn own_file(path: PathBuf) -> PathBuf {
    static RUNTIMES: AtomicUsize = AtomicUsize::new(0);
    let mut extension = match RUNTIMES.fetch_add(1, Relaxed) {
        0 => return path,
        number => OsString::from(number.to_string()),
    };
    if let Some(own) = path.extension() {
        extension.extend([".".as_ref(), own]);
    }
    path.with_extension(extension)
}

/// A variable that is empty counts as unset.
fn setting<T>(name: &'static str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>> {
    match env::var(name) {
        Err(VarError::NotPresent) => Ok(None),
        Err(error) => Err(Error::bad_setting(name, error)),
        Ok(text) if text.trim().is_empty() => Ok(None),
        Ok(text) => parse(&text).map(Some).map_err(|cause| Error::bad_setting(name, cause)),
    }
}

fn parse_switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err(format!("{text:?} is neither 1 nor 0")),
    }
}

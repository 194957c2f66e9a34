//! Settings as text: sizes, and the environment's variables, which override the builder.

use std::env::{self, VarError};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::builder::Builder;
use crate::error::{Error, Result};
use crate::pressure::Eviction;
use crate::size::{self, Bytes};
use crate::trace::numbered;

impl Builder {
    pub(super) fn apply_environment(mut self) -> Result<Self> {
        if let Some(backend) = setting("GPUGC_BACKEND", super::builder::parse_backend)? {
            self = self.backend(backend);
        }
        if let Some(budget) = setting("GPUGC_BUDGET", size::parse)? {
            self = self.budget(budget);
        }
        if let Some(eviction) = setting("GPUGC_EVICTION", Eviction::parse)? {
            self = self.eviction(eviction);
        }
        if let Some(stress) = setting("GPUGC_STRESS", parse_switch)? {
            self = self.stress(stress);
        }
        if let Some(log_uses) = setting("GPUGC_LOG_USES", parse_switch)? {
            self = self.log_uses(log_uses);
        }
        if let Some(path) = env::var_os("GPUGC_LOG_FILE").filter(|path| !path.is_empty()) {
            // A later runtime of this process must not empty an earlier one's finished log.
            static RUNTIMES: AtomicUsize = AtomicUsize::new(0);
            self = self.log_file(numbered(path.as_ref(), RUNTIMES.fetch_add(1, Relaxed)));
        }
        Ok(self)
    }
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

impl std::str::FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        size::parse(text).map(Self).map_err(|cause| Error::bad_setting("size", cause))
    }
}

//! What a runtime records of itself, when asked to.

mod allocation_log;

pub(crate) use self::allocation_log::{AllocationLog, numbered};

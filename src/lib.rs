//! A GPU-aware tracing garbage collector.

#![allow(dead_code, unused_imports)]

mod backend;
mod error;
mod size;
mod sync;

pub use error::{Error, OutOfMemory, Result};
pub use size::Bytes;

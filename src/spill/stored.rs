//! Bytes that never change, and so can be read with no lock: the caller's data, and ranges of files.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::disk::Extent;
use crate::backend::team::Team;
use crate::error::{Error, Result};

/// Dropping the last clone may run user code.
#[derive(Clone)]
pub(crate) enum Stored {
    Memory(bytes::Bytes),
    /// A range of the caller's file.
    File(Arc<File>, Range<u64>),
    /// Part of a spill, as a range of the disk tier's file.
    Disk(Arc<Extent>, Range<u64>),
}

impl Stored {
    /// Drops it once no lock is held, since that may run the caller's destructor.
    pub(crate) fn release(self) {
        crate::log::emit(move || drop(self));
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(_, range) | Self::Disk(_, range) => (range.end - range.start) as usize,
        }
    }

    /// The host memory that it keeps alive.
    pub(crate) fn host_bytes(&self) -> usize {
        if let Self::Memory(bytes) = self { bytes.len() } else { 0 }
    }

    pub(crate) fn slice(&self, part: Range<usize>) -> Self {
        let within = |all: &Range<u64>| all.start + part.start as u64..all.start + part.end as u64;
        match self {
            Self::Memory(bytes) => Self::Memory(bytes.slice(part)),
            Self::File(file, range) => Self::File(Arc::clone(file), within(range)),
            Self::Disk(extent, range) => Self::Disk(Arc::clone(extent), within(range)),
        }
    }

    /// Fills `to` with the bytes from `offset` on. The caller holds no lock.
    pub(crate) fn read(&self, offset: usize, to: &mut [u8], team: &mut Team) -> Result<()> {
        let (file, range, name) = match self {
            Self::Memory(bytes) => {
                team.copy(to, &bytes[offset..offset + to.len()]);
                return Ok(());
            }
            Self::File(file, range) => (&**file, range, "an array's file"),
            Self::Disk(extent, range) => (extent.file(), range, "the spill file"),
        };
        let start = range.start + offset as u64;
        file.read_exact_at(to, start).map_err(|error| {
            let call = format!("reading bytes {start}..{} of {name}", start + to.len() as u64);
            match file.metadata() {
                Ok(now) if error.kind() == ErrorKind::UnexpectedEof => {
                    Error::io(call, format_args!("it has shrunk to {} bytes", now.len()))
                }
                _ => Error::io(call, error),
            }
        })
    }
}

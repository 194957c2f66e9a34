//! Writes allocations to a file in RMM's format.
//!
//! A row is an array's life, not a block's: it is allocated when it first needs the device and
//! freed when it dies, whatever moves and evictions come between. So its "pointer" is only a name.
//! Each row is written at once, since the log of a program that crashed is the one most wanted.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::backend::Driver;
use crate::error::{Error, Result};
use crate::order::StreamId;
use crate::space::{ALIGNMENT, ArrayIndex};
use crate::sync::{Mutex, Rank};
use crate::{log, thread};

pub(crate) struct AllocationLog {
    start: Instant,
    /// `None` after an error.
    log: Mutex<Option<Log>>,
}

struct Log {
    file: File,
    live: FxHashMap<ArrayIndex, (usize, StreamId)>,
}

/// `log.csv` for zero, then `log.1.csv` and so on.
pub(crate) fn numbered(path: &Path, number: usize) -> PathBuf {
    let mut extension = match number {
        0 => return path.into(),
        _ => OsString::from(number.to_string()),
    };
    if let Some(own) = path.extension() {
        extension.extend([".".as_ref(), own]);
    }
    path.with_extension(extension)
}

/// Opens and empties a file, unless another runtime, perhaps of another process, is writing it.
fn open_alone(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    if file.metadata()?.is_file() {
        // SAFETY: the descriptor is open.
        let refused = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0;
        if refused && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock {
            return Ok(None);
        }
        file.set_len(0)?;
    }
    Ok(Some(file))
}

impl AllocationLog {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let opened = (0..).find_map(|number| open_alone(&numbered(path, number)).transpose());
        let file = opened.unwrap_or_else(|| Err(io::ErrorKind::WouldBlock.into()));
        let file =
            file.map_err(|error| Error::bad_setting("log_file", format!("{path:?}: {error}")))?;
        Ok(Self {
            start: Instant::now(),
            log: Mutex::new(Rank::AllocationLog, Some(Log { file, live: FxHashMap::default() })),
        })
    }

    pub(crate) fn begin(&self, driver: &Driver) {
        self.write(driver, |_| Some("Thread,Time,Action,Pointer,Size,Stream\n".into()));
    }

    /// Does nothing for an array that is only coming back from the host.
    #[cold]
    pub(crate) fn allocated(
        &self,
        owner: ArrayIndex,
        bytes: usize,
        stream: StreamId,
        driver: &Driver,
    ) {
        self.write(driver, |log| {
            (!log.live.contains_key(&owner)).then(|| {
                log.live.insert(owner, (bytes, stream));
                self.row("allocate", Some(owner), bytes, stream)
            })
        });
    }

    #[cold]
    pub(crate) fn failed(&self, bytes: usize, stream: StreamId, driver: &Driver) {
        self.write(driver, |_| Some(self.row("allocate failure", None, bytes, stream)));
    }

    #[cold]
    pub(crate) fn freed(&self, owner: ArrayIndex, driver: &Driver) {
        self.write(driver, |log| {
            let (bytes, stream) = log.live.remove(&owner)?;
            Some(self.row("free", Some(owner), bytes, stream))
        });
    }

    fn row(
        &self,
        action: &str,
        owner: Option<ArrayIndex>,
        bytes: usize,
        stream: StreamId,
    ) -> String {
        let time = self.start.elapsed();
        let (hours, minutes, seconds) =
            (time.as_secs() / 3600 % 24, time.as_secs() / 60 % 60, time.as_secs() % 60);
        let time = format!("{hours:02}:{minutes:02}:{seconds:02}.{:06}", time.subsec_micros());
        let pointer = owner
            .map_or("(nil)".into(), |owner| format!("{:#x}", (owner as usize + 1) * ALIGNMENT));
        format!("{},{time},{action},{pointer},{bytes},{:#x}\n", thread::id(), stream.index())
    }

    fn write(&self, driver: &Driver, row: impl FnOnce(&mut Log) -> Option<String>) {
        let mut open = self.log.lock();
        if let Some(log) = &mut *open
            && let Some(row) = row(log)
            && let Err(error) = log.file.write_all(row.as_bytes())
        {
            *open = None;
            driver.cleanup_errors.increment();
            // Whoever set only an environment variable has no subscriber to tell them.
            log::emit(move || {
                _ = writeln!(io::stderr(), "gpugc: warning: the allocation log stops here: {error}")
            });
        }
    }
}

//! Writes allocations to a file in RMM's format.
//!
//! A row is an array's life, not a block's: it is allocated when it first needs the device and
//! freed when it dies, whatever moves and evictions come between. So its "pointer" is only a name.
//! Each row is written at once, since the log of a program that crashed is the one most wanted.
//!
//! It can also name the arrays of each launch. A launch is the guards that have been opened on a
//! stream by the time that one of them is dropped. Its row first gets the host's time for it, in a
//! field of fixed width, which is overwritten once the device's time is known.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::launch_timer::{LaunchTimer, Mark};
use crate::backend::Driver;
use crate::error::{Error, Result};
use crate::order::{Order, StreamId};
use crate::space::{ALIGNMENT, ArrayIndex};
use crate::sync::{Mutex, Rank};
use crate::{log, thread};

pub(crate) struct AllocationLog {
    start: Instant,
    pub(crate) has_uses: bool,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    /// `None` after an error.
    file: Option<File>,
    written: u64,
    live: FxHashMap<ArrayIndex, (usize, StreamId)>,
    launches: FxHashMap<StreamId, Launch>,
    /// Each launch is tagged with where its time belongs in the file.
    timer: LaunchTimer<u64>,
}

/// A launch whose guards are all still open.
struct Launch {
    uses: Vec<(ArrayIndex, &'static str)>,
    start: Mark,
}

/// The width of a launch's nanoseconds.
const TIME_DIGITS: usize = 12;

fn padded(time: Duration) -> String {
    format!("{:0TIME_DIGITS$}", time.as_nanos().min(10u128.pow(TIME_DIGITS as u32) - 1))
}

fn name(owner: ArrayIndex) -> String {
    format!("{:#x}", (owner as usize + 1) * ALIGNMENT)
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
    pub(crate) fn create(path: &Path, has_uses: bool) -> Result<Self> {
        let opened = (0..).find_map(|number| open_alone(&numbered(path, number)).transpose());
        let file = opened.unwrap_or_else(|| Err(io::ErrorKind::WouldBlock.into()));
        let file =
            file.map_err(|error| Error::bad_setting("log_file", format!("{path:?}: {error}")))?;
        Ok(Self {
            start: Instant::now(),
            has_uses,
            log: Mutex::new(Rank::AllocationLog, Log { file: Some(file), ..Log::default() }),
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
                self.row("allocate", &name(owner), bytes, stream)
            })
        });
    }

    #[cold]
    pub(crate) fn failed(&self, bytes: usize, stream: StreamId, driver: &Driver) {
        self.write(driver, |_| Some(self.row("allocate failure", "(nil)", bytes, stream)));
    }

    #[cold]
    pub(crate) fn freed(&self, owner: ArrayIndex, driver: &Driver) {
        self.write(driver, |log| {
            let (bytes, stream) = log.live.remove(&owner)?;
            Some(self.row("free", &name(owner), bytes, stream))
        });
    }

    /// Notes that guards have been opened, each with its action.
    #[cold]
    pub(crate) fn guarded(
        &self,
        uses: impl Iterator<Item = (ArrayIndex, &'static str)>,
        stream: StreamId,
        order: &Order,
    ) {
        let log = &mut *self.log.lock();
        let start = log.timer.mark(order.raw_stream(stream), &order.driver);
        let mut launch = Launch { uses: Vec::new(), start };
        if let Some(earlier) = log.launches.remove(&stream) {
            log.timer.discard(earlier.start);
            launch.uses = earlier.uses;
        }
        launch.uses.extend(uses);
        log.launches.insert(stream, launch);
    }

    /// Notes that a guard is about to be dropped, which ends the stream's launch.
    #[cold]
    pub(crate) fn unguarded(&self, stream: StreamId, order: &Order) {
        self.write(&order.driver, |log| {
            let Launch { uses, start } = log.launches.remove(&stream)?;
            let end = log.timer.mark(order.raw_stream(stream), &order.driver);
            let row_of = |(owner, action)| {
                log.live
                    .get(&owner)
                    .map(|&(bytes, _)| self.row(action, &name(owner), bytes, stream))
            };
            let mut rows: String = uses.into_iter().filter_map(row_of).collect();
            rows += &self.row("launch", "0x0", padded(Duration::ZERO), stream);
            let at = rows.rfind(',')? - TIME_DIGITS;
            let time = log.timer.add(start, end, log.written + at as u64);
            rows.replace_range(at..at + TIME_DIGITS, &padded(time));
            Some(rows)
        });
    }

    /// Writes the times of the launches that have finished.
    pub(crate) fn catch_up(&self, driver: &Driver) {
        self.write(driver, |_| None);
    }

    /// Called once the device has finished.
    pub(crate) fn close(&self, driver: &Driver) {
        self.catch_up(driver);
        let log = &mut *self.log.lock();
        log.launches.drain().for_each(|(_, launch)| log.timer.discard(launch.start));
        log.timer.destroy(driver);
    }

    fn row(&self, action: &str, pointer: &str, size: impl Display, stream: StreamId) -> String {
        let time = self.start.elapsed();
        let (hours, minutes, seconds) =
            (time.as_secs() / 3600 % 24, time.as_secs() / 60 % 60, time.as_secs() % 60);
        let time = format!("{hours:02}:{minutes:02}:{seconds:02}.{:06}", time.subsec_micros());

        format!("{},{time},{action},{pointer},{size},{:#x}\n", thread::id(), stream.index())
    }

    fn write(&self, driver: &Driver, row: impl FnOnce(&mut Log) -> Option<String>) {
        let log = &mut *self.log.lock();
        let row = row(log).unwrap_or_default();
        log.written += row.len() as u64;
        if let Some(Err(error)) = log.file.as_mut().map(|file| file.write_all(row.as_bytes())) {
            log.file = None;
            driver.cleanup_errors.increment();
            // Whoever set only an environment variable has no subscriber to tell them.
            log::emit(move || {
                _ = writeln!(io::stderr(), "gpugc: warning: the allocation log stops here: {error}")
            });
        }
        while let Some((offset, time)) = log.timer.take_finished(driver) {
            // A pipe cannot be written again, and keeps the host's time.
            if let (Some(file), Some(time)) = (&log.file, time) {
                _ = file.write_all_at(padded(time).as_bytes(), offset);
            }
        }
    }
}

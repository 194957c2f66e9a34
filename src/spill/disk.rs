//! Spills on a disk.
//!
//! They lie in one file that has no name, so the system deletes it however the process ends. The
//! lowest free bytes are handed out first. An *extent* goes back when its last reader lets go of it,
//! so reading takes no lock.
//!
//! An extent is *pending* until a spill keeps it, and does not count against the limit before that.
//! Its contents are still on the host, and it comes back if the demotion is abandoned. Trimming
//! holds free ranges as pending extents too.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rangemap::RangeSet;

use crate::error::{Error, Result};
use crate::shim::sleep;
use crate::space::ALIGNMENT;
use crate::sync::{Mutex, Rank, assert_no_lock_is_held};
use crate::tuning::LONGEST_NAP;

pub(crate) struct Disk {
    file: File,
    folder: PathBuf,
    pub(super) limit: usize,
    ledger: Mutex<Ledger>,
}

struct Ledger {
    free: RangeSet<u64>,
    used: usize,
    pending: usize,
    /// The end of the furthest extent that there has been.
    end: u64,
}

impl Disk {
    pub(crate) fn create(folder: &Path, limit: usize) -> Result<Arc<Self>> {
        let limit = limit.min(isize::MAX as usize) / ALIGNMENT * ALIGNMENT;
        let file = tempfile::tempfile_in(folder)
            .map_err(|error| Error::bad_setting("disk", format_args!("{folder:?}: {error}")))?;
        let free = Some(0..limit as u64).into_iter().filter(|all| !all.is_empty()).collect();
        let ledger = Mutex::new(Rank::Disk, Ledger { free, used: 0, pending: 0, end: 0 });
        Ok(Arc::new(Self { file, folder: folder.into(), limit, ledger }))
    }

    /// Runs `work` on the bytes that spills keep here, which cannot change meanwhile.
    pub(super) fn with_used<R>(&self, work: impl FnOnce(usize) -> R) -> R {
        let ledger = self.ledger.lock();
        work(ledger.used)
    }

    /// A pending extent of up to `len` bytes. `None` at the limit.
    ///
    /// It waits to see whether other pending extents come back, so the caller must hold none, and no lock.
    pub(super) fn take(self: &Arc<Self>, len: usize) -> Option<Extent> {
        loop {
            let mut ledger = self.ledger.lock();
            if let Some(&Range { start, end }) = ledger.free.first() {
                return Some(self.take_range(start..end.min(start + len as u64), &mut ledger));
            }
            if ledger.pending == 0 {
                return None;
            }
            drop(ledger);
            sleep(LONGEST_NAP);
        }
    }

    fn take_range(self: &Arc<Self>, range: Range<u64>, ledger: &mut Ledger) -> Extent {
        ledger.free.remove(range.clone());
        ledger.pending += (range.end - range.start) as usize;
        ledger.end = ledger.end.max(range.end);
        Extent { disk: Arc::clone(self), range, is_pending: true }
    }

    /// Gives the blocks of the free ranges back to the file system.
    pub(super) fn trim(self: &Arc<Self>) {
        let mut from = 0;
        loop {
            let mut ledger = self.ledger.lock();
            let rest = from..ledger.end;
            let next = (!rest.is_empty()).then(|| ledger.free.overlapping(&rest).next()).flatten();
            let Some(range) = next.map(|it| it.start.max(from)..it.end.min(rest.end)) else {
                return;
            };
            let extent = self.take_range(range, &mut ledger);
            drop(ledger);
            crate::backend::os::punch_hole(&self.file, extent.range.clone());
            from = extent.range.end;
        }
    }
}

/// The ownership of a range of the file.
pub(crate) struct Extent {
    disk: Arc<Disk>,
    pub(super) range: Range<u64>,
    is_pending: bool,
}

impl Extent {
    pub(crate) fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    pub(super) fn file(&self) -> &File {
        &self.disk.file
    }

    /// `bytes` are as long as the extent.
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<()> {
        assert_no_lock_is_held();
        let failed = |error| Error::io(format_args!("spilling to {:?}", self.disk.folder), error);
        self.file().write_all_at(bytes, self.range.start).map_err(failed)
    }

    /// Starts counting it against the disk's limit.
    pub(super) fn keep(&mut self) {
        if std::mem::take(&mut self.is_pending) {
            let mut ledger = self.disk.ledger.lock();
            ledger.pending -= self.len();
            ledger.used += self.len();
        }
    }

    /// Gives back what lies beyond its first `len` bytes.
    pub(crate) fn truncate(&mut self, len: usize) {
        if len < self.len() {
            drop(self.split_off(len));
        }
    }

    pub(super) fn split_off(&mut self, len: usize) -> Self {
        let rest = self.range.start + len as u64..self.range.end;
        self.range.end = rest.start;
        Self { disk: Arc::clone(&self.disk), range: rest, is_pending: self.is_pending }
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        let mut ledger = self.disk.ledger.lock();
        *if self.is_pending { &mut ledger.pending } else { &mut ledger.used } -= self.len();
        ledger.free.insert(self.range.clone());
    }
}

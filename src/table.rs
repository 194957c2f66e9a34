//! A weak handle to every array, by index.
//!
//! Readers take no lock: they pin an epoch and follow two pointers, the directory and its entry.
//! Writers take a lock among themselves, and leave a replaced directory or entry to
//! crossbeam-epoch. Only these few words are reclaimed that way, never device memory, since epochs
//! cannot be forced.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use crossbeam_epoch::{self as epoch, Atomic, Guard, Owned, Shared};

use crate::sync::{Mutex, Rank};

const FIRST_CAPACITY: usize = 64;

type Directory<T> = Box<[Atomic<Weak<T>>]>;

pub(crate) struct Table<T> {
    directory: Atomic<Directory<T>>,
    writer: Mutex<Writer>,
}

#[derive(Default)]
struct Writer {
    /// Indices from here on have never been used.
    len: u32,
    /// Vacant indices, each with the first generation that it has not had.
    vacant: Vec<(u32, u64)>,
}

impl<T: Send + Sync + 'static> Table<T> {
    pub(crate) fn new() -> Self {
        Self { directory: Atomic::new(Box::default()), writer: Mutex::with_default(Rank::Table) }
    }

    /// Enters the value that `make` builds from its index and its first generation. The value
    /// must [`remove`](Self::remove) itself when it is dropped.
    pub(crate) fn insert(&self, make: impl FnOnce(u32, u64) -> T) -> Arc<T> {
        let mut writer = self.writer.lock();
        let (index, generation) = writer.vacant.pop().unwrap_or_else(|| {
            writer.len += 1;
            (writer.len - 1, 0)
        });
        let guard = epoch::pin();
        if index as usize >= self.entries(&guard).len() {
            self.grow(&guard);
        }
        let value = Arc::new(make(index, generation));
        self.entries(&guard)[index as usize].store(Owned::new(Arc::downgrade(&value)), Release);
        value
    }

    pub(crate) fn remove(&self, index: u32, next_generation: u64) {
        let mut writer = self.writer.lock();
        let guard = epoch::pin();
        let entry = self.entries(&guard)[index as usize].swap(Shared::null(), AcqRel, &guard);
        // SAFETY: `insert` made the entry, and now only readers that are already pinned can reach
        // it, through this directory or an older one.
        unsafe { guard.defer_destroy(entry) };
        writer.vacant.push((index, next_generation));
    }

    pub(crate) fn get(&self, index: u32) -> Option<Arc<T>> {
        let guard = epoch::pin();
        let entry = self.entries(&guard).get(index as usize)?.load(Acquire, &guard);
        // SAFETY: an entry is destroyed only after every reader that could see it has unpinned.
        unsafe { entry.as_ref() }?.upgrade()
    }

    /// Every value that was entered before the call and is still there.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Arc<T>> + '_ {
        let len = self.writer.lock().len;
        (0..len).filter_map(|index| self.get(index))
    }

    fn entries<'g>(&'g self, guard: &'g Guard) -> &'g [Atomic<Weak<T>>] {
        // SAFETY: the directory is never null, and is destroyed only after its readers unpin.
        unsafe { self.directory.load(Acquire, guard).deref() }
    }

    /// Doubles the directory. The caller holds the writer's lock.
    fn grow(&self, guard: &Guard) {
        let mut entries = self.entries(guard).to_vec();
        entries.resize_with((entries.len() * 2).max(FIRST_CAPACITY), Atomic::null);
        let old = self.directory.swap(Owned::new(entries.into()), AcqRel, guard);
        // SAFETY: new readers cannot reach it, and dropping an `Atomic` leaves its target alone.
        unsafe { guard.defer_destroy(old) };
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        // SAFETY: nobody else can reach the table, and its values have removed their entries.
        drop(unsafe { self.directory.load(Relaxed, epoch::unprotected()).into_owned() });
    }
}

//! The life of each resource's value, as told by the value and its handles.
//!
//! The runtime catches a panic in a value's drop, so a drop only writes down what is wrong.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard};

use gpugc::Ticket;

use crate::resources::Handle;

#[derive(Default)]
pub(crate) struct Entry {
    pub(crate) kind: usize,
    pub(crate) bytes: usize,
    pub(crate) handles: usize,
    /// `destroy` is running, so the value may drop though it has handles.
    pub(crate) condemned: bool,
    pub(crate) dropped: bool,
}

impl Entry {
    pub(crate) fn is_held(&self) -> bool {
        self.handles > 0 && !self.dropped
    }
}

#[derive(Default)]
pub(crate) struct Book {
    /// Every value that the case has had, dead or alive.
    pub(crate) entries: Vec<Entry>,
    pub(crate) dropped_after_work: u64,
    /// How many cache keys exist.
    pub(crate) keys: usize,
    wrongs: Vec<String>,
    /// Errors from asking whether work is done, which only an injected failure excuses.
    errors: Vec<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Ledger(Arc<Mutex<Book>>);

impl Ledger {
    pub(crate) fn book(&self) -> MutexGuard<'_, Book> {
        // Values still drop while a failed check unwinds.
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub(crate) fn new_value(&self, kind: usize, bytes: usize) -> Value {
        let entries = &mut self.book().entries;
        entries.push(Entry { kind, bytes, ..Entry::default() });
        Value { id: entries.len() - 1, work: Vec::new(), owned: None, ledger: self.clone() }
    }

    pub(crate) fn new_key(&self, number: u8) -> Key {
        self.book().keys += 1;
        Key { number, ledger: self.clone() }
    }

    pub(crate) fn count(&self, chosen: impl Fn(&Entry) -> bool) -> usize {
        self.book().entries.iter().filter(|entry| chosen(entry)).count()
    }

    pub(crate) fn bytes(&self, chosen: impl Fn(&Entry) -> bool) -> usize {
        self.book().entries.iter().filter(|entry| chosen(entry)).map(|entry| entry.bytes).sum()
    }

    /// Checks the drops since the last call.
    pub(crate) fn check(&self, a_call_failed: bool) {
        let mut book = self.book();
        let errors = std::mem::take(&mut book.errors);
        assert!(book.wrongs.is_empty(), "{:?}", book.wrongs);
        assert!(errors.is_empty() || a_call_failed, "{errors:?}");
    }
}

pub(crate) struct Key {
    number: u8,
    ledger: Ledger,
}

impl Key {
    /// The key of this number is unequal to itself, as a NaN is.
    pub(crate) const IRREFLEXIVE: u8 = 3;
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number && self.number != Self::IRREFLEXIVE
    }
}

impl Eq for Key {}

impl Hash for Key {
    /// Pairs of keys collide.
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u8(self.number / 2);
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.ledger.book().keys -= 1;
    }
}

pub(crate) struct Value {
    pub(crate) id: usize,
    /// Those of all its guards, since each guard must follow the one before.
    pub(crate) work: Vec<Ticket>,
    /// An older resource, which stays held until this value drops.
    pub(crate) owned: Option<Handle>,
    ledger: Ledger,
}

impl Drop for Value {
    fn drop(&mut self) {
        let done: Vec<_> = self.work.iter().map(Ticket::is_done).collect();
        let (id, book) = (self.id, &mut *self.ledger.book());
        let entry = &mut book.entries[id];
        let wrongs = [
            ("twice", entry.dropped),
            ("while held", entry.handles > 0 && !entry.condemned),
            ("before its work ended", done.iter().any(|done| matches!(done, Ok(false)))),
        ];
        entry.dropped = true;
        for (how, _) in wrongs.into_iter().filter(|&(_, happened)| happened) {
            book.wrongs.push(format!("resource {id} was dropped {how}"));
        }
        book.dropped_after_work += u64::from(!done.is_empty());
        book.errors.extend(done.into_iter().filter_map(Result::err).map(|error| error.to_string()));
    }
}

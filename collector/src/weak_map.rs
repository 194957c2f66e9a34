//! Weak-keyed maps (ephemerons).
//!
//! Each entry is an object in its key's heap, held by the map. An entry that has been marked marks
//! its value only once its key is marked too, so a value lives exactly as long as both map and key.
//! The heap lists the entries of each key, for three uses: they join the traced set with the key,
//! they are scanned again when it is marked, and they leave their maps when it dies.
//!
//! No value is cloned or dropped while a table is borrowed, so user code may always call back in.

use std::cell::RefCell;
use std::collections::hash_map;
use std::fmt;
use std::marker::PhantomData;
use std::ptr;
use std::rc::{self, Rc};

use rustc_hash::FxHashMap;

use crate::object::{DEAD, KEY, Object};
use crate::{Gc, Trace, Tracer, Weak, alloc, unsize};

type Table<V> = RefCell<FxHashMap<Object, Gc<Entry<V>>>>;

/// A map from objects, by identity, that does not keep its keys alive.
///
/// An entry goes when its key dies, even if its value refers back to the key or to the map. The
/// map may be a local variable or a field of an object, and needs no cell around it. In the second
/// case its entries can [die](Gc#dead-objects) with that object, whose `Drop` then finds none.
///
/// ```
/// use gpugc_collector::{Heap, WeakMap};
///
/// let heap = Heap::new();
/// let lengths = WeakMap::new();
/// let word = heap.alloc_str("ephemeron");
/// lengths.insert(&word, word.len());
/// assert_eq!(lengths.get(&word), Some(9));
///
/// drop(word);
/// assert!(lengths.is_empty());
/// ```
pub struct WeakMap<K: ?Sized, V> {
    /// Never shared: the `Rc` is only there for the entries to point back to.
    table: Rc<Table<V>>,
    keys: PhantomData<Weak<K>>,
}

impl<K: ?Sized, V: Trace + 'static> WeakMap<K, V> {
    /// An empty map.
    pub fn new() -> Self {
        Self { table: Rc::default(), keys: PhantomData }
    }

    /// Sets the value for `key` and returns the one before. A [dead](Gc#dead-objects) key gets no
    /// entry. This never collects.
    pub fn insert(&self, key: &Gc<K>, value: V) -> Option<V> {
        let object = key.object();
        if object.is(DEAD) {
            return None;
        }
        object.add_weak();
        let entry = Entry {
            // SAFETY: the count just added. Any value may be seen as `()`.
            key: unsafe { Weak::from_value(object.value()) },
            table: Rc::downgrade(&self.table),
            value: RefCell::new(Some(value)),
        };
        let entry = alloc::sized(object.heap(), entry, 0);
        let erased = unsize!(entry.clone() => dyn Evict);
        object.heap().keys.add(object, &erased);
        drop(erased);
        let before = self.table.borrow_mut().insert(object, entry);
        Gc::try_deref(&before?)?.value.take()
    }

    /// A clone of the value for `key`.
    ///
    /// The value's `Clone` may use the map, but panics if it replaces or removes this same entry.
    pub fn get(&self, key: &Gc<K>) -> Option<V>
    where
        V: Clone,
    {
        // The borrow of `key` keeps it marked, and with it whatever `clone` borrows from the value.
        self.entry(key)?.value.borrow().clone()
    }

    /// Whether `key` has an entry.
    pub fn contains_key(&self, key: &Gc<K>) -> bool {
        self.entry(key).is_some()
    }

    /// Removes the entry for `key` and returns its value.
    pub fn remove(&self, key: &Gc<K>) -> Option<V> {
        Gc::try_deref(key)?;
        let entry = self.table.borrow_mut().remove(&key.object());
        Gc::try_deref(&entry?)?.value.take()
    }

    /// Removes every entry.
    pub fn clear(&self) {
        drop(self.table.take());
    }

    /// The number of entries, including garbage that has not been freed yet.
    pub fn len(&self) -> usize {
        self.table.borrow().len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The entry for `key`, if both are alive.
    fn entry(&self, key: &Gc<K>) -> Option<Gc<Entry<V>>> {
        Gc::try_deref(key)?;
        let table = self.table.borrow();
        table.get(&key.object()).filter(|entry| Gc::try_deref(entry).is_some()).cloned()
    }
}

impl<K: ?Sized, V: Trace + 'static> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: ?Sized, V> fmt::Debug for WeakMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.table.borrow().len();
        f.debug_struct("WeakMap").field("len", &len).finish()
    }
}

// SAFETY: the map alone owns the table, and so the handles in it.
unsafe impl<K: ?Sized, V> Trace for WeakMap<K, V> {
    fn trace(&self, tracer: &mut Tracer) {
        if let Ok(table) = self.table.try_borrow() {
            tracer.elements(table.capacity(), table.values());
        }
    }
}

struct Entry<V> {
    key: Weak<()>,
    table: rc::Weak<Table<V>>,
    /// Empty once `insert` or `remove` has returned it.
    value: RefCell<Option<V>>,
}

impl<V> Entry<V> {
    fn key(&self) -> Object {
        self.key.object().expect("an entry is made with a key")
    }
}

// SAFETY: it owns the value, which can be borrowed only while the key is.
unsafe impl<V: Trace> Trace for Entry<V> {
    fn trace(&self, tracer: &mut Tracer) {
        tracer.ephemeron(self.key(), &self.value);
    }
}

impl<V> Drop for Entry<V> {
    fn drop(&mut self) {
        let key = self.key();
        key.heap().keys.remove(key, (&raw const *self).addr());
        // A `Drop` can save a map from the garbage, and the key's address is about to be free.
        self.evict();
    }
}

trait Evict {
    /// Takes this entry out of its map, if it is still there.
    fn evict(&self);
}

impl<V> Evict for Entry<V> {
    fn evict(&self) {
        let Some(table) = self.table.upgrade() else { return };
        let key = self.key();
        if table.borrow().get(&key).is_some_and(|entry| ptr::eq(Gc::as_ptr(entry), self)) {
            let entry = table.borrow_mut().remove(&key);
            drop(entry);
        }
    }
}

/// One key's entries in all maps, by address.
type Entries = FxHashMap<usize, Weak<dyn Evict>>;

/// The objects of a heap that are keys.
#[derive(Default)]
pub(crate) struct Keys(RefCell<FxHashMap<Object, Entries>>);

impl Keys {
    fn add(&self, key: Object, entry: &Gc<dyn Evict>) {
        key.set(KEY);
        let address = Gc::as_ptr(entry).addr();
        let mut keys = self.0.borrow_mut();
        keys.entry(key).or_default().insert(address, Gc::downgrade(entry));
    }

    fn remove(&self, key: Object, address: usize) {
        if let hash_map::Entry::Occupied(mut entries) = self.0.borrow_mut().entry(key) {
            entries.get_mut().remove(&address);
            if entries.get().is_empty() {
                entries.remove();
                key.clear(KEY);
            }
        }
    }

    #[cold]
    pub(crate) fn for_each_entry(&self, key: Object, visit: impl FnMut(Object)) {
        if let Some(entries) = self.0.borrow().get(&key) {
            entries.values().filter_map(Weak::object).for_each(visit);
        }
    }

    /// Called from the release queue, so the entries are only queued here, not dropped.
    pub(crate) fn evict(&self, key: Object) {
        let entries = self.0.borrow_mut().remove(&key).unwrap_or_default();
        for entry in entries.values().filter_map(Weak::upgrade) {
            entry.evict();
        }
    }
}

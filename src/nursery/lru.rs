//! Dead blocks, found by size and given up by age.
//!
//! Each entry is on two linked lists: that of all entries and that of its size, both newest first.
//! The very newest is kept beside them, so that a loop over one size touches neither.

use std::collections::hash_map::Entry as MapEntry;

use rustc_hash::FxHashMap;

const NIL: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Links {
    newer: u32,
    older: u32,
}

struct Entry<T> {
    value: Option<T>,
    len: usize,
    by_age: Links,
    by_size: Links,
}

pub(super) struct Lru<T> {
    top: Option<(usize, T)>,
    entries: Vec<Entry<T>>,
    vacant: Vec<u32>,
    newest_of_size: FxHashMap<usize, u32>,
    newest: u32,
    oldest: u32,
    bytes: usize,
}

impl<T> Default for Lru<T> {
    fn default() -> Self {
        Self {
            top: None,
            entries: Vec::new(),
            vacant: Vec::new(),
            newest_of_size: FxHashMap::default(),
            newest: NIL,
            oldest: NIL,
            bytes: 0,
        }
    }
}

impl<T> Lru<T> {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn count(&self) -> usize {
        self.entries.len() - self.vacant.len() + usize::from(self.top.is_some())
    }

    #[inline]
    pub(super) fn push(&mut self, len: usize, value: T) {
        self.bytes += len;
        if let Some((len, value)) = self.top.replace((len, value)) {
            self.link(len, value);
        }
    }

    /// The most recently pushed entry of exactly this size.
    #[inline]
    pub(super) fn pop_size(&mut self, len: usize) -> Option<T> {
        if let Some((_, value)) = self.top.take_if(|top| top.0 == len) {
            self.bytes -= len;
            return Some(value);
        }
        self.unlink(*self.newest_of_size.get(&len)?)
    }

    pub(super) fn oldest(&self) -> Option<&T> {
        match self.entries.get(self.oldest as usize) {
            Some(entry) => entry.value.as_ref(),
            None => self.top.as_ref().map(|top| &top.1),
        }
    }

    pub(super) fn pop_oldest(&mut self) -> Option<T> {
        if self.oldest != NIL {
            return self.unlink(self.oldest);
        }
        self.pop_size(self.top.as_ref()?.0)
    }

    fn at(&mut self, index: u32) -> Option<&mut Entry<T>> {
        self.entries.get_mut(index as usize)
    }

    fn link(&mut self, len: usize, value: T) {
        let index = self.vacant.pop().unwrap_or(self.entries.len() as u32);
        let by_size =
            Links { newer: NIL, older: self.newest_of_size.insert(len, index).unwrap_or(NIL) };
        let by_age = Links { newer: NIL, older: std::mem::replace(&mut self.newest, index) };
        let entry = Entry { value: Some(value), len, by_age, by_size };
        match self.at(index) {
            Some(vacant) => *vacant = entry,
            None => self.entries.push(entry),
        }
        if let Some(older) = self.at(by_size.older) {
            older.by_size.newer = index;
        }
        match self.at(by_age.older) {
            Some(older) => older.by_age.newer = index,
            None => self.oldest = index,
        }
    }

    fn unlink(&mut self, index: u32) -> Option<T> {
        let entry = self.at(index)?;
        let (value, len, by_age, by_size) =
            (entry.value.take(), entry.len, entry.by_age, entry.by_size);
        self.vacant.push(index);
        self.bytes -= len;
        match self.at(by_age.newer) {
            Some(newer) => newer.by_age.older = by_age.older,
            None => self.newest = by_age.older,
        }
        match self.at(by_age.older) {
            Some(older) => older.by_age.newer = by_age.newer,
            None => self.oldest = by_age.newer,
        }
        if let Some(older) = self.at(by_size.older) {
            older.by_size.newer = by_size.newer;
        }
        if let Some(newer) = self.at(by_size.newer) {
            newer.by_size.older = by_size.older;
        } else if let MapEntry::Occupied(mut newest) = self.newest_of_size.entry(len) {
            if by_size.older == NIL {
                newest.remove();
            } else {
                newest.insert(by_size.older);
            }
        }
        value
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn behaves_like_a_list(steps in prop::collection::vec((0..4u8, 1..5usize), 0..200)) {
            let (mut lru, mut list) = (Lru::default(), Vec::<(usize, usize)>::new());
            for (id, (step, len)) in steps.into_iter().enumerate() {
                match step {
                    0 | 1 => {
                        lru.push(len, id);
                        list.push((len, id));
                    }
                    2 => {
                        let newest = list.iter().rposition(|entry| entry.0 == len);
                        prop_assert_eq!(lru.pop_size(len), newest.map(|at| list.remove(at).1));
                    }
                    _ => {
                        let oldest = (!list.is_empty()).then(|| list.remove(0).1);
                        prop_assert_eq!(lru.oldest().copied(), oldest);
                        prop_assert_eq!(lru.pop_oldest(), oldest);
                    }
                }
                prop_assert_eq!(lru.count(), list.len());
                prop_assert_eq!(lru.bytes(), list.iter().map(|entry| entry.0).sum::<usize>());
            }
        }
    }
}

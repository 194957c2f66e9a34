//! Dead blocks, found by size and given up by age.
//!
//! Each entry is on two rings: that of all entries and that of its size. A ring has a head that
//! holds no entry, so unlinking needs no test and no lookup. The very newest entry is kept beside
//! the rings, so that a loop over one size touches neither.

use std::mem;

use rustc_hash::FxHashMap;

use crate::order::Stamp;
use crate::tuning::IDLE_SIZES;

/// The head of the ring of all entries.
const ALL: u32 = 0;

/// A head's `older` is the newest entry, and its `newer` the oldest.
#[derive(Clone, Copy)]
struct Links {
    newer: u32,
    older: u32,
}

struct Node<T> {
    value: Option<T>,
    len: usize,
    last_work: Stamp,
    by_age: Links,
    by_size: Links,
}

impl<T> Node<T> {
    fn head(index: u32) -> Self {
        let alone = Links { newer: index, older: index };
        Self { value: None, len: 0, last_work: Stamp::default(), by_age: alone, by_size: alone }
    }
}

pub(super) struct Lru<T> {
    top: Option<T>,
    top_len: usize,
    top_work: Stamp,
    bytes: usize,
    count: usize,
    nodes: Vec<Node<T>>,
    /// The first unused node, or `ALL`. Each one's `by_age.older` is the next.
    vacant: u32,
    heads: FxHashMap<usize, u32>,
}

impl<T> Default for Lru<T> {
    fn default() -> Self {
        let (nodes, heads) = (vec![Node::head(ALL)], FxHashMap::default());
        let (top_len, top_work) = (0, Stamp::default());
        Self { top: None, top_len, top_work, bytes: 0, count: 0, nodes, vacant: ALL, heads }
    }
}

impl<T> Lru<T> {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub(super) fn push(&mut self, len: usize, last_work: Stamp, value: T) {
        (self.bytes, self.count) = (self.bytes + len, self.count + 1);
        let below =
            (mem::replace(&mut self.top_len, len), mem::replace(&mut self.top_work, last_work));
        if let Some(value) = self.top.replace(value) {
            self.link(below.0, below.1, value);
        }
    }

    /// The most recently pushed entry of exactly this size.
    #[inline(always)]
    pub(super) fn pop_size(&mut self, len: usize) -> Option<T> {
        if self.top_len == len && self.top.is_some() {
            return self.pop_top();
        }
        let head = *self.heads.get(&len)?;
        self.unlink(self.nodes[head as usize].by_size.older)
    }

    /// The last work on the oldest entry.
    pub(super) fn oldest_work(&self) -> Option<Stamp> {
        match self.oldest_linked() {
            ALL => self.top.as_ref().map(|_| self.top_work),
            index => Some(self.nodes[index as usize].last_work),
        }
    }

    #[inline(always)]
    pub(super) fn pop_oldest(&mut self) -> Option<T> {
        match self.oldest_linked() {
            ALL => self.pop_top(),
            index => self.unlink(index),
        }
    }

    #[inline(always)]
    fn pop_top(&mut self) -> Option<T> {
        let value = self.top.take()?;
        (self.bytes, self.count) = (self.bytes - self.top_len, self.count - 1);
        Some(value)
    }

    fn oldest_linked(&self) -> u32 {
        self.nodes[ALL as usize].by_age.newer
    }

    #[inline(never)]
    fn link(&mut self, len: usize, last_work: Stamp, value: T) {
        let head = self.heads.get(&len).copied().unwrap_or_else(|| self.new_head(len));
        let index = self.vacancy();
        let nodes = &mut self.nodes[..];
        let by_age = Links { newer: ALL, older: nodes[ALL as usize].by_age.older };
        let by_size = Links { newer: head, older: nodes[head as usize].by_size.older };
        nodes[ALL as usize].by_age.older = index;
        nodes[head as usize].by_size.older = index;
        nodes[by_age.older as usize].by_age.newer = index;
        nodes[by_size.older as usize].by_size.newer = index;
        let node = &mut nodes[index as usize];
        (node.len, node.last_work, node.by_age, node.by_size) = (len, last_work, by_age, by_size);
        node.value = Some(value);
    }

    /// `None` for a head.
    #[inline(always)]
    fn unlink(&mut self, index: u32) -> Option<T> {
        let nodes = &mut self.nodes[..];
        let node = &mut nodes[index as usize];
        let (value, by_age, by_size) = (node.value.take()?, node.by_age, node.by_size);
        (self.bytes, self.count) = (self.bytes - node.len, self.count - 1);
        node.by_age.older = mem::replace(&mut self.vacant, index);
        nodes[by_age.newer as usize].by_age.older = by_age.older;
        nodes[by_age.older as usize].by_age.newer = by_age.newer;
        nodes[by_size.newer as usize].by_size.older = by_size.older;
        nodes[by_size.older as usize].by_size.newer = by_size.newer;
        Some(value)
    }

    #[inline(always)]
    fn vacancy(&mut self) -> u32 {
        let index = self.vacant;
        if index == ALL {
            self.nodes.push(Node::head(ALL));
            return self.nodes.len() as u32 - 1;
        }
        self.vacant = self.nodes[index as usize].by_age.older;
        index
    }

    #[inline(never)]
    fn new_head(&mut self, len: usize) -> u32 {
        if self.heads.len() > IDLE_SIZES + 2 * self.count {
            self.heads.retain(|_, &mut head| {
                let node = &mut self.nodes[head as usize];
                let idle = node.by_size.older == head;
                if idle {
                    node.by_age.older = mem::replace(&mut self.vacant, head);
                }
                !idle
            });
        }
        let head = self.vacancy();
        self.nodes[head as usize] = Node::head(head);
        self.heads.insert(len, head);
        head
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::order::StreamId;

    #[test]
    fn sizes_that_never_return_are_forgotten() {
        let mut lru = Lru::default();
        for len in 1..20 * IDLE_SIZES {
            lru.push(len, Stamp::default(), len);
            if len > 3 {
                assert_eq!(lru.pop_size(len - 3), Some(len - 3));
            }
        }
        assert!(lru.nodes.len() < 2 * IDLE_SIZES);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn behaves_like_a_list(steps in prop::collection::vec((0..4u8, 1..5usize), 0..200)) {
            let (mut lru, mut list) = (Lru::default(), Vec::<(usize, usize)>::new());
            for (id, (step, len)) in steps.into_iter().enumerate() {
                match step {
                    0 | 1 => {
                        lru.push(len, Stamp::new(StreamId(0), id as u64), id);
                        list.push((len, id));
                    }
                    2 => {
                        let newest = list.iter().rposition(|entry| entry.0 == len);
                        prop_assert_eq!(lru.pop_size(len), newest.map(|at| list.remove(at).1));
                    }
                    _ => {
                        let oldest = (!list.is_empty()).then(|| list.remove(0).1);
                        prop_assert_eq!(lru.oldest_work().map(|work| work.tick() as usize), oldest);
                        prop_assert_eq!(lru.pop_oldest(), oldest);
                    }
                }
                prop_assert_eq!(lru.count(), list.len());
                prop_assert_eq!(lru.bytes(), list.iter().map(|entry| entry.0).sum::<usize>());
            }
        }
    }
}

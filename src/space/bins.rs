//! Free spans by size: 32 lists for each power of two, with bitmaps to find the next that has any.

use super::{ALIGNMENT, NIL, SpanId};

const STEPS_LOG: u32 = 5;
const STEPS: usize = 1 << STEPS_LOG;
const BINS: usize = (usize::BITS - ALIGNMENT.ilog2() - STEPS_LOG + 1) as usize * STEPS;

pub(super) struct Bins {
    heads: Vec<SpanId>,
    /// The previous and next span in each span's list.
    links: Vec<(SpanId, SpanId)>,
    occupied: [u64; BINS.div_ceil(64)],
    /// Which words of `occupied` are not zero.
    summary: u64,
}

/// Spans in higher bins are all longer than `len`; those in this one may be shorter.
pub(super) fn bin_of(len: usize) -> usize {
    let units = len / ALIGNMENT;
    if units < STEPS {
        return units;
    }
    let shift = units.ilog2() - STEPS_LOG;
    shift as usize * STEPS + (units >> shift)
}

impl Default for Bins {
    fn default() -> Self {
        Self {
            heads: vec![NIL; BINS],
            links: Vec::new(),
            occupied: [0; BINS.div_ceil(64)],
            summary: 0,
        }
    }
}

impl Bins {
    pub(super) fn insert(&mut self, span: SpanId, len: usize) {
        let bin = bin_of(len);
        if self.links.len() <= span as usize {
            self.links.resize(span as usize + 1, (NIL, NIL));
        }
        let next = std::mem::replace(&mut self.heads[bin], span);
        self.links[span as usize] = (NIL, next);
        if next != NIL {
            self.links[next as usize].0 = span;
        }
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    pub(super) fn remove(&mut self, span: SpanId, len: usize) {
        let (previous, next) = self.links[span as usize];
        if next != NIL {
            self.links[next as usize].0 = previous;
        }
        if previous != NIL {
            self.links[previous as usize].1 = next;
            return;
        }
        let bin = bin_of(len);
        self.heads[bin] = next;
        if next == NIL {
            self.occupied[bin / 64] &= !(1 << (bin % 64));
            if self.occupied[bin / 64] == 0 {
                self.summary &= !(1 << (bin / 64));
            }
        }
    }

    /// The spans of one bin, the most recently freed first.
    pub(super) fn within(&self, bin: usize) -> impl Iterator<Item = SpanId> + '_ {
        let present = |span| Some(span).filter(|&span| span != NIL);
        std::iter::successors(present(self.heads[bin]), move |&span| {
            present(self.links[span as usize].1)
        })
    }

    /// The spans of this bin and all higher ones, roughly from the shortest.
    pub(super) fn upward(&self, bin: usize) -> impl Iterator<Item = SpanId> + '_ {
        std::iter::successors(self.next_occupied(bin), |&bin| self.next_occupied(bin + 1))
            .flat_map(|bin| self.within(bin))
    }

    /// One of the longest spans.
    pub(super) fn longest(&self) -> Option<SpanId> {
        let word = self.summary.checked_ilog2()? as usize;
        Some(self.heads[word * 64 + self.occupied[word].ilog2() as usize])
    }

    fn next_occupied(&self, bin: usize) -> Option<usize> {
        let here = self.occupied.get(bin / 64)? >> (bin % 64);
        if here != 0 {
            return Some(bin + here.trailing_zeros() as usize);
        }
        let later = self.summary >> (bin / 64 + 1);
        let word = bin / 64 + 1 + later.trailing_zeros() as usize;
        (later != 0).then(|| word * 64 + self.occupied[word].trailing_zeros() as usize)
    }
}

//! Free spans by size, as in the TLSF allocator (two-level segregated fit).
//!
//! Each power of two is split into 32 size classes, or *bins*, each with a list of its spans. Two
//! levels of bitmap find the next bin that has any, in constant time.

use super::{ALIGNMENT, NIL, Span, SpanId};

const STEPS_LOG: u32 = 5;
const STEPS: usize = 1 << STEPS_LOG;
const BINS: usize = (usize::BITS - ALIGNMENT.ilog2() - STEPS_LOG + 1) as usize * STEPS;

pub(super) struct Tlsf {
    heads: Box<[SpanId; BINS]>,
    occupied: [u64; BINS.div_ceil(64)],
    /// Which words of `occupied` are not zero.
    summary: u64,
}

/// Spans in higher bins are all longer than `len`; those in this one may be shorter.
#[inline]
pub(super) fn bin_of(len: usize) -> usize {
    let units = len / ALIGNMENT;
    let shift = (units | STEPS).ilog2() - STEPS_LOG;
    shift as usize * STEPS + (units >> shift)
}

impl Default for Tlsf {
    fn default() -> Self {
        Self { heads: Box::new([NIL; BINS]), occupied: [0; BINS.div_ceil(64)], summary: 0 }
    }
}

impl Tlsf {
    #[inline(always)]
    pub(super) fn insert(&mut self, spans: &mut [Span], span: SpanId, len: usize) {
        let bin = bin_of(len);
        let next = std::mem::replace(&mut self.heads[bin], span);
        spans[span as usize].in_bin = (NIL, next);
        if let Some(next) = spans.get_mut(next as usize) {
            next.in_bin.0 = span;
        }
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, spans: &mut [Span], span: SpanId, len: usize) {
        let (previous, next) = spans[span as usize].in_bin;
        if let Some(next) = spans.get_mut(next as usize) {
            next.in_bin.0 = previous;
        }
        if let Some(previous) = spans.get_mut(previous as usize) {
            previous.in_bin.1 = next;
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

    /// The most recently freed span of a bin, or `NIL`.
    #[inline]
    pub(super) fn first(&self, bin: usize) -> SpanId {
        self.heads[bin]
    }

    /// One of the longest spans.
    pub(super) fn longest(&self) -> Option<SpanId> {
        let word = self.summary.checked_ilog2()? as usize;
        Some(self.heads[word * 64 + self.occupied[word].ilog2() as usize])
    }

    /// The first bin from this one up that has any span.
    #[inline]
    pub(super) fn next_occupied(&self, bin: usize) -> Option<usize> {
        let here = self.occupied.get(bin / 64)? >> (bin % 64);
        if here != 0 {
            return Some(bin + here.trailing_zeros() as usize);
        }
        let later = self.summary >> (bin / 64 + 1);
        let word = bin / 64 + 1 + later.trailing_zeros() as usize;
        (later != 0).then(|| word * 64 + self.occupied[word].trailing_zeros() as usize)
    }
}

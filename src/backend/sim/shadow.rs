//! The last accesses to every byte, as a map of disjoint spans.
//!
//! A span remembers its last write and the reads since. That is enough: a write is accepted only
//! if it is ordered after all of those, so whatever follows it follows them too. Accesses that the
//! host knows to be over can conflict with nothing, and a sweep forgets them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use super::clock::{Components, Stamp};
use super::streams::StreamId;
use crate::backend::Address;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Access {
    pub(super) stamp: Stamp,
    pub(super) stream: StreamId,
    /// The kind of work, with its article.
    pub(super) by: &'static str,
    pub(super) write: bool,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stamp, stream, by, write } = self;
        let verb = if *write { "write" } else { "read" };
        write!(f, "the {verb} by {by} (work #{} of the device, on {stream})", stamp.tick)
    }
}

#[derive(Clone)]
struct Span {
    end: Address,
    write: Option<Access>,
    reads: Vec<Access>,
}

impl Span {
    fn add_read(&mut self, read: Access, ordered: impl Fn(Stamp) -> bool) {
        self.reads.pop_if(|last| ordered(last.stamp));
        // Weeding only when the list is full keeps a read cheap however many streams share it.
        if self.reads.len() == self.reads.capacity() {
            self.reads.retain(|earlier| !ordered(earlier.stamp));
            self.reads.sort_by_key(|read| (read.stamp.component, Reverse(read.stamp.tick)));
            self.reads.dedup_by_key(|read| read.stamp.component);
            self.reads.reserve_exact(self.reads.len() + 1);
        }
        self.reads.push(read);
    }
}

#[derive(Default)]
pub(super) struct Shadow {
    spans: BTreeMap<Address, Span>,
    /// Spans visited since the last sweep.
    pub(super) effort: usize,
}

impl Shadow {
    /// An access that conflicts with reading or writing `range` and is not `ordered` before that,
    /// with the bytes that they share.
    pub(super) fn conflict(
        &mut self,
        range: &Range<Address>,
        write: bool,
        ordered: impl Fn(Stamp) -> bool,
    ) -> Option<(Access, Range<Address>)> {
        let below = self.spans.range(..range.end).rev();
        below.take_while(|(_, span)| span.end > range.start).find_map(|(&start, span)| {
            let reads = if write { &span.reads[..] } else { &[] };
            self.effort += 1 + reads.len();
            let other = span.write.iter().chain(reads).find(|other| !ordered(other.stamp))?;
            Some((*other, start.max(range.start)..span.end.min(range.end)))
        })
    }

    /// Remembers an access that has no conflict.
    pub(super) fn record(
        &mut self,
        range: Range<Address>,
        access: Access,
        ordered: impl Fn(Stamp) -> bool,
    ) {
        self.effort += 1;
        if let Some(span) = self.spans.get_mut(&range.start).filter(|span| span.end == range.end) {
            if access.write {
                span.write = Some(access);
                span.reads.clear();
            } else {
                span.add_read(access, ordered);
            }
        } else if access.write {
            self.forget(range.clone());
            let span = Span { end: range.end, write: Some(access), reads: Vec::new() };
            self.spans.insert(range.start, span);
        } else {
            self.cover(range.clone());
            self.spans.range_mut(range).for_each(|(_, span)| span.add_read(access, &ordered));
        }
    }

    pub(super) fn forget(&mut self, range: Range<Address>) {
        self.split(range.start);
        self.split(range.end);
        while let Some((&start, _)) = self.spans.range(range.clone()).next() {
            self.spans.remove(&start);
        }
    }

    /// Makes spans that tile `range` exactly.
    fn cover(&mut self, range: Range<Address>) {
        self.split(range.start);
        self.split(range.end);
        let (mut gaps, mut at) = (Vec::new(), range.start);
        let spans = self.spans.range(range.clone()).map(|(&start, span)| (start, span.end));
        for (start, end) in spans.chain([(range.end, range.end)]) {
            if at < start {
                gaps.push((at, Span { end: start, write: None, reads: Vec::new() }));
            }
            at = end;
        }
        self.spans.extend(gaps);
    }

    fn split(&mut self, at: Address) {
        if let Some((_, span)) = self.spans.range_mut(..at).next_back()
            && span.end > at
        {
            let upper = span.clone();
            span.end = at;
            self.spans.insert(at, upper);
        }
    }

    /// Forgets what the host knows to be over, merges equal neighbours, and frees the components
    /// that nothing refers to. Returns how many accesses are left.
    pub(super) fn sweep(&mut self, components: &mut Components) -> usize {
        let (mut needed, mut left) = (vec![false; components.count()], 0);
        let mut previous: Option<&mut Span> = None;
        for (&start, span) in &mut self.spans {
            span.write.take_if(|write| components.knows(write.stamp));
            span.reads.retain(|read| !components.knows(read.stamp));
            if let Some(lower) = &mut previous
                && (lower.end, lower.write, &lower.reads) == (start, span.write, &span.reads)
            {
                lower.end = span.end;
                span.write = None;
                span.reads.clear();
                continue;
            }
            for access in span.write.iter().chain(&span.reads) {
                needed[access.stamp.component] = true;
                left += 1;
            }
            previous = Some(span);
        }
        self.spans.retain(|_, span| span.write.is_some() || !span.reads.is_empty());
        components.recycle(&needed);
        self.effort = 0;
        left
    }

    #[cfg(test)]
    pub(super) fn size(&self) -> usize {
        self.spans.values().map(|span| 1 + span.reads.len()).sum()
    }
}

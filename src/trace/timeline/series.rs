//! Samples merged into a bounded number of equal buckets.
//!
//! A bucket's width is a power of two. When a sample falls past the last bucket allowed, the width
//! doubles and the buckets merge in pairs, which can happen 54 times in all. A bucket with no
//! sample holds the levels that the one before it ended with.

use crate::info::Stats;

const MOST_BUCKETS: u64 = 1024;

/// Bytes at one instant, or the most that each figure reached.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Levels {
    pub(crate) live: usize,
    pub(crate) nursery: usize,
    /// Kept apart because the two peak at different times, and their peaks do not add up.
    pub(crate) live_and_nursery: usize,
    pub(crate) reserved: usize,
}

impl Levels {
    pub(crate) fn of(stats: &Stats) -> Self {
        Self {
            live: stats.live_bytes,
            nursery: stats.nursery_bytes,
            live_and_nursery: stats.live_bytes.saturating_add(stats.nursery_bytes),
            reserved: stats.reserved_bytes,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Bucket {
    pub(crate) most: Levels,
    last: Levels,
    /// Young collections, full collections, bytes moved and bytes evicted.
    pub(crate) marks: [u64; 4],
    sampled: bool,
}

impl Bucket {
    pub(crate) fn sample(levels: Levels, marks: [u64; 4]) -> Self {
        Self { most: levels, last: levels, marks, sampled: true }
    }

    /// Neighbours, in order, as one.
    pub(crate) fn merged(buckets: &[Self]) -> Self {
        let mut all = Self::default();
        buckets.iter().for_each(|bucket| all.absorb(bucket));
        all
    }

    pub(crate) fn absorb(&mut self, later: &Self) {
        self.most = Levels {
            live: self.most.live.max(later.most.live),
            nursery: self.most.nursery.max(later.most.nursery),
            live_and_nursery: self.most.live_and_nursery.max(later.most.live_and_nursery),
            reserved: self.most.reserved.max(later.most.reserved),
        };
        self.last = later.last;
        self.sampled |= later.sampled;
        for (sum, more) in self.marks.iter_mut().zip(later.marks) {
            *sum = sum.saturating_add(more);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Series {
    pub(crate) buckets: Vec<Bucket>,
    /// The logarithm of a bucket's width.
    shift: u32,
}

impl Series {
    /// Positions must not fall from one call to the next.
    pub(crate) fn add(&mut self, position: u64, sample: &Bucket) {
        while position >> self.shift >= MOST_BUCKETS {
            self.buckets = self.buckets.chunks(2).map(Bucket::merged).collect();
            self.shift += 1;
        }
        let index = (position >> self.shift) as usize;
        if index >= self.buckets.len() {
            let last = self.buckets.last().map(|bucket| bucket.last).unwrap_or_default();
            self.buckets.resize(index, Bucket { most: last, last, ..Bucket::default() });
            self.buckets.push(*sample);
        } else {
            self.buckets[index].absorb(sample);
        }
    }

    pub(crate) fn bucket_width(&self) -> f64 {
        (1u64 << self.shift) as f64
    }

    /// How many buckets hold a sample.
    pub(crate) fn sampled(&self) -> usize {
        self.buckets.iter().filter(|bucket| bucket.sampled).count()
    }
}

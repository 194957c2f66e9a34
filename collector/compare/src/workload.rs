//! The workloads, written once for all collectors.

use std::cell::Cell;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub enum Workload {
    /// 40 trees of depth 16, each built, counted and dropped, beside one of depth 18.
    Trees,
    /// The same, but each handle is cloned as it is stored and as it is read, as in an interpreter.
    ClonedTrees,
    /// 2,000,000 dead cycles of two objects, beside a tree of 1,048,575.
    Cycles,
    /// One collection that must look at all of that tree.
    Full,
}

impl Workload {
    pub const ALL: [Self; 4] = [Self::Trees, Self::ClonedTrees, Self::Cycles, Self::Full];

    pub fn name(self) -> &'static str {
        match self {
            Self::Trees => "binary trees",
            Self::ClonedTrees => "trees, handles cloned",
            Self::Cycles => "cycle churn",
            Self::Full => "full collection",
        }
    }
}

pub trait Collector {
    /// Builds the tree that stays alive.
    fn keep_tree(&mut self, depth: u32);
    /// Builds a tree, counts its nodes and lets it go.
    fn count_tree<const CLONE: bool>(&mut self, depth: u32) -> usize;
    fn dead_cycles(&mut self, count: usize);
    /// Makes the kept tree a possible cycle, for collectors that would otherwise not look at it.
    fn touch_tree(&mut self);
    /// Collects everything, or with `recent_only` whatever is cheap, if there is such a call.
    fn collect(&mut self, recent_only: bool);
}

thread_local! {
    static LIVE: Cell<usize> = const { Cell::new(0) };
}

/// Every object holds one, which proves that the garbage was freed.
pub struct Token(());

impl Token {
    pub fn new() -> Self {
        LIVE.set(LIVE.get() + 1);
        Self(())
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        LIVE.set(LIVE.get() - 1);
    }
}

fn nodes(depth: u32) -> usize {
    (2 << depth) - 1
}

pub fn run(workload: Workload, mut collector: impl Collector) -> Duration {
    let mut start = Instant::now();
    let kept = match workload {
        Workload::Trees => trees::<false>(&mut collector),
        Workload::ClonedTrees => trees::<true>(&mut collector),
        Workload::Cycles | Workload::Full => {
            collector.keep_tree(19);
            collector.collect(false);
            start = Instant::now();
            if let Workload::Cycles = workload {
                (0..20_000).for_each(|_| collector.dead_cycles(100));
            } else {
                collector.touch_tree();
                collector.collect(false);
            }
            nodes(19)
        }
    };
    // Only as many collections as it takes: an incremental one may have to finish a cycle first.
    for recent_only in [true, false, false] {
        if LIVE.get() > kept {
            collector.collect(recent_only);
        }
    }
    let time = start.elapsed();
    assert_eq!(LIVE.get(), kept, "garbage was left");
    std::mem::forget(collector);
    time
}

fn trees<const CLONE: bool>(collector: &mut impl Collector) -> usize {
    collector.keep_tree(18);
    for _ in 0..40 {
        assert_eq!(collector.count_tree::<CLONE>(16), nodes(16));
    }
    nodes(18)
}

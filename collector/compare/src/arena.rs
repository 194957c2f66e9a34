//! gc-arena, which collects only between calls to `mutate`. Its handles are `Copy`, so cloning is free.

use std::hint::black_box;

use gc_arena::lock::Lock;
use gc_arena::metrics::Pacing;
use gc_arena::{Arena, Collect, Gc, Mutation, Rootable};

use crate::workload::{Collector, Token};

#[derive(Collect)]
#[collect(no_drop)]
struct Tree<'gc> {
    left: Option<Gc<'gc, Tree<'gc>>>,
    right: Option<Gc<'gc, Tree<'gc>>>,
    #[collect(require_static)]
    _token: Token,
}

#[derive(Collect)]
#[collect(no_drop)]
struct Ring<'gc> {
    next: Lock<Option<Gc<'gc, Ring<'gc>>>>,
    #[collect(require_static)]
    _token: Token,
}

type Root<'gc> = Option<Gc<'gc, Tree<'gc>>>;

struct Rooted(Arena<Rootable![Root<'_>]>);

pub fn incremental() -> impl Collector {
    paced(Pacing::DEFAULT)
}

pub fn stopping() -> impl Collector {
    paced(Pacing::STOP_THE_WORLD)
}

fn paced(pacing: Pacing) -> Rooted {
    let rooted = Rooted(Arena::new(|_| None));
    rooted.0.metrics().set_pacing(pacing);
    rooted
}

fn build<'gc>(mutation: &Mutation<'gc>, depth: u32) -> Gc<'gc, Tree<'gc>> {
    let child = || build(mutation, depth - 1);
    let tree = Tree {
        left: (depth > 0).then(child),
        right: (depth > 0).then(child),
        _token: Token::new(),
    };
    Gc::new(mutation, tree)
}

fn count(tree: Gc<'_, Tree<'_>>) -> usize {
    1 + tree.left.map_or(0, count) + tree.right.map_or(0, count)
}

impl Collector for Rooted {
    fn keep_tree(&mut self, depth: u32) {
        self.0.mutate_root(|m, root| *root = Some(build(m, depth)));
    }

    fn count_tree<const CLONE: bool>(&mut self, depth: u32) -> usize {
        let nodes = self.0.mutate(|m, _| count(black_box(build(m, depth))));
        self.0.collect_debt();
        nodes
    }

    fn dead_cycles(&mut self, count: usize) {
        self.0.mutate(|mutation, _| {
            let ring = |next| {
                let (next, _token) = (Lock::new(next), Token::new());
                Gc::new(mutation, Ring { next, _token })
            };
            for _ in 0..count {
                let first = ring(None);
                let second = ring(Some(first));
                gc_arena::barrier::unlock!(Gc::write(mutation, first), Ring, next)
                    .set(Some(second));
            }
        });
        self.0.collect_debt();
    }

    fn touch_tree(&mut self) {}

    fn collect(&mut self, _: bool) {
        self.0.finish_cycle();
    }
}

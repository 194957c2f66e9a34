//! Where other threads leave their blocks.
//!
//! A thread that drops what another allocates would pull the nursery's cache lines to and fro. So
//! it leaves its blocks in the nursery's *porch*, from which they are taken in all at once when the
//! nursery misses or is looked at. A porch is open only while its nursery would keep any block.

use std::mem;

use super::{Home, MOST_BLOCKS, Nurseries, Nursery};
use crate::order::Stamp;
use crate::sync::{MutexGuard, SilentGuard};

const MOST_IN_A_PORCH: usize = 1024;

pub(super) struct Porch<D> {
    pub(super) blocks: Vec<(usize, Stamp, D)>,
    open: bool,
}

impl<D> Porch<D> {
    pub(super) fn shut() -> Self {
        Self { blocks: Vec::new(), open: false }
    }
}

impl<D, S> Nurseries<D, S> {
    #[cold]
    pub(super) fn open_porch(home: &Home<D, S>) -> Option<SilentGuard<'_, Porch<D>>> {
        Some(home.porch.0.lock_silently())
            .filter(|porch| porch.open && porch.blocks.len() < MOST_IN_A_PORCH)
    }

    /// A nursery with all its blocks inside, and its porch shut.
    #[inline]
    pub(super) fn whole<'a>(&self, home: &'a Home<D, S>) -> MutexGuard<'a, Nursery<D, S>> {
        let mut nursery = home.nursery.0.lock();
        if nursery.porch_is_open {
            self.take_in(home, &mut nursery, false);
        }
        nursery
    }

    /// Empties the porch into the nursery.
    #[cold]
    pub(super) fn take_in(&self, home: &Home<D, S>, nursery: &mut Nursery<D, S>, leave_open: bool) {
        let mut porch = home.porch.0.lock();
        mem::swap(&mut porch.blocks, &mut nursery.taken_in);
        (porch.open, nursery.porch_is_open) = (leave_open, leave_open);
        drop(porch);
        for (len, last_work, dead) in nursery.taken_in.drain(..) {
            nursery.blocks.push(len, last_work, dead);
        }
        // Whoever shuts the porch is looking for blocks, and may have read the inbox already.
        if leave_open {
            self.shed(&mut nursery.blocks, usize::MAX, MOST_BLOCKS);
        }
    }
}

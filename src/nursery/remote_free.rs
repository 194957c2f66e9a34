//! Where other threads leave their blocks.
//!
//! A thread that drops what another allocates would pull the nursery's cache lines to and fro. So
//! it leaves its blocks in the nursery's *porch*, from which they are taken in all at once when the
//! nursery misses or is looked at. A porch is open only while its nursery would keep any block.

use std::mem;

use super::{Nurseries, Nursery, Slot};
use crate::order::Stamp;
use crate::sync::{MutexGuard, SilentGuard};
use crate::tuning::{MOST_NURSERY_BLOCKS, MOST_REMOTE_FREES};

pub(super) struct RemoteFrees<D> {
    pub(super) blocks: Vec<(usize, Stamp, D)>,
    open: bool,
}

impl<D> RemoteFrees<D> {
    pub(super) fn closed() -> Self {
        Self { blocks: Vec::new(), open: false }
    }
}

impl<D, S> Nurseries<D, S> {
    #[cold]
    pub(super) fn open_remote_frees(slot: &Slot<D, S>) -> Option<SilentGuard<'_, RemoteFrees<D>>> {
        Some(slot.remote_frees.0.lock_silently()).filter(|remote_frees| {
            remote_frees.open && remote_frees.blocks.len() < MOST_REMOTE_FREES
        })
    }

    /// A nursery with all its blocks inside, and its porch shut.
    #[inline]
    pub(super) fn lock_with_remote_frees<'a>(
        &self,
        slot: &'a Slot<D, S>,
    ) -> MutexGuard<'a, Nursery<D, S>> {
        let mut nursery = slot.nursery.0.lock();
        if nursery.takes_remote_frees {
            self.take_remote_frees(slot, &mut nursery, false);
        }
        nursery
    }

    /// Empties the porch into the nursery.
    #[cold]
    pub(super) fn take_remote_frees(
        &self,
        slot: &Slot<D, S>,
        nursery: &mut Nursery<D, S>,
        leave_open: bool,
    ) {
        let mut remote_frees = slot.remote_frees.0.lock();
        mem::swap(&mut remote_frees.blocks, &mut nursery.remote_batch);
        (remote_frees.open, nursery.takes_remote_frees) = (leave_open, leave_open);
        drop(remote_frees);
        for (len, last_work, dead) in nursery.remote_batch.drain(..) {
            nursery.blocks.push(len, last_work, dead);
        }
        // Whoever shuts the porch is looking for blocks, and may have read the inbox already.
        if leave_open {
            self.shed(&mut nursery.blocks, usize::MAX, MOST_NURSERY_BLOCKS);
        }
    }
}

//! The remote-free list, where other threads leave a nursery's blocks.
//!
//! A thread that drops what another allocates would pull the nursery's cache lines back and forth.
//! So it appends its blocks to a list with a cache line of its own, which is emptied into the
//! nursery when that misses or is examined. The list is open only while the nursery would keep any
//! block.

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

    /// Locks a nursery, after taking in its remote frees and closing their list.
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

    /// Empties the remote-free list into the nursery.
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
        // A caller that closes the list is looking for blocks. It may have read the deferred frees
        // already, so it would miss any that were shed now.
        if leave_open {
            self.shed(&mut nursery.blocks, usize::MAX, MOST_NURSERY_BLOCKS);
        }
    }
}

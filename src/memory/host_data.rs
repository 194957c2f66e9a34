//! The host memory that arrays hold: counting it, and giving it back.

use std::sync::atomic::Ordering::Relaxed;

use super::residency::{Backing, Residency};
use super::{ArrayHeader, DeviceState, Pool};
use crate::error::{Error, Result};
use crate::space::HostUsage;

/// Counts the data that a runtime's arrays hold.
#[derive(Default)]
pub(crate) struct HostDataBytes {
    pub(crate) now: std::sync::atomic::AtomicUsize,
    /// A running total, which includes staging buffers, for pacing collections.
    pub(crate) ever: std::sync::atomic::AtomicU64,
}

impl DeviceState {
    /// Counts data until [`Backing::release`].
    pub(crate) fn adopt_host_data(&self, data: Box<dyn AsRef<[u8]> + Send>) -> Backing {
        let len = (*data).as_ref().len();
        self.traffic.host_data.now.fetch_add(len, Relaxed);
        self.traffic.host_data.ever.fetch_add(len as u64, Relaxed);
        Backing::Original(data)
    }

    /// What the host's pools hold, for spills and transfers together.
    pub(crate) fn host_usage(&self) -> HostUsage {
        self.spills.host_usage() + self.staging.usage()
    }

    /// Releases the spills of resident arrays, which makes room for other spills.
    pub(crate) fn drop_clean_spills(&self, pool: &Pool) {
        for occupant in pool.pages.space.occupants() {
            self.with_header(&occupant, |_, state| state.residency.drop_clean_spill(self));
        }
    }

    /// Evicts one array unless it is borrowed, and returns whether it is off the device. Spills that
    /// only save a later copy make way for it.
    pub(crate) fn evict(&self, header: &ArrayHeader) -> Result<bool> {
        let evict = || {
            let mut state = header.lock_settled();
            state.evict(0, self)?.into_iter().for_each(|block| self.give_up(block, None));
            Ok(state.block().is_none())
        };
        match evict() {
            Err(error @ Error::OutOfHostMemory { .. }) => {
                // A program that keeps asking at the limit must not visit every array each time.
                let copied =
                    self.traffic.loaded.load(Relaxed) + self.traffic.written_back.load(Relaxed);
                if self.traffic.copied_at_last_drop.swap(copied, Relaxed) == copied {
                    return Err(error);
                }
                self.drop_clean_spills(&self.pool());
                evict()
            }
            evicted => evicted,
        }
    }

    /// Gives back the host memory that holds nothing.
    pub(crate) fn trim_host(&self) -> Result<()> {
        self.staging.trim(&self.order)?;
        self.spills.tiers().try_for_each(|tier| tier.trim(&self.order))
    }

    /// Gives back all the host memory that can be: it releases the spills of resident arrays, and
    /// moves the other spills together.
    pub(crate) fn reclaim_host(&self) -> Result<()> {
        if self.spills.host_usage().used > 0 {
            // Packing holds each array's lock, so it passes over what is still being copied.
            for stream in [self.own_streams.up, self.own_streams.down] {
                self.order.finish(self.order.stamp(stream))?;
            }
            self.table.iter().for_each(|header| header.lock().residency.drop_clean_spill(self));
            self.spills.pack(&self.order, |visit| {
                self.table.iter().try_for_each(|header| match &mut header.lock().residency {
                    Residency::Elsewhere(Backing::Spill(spill)) => visit(spill),
                    _ => Ok(()),
                })
            })?;
        }
        self.trim_host()
    }
}

impl Backing {
    pub(super) fn release(self, memory: &DeviceState) {
        match self {
            Self::Original(data) => {
                memory.traffic.host_data.now.fetch_sub((*data).as_ref().len(), Relaxed);
            }
            Self::Spill(spill) => memory.spills.release(*spill),
            Self::Recipe => {}
        }
    }
}

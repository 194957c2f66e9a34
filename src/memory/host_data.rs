//! The host memory that arrays hold: counting it, and giving it back.

use std::sync::atomic::Ordering::Relaxed;

use super::residency::Backing;
use super::{ArrayHeader, DeviceState, Pool};
use crate::error::{Error, Result};
use crate::space::HostUsage;
use crate::spill::Stored;

/// Counts the data that a runtime's arrays hold.
#[derive(Default)]
pub(crate) struct HostDataBytes {
    pub(crate) now: std::sync::atomic::AtomicUsize,
    /// A running total, which includes staging buffers, for pacing collections.
    pub(crate) ever: std::sync::atomic::AtomicU64,
}

impl DeviceState {
    /// Counts data until [`Backing::release`].
    pub(crate) fn adopt_host_data(&self, data: Stored) -> Backing {
        let len = data.host_bytes();
        self.traffic.host_data.now.fetch_add(len, Relaxed);
        self.traffic.host_data.ever.fetch_add(len as u64, Relaxed);
        Backing::Original(Box::new(data))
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

    /// Evicts one array or its windows, unless they are borrowed, and returns whether it is all off
    /// the device. The caller holds no lock.
    pub(crate) fn evict(&self, header: &ArrayHeader) -> Result<bool> {
        let windows = header.lock_settled().windows();
        let mut all = windows.iter().map(|window| &*window.header).chain([header]);
        all.try_fold(true, |are_gone, header| Ok(self.evict_block(header)? && are_gone))
    }

    /// Spills that only save a later copy make way for it.
    fn evict_block(&self, header: &ArrayHeader) -> Result<bool> {
        let evict_once = || {
            let mut state = header.lock_settled();
            state.evict(0, self)?.into_iter().for_each(|block| self.give_up(block, None));
            Ok(state.block().is_none())
        };
        let evict = || {
            if header.lock().is_dirty() {
                self.demote_spills()?;
            }
            loop {
                let put_off = crate::thread::spills_put_off();
                match evict_once() {
                    Err(Error::OutOfHostMemory { .. }) if self.demote_for_retry(put_off)? => {}
                    evicted => return evicted,
                }
            }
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
        self.spills.trim(&self.order)
    }

    /// Gives back all the host memory that can be: it releases the spills of resident arrays, and
    /// moves the other spills together.
    pub(crate) fn reclaim_host(&self) -> Result<()> {
        if self.spills.host_usage().used + self.spills.disk_bytes() > 0 {
            // Packing holds each array's lock, so it passes over what is still being copied.
            for stream in [self.own_streams.up, self.own_streams.down] {
                self.order.finish(self.order.stamp(stream))?;
            }
            self.table.iter().for_each(|header| header.lock().residency.drop_clean_spill(self));
            self.spills.pack(&self.order, |visit| {
                let mut headers = self.table.iter();
                headers
                    .try_for_each(|it| it.lock().residency.spill_mut().map_or(Ok(()), &mut *visit))
            })?;
        }
        self.trim_host()
    }
}

impl Backing {
    pub(super) fn has_host_data(&self) -> bool {
        match self {
            Self::Original(data) => data.host_bytes() > 0,
            Self::Windows(windows) => windows.base.as_ref().is_some_and(Self::has_host_data),
            _ => false,
        }
    }

    pub(super) fn release(self, memory: &DeviceState) {
        match self {
            Self::Original(data) => {
                memory.traffic.host_data.now.fetch_sub(data.host_bytes(), Relaxed);
                data.release();
            }
            Self::Spill(spill) => memory.spills.release(*spill),
            Self::Windows(windows) => windows.base.into_iter().for_each(|it| it.release(memory)),
            Self::Array(_) | Self::Recipe => {}
        }
    }
}

//! The process's other runtimes on the same device.
//!
//! Two libraries in one program may each open a runtime. When the device, rather than the budget,
//! is what runs out, one has the others give memory back. It holds no lock of its own meanwhile. It
//! does keep them alive, so if one's last handle drops just then, that runtime ends on this thread.

use std::ptr;
use std::sync::{Arc, Weak};

use super::Ladder;
use crate::error::Result;
use crate::tuning::{FIRST_LIBRARY_EVICTION, OTHER_RUNTIME_ROUNDS};

/// Every runtime that may share its device, with the device's identity. Nothing else is locked or
/// dropped under this lock.
static RUNTIMES: parking_lot::Mutex<Vec<(usize, Weak<Ladder>)>> =
    parking_lot::Mutex::new(Vec::new());

impl Ladder {
    pub(crate) fn register(self: &Arc<Self>) {
        if let Some(identity) = self.memory.driver().info().identity {
            let mut runtimes = RUNTIMES.lock();
            runtimes.retain(|(_, runtime)| runtime.strong_count() > 0);
            runtimes.push((identity, Arc::downgrade(self)));
        }
    }

    /// The other runtimes on the device, if it is their memory that stands in the way of a request.
    /// A library's request is for `usize::MAX`.
    fn others_in_the_way(&self, requested: usize) -> Result<Vec<Arc<Self>>> {
        let Some(identity) = self.memory.driver().info().identity else { return Ok(Vec::new()) };
        let is_other = |(device, runtime): &&(usize, Weak<Self>)| {
            *device == identity && !ptr::eq(runtime.as_ptr(), self)
        };
        let mut others: Vec<_> =
            RUNTIMES.lock().iter().filter(is_other).filter_map(|(_, it)| it.upgrade()).collect();
        others.retain(|other| other.memory.driver().is_usable());
        if !others.is_empty()
            && requested != usize::MAX
            && !self.memory.pool().pages.is_limited_by_device(requested, &self.memory.order)?
        {
            others.clear();
        }
        Ok(others)
    }

    /// Returns whether any memory went back to the driver.
    pub(super) fn purge_others(&self, requested: usize) -> Result<bool> {
        let purge =
            |other: &Arc<Self>| other.memory.driver().in_cleanup(other.purge()).unwrap_or(0);
        Ok(self.others_in_the_way(requested)?.iter().map(purge).sum::<usize>() > 0)
    }

    /// Each round asks for twice as much. Returns whether any memory went back to the driver.
    pub(super) fn reclaim_from_others(&self, requested: usize, round: u32) -> Result<bool> {
        if round >= OTHER_RUNTIME_ROUNDS {
            return Ok(false);
        }
        let first = if requested == usize::MAX { FIRST_LIBRARY_EVICTION } else { requested };
        let (wanted, mut returned) = (first.saturating_mul(1 << round), 0);
        for other in self.others_in_the_way(requested)? {
            let reserved = || other.memory.pool().pages.reserved();
            let before = reserved();
            if returned < wanted {
                other.give_back_until(
                    &mut || returned + before.saturating_sub(reserved()) >= wanted,
                    false,
                );
                returned += before.saturating_sub(reserved());
            }
        }
        Ok(returned > 0)
    }
}

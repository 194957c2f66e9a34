//! Short paths for the usual guard, death and nursery miss: one stream, and nothing else going on.
//!
//! Each does what the general path would, or else changes nothing that matters and says so. Their
//! time is that of their instructions, so what they have checked of an array is remembered, as
//! [`Plain`], until any other code takes its lock.

use std::num::NonZeroUsize;
use std::ops::Range;

use super::state::OpenLane;
use crate::memory::{Claim, Holder, Plain, Storage, is_idle_and_plain};
use crate::thread;

/// Makes a guard's claim in the first place, and returns the range's address.
#[inline]
pub(crate) fn claim(
    storage: &Storage,
    range: Range<usize>,
    writes: bool,
    lane: &OpenLane,
) -> Option<NonZeroUsize> {
    let (memory, thread) = (&storage.memory, thread::known_id());
    if thread == 0 || !lane.serves(memory) || lane.is_adopted() || memory.turnstile.is_contended() {
        return None;
    }
    let mut state = storage.lock_at_once()?;
    if range.is_empty() || !lane.is_free_of_captures() || writes && state.host.is_some() {
        return None;
    }
    if !is_idle_and_plain(&mut state, lane.id()) {
        return None;
    }
    let address = NonZeroUsize::new(state.block.as_ref()?.address + range.start)?;
    let (holder, ordered_at) = (Holder::Guard(thread), Some(state.usage.stamps));
    state.add_claim(Claim { range, writes, holder, lane: lane.name, ordered_at });
    Some(address)
}

/// Ends the caller's claim, and returns whether it did.
#[inline]
pub(crate) fn end_claim(storage: &Storage) -> bool {
    let memory = &*storage.memory;
    if memory.driver().forked() {
        return false;
    }
    // An array that is still plain has a handle: its last would have taken the lock.
    let Some(mut state) = storage.lock_at_once() else { return false };
    if state.plain_for == Plain::NOT {
        return false;
    }
    let Some(stamp) = memory.order.stamp_at_once(state.plain_for.0) else { return false };
    let writes = state.claims.remove_sole();
    state.usage.follow_plainly(stamp, writes);
    storage.touch();
    true
}

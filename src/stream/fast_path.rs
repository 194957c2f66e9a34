//! The fast path for a guard: a resident array with no other borrow, on the stream that used it
//! last.
//!
//! Each function does what the general path in `borrow` would, or else reports that it could not
//! and leaves the work to that path. [`FastPathState`](crate::memory::FastPathState) caches the
//! checks.

use std::num::NonZeroUsize;
use std::ops::Range;

use super::state::StreamState;
use crate::memory::{
    ArrayHeader, ArrayState, BorrowRecord, Contents, FastPathState, Holder, Residency,
};
use crate::thread;

/// Records a guard's borrow at `RecordIndex::FIRST`, and returns the range's address.
#[inline]
pub(super) fn begin_borrow(
    header: &ArrayHeader,
    range: Range<usize>,
    writes: bool,
    stream: &StreamState,
) -> Option<NonZeroUsize> {
    let (memory, thread) = (&header.memory, thread::known_id());
    if thread == 0 || !stream.serves(memory) || stream.is_adopted() || memory.detours().any() {
        return None;
    }
    let mut state = header.try_lock_fast()?;
    if range.is_empty() || !stream.is_free_of_captures() {
        return None;
    }
    if !state.is_idle_and_ready(stream.id(), true) {
        return None;
    }
    // Writing an array that a recipe made or read has to tell the lineage.
    if writes && state.value.is_some() {
        return None;
    }
    let ArrayState { residency, listed_as_guarded, .. } = &mut *state;
    let Residency::Device(block, contents) = residency else { return None };
    let address = NonZeroUsize::new(block.address + range.start)?;
    match contents {
        Contents::Dirty => {}
        // `array::fast_path::die` makes a header ready without checking that it is listed.
        Contents::Blank if !*listed_as_guarded => return None,
        Contents::Blank => *contents = Contents::Dirty,
        // Writing a clean array has to release its backing.
        _ if writes => return None,
        _ => {}
    }
    let (holder, ordered_at) = (Holder::Guard(thread), Some(state.usage.stamps));
    state.borrows.add(BorrowRecord { range, writes, holder, stream: stream.reference, ordered_at });
    Some(address)
}

/// Ends the caller's borrow, and returns whether it did.
#[inline]
pub(super) fn end_borrow(header: &ArrayHeader) -> bool {
    let memory = &*header.memory;
    if memory.driver().forked() {
        return false;
    }
    // The array cannot die here. Dropping its last handle would have reset the fast-path state.
    let Some(mut state) = header.try_lock_fast() else { return false };
    if state.fast_path == FastPathState::UNCHECKED {
        return false;
    }
    let Some(stamp) = memory.order.stamp_fast(state.fast_path.0) else { return false };
    let writes = state.borrows.remove_sole();
    state.usage.add_in_order(stamp, writes);
    header.touch();
    true
}

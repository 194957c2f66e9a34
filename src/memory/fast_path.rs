//! What the fast path remembers of an array.

use super::state::{ArrayState, Contents};
use crate::order::StreamId;

/// The lane, if any, for which an array is *plain*: it has a block with contents to keep, that lane
/// is its home and follows all its work, and its only claim, if it has one, was made here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FastPathState(pub(crate) StreamId);

impl FastPathState {
    /// The runtime's first lane is its own, and takes no guards.
    pub(crate) const UNCHECKED: Self = Self(StreamId(0));
}

/// Whether the array is plain for the lane, and has no claim.
#[inline(always)]
pub(crate) fn is_idle_and_ready(state: &mut ArrayState, stream: StreamId) -> bool {
    if !state.borrows.is_empty() || FastPathState(stream) == FastPathState::UNCHECKED {
        return false;
    }
    if state.fast_path != FastPathState(stream) {
        let kept = state.contents != Contents::Freed && !(state.unwanted || state.unloaded);
        if !(kept && state.block.is_some() && state.usage.is_ordered_for(stream)) {
            return false;
        }
        (state.fast_path, state.home) = (FastPathState(stream), stream);
    }
    true
}

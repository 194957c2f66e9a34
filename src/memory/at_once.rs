//! What the fast path remembers of an array.

use super::state::{Contents, State};
use crate::order::Lane;

/// The lane, if any, for which an array is *plain*: it has a block with contents to keep, that lane
/// is its home and follows all its work, and its only claim, if it has one, was made here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Plain(pub(crate) Lane);

impl Plain {
    /// The runtime's first lane is its own, and takes no guards.
    pub(crate) const NOT: Self = Self(Lane(0));
}

/// Whether the array is plain for the lane, and has no claim.
#[inline(always)]
pub(crate) fn is_idle_and_plain(state: &mut State, lane: Lane) -> bool {
    if !state.claims.is_empty() || Plain(lane) == Plain::NOT {
        return false;
    }
    if state.plain_for != Plain(lane) {
        let kept = state.contents != Contents::Freed && !(state.unwanted || state.unloaded);
        if !(kept && state.block.is_some() && state.usage.is_plain_for(lane)) {
            return false;
        }
        (state.plain_for, state.home) = (Plain(lane), lane);
    }
    true
}

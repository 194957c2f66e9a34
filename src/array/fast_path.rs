//! The fast path for dropping an array, and for allocating one after a miss in the nursery.
//!
//! Each function does what the general path in `handle` would, or else reports that it could not.

use crate::log::event;
use crate::memory::{ArrayHeader, Contents, Residency};
use crate::order::Stamp;
use crate::space::Block;
use crate::stream::StreamState;

/// Gives up an array's only handle, and returns its block's last work and length for the nursery.
#[inline(always)]
pub(crate) fn die(header: &ArrayHeader) -> Option<(Stamp, usize)> {
    let memory = &*header.memory;
    if header.handles() != 1 || memory.driver().forked() || memory.is_recording() {
        return None;
    }
    let mut state = header.try_lock_fast()?;
    let home = state.home;
    // A weak handle may have been upgraded before the lock was ours.
    let is_plain = state.extras.is_none() && state.value.is_none();
    if header.handles() != 1 || !is_plain || !state.is_idle_and_ready(home, false) {
        return None;
    }
    let Residency::Device(Block { span, len, .. }, ref mut contents) = state.residency else {
        return None;
    };
    match contents {
        Contents::Blank => {}
        Contents::Dirty => *contents = Contents::Blank,
        _ => return None,
    }
    state.generation += 1;
    header.note_death(span);
    Some((state.usage.collapse_in_order(home), len))
}

/// Gives a spare header a block from the free space, if the first span that fits needs no wait.
/// Returns whether it did.
#[inline(never)]
pub(crate) fn fill(spare: &ArrayHeader, len: usize, stream: &StreamState) -> bool {
    let (memory, stream) = (&*stream.memory, stream.id());
    let Some(mut pool) = memory.try_pool() else { return false };
    pool.free_deferred(memory, Some(stream));
    let space = &pool.pages.space;
    let clear = |&span: &_| memory.order.is_clear(space.fences(span), stream);
    let Some(span) = space.likeliest_fit(len).filter(clear) else { return false };
    let fenced = pool.take(span, len, spare.index);
    drop(pool);
    let mut state = spare.lock_silently();
    state.set_block(fenced);
    state.home = stream;
    drop(state);
    memory.advance_recency();
    event!(TRACE, "malloc/free", bytes = len);
    true
}

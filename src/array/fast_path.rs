//! The fast path for dropping an array, and for allocating one after a miss in the nursery.
//!
//! Each function does what the general path in `handle` would, or else reports that it could not.

use std::sync::Arc;

use crate::log::event;
use crate::memory::{ArrayHeader, Contents, DeadBlock, Pool, Residency};
use crate::order::Stamp;
use crate::space::Block;
use crate::stream::StreamState;
use crate::sync::SilentGuard;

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

/// A spare header with a block from the free space, if the first span that fits needs no wait. The
/// header is `spare`, or else one of the pool's. The stream's `shed` blocks are freed first.
#[inline(always)]
pub(crate) fn fill(
    mut pool: SilentGuard<Pool>,
    spare: &mut Option<Arc<ArrayHeader>>,
    shed: (Option<DeadBlock>, Option<DeadBlock>),
    len: usize,
    stream: &StreamState,
) -> Option<Arc<ArrayHeader>> {
    let (memory, stream) = (&*stream.memory, stream.id());
    pool.free(memory, shed.0);
    pool.free(memory, shed.1);
    pool.free_deferred(memory, Some(stream));
    let space = &pool.pages.space;
    let clear = |&span: &_| memory.order.is_clear(space.fences(span), stream);
    let span = space.likeliest_fit(len).filter(clear)?;
    let header = spare.take().or_else(|| pool.spare())?;
    let fenced = pool.take(span, len, header.index);
    drop(pool);
    let mut state = header.lock_silently();
    state.set_block(fenced);
    state.home = stream;
    drop(state);
    memory.advance_recency();
    event!(TRACE, "malloc/free", bytes = len);
    Some(header)
}

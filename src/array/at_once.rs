//! The fast path for an array's death and for a nursery miss.

use crate::log::event;
use crate::memory::{Storage, is_idle_and_plain};
use crate::order::Stamp;
use crate::stream::OpenLane;

/// Gives up an array's only handle, and returns its block's last work and length for the nursery.
#[inline(always)]
pub(crate) fn die(storage: &Storage) -> Option<(Stamp, usize)> {
    let memory = &*storage.memory;
    if storage.handles() != 1 || memory.driver().forked() || memory.is_recording() {
        return None;
    }
    let mut state = storage.lock_at_once()?;
    let home = state.home;
    // A weak handle may have been upgraded before the lock was ours.
    if storage.handles() != 1 || state.has_belongings() || !is_idle_and_plain(&mut state, home) {
        return None;
    }
    let (span, len) = state.block.as_ref().map(|block| (block.span, block.len))?;
    state.renew();
    storage.note_death(span);
    Some((state.usage.collapse_plainly(home), len))
}

/// Gives a spare header a block from the free space, if the likeliest span will do. Returns whether
/// it did.
#[inline(never)]
pub(crate) fn fill(spare: &Storage, len: usize, lane: &OpenLane) -> bool {
    let (memory, lane) = (&*lane.memory, lane.id());
    let Some(mut pool) = memory.pool_at_once() else { return false };
    pool.collect_mail(memory, Some(lane));
    let space = &pool.pages.space;
    let clear = |&span: &_| memory.order.is_clear(space.fences(span), lane);
    let Some(span) = space.likeliest_fit(len).filter(clear) else { return false };
    let fenced = pool.take(span, len, spare.index);
    drop(pool);
    let mut state = spare.lock_silently();
    state.set_block(fenced);
    state.home = lane;
    drop(state);
    memory.advance_recency();
    event!(TRACE, "malloc/free", bytes = len);
    true
}

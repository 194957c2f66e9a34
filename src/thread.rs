//! What each thread keeps for itself, so that the fast path writes nothing shared. None of it has a
//! destructor, so it can be used while the thread exits.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::shim::thread_local;
use crate::tuning::DEEPEST_NESTED_RECOMPUTATION;

/// Never zero, and never given to a second thread.
pub(crate) type ThreadId = u64;

struct Local {
    id: Cell<ThreadId>,
    holds_begun: Cell<u64>,
    holds_ended: Cell<u64>,
    recency: Cell<u64>,
    allocated: Cell<usize>,
    recomputations: Cell<usize>,
    spills_put_off: Cell<u64>,
}

thread_local! {
    static LOCAL: Local = const {
        Local {
            id: Cell::new(0),
            holds_begun: Cell::new(0),
            holds_ended: Cell::new(0),
            recency: Cell::new(0),
            allocated: Cell::new(0),
            recomputations: Cell::new(0),
            spills_put_off: Cell::new(0),
        }
    };
}

#[inline(always)]
pub(crate) fn id() -> ThreadId {
    match known_id() {
        0 => first_id(),
        id => id,
    }
}

/// As [`id`], but zero if that was never called on this thread.
#[inline(always)]
pub(crate) fn known_id() -> ThreadId {
    LOCAL.with(|local| local.id.get())
}

#[cold]
fn first_id() -> ThreadId {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let id = NEXT.fetch_add(1, Relaxed);
    LOCAL.with(|local| local.id.set(id));
    id
}

/// A number above `floor` and above every earlier one of this thread.
#[inline]
pub(crate) fn next_recency(floor: u64) -> u64 {
    LOCAL.with(|local| {
        local.recency.set(local.recency.get().max(floor) + 1);
        local.recency.get()
    })
}

/// Counts `bytes`, and says whether this thread has now counted `enough` since it last said so.
#[inline]
pub(crate) fn has_allocated(bytes: usize, enough: usize) -> bool {
    LOCAL.with(|local| {
        let total = local.allocated.get().saturating_add(bytes);
        local.allocated.set(if total < enough { total } else { 0 });
        total >= enough
    })
}

/// Counts a guard or a turn that this thread holds, since others may be waiting for it to end.
pub(crate) struct ThreadHold(PhantomData<*const ()>);

impl ThreadHold {
    #[inline]
    pub(crate) fn new() -> Self {
        LOCAL.with(|local| local.holds_begun.set(local.holds_begun.get() + 1));
        Self(PhantomData)
    }

    #[inline]
    pub(crate) fn any() -> bool {
        LOCAL.with(|local| local.holds_begun.get() != local.holds_ended.get())
    }
}

impl Drop for ThreadHold {
    #[inline]
    fn drop(&mut self) {
        LOCAL.with(|local| local.holds_ended.set(local.holds_ended.get() + 1));
    }
}

/// A number that changes whenever this thread uses an array.
#[inline]
pub(crate) fn uses() -> u64 {
    LOCAL.with(|local| local.holds_begun.get())
}

/// Counts a use of an array that takes no guard.
pub(crate) fn note_use() {
    drop(ThreadHold::new());
}

/// How many of this thread's spills have been refused only because others had yet to be demoted.
pub(crate) fn spills_put_off() -> u64 {
    LOCAL.with(|local| local.spills_put_off.get())
}

pub(crate) fn note_spill_put_off() {
    LOCAL.with(|local| local.spills_put_off.set(local.spills_put_off.get() + 1));
}

/// Marks this thread as making a dropped array again.
pub(crate) struct Recomputing(PhantomData<*const ()>);

impl Recomputing {
    /// `None` if so many are nested that the stack could overflow.
    pub(crate) fn begin() -> Option<Self> {
        let depth =
            LOCAL.with(|local| local.recomputations.replace(local.recomputations.get() + 1));
        Some(Self(PhantomData)).filter(|_| depth < DEEPEST_NESTED_RECOMPUTATION)
    }
}

impl Drop for Recomputing {
    fn drop(&mut self) {
        LOCAL.with(|local| local.recomputations.set(local.recomputations.get() - 1));
    }
}

pub(crate) fn is_recomputing() -> bool {
    LOCAL.with(|local| local.recomputations.get() > 0)
}

//! Which objects are young, and which of those a young collection starts from.
//!
//! An object records the epoch of its birth, and each collection starts a new epoch, so objects age
//! without being touched. Should the epoch wrap, an old object passes for young, which is harmless.

use std::cell::Cell;

use crate::Depth;
use crate::list::{self, List};
use crate::object::{Header, OLD_SUSPECT, Object, SUSPECT};

/// An interpreter's current frames are alive at every collection and dead soon after, so surviving
/// once or twice means little.
const SURVIVALS_TO_PROMOTE: u32 = 4;
/// Pacing keeps an epoch well below this, but a scope without collections may not.
const LARGE_EPOCH_OBJECTS: u64 = 32 << 10;

#[derive(Clone, Copy, Default)]
pub(crate) struct Epoch(u32);

impl Epoch {
    #[inline]
    pub(crate) fn sees_young(self, object: Object) -> bool {
        self.0.wrapping_sub(object.birth.get().0) < SURVIVALS_TO_PROMOTE
    }
}

#[derive(Default)]
pub(crate) struct Generations {
    epoch: Cell<Epoch>,
    allocated_before_epoch: Cell<u64>,
    suspects: List<Header>,
    /// Whether any object, young or old, has lost a handle since the last full collection.
    disturbed: Cell<bool>,
}

impl Generations {
    #[inline]
    pub(crate) fn epoch(&self) -> Epoch {
        self.epoch.get()
    }

    /// False if a full collection is sure to find nothing.
    pub(crate) fn may_hold_garbage(&self) -> bool {
        self.disturbed.get()
    }

    /// `allocated` is the number of objects that the heap has ever made.
    pub(crate) fn start_epoch(&self, after: Depth, allocated: u64) {
        if after == Depth::Full {
            self.disturbed.set(false);
        }
        let born = allocated - self.allocated_before_epoch.replace(allocated);
        // A large batch is promoted at once, or it would lengthen the next few pauses too.
        let large = born > LARGE_EPOCH_OBJECTS;
        let step = if large { SURVIVALS_TO_PROMOTE } else { 1 };
        self.epoch.set(Epoch(self.epoch().0.wrapping_add(step)));
    }

    /// Every suspect is young, since each collection empties the list before the epoch ends.
    #[inline]
    pub(crate) fn first_suspect(&self) -> Option<Object> {
        // SAFETY: a header in a list is allocated.
        (self.suspects.first()).map(|header| unsafe { Object::new(header) })
    }
}

/// Notes that a live object, not yet a suspect, has lost a handle but not its last.
#[inline(never)]
pub(crate) fn suspect(object: Object) {
    let generations = &object.heap().generations;
    generations.disturbed.set(true);
    if generations.epoch().sees_young(object) {
        object.set(SUSPECT);
        // SAFETY: its links are unused, it is cleared when it dies, and its page keeps the list.
        unsafe { generations.suspects.push_back(object.header()) };
    } else {
        object.set(OLD_SUSPECT);
    }
}

/// Takes `object` off the list of suspects if it is there, which frees its links for other uses.
#[inline]
pub(crate) fn clear_suspect(object: Object) {
    if object.is(SUSPECT) {
        object.clear(SUSPECT);
        // SAFETY: the flag says that it is in the list.
        unsafe { list::unlink(object.header()) };
    }
}

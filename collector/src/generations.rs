//! The young and the old objects of a heap.
//!
//! The young list is in order of allocation, so those due for promotion are always at its front.

use std::iter;

use crate::list::List;
use crate::object::{Header, OLD, Object};

/// An interpreter's current frames are alive at every collection and dead soon after, so surviving
/// once or twice means little.
const SURVIVALS_TO_PROMOTE: u16 = 4;
/// Pacing stays below this. It bounds the next pause after a scope without collections.
const MAX_YOUNG_SURVIVORS: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct Generations {
    young: List<Header>,
    old: List<Header>,
}

impl Generations {
    /// # Safety
    ///
    /// `object` is of this heap and has just come alive.
    #[inline]
    pub(crate) unsafe fn add(&self, object: Object) {
        // SAFETY: it is in no list yet, is unlinked when it dies, and its page keeps the list.
        unsafe { self.young.push_back(object.header()) };
    }

    /// # Safety
    ///
    /// No object is added or killed while the iterator is in use.
    pub(crate) unsafe fn young(&self) -> impl Iterator<Item = Object> {
        // SAFETY: the caller's promise.
        unsafe { walk(&self.young) }
    }

    /// # Safety
    ///
    /// As for `young`.
    pub(crate) unsafe fn old(&self) -> impl Iterator<Item = Object> {
        // SAFETY: the caller's promise.
        unsafe { walk(&self.old) }
    }

    /// Promotes those of the `survivors` young objects that are due, and returns how many.
    pub(crate) fn promote(&self, survivors: usize) -> usize {
        let excess = survivors.saturating_sub(MAX_YOUNG_SURVIVORS);
        let (mut promoted, mut last) = (0, None);
        // SAFETY: the loop changes only flags.
        for object in unsafe { self.young() } {
            if promoted >= excess && object.age() < SURVIVALS_TO_PROMOTE {
                break;
            }
            object.set(OLD);
            promoted += 1;
            last = Some(object);
        }
        if let Some(last) = last {
            // SAFETY: it was just seen in the young list.
            unsafe { self.young.move_front(last.header(), &self.old) };
        }
        promoted
    }
}

/// # Safety
///
/// The list does not change while the iterator is in use.
unsafe fn walk(list: &List<Header>) -> impl Iterator<Item = Object> {
    // SAFETY: each header comes from the list and is still in it.
    iter::successors(list.first(), |&header| unsafe { list.after(header) })
        // SAFETY: a header in a list is allocated.
        .map(|header| unsafe { Object::new(header) })
}

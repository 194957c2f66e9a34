//! The lock order, and its check.
//!
//! In a debug build each thread notes the ranks of the locks that it holds, and taking one out of
//! order panics at once, whether or not it would have deadlocked. A release build keeps no ranks.

/// Every lock of the runtime, outermost first. A thread may wait for a lock only if it comes later
/// in this list than every lock that the thread holds, so it never holds two of one rank.
///
/// A back end's own locks, and those of `gpugc-collector`, come after all of these.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rank {
    /// The threads that are waiting for conflicting guards. They look at arrays under it.
    Waiters,
    /// A sample reads the pool.
    Timeline,
    /// The free space. Its holder may wait for the device.
    Pool,
    /// The eviction policy's candidates.
    Victims,
    /// A capture's search for open guards.
    GuardedVisit,
    /// What a capture has used. Adding an array borrows it.
    Footprint,
    /// The streams behind CUDA's per-thread stream.
    PerThreadStreams,
    /// The driver's graph, while it is being launched.
    Graph,
    /// Not a lock, but waited for like one: an array that this thread is bringing to the device.
    Transit,
    /// One array's state.
    Array,
    /// The state of one of its windows.
    Window,
    /// The launches that the eviction policy has yet to learn from.
    Launches,
    /// The arrays whose announcements it has yet to read.
    Announced,
    /// The record of the evicted arrays that came back.
    Reloads,
    /// The arrays that may have open guards.
    GuardedList,
    /// The arrays whose blocks a capture could reuse.
    DeadTemporaries,
    /// One stream's dead blocks.
    Nursery,
    /// The blocks that other threads have dropped for that stream.
    RemoteFrees,
    /// The streams whose nurseries hold blocks.
    ListedNurseries,
    /// Dead blocks on their way to the free space.
    DeferredFrees,
    /// The writers of the table of arrays.
    Table,
    /// The events that time recipes and spills.
    RecipeTimer,
    /// The values and their recipes.
    Lineage,
    AllocationLog,
    /// The spills that could go to the disk.
    ToDemote,
    /// The disk tier's free space.
    Disk,
    HostPool,
    /// The tickets that tasks are awaiting.
    Wakers,
    Pacer,
    /// The attached heaps and hooks.
    Collectors,
    /// What has been asked of one foreign collector.
    PendingRequest,
    /// One kind's cache of resources.
    ResourceCache,
    /// One resource's value.
    Resource,
    DeadResources,
    /// The threads that are destroying resources.
    Reapers,
    ResourceKinds,
    /// How many resource guards and uploads are using one stream.
    StreamUses,
    /// The ids of closed streams.
    ClosedStreams,
    /// What one stream has already been told to wait for.
    Awaited,
    /// One stream's events.
    Events,
    /// The admission queue. A turn is renewed under the pool's lock, but waited for under none.
    Admission,
    /// What is left of a copy that several threads share.
    TeamTask,
}

#[cfg(debug_assertions)]
pub(crate) use self::checked::*;
#[cfg(not(debug_assertions))]
pub(crate) use self::unchecked::*;

#[cfg(debug_assertions)]
mod checked {
    use std::cell::Cell;

    use super::Rank;
    use crate::shim::thread_local;

    thread_local! {
        static HELD: Cell<u64> = const { Cell::new(0) };
    }

    pub(crate) struct Ranked(Rank);

    /// The bit that this guard set in `HELD`, or zero if it was set already.
    pub(crate) struct Held(u64);

    impl Ranked {
        pub(crate) fn new(rank: Rank) -> Self {
            Self(rank)
        }

        #[track_caller]
        pub(crate) fn enter(&self) -> Held {
            let (rank, held) = (self.0, HELD.with(Cell::get));
            assert!(held >> rank as u32 == 0, "lock order: {rank:?} under rank {}", held.ilog2());
            self.enter_without_waiting()
        }

        pub(crate) fn enter_without_waiting(&self) -> Held {
            let bit = 1 << self.0 as u32;
            Held(bit & !HELD.with(|held| held.replace(held.get() | bit)))
        }
    }

    impl Drop for Held {
        fn drop(&mut self) {
            HELD.with(|held| held.set(held.get() & !self.0));
        }
    }

    /// Called before running user code, which may call back in, and before waiting for other
    /// threads.
    #[track_caller]
    pub(crate) fn assert_no_lock_is_held() {
        let held = HELD.with(Cell::get);
        assert!(held == 0, "no lock may be held, but rank {} is", held.ilog2());
    }

    #[cfg(all(test, not(gpugc_loom)))]
    mod tests {
        use crate::sync::{Mutex, Rank, assert_no_lock_is_held};

        #[test]
        #[should_panic(expected = "lock order: Pool under")]
        fn waiting_against_the_order_panics() {
            let [pool, array] = [Rank::Pool, Rank::Array].map(|rank| Mutex::new(rank, ()));
            drop((pool.lock(), array.lock()));
            let _array = array.lock();
            assert!(pool.try_lock_silently().is_some());
            drop(pool.lock());
        }

        #[test]
        #[should_panic(expected = "no lock may be held")]
        fn user_code_under_a_lock_panics() {
            let array = Mutex::new(Rank::Array, ());
            let _array = array.lock();
            assert_no_lock_is_held();
        }
    }
}

#[cfg(not(debug_assertions))]
mod unchecked {
    use super::Rank;

    pub(crate) struct Ranked;

    pub(crate) struct Held;

    impl Ranked {
        pub(crate) fn new(_: Rank) -> Self {
            Self
        }

        #[inline(always)]
        pub(crate) fn enter(&self) -> Held {
            Held
        }

        #[inline(always)]
        pub(crate) fn enter_without_waiting(&self) -> Held {
            Held
        }
    }

    pub(crate) fn assert_no_lock_is_held() {}
}

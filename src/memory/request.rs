//! How arrays ask for a block, without knowing the policy that finds one.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::DeviceState;
use super::admission::Turn;
use super::state::Announcement;
use crate::error::Result;
use crate::order::StreamId;
use crate::space::{ArrayIndex, Fenced, Fit};
use crate::thread::ThreadHold;
use crate::tuning::DEFAULT_PATIENCE;

pub(crate) trait BlockAllocator: Send + Sync {
    /// Finds a block that the stream's nursery did not have. It may run collections, so the caller
    /// holds no lock.
    fn obtain(&self, request: &mut Request) -> Result<Fenced>;

    /// Whether eviction is on.
    fn may_evict(&self) -> bool;

    /// Tells the eviction policy of the arrays that one call is about to guard.
    fn note_launch(&self, uses: Uses);

    /// Starts the copies that the policy expects to be needed. The caller holds no lock.
    fn work_ahead(&self);

    /// Runs the collections that other threads have asked of this one. The caller holds no lock.
    fn collect_if_asked(&self);
}

/// The arrays of one call for guards, which as a rule are those of one kernel.
pub(crate) type Uses = SmallVec<[ArrayUse; 4]>;

pub(crate) struct ArrayUse {
    pub(crate) index: ArrayIndex,
    pub(crate) generation: u64,
    pub(crate) len: usize,
    /// It will be dirty afterwards.
    pub(crate) leaves_dirty: bool,
    /// The earlier contents are not needed.
    pub(crate) overwrites: bool,
    /// It is the end of a pin, which counts as part of the latest launch. Its list has no other use.
    pub(crate) ends_pin: bool,
    pub(crate) announcement: Option<Announcement>,
}

/// How hard the ladder tries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// It gives up early, since the caller holds other guards that it can release.
    Brief,
    /// It does all but wait for other threads, who could be waiting for the caller's other guards.
    WithoutWaiting,
    Full,
}

pub(crate) struct Request<'a, 'm> {
    pub(crate) len: usize,
    pub(crate) stream: StreamId,
    pub(crate) owner: ArrayIndex,
    pub(crate) fit: Fit,
    /// A guard will hold the block, so other threads will not be able to evict it.
    pub(crate) for_guard: bool,
    pub(crate) wait: &'a mut WaitState<'m>,
    pub(crate) effort: Effort,
    /// The bytes of the spills that the block is to be loaded from.
    pub(crate) returning: usize,
}

impl Request<'_, '_> {
    /// Whether the call goes on if this fails, so that nobody sees the error.
    pub(crate) fn is_tentative(&self) -> bool {
        self.effort == Effort::Brief || matches!(self.wait.range_locks, RangeLocks::InTheWay { .. })
    }
}

/// How long one public call has waited, and its place in the queue.
pub(crate) struct WaitState<'m> {
    memory: &'m DeviceState,
    pub(crate) turn: Option<Turn<'m>>,
    pub(crate) waiting_since: Option<Instant>,
    /// The stream's own, in place of the runtime's.
    pub(crate) patience: Option<Duration>,
    pub(crate) range_locks: RangeLocks,
}

/// A call must not wait for memory while it has ranges locked, since that memory's holder may be
/// waiting for those.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RangeLocks {
    None,
    Held,
    /// A request has failed that would otherwise have waited. These are the largest such one's.
    InTheWay {
        len: usize,
        returning: usize,
    },
}

impl<'m> WaitState<'m> {
    #[inline]
    pub(crate) fn new(memory: &'m DeviceState, patience: Option<Duration>) -> Self {
        Self { memory, turn: None, waiting_since: None, patience, range_locks: RangeLocks::None }
    }

    /// Waits for admission, unless this thread holds a guard or a turn. Those ahead of it in the
    /// queue could be waiting for that. A call with a short deadline does not wait either, since a
    /// place in the queue cannot be given up.
    pub(crate) fn queue(&mut self) {
        if !ThreadHold::any() && self.patience.is_none_or(|own| own >= DEFAULT_PATIENCE) {
            self.turn = Some(self.memory.admission.enter(|| self.memory.is_busy()));
        }
    }
}

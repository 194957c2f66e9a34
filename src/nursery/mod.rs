//! Dead blocks, kept for the next request of the same size on the same stream.
//!
//! Each lane has a bounded nursery under a lock of its own. What a nursery does not keep goes to
//! one inbox, which the next slow allocation empties into the free space. So a drop never takes
//! the lock of the space, whose holder may be waiting for the device.

mod drain;
mod lru;
mod remote_free;

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use self::lru::Lru;
use self::remote_free::Porch;
use crate::error::Result;
use crate::order::{ByLane, Lane, Stamp};
use crate::sync::{AtomicBool, AtomicU64, AtomicUsize, Mutex, SilentGuard};
use crate::thread;

/// Bounds the time that draining one nursery takes.
const MOST_BLOCKS: usize = 4096;
/// Blocks are given up this many at a time: enough to share one visit to the inbox, and few enough
/// to keep short the allocation that frees them.
const SHED_TOGETHER: usize = 8;
/// A miss of no more than this sheds nothing, since small blocks fit between others.
const SMALL_BLOCK: usize = 256 << 10;
const MOST_SPARES: usize = 64;

/// Nurseries of dead blocks `D`, and of spare array headers `S` that have no block.
pub(crate) struct Nurseries<D, S> {
    lanes: ByLane<Home<D, S>>,
    /// The bytes that one nursery may hold.
    limit: usize,
    /// A nursery that misses while it holds more bytes than this sheds its oldest blocks.
    ample: AtomicUsize,
    /// Set while one thread makes room, so that no other refills a drained nursery.
    bypassed: AtomicBool,
    shared: Padded<Shared<D>>,
}

#[repr(align(128))]
struct Padded<T>(T);

struct Home<D, S> {
    nursery: Padded<Mutex<Nursery<D, S>>>,
    /// Locked after the nursery, or alone.
    porch: Padded<Mutex<Porch<D>>>,
    /// The thread that last missed here, or zero.
    tenant: AtomicU64,
}

struct Shared<D> {
    /// The lanes whose nurseries may hold something, the least recently visited first.
    stocked: Mutex<VecDeque<Lane>>,
    /// `None` once nothing can be allocated any more.
    inbox: Mutex<Option<Vec<D>>>,
    has_mail: AtomicBool,
}

struct Nursery<D, S> {
    blocks: Lru<D>,
    open: bool,
    stocked: bool,
    porch_is_open: bool,
    hits: u64,
    hit_bytes: u64,
    spares: Vec<S>,
    /// Kept empty, to swap with the porch's.
    taken_in: Vec<(usize, Stamp, D)>,
}

/// The lock under which a block was kept.
#[expect(dead_code, reason = "only held")]
enum Kept<'a, D, S> {
    Inside(SilentGuard<'a, Nursery<D, S>>),
    InThePorch(SilentGuard<'a, Porch<D>>),
}

/// What a nursery has for an allocation.
pub(crate) enum Offer<D, S> {
    Block(D),
    Spare(S),
    Nothing,
}

#[derive(Default)]
pub(crate) struct Totals {
    pub(crate) bytes: usize,
    pub(crate) hits: u64,
    pub(crate) hit_bytes: u64,
}

impl<D, S> Nurseries<D, S> {
    pub(crate) fn new(limit: usize) -> Self {
        let inbox = Mutex::new(Some(Vec::new()));
        let shared = Shared { stocked: Mutex::default(), inbox, has_mail: AtomicBool::new(false) };
        let bypassed = AtomicBool::new(false);
        let ample = AtomicUsize::new(usize::MAX);
        Self { lanes: ByLane::new(), limit, ample, bypassed, shared: Padded(shared) }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn set_ample(&self, bytes: usize) {
        self.ample.store(bytes, Relaxed);
    }

    /// Makes sure that the lane has a nursery, which keeps nothing until it is opened.
    pub(crate) fn add(&self, lane: Lane) {
        let _one_at_a_time = self.shared.0.stocked.lock();
        while self.lanes.count() <= lane.index() {
            let nursery = Nursery {
                blocks: Lru::default(),
                open: false,
                stocked: false,
                porch_is_open: false,
                hits: 0,
                hit_bytes: 0,
                spares: Vec::new(),
                taken_in: Vec::new(),
            };
            self.lanes.push(Home {
                nursery: Padded(Mutex::new(nursery)),
                porch: Padded(Mutex::new(Porch::shut())),
                tenant: AtomicU64::new(0),
            });
        }
    }

    pub(crate) fn open(&self, lane: Lane) {
        self.add(lane);
        self.of(lane).lock().open = true;
    }

    /// Sends the lane's blocks to the inbox, now and until it is opened again.
    pub(crate) fn close(&self, lane: Lane) {
        let mut nursery = self.whole(self.lanes.get(lane));
        nursery.open = false;
        let (mut blocks, _spares) =
            (mem::take(&mut nursery.blocks), mem::take(&mut nursery.spares));
        drop(nursery);
        while let Some(dead) = blocks.pop_oldest() {
            self.post(dead);
        }
    }

    #[inline]
    fn of(&self, lane: Lane) -> &Mutex<Nursery<D, S>> {
        &self.lanes.get(lane).nursery.0
    }

    /// The newest block of this size, or else a spare header if the caller wants one.
    #[inline(always)]
    pub(crate) fn take(&self, lane: Lane, len: usize, or_spare: bool) -> Offer<D, S> {
        let home = self.lanes.get(lane);
        let mut nursery = home.nursery.0.lock_silently();
        let found = match nursery.blocks.pop_size(len) {
            None => self.missed(home, &mut nursery, len),
            found => found,
        };
        if let Some(dead) = found {
            nursery.hits += 1;
            nursery.hit_bytes += len as u64;
            return Offer::Block(dead);
        }
        let spare = if or_spare { nursery.spares.pop() } else { None };
        spare.map_or(Offer::Nothing, Offer::Spare)
    }

    /// Looks in the porch. Failing that, it sheds: dead blocks hide how large the free spans really
    /// are, and a block that is placed badly around them makes memory grow later.
    #[inline(always)]
    fn missed(&self, home: &Home<D, S>, nursery: &mut Nursery<D, S>, len: usize) -> Option<D> {
        if home.tenant.load(Relaxed) != thread::id() {
            home.tenant.store(thread::id(), Relaxed);
        }
        if nursery.porch_is_open {
            self.take_in(home, nursery, true);
            if let Some(found) = Self::look_again(nursery, len) {
                return Some(found);
            }
        }
        if len > SMALL_BLOCK && nursery.blocks.bytes() > self.ample.load(Relaxed) {
            let kept = nursery.blocks.count().saturating_sub(SHED_TOGETHER);
            self.shed(&mut nursery.blocks, usize::MAX, kept);
        }
        None
    }

    #[cold]
    fn look_again(nursery: &mut Nursery<D, S>, len: usize) -> Option<D> {
        nursery.blocks.pop_size(len)
    }

    /// Keeps a block in the nursery of the stamp's lane, or hands it back. The nursery cannot be
    /// closed until the result drops.
    #[inline(always)]
    pub(crate) fn keep(&self, last_work: Stamp, len: usize, dead: D) -> Result<impl Sized, D> {
        let lane = last_work.lane();
        let home = self.lanes.get(lane);
        let visiting = home.tenant.load(Relaxed) != thread::known_id();
        if visiting && let Some(mut porch) = Self::open_porch(home) {
            porch.blocks.push((len, last_work, dead));
            return Ok(Kept::InThePorch(porch));
        }
        let mut nursery = home.nursery.0.lock_silently();
        if !nursery.open || len > self.limit {
            return Err(dead);
        }
        // Listing comes first: whoever sets the bypass and then misses this lane is seen below.
        if !nursery.stocked {
            self.list(lane, &mut nursery);
        }
        if self.bypassed.load(Relaxed) {
            return Err(dead);
        }
        // A porch knows nothing of the limit.
        if visiting && self.limit == usize::MAX {
            self.take_in(home, &mut nursery, true);
        }
        nursery.blocks.push(len, last_work, dead);
        if nursery.blocks.count() > MOST_BLOCKS {
            self.shed(&mut nursery.blocks, self.limit, MOST_BLOCKS - SHED_TOGETHER);
        } else if nursery.blocks.bytes() > self.limit {
            self.shed(&mut nursery.blocks, self.limit, MOST_BLOCKS);
        }
        Ok(Kept::Inside(nursery))
    }

    #[cold]
    fn list(&self, lane: Lane, nursery: &mut Nursery<D, S>) {
        nursery.stocked = true;
        self.shared.0.stocked.lock().push_back(lane);
    }

    /// Posts the oldest blocks until no more than `bytes` and `count` are left.
    #[cold]
    fn shed(&self, blocks: &mut Lru<D>, bytes: usize, count: usize) {
        let too_full = |blocks: &Lru<_>| blocks.bytes() > bytes || blocks.count() > count;
        if too_full(blocks) {
            self.post_all(std::iter::from_fn(|| {
                too_full(blocks).then(|| blocks.pop_oldest()).flatten()
            }));
        }
    }

    pub(crate) fn take_spare(&self, lane: Lane) -> Option<S> {
        self.of(lane).lock().spares.pop()
    }

    /// Moves spare headers into a lane's nursery, as far as it has room.
    pub(crate) fn keep_spares(&self, lane: Lane, spares: &mut Vec<S>) {
        let mut nursery = self.of(lane).lock();
        let room = if nursery.open { MOST_SPARES - nursery.spares.len() } else { 0 };
        nursery.spares.extend(spares.drain(spares.len().saturating_sub(room)..));
    }

    /// Keeps a spare header in a lane's nursery, or hands it back. The nursery cannot be closed
    /// until the result drops.
    pub(crate) fn keep_spare(&self, lane: Lane, spare: S) -> Result<impl Sized, S> {
        let mut nursery = self.of(lane).lock();
        if !nursery.open || nursery.spares.len() == MOST_SPARES {
            return Err(spare);
        }
        nursery.spares.push(spare);
        Ok(nursery)
    }

    pub(crate) fn totals(&self) -> Totals {
        self.lanes.iter().fold(Totals::default(), |sum, home| {
            let nursery = self.whole(home);
            Totals {
                bytes: sum.bytes + nursery.blocks.bytes(),
                hits: sum.hits + nursery.hits,
                hit_bytes: sum.hit_bytes + nursery.hit_bytes,
            }
        })
    }
}

//! Dead blocks, kept for the next request of the same size on the same stream.
//!
//! Each stream has a bounded nursery under a lock of its own. What a nursery does not keep goes on
//! one list of *deferred frees*, which the next slow allocation merges into the free space. So a
//! drop never takes the pool's lock, whose holder may be waiting for the device.

mod drain;
mod lru;
mod remote_free;

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use self::lru::Lru;
use self::remote_free::RemoteFrees;
use crate::error::Result;
use crate::order::{PerStream, Stamp, StreamId};
use crate::shim::{AtomicBool, AtomicU64, AtomicUsize};
use crate::sync::{Mutex, Rank, SilentGuard};
use crate::thread;
use crate::tuning::{MOST_NURSERY_BLOCKS, MOST_SPARES_IN_A_NURSERY, SHED_WHEN_FULL};

/// Nurseries of dead blocks `D`, and of spare array headers `S` that have no block.
pub(crate) struct Nurseries<D, S> {
    by_stream: PerStream<Slot<D, S>>,
    /// The bytes that one nursery may hold.
    limit: usize,
    /// A nursery that misses while it holds more bytes than this sheds its oldest blocks.
    shed_above: AtomicUsize,
    /// Set while one thread makes room, so that no other refills a drained nursery.
    bypassed: AtomicBool,
    shared: Padded<Shared<D>>,
}

#[repr(align(128))]
struct Padded<T>(T);

struct Slot<D, S> {
    nursery: Padded<Mutex<Nursery<D, S>>>,
    remote_frees: Padded<Mutex<RemoteFrees<D>>>,
    /// The thread that allocates here, judged by its last miss, or zero. Others' frees are remote.
    owner_thread: AtomicU64,
}

struct Shared<D> {
    /// The streams whose nurseries may hold something, the least recently visited first.
    listed: Mutex<VecDeque<StreamId>>,
    /// `None` once nothing can be allocated any more.
    deferred: Mutex<Option<Vec<D>>>,
    has_deferred: AtomicBool,
}

struct Nursery<D, S> {
    blocks: Lru<D>,
    open: bool,
    /// It is in [`Shared::listed`].
    listed: bool,
    takes_remote_frees: bool,
    hits: u64,
    hit_bytes: u64,
    spares: Vec<S>,
    /// An empty buffer to swap with the remote-free list.
    remote_batch: Vec<(usize, Stamp, D)>,
}

impl<D, S> Nursery<D, S> {
    #[inline(always)]
    fn hit(&mut self, len: usize) -> Option<D> {
        let dead = self.blocks.pop_size(len)?;
        self.hits += 1;
        self.hit_bytes += len as u64;
        Some(dead)
    }
}

/// A nursery that had no block of some size. It is still locked.
pub(crate) struct Miss<'a, D, S>(SilentGuard<'a, Nursery<D, S>>);

/// The lock under which a block was kept.
#[expect(dead_code, reason = "only held")]
enum KeptUnder<'a, D, S> {
    Local(SilentGuard<'a, Nursery<D, S>>),
    Remote(SilentGuard<'a, RemoteFrees<D>>),
}

/// What a nursery has for an allocation after a miss.
pub(crate) enum Offer<D, S> {
    Block(D),
    /// Its two oldest blocks, which the caller frees. Their headers become spares.
    Shed(D, Option<D>),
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
        let deferred = Mutex::new(Rank::DeferredFrees, Some(Vec::new()));
        let shared = Shared {
            listed: Mutex::with_default(Rank::ListedNurseries),
            deferred,
            has_deferred: AtomicBool::new(false),
        };
        let bypassed = AtomicBool::new(false);
        let shed_above = AtomicUsize::new(usize::MAX);
        Self { by_stream: PerStream::new(), limit, shed_above, bypassed, shared: Padded(shared) }
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn set_shed_above(&self, bytes: usize) {
        self.shed_above.store(bytes, Relaxed);
    }

    /// Makes sure that the stream has a nursery, which keeps nothing until it is opened.
    pub(crate) fn add(&self, stream: StreamId) {
        let _one_at_a_time = self.shared.0.listed.lock();
        while self.by_stream.count() <= stream.index() {
            let nursery = Nursery {
                blocks: Lru::default(),
                open: false,
                listed: false,
                takes_remote_frees: false,
                hits: 0,
                hit_bytes: 0,
                spares: Vec::new(),
                remote_batch: Vec::new(),
            };
            self.by_stream.push(Slot {
                nursery: Padded(Mutex::new(Rank::Nursery, nursery)),
                remote_frees: Padded(Mutex::new(Rank::RemoteFrees, RemoteFrees::closed())),
                owner_thread: AtomicU64::new(0),
            });
        }
    }

    pub(crate) fn open(&self, stream: StreamId) {
        self.add(stream);
        self.of(stream).lock().open = true;
    }

    /// Defers the stream's dead blocks, now and until it is opened again.
    pub(crate) fn close(&self, stream: StreamId) {
        let mut nursery = self.lock_with_remote_frees(self.by_stream.get(stream));
        nursery.open = false;
        let (mut blocks, _spares) =
            (mem::take(&mut nursery.blocks), mem::take(&mut nursery.spares));
        drop(nursery);
        while let Some(dead) = blocks.pop_oldest() {
            self.defer(dead);
        }
    }

    #[inline]
    fn of(&self, stream: StreamId) -> &Mutex<Nursery<D, S>> {
        &self.by_stream.get(stream).nursery.0
    }

    /// The newest block of this size.
    pub(crate) fn take(&self, stream: StreamId, len: usize) -> Option<D> {
        match self.look_up(stream, len).map_err(|miss| self.missed(miss, stream, len, false)) {
            Ok(dead) | Err(Offer::Block(dead)) => Some(dead),
            Err(_) => None,
        }
    }

    /// The first half of [`take`](Self::take), which is all that a hit needs.
    #[inline(always)]
    pub(crate) fn look_up(&self, stream: StreamId, len: usize) -> Result<D, Miss<'_, D, S>> {
        let mut nursery = self.of(stream).lock_silently();
        match nursery.hit(len) {
            Some(dead) => Ok(dead),
            None => Err(Miss(nursery)),
        }
    }

    /// The second half, which looks among the remote frees. Failing that, a caller that holds the pool's
    /// lock may get shed blocks or a spare header.
    #[inline(always)]
    pub(crate) fn missed(
        &self,
        Miss(mut nursery): Miss<D, S>,
        stream: StreamId,
        len: usize,
        has_pool: bool,
    ) -> Offer<D, S> {
        let slot = self.by_stream.get(stream);
        if slot.owner_thread.load(Relaxed) != thread::id() {
            slot.owner_thread.store(thread::id(), Relaxed);
        }
        if nursery.takes_remote_frees
            && let Some(dead) = self.look_again(slot, &mut nursery, len)
        {
            return Offer::Block(dead);
        }
        // Dead blocks hide how large the free spans really are, and a block that is placed badly makes
        // memory grow later.
        if nursery.blocks.bytes() > self.shed_above.load(Relaxed)
            && let Some(oldest) = nursery.blocks.pop_oldest()
        {
            // This array will add a block when it dies, so two must go for the nursery to shrink.
            let next = nursery.blocks.pop_oldest();
            if has_pool {
                return Offer::Shed(oldest, next);
            }
            self.defer_all(std::iter::once(oldest).chain(next));
        }
        let spare = if has_pool { nursery.spares.pop() } else { None };
        spare.map_or(Offer::Nothing, Offer::Spare)
    }

    #[cold]
    fn look_again(&self, slot: &Slot<D, S>, nursery: &mut Nursery<D, S>, len: usize) -> Option<D> {
        self.take_remote_frees(slot, nursery, true);
        nursery.hit(len)
    }

    /// Keeps a block in the nursery of the stamp's stream, or hands it back. The nursery cannot be
    /// closed until the result drops.
    #[inline(always)]
    pub(crate) fn keep<T: Into<D>>(
        &self,
        last_work: Stamp,
        len: usize,
        dead: T,
    ) -> Result<impl Sized, T> {
        let stream = last_work.stream();
        let slot = self.by_stream.get(stream);
        let remote = slot.owner_thread.load(Relaxed) != thread::known_id();
        if remote && let Some(mut remote_frees) = Self::open_remote_frees(slot) {
            remote_frees.blocks.push((len, last_work, dead.into()));
            return Ok(KeptUnder::Remote(remote_frees));
        }
        let mut nursery = slot.nursery.0.lock_silently();
        if !nursery.open || len > self.limit {
            return Err(dead);
        }
        // The nursery is listed before the bypass is read. So a thread that is making room either
        // finds it in the list, or has its bypass seen here.
        if !nursery.listed {
            self.list(stream, &mut nursery);
        }
        if self.bypassed.load(Relaxed) {
            return Err(dead);
        }
        // Remote frees skip byte accounting, so a nursery limit disables them.
        if remote && self.limit == usize::MAX {
            self.take_remote_frees(slot, &mut nursery, true);
        }
        nursery.blocks.push(len, last_work, dead.into());
        if nursery.blocks.count() > MOST_NURSERY_BLOCKS {
            self.shed(&mut nursery.blocks, self.limit, MOST_NURSERY_BLOCKS - SHED_WHEN_FULL);
        } else if nursery.blocks.bytes() > self.limit {
            self.shed(&mut nursery.blocks, self.limit, MOST_NURSERY_BLOCKS);
        }
        Ok(KeptUnder::Local(nursery))
    }

    #[cold]
    fn list(&self, stream: StreamId, nursery: &mut Nursery<D, S>) {
        nursery.listed = true;
        self.shared.0.listed.lock().push_back(stream);
    }

    /// Defers the oldest blocks until no more than `bytes` and `count` are left.
    #[inline(never)]
    fn shed(&self, blocks: &mut Lru<D>, bytes: usize, count: usize) {
        let too_full = |blocks: &Lru<_>| blocks.bytes() > bytes || blocks.count() > count;
        self.defer_all(std::iter::from_fn(|| {
            too_full(blocks).then(|| blocks.pop_oldest()).flatten()
        }));
    }

    pub(crate) fn take_spare(&self, stream: StreamId) -> Option<S> {
        self.of(stream).lock().spares.pop()
    }

    /// Keeps a spare header in a stream's nursery, or hands it back. The nursery cannot be closed
    /// until the result drops.
    pub(crate) fn keep_spare(&self, stream: StreamId, spare: S) -> Result<impl Sized, S> {
        let mut nursery = self.of(stream).lock();
        if !nursery.open || nursery.spares.len() == MOST_SPARES_IN_A_NURSERY {
            return Err(spare);
        }
        nursery.spares.push(spare);
        Ok(nursery)
    }

    pub(crate) fn totals(&self) -> Totals {
        self.by_stream.iter().fold(Totals::default(), |sum, slot| {
            let nursery = self.lock_with_remote_frees(slot);
            Totals {
                bytes: sum.bytes + nursery.blocks.bytes(),
                hits: sum.hits + nursery.hits,
                hit_bytes: sum.hit_bytes + nursery.hit_bytes,
            }
        })
    }
}

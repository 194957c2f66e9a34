//! Claims an array's block for a guard, a pin or a graph, and orders the work around the claim.
//!
//! Opening makes the array resident and puts the lane behind earlier work. Getting a block may
//! collect, so that is done without the lock, and everything is checked again afterwards. Nothing
//! is lost until the hold is committed, so a call that takes several can still back out. Ending
//! stamps the array.

use std::ops::Range;
use std::sync::Arc;

use super::at_once;
use super::load::{Granted, obtain};
use super::state::OpenLane;
use crate::backend::Address;
use crate::error::{Error, Result};
use crate::memory::{Claim, Contents, Holder, Patience, Place, Request, Share, State, Storage};
use crate::order::LaneRef;
use crate::space::Fit;
use crate::thread;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    /// A write that replaces the whole array, so that nothing is uploaded.
    Overwrite,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Guard,
    Pin,
    /// A further stream of a pin, which its holder has ordered.
    PinWithoutWaiting,
    /// A guard for a graph's launch, which goes ahead even if the array has been freed since.
    Launch,
}

pub(crate) struct Want<'a> {
    pub(crate) storage: &'a Arc<Storage>,
    /// In bytes.
    pub(crate) range: Range<usize>,
    pub(crate) access: Access,
    pub(crate) purpose: Purpose,
}

/// A claim, ended by dropping it. Its lane must stay open until then, unless it is a graph's.
pub(crate) struct Hold {
    pub(crate) storage: Share,
    /// Of the range's start. Zero for an empty range.
    pub(crate) address: Address,
    /// Nowhere for an empty range, which claims nothing and has its own count of the header.
    place: Place,
    commit: Commit,
}

/// A whole word, which keeps a guard free of padding and so cheaper to move.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum Commit {
    Done,
    Due,
}

impl Hold {
    /// A guard's hold, if that takes no more than a claim.
    #[inline(always)]
    pub(crate) fn at_once(want: &Want, lane: &OpenLane) -> Option<Self> {
        let address =
            at_once::claim(want.storage, want.range.clone(), want.access != Access::Read, lane)?
                .get();
        // SAFETY: the claim has been made, and only this hold's drop removes it.
        let storage = unsafe { Share::of(want.storage) };
        Some(Self { storage, address, place: Place::FIRST, commit: Commit::Done })
    }

    pub(crate) fn open(
        want: &Want,
        lane: &OpenLane,
        patience: &mut Patience,
        let_go: &mut dyn FnMut(),
    ) -> Result<Self> {
        let (storage, memory) = (want.storage, &*lane.memory);
        let mut granted = Granted { memory, block: None };
        loop {
            let mut state = storage.lock();
            if state.contents == Contents::Freed
                && matches!(want.purpose, Purpose::Guard | Purpose::Pin)
            {
                return Err(Error::Freed);
            }
            if want.range.is_empty() {
                let storage = Share::owning(Arc::clone(storage));
                return Ok(Self {
                    storage,
                    address: 0,
                    place: Place::NOWHERE,
                    commit: Commit::Done,
                });
            }
            // Read under the lock, so that a capture that is starting either sees the claim or is
            // seen.
            let capturing = lane.is_capturing()?;
            if conflicts(&state, want) {
                return Err(Error::Conflict);
            }
            let loading = state.block.is_none();
            if loading {
                let Some(fenced) = granted.block.take() else {
                    let len = state.capacity;
                    drop(state);
                    let (id, owner) = (lane.id(), storage.index);
                    let mut request = Request {
                        len,
                        lane: id,
                        owner,
                        fit: Fit::Quick,
                        for_guard: true,
                        patience,
                        let_go,
                    };
                    granted.block = Some(obtain(lane, &mut request)?);
                    continue;
                };
                // A graph may never run, so its overwrite must not lose the contents.
                if want.access == Access::Overwrite && !capturing {
                    state.set_block(fenced);
                    state.unloaded = state.host.is_some();
                } else {
                    state.load(fenced, (!capturing).then_some(lane.id()), memory)?;
                }
            }
            // A capture cannot wait for outside work: its graph does, at each launch.
            let waits = !capturing && want.purpose != Purpose::PinWithoutWaiting;
            let ordered = if waits { order_after(&state, want, lane) } else { Ok(()) };
            ordered.inspect_err(|_| state.settle(storage.index, memory))?;
            let holder = match want.purpose {
                Purpose::Pin | Purpose::PinWithoutWaiting => Holder::Pin,
                _ => Holder::Guard(thread::id()),
            };
            let hold = Self::claim(&mut state, want, holder, lane.name, waits);
            drop(state);
            if capturing {
                lane.footprint.lock().add(want, || {
                    Self::claim(&mut storage.lock(), want, Holder::Graph, lane.name, false)
                });
            }
            if loading {
                memory.announce_load();
            }
            return Ok(hold);
        }
    }

    /// The array is alive: the caller has a handle or another claim.
    fn claim(state: &mut State, want: &Want, holder: Holder, lane: LaneRef, ordered: bool) -> Self {
        let (writes, range) = (want.access != Access::Read, want.range.clone());
        let address = state.block.as_ref().map_or(0, |block| block.address + range.start);
        let ordered_at = ordered.then_some(state.usage.stamps);
        let place = state.add_claim(Claim { range, writes, holder, lane, ordered_at });
        // SAFETY: the claim has been made, and only this hold's drop removes it.
        let storage = unsafe { Share::of(want.storage) };
        let commit = if writes && state.host.is_some() { Commit::Due } else { Commit::Done };
        Self { storage, address, place, commit }
    }

    /// Gives up the host's copy, if this hold writes. The caller does so before the lane's work can
    /// change the block, or while the hold still keeps others from seeing the difference.
    #[inline]
    pub(crate) fn commit(&mut self) {
        if std::mem::replace(&mut self.commit, Commit::Done) == Commit::Due {
            self.storage.lock().mark_written(&self.storage.memory);
        }
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        if self.place == Place::NOWHERE || !at_once::end_claim(&self.storage) {
            self.end();
        }
    }
}

impl Hold {
    /// Only its drop calls this.
    #[cold]
    fn end(&mut self) {
        let storage = &**self.storage;
        let memory = &*storage.memory;
        if self.place == Place::NOWHERE {
            // SAFETY: the count is this hold's own, and the hold is being dropped.
            return drop(unsafe { self.storage.inherit() });
        }
        if memory.driver().forked() {
            return;
        }
        storage.touch();
        let mut state = storage.lock();
        let Some(Claim { writes, holder, lane, ordered_at, .. }) = state.claims.remove(self.place)
        else {
            return;
        };
        // A graph's launches take guards of their own.
        if holder != Holder::Graph {
            let stamp = lane.stamp(&memory.order);
            let saw_all = ordered_at == Some(state.usage.stamps);
            match (writes, saw_all) {
                (true, true) => state.usage.supersede(stamp),
                (true, false) => state.usage.write(stamp),
                (false, _) => state.usage.read(stamp, saw_all),
            }
            state.home = stamp.lane();
        }
        if storage.handles() > 0 || !state.claims.is_empty() {
            return state.settle(storage.index, memory);
        }
        // SAFETY: this was the last claim, there is no handle, and the hold is being dropped.
        unsafe { self.storage.bury(state) };
    }
}

#[inline]
fn clashes(claim: &Claim, want: &Want) -> bool {
    (claim.writes || want.access != Access::Read)
        && claim.range.start < want.range.end
        && want.range.start < claim.range.end
}

#[inline]
fn conflicts(state: &State, want: &Want) -> bool {
    let is_guard = |claim: &&Claim| matches!(claim.holder, Holder::Guard(_));
    match want.purpose {
        Purpose::Pin | Purpose::PinWithoutWaiting => state.unloaded,
        _ => state.claims.iter().filter(is_guard).any(|claim| clashes(claim, want)),
    }
}

/// Puts the lane behind the work that this access must follow.
#[inline]
fn order_after(state: &State, want: &Want, lane: &OpenLane) -> Result<()> {
    let order = &lane.memory.order;
    order.wait_all(lane.id(), &state.usage.writes)?;
    if want.access != Access::Read {
        order.wait_all(lane.id(), &state.usage.reads)?;
    }
    // What still clashes is a pin, or a guard that a pin has met. Neither has stamped yet.
    let open = state.claims.iter().filter(|claim| claim.holder != Holder::Graph);
    open.filter(|claim| clashes(claim, want))
        .try_for_each(|claim| order.wait(lane.id(), order.stamp(claim.lane.id)))
}

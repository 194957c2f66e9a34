//! Opens the borrows of one call, which must succeed whenever its arrays fit together.
//!
//! Usually they are opened one by one: first the resident arrays, so that loading the others cannot
//! evict them. But each open borrow fixes its array in place, and those may leave no gap for the
//! next. Then all are released, and the missing arrays get one block between them, which is cut up.
//! While that block is found the call holds nothing, so its own arrays can be moved and it can wait
//! for other threads. If finding it keeps evicting the call's other arrays, they join the missing
//! ones.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::borrow::{Borrow, BorrowRequest};
use super::load::UnusedBlock;
use super::state::StreamState;
use crate::error::{Error, Result};
use crate::memory::{Access, ArrayHeader, DeviceState, Effort, Request, WaitState};
use crate::space::ArrayIndex;
use crate::thread::{self, ThreadHold};
use crate::tuning::LARGEST_BATCHED_COPY;

/// A borrow for each request, once it is open.
pub(super) type BorrowSet = SmallVec<[Option<(Borrow, ThreadHold)>; 4]>;

/// How often the missing arrays ask for a block before the resident ones are evicted to join them.
const TRIES_WITH_SOME_RESIDENT: usize = 2;

pub(super) fn open_set(
    wants: &[BorrowRequest],
    stream: &Arc<StreamState>,
    wait: &mut WaitState,
) -> Result<BorrowSet> {
    if let Some(set) = open_each(wants, stream, wait, Effort::Brief, Blocks::default())? {
        return Ok(set);
    }
    for tries in 0..=TRIES_WITH_SOME_RESIDENT {
        if tries == TRIES_WITH_SOME_RESIDENT && stream.allocator.may_evict() {
            evict_all(wants, &stream.memory)?;
        }
        let Some(blocks) = obtain_missing(wants, stream, wait)? else { break };
        if let Some(set) = open_each(wants, stream, wait, Effort::Brief, blocks)? {
            return Ok(set);
        }
    }
    // Without eviction or virtual memory, separate blocks may fit where a single one does not.
    let set = open_each(wants, stream, wait, Effort::WithoutWaiting, Blocks::default())?;
    Ok(set.expect("only a brief effort gives up without an error"))
}

/// Blocks for the arrays that have none, which go back if they are not used.
type Blocks<'m> = FxHashMap<ArrayIndex, UnusedBlock<'m>>;

/// `effort` applies while the call holds a borrow. `None` if a brief effort found no block.
fn open_each(
    wants: &[BorrowRequest],
    stream: &Arc<StreamState>,
    wait: &mut WaitState,
    effort: Effort,
    mut blocks: Blocks,
) -> Result<Option<BorrowSet>> {
    let mut set: BorrowSet = wants.iter().map(|_| None).collect();
    let mut holds_memory = !blocks.is_empty();
    for resident_only in [true, false] {
        if !resident_only && blocks.is_empty() {
            load_small_arrays(wants, stream, wait)?;
        }
        for (position, want) in wants.iter().enumerate() {
            if set[position].is_some() || resident_only && want.header.lock().block().is_none() {
                continue;
            }
            let effort = if holds_memory { effort } else { Effort::Full };
            let block =
                if want.range.is_empty() { None } else { blocks.remove(&want.header.index) };
            let block = block.and_then(|mut unused| unused.block.take());
            match Borrow::open(want, stream, wait, effort, block) {
                Ok(borrow) => set[position] = Some((borrow, ThreadHold::new())),
                Err(Error::OutOfMemory(_)) if effort == Effort::Brief => return Ok(None),
                // The caller is told of the first such error, which the pass in order will find.
                Err(Error::Freed | Error::Conflict) if resident_only => break,
                Err(error) => return Err(error),
            }
            holds_memory |= !want.range.is_empty();
        }
    }
    Ok(Some(set))
}

/// Starts all the small loads before the stream waits for any, so that they go in one batch.
fn load_small_arrays(
    wants: &[BorrowRequest],
    stream: &StreamState,
    wait: &mut WaitState,
) -> Result<()> {
    if stream.memory.traffic.evicted.load(Relaxed) == 0 {
        return Ok(());
    }
    for want in wants.iter().filter(|it| !it.range.is_empty() && it.access != Access::Overwrite) {
        let spilled = want.header.lock().spilled_bytes();
        if (1..=LARGEST_BATCHED_COPY).contains(&spilled) {
            match stream.make_resident(want.header, wait, Effort::Brief) {
                // Opening the borrow deals with these.
                Err(Error::OutOfMemory(_) | Error::Freed | Error::Capture(_)) => break,
                loaded => loaded?,
            }
        }
    }
    Ok(())
}

/// The distinct arrays that the requests need on the device.
fn needed<'a>(wants: &[BorrowRequest<'a>]) -> impl Iterator<Item = &'a Arc<ArrayHeader>> {
    let mut seen = FxHashSet::default();
    let wants =
        wants.iter().filter(move |want| !want.range.is_empty() && seen.insert(want.header.index));
    wants.map(|want| want.header)
}

/// Blocks for the missing arrays, cut from one. `None` if there is no room for that.
fn obtain_missing<'m>(
    wants: &[BorrowRequest],
    stream: &'m StreamState,
    wait: &mut WaitState,
) -> Result<Option<Blocks<'m>>> {
    let (memory, mut missing) = (&*stream.memory, Vec::new());
    let (mut len, mut all_len, mut returning) = (0, 0, 0);
    for header in needed(wants) {
        // Being used just now makes the resident ones the last to be evicted.
        header.touch();
        let state = header.lock_settled();
        if state.residency.is_freed() {
            continue;
        }
        all_len += state.capacity;
        if all_len > memory.budget() {
            return Ok(None);
        }
        if state.block().is_none() {
            missing.push((header.index, state.capacity));
            (len, returning) = (len + state.capacity, returning + state.spilled_bytes());
        }
    }
    let Some(&(owner, _)) = missing.first() else { return Ok(Some(Blocks::default())) };
    let request =
        &mut Request { for_guard: true, returning, ..Request::new(len, owner, stream, wait) };
    let mut rest = match stream.allocator.obtain(request) {
        Err(Error::OutOfMemory(_)) => return Ok(None),
        obtained => Some(obtained?),
    };
    let (mut pool, mut blocks) = (memory.pool(), Blocks::default());
    for (index, len) in missing {
        let Some(mut block) = rest else { break };
        rest = pool.pages.space.split_block(&mut block, len);
        pool.set_owner(&block.block, index);
        if !thread::is_recomputing() {
            memory.with_log(|log, driver| log.allocated(index, len, stream.id(), driver));
        }
        blocks.insert(index, UnusedBlock { memory, block: Some(block) });
    }
    Ok(Some(blocks))
}

fn evict_all(wants: &[BorrowRequest], memory: &DeviceState) -> Result<()> {
    for header in needed(wants) {
        match memory.evict(header) {
            Ok(_) | Err(Error::OutOfHostMemory { .. } | Error::Capture(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

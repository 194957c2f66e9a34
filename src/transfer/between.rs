//! Copies between arrays, of one runtime or of two.
//!
//! Two resident arrays are guarded together. Otherwise only the target is, in bands if need be, and
//! the source is copied from wherever its bytes are. That also serves a source on a peer device.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use bytemuck::Pod;

use super::bands::overwrite_in_bands;
use crate::array::{Array, same_len};
use crate::backend::{Direction, Transfer};
use crate::error::{Error, Result};
use crate::memory::{Access, Target, upload_slice};
use crate::stream::{BorrowRequest, RangeLock, RawGuard, Stream, read_locked};
use crate::tuning::COPY_CHUNK;

impl<T: Pod> Array<T> {
    /// Queues a copy from another array of the same length, which must not overlap this one. An
    /// array that is not resident is read where it is.
    ///
    /// The source may be another runtime's, and `stream` is then the target's. The copy follows the
    /// source's earlier writes and precedes its later ones, and goes peer to peer where the devices
    /// allow. The host does not wait, unless the two have different back ends or simulators.
    ///
    /// If the source is not resident and the copy fails part-way, only a prefix has been replaced.
    pub fn copy_from_array(&self, from: &Self, stream: &Stream) -> Result<()> {
        same_len(from.len, self.len)?;
        stream.state(&self.handle.memory)?;
        let wants = [from.want_for_copy(Access::Read), self.want_for_copy(Access::Overwrite)];
        if Arc::ptr_eq(&from.handle.memory, &self.handle.memory) {
            return stream.with_waiting(&wants, || copy_within_a_runtime(&wants, stream));
        }
        from.handle.memory.driver().check()?;
        self.refuse_capture(stream)?;
        copy_between_runtimes(&wants, stream)
    }
}

fn copy_within_a_runtime(wants: &[BorrowRequest; 2], stream: &Stream) -> Result<()> {
    let ([from, to], memory) = (wants, &**stream.memory());
    let stream_state = stream.state(stream.memory())?;
    let must_guard = from.range.is_empty() || stream_state.is_capturing()?;
    if must_guard || is_worth_guarding(from, to)? {
        match RawGuard::try_all(wants, stream) {
            Err(Error::OutOfMemory(_)) if !must_guard && make_way(from, stream) => {}
            guards => {
                let mut guards = guards?;
                let (to, len) = (guards[1].borrow.address, from.range.len());
                let from = guards[0].borrow.address;
                if len > 0 {
                    let copy = Transfer { direction: Direction::Within, to, from, len };
                    let raw = stream_state.raw();
                    // SAFETY: the guards keep both ranges valid, apart and ordered.
                    let queued = memory.driver().call(|device| unsafe { device.copy(copy, raw) });
                    queued.inspect_err(|error| stream_state.fail_capture(error))?;
                }
                guards[1].commit();
                return Ok(());
            }
        }
    }
    stream.with_recomputed(wants, || copy_from_where_it_is(from, to, stream, None))
}

/// A source that is off the device is loaded only if it is small, or if copies from it have cost as
/// much as loading it and there is room.
fn is_worth_guarding(from: &BorrowRequest, to: &BorrowRequest) -> Result<bool> {
    let mut state = from.header.lock();
    if !state.is_usable_in_parts(&from.header.memory) {
        return Ok(true);
    }
    let (is_due, capacity) = (state.spend_on_part(from.range.len()), state.capacity);
    drop(state);
    let needed = capacity + if to.header.lock().block().is_some() { 0 } else { to.range.len() };
    Ok(is_due && from.header.memory.has_room_for(needed)?)
}

/// Takes the source off the device, for the target to have its room. Returns whether to try that.
fn make_way(from: &BorrowRequest, stream: &Stream) -> bool {
    let (memory, state) = (stream.memory(), stream.state(stream.memory()));
    state.is_ok_and(|it| it.allocator.may_evict())
        && from.header.lock().capacity > memory.largest_loaded_whole
        && memory.evict(from.header).is_ok()
}

fn copy_between_runtimes(wants: &[BorrowRequest; 2], stream: &Stream) -> Result<()> {
    let ([from, to], source) = (wants, &wants[0].header.memory);
    if from.header.with_state_unchanged(|state| state.is_freed()) {
        return Err(Error::Freed);
    }
    let is_peer = stream.memory().order.is_peer_of(&source.order);
    if is_peer {
        source.order.prepare_for_peers()?;
    }
    // Reading the source through the host, or recomputing it, takes a stream of its own runtime.
    let mut own = (!is_peer).then(|| Stream::of(source)).transpose()?;
    let is_blocked = || !from.range.is_empty() && RangeLock::new(from).is_err();
    loop {
        // Each runtime has its own waiters, so the copy waits in one at a time, and holds nothing.
        if !from.range.is_empty() {
            stream.with_waiting(slice::from_ref(from), || RangeLock::new(from).map(drop))?;
        }
        let copy = || copy_from_where_it_is(from, to, stream, own.as_ref().filter(|_| !is_peer));
        let copied = stream.with_waiting(slice::from_ref(to), || {
            match own
                .as_ref()
                .map_or_else(copy, |it| it.with_recomputed(slice::from_ref(from), copy))
            {
                Err(Error::Conflict) if is_blocked() => Ok(false),
                copied => copied.map(|()| true),
            }
        });
        match copied {
            Ok(false) => {}
            Err(error) if error.is_dropped() => own = Some(Stream::of(source)?),
            copied => return copied.map(drop),
        }
    }
}

/// `through` is a stream of the source's runtime, if its bytes must go through the host.
fn copy_from_where_it_is(
    from: &BorrowRequest,
    to: &BorrowRequest,
    stream: &Stream,
    through: Option<&Stream>,
) -> Result<()> {
    // The source is locked only once the target has its room, since a lock holds it in place.
    let mut lock = None;
    overwrite_in_bands(to, stream, &mut |part: Range<usize>, raw: &mut RawGuard| {
        if lock.is_none() {
            lock = Some(RangeLock::new(from)?);
            if from.header.lock().is_dropped() {
                return Err(Error::dropped());
            }
        }
        let range = from.range.start + part.start..from.range.start + part.end;
        let (state, address) = (&raw.stream_state, raw.borrow.address);
        let Some(through) = through else {
            // SAFETY: the guard has the bytes, orders them and stamps them, and it keeps a capture
            // from beginning on its stream.
            let target = unsafe { Target::new(&state.memory, address, [state.reference; 2]) };
            let queued = from.header.copy_to(range, target);
            return raw.commit_after(queued);
        };
        let mut buffer = vec![0; range.len().min(COPY_CHUNK)];
        let queued = range.clone().step_by(COPY_CHUNK).try_for_each(|start| {
            let chunk = start..range.end.min(start + COPY_CHUNK);
            let (buffer, to) = (&mut buffer[..chunk.len()], address + start - range.start);
            read_locked(&from.part(chunk), buffer, through)?;
            upload_slice(&state.memory, buffer, to, state.id(), || ())
        });
        raw.commit_after(queued)
    })
}

//! Overwrites a range in bands, if all of it does not fit on the device at once.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::stream::{BorrowRequest, Purpose, RangeLock, RawGuard, Stream};

/// Queues the work that fills a part of the range, given the part's offsets in it and its guard.
pub(super) type Fill<'f> = dyn FnMut(Range<usize>, &mut RawGuard) -> Result<()> + 'f;

/// It does not wait for conflicting guards, and has changed nothing if it meets one.
pub(super) fn overwrite_in_bands(want: &BorrowRequest, on: &Stream, fill: &mut Fill) -> Result<()> {
    let (memory, Range { start, end }) = (&want.header.memory, want.range.clone());
    let mut fill_part = |part: &BorrowRequest, mut raw: RawGuard| {
        if !part.range.is_empty() {
            fill(part.range.start - start..part.range.end - start, &mut raw)?;
        }
        raw.commit();
        Ok(())
    };
    let mut lock = None;
    if end - start > memory.budget() {
        lock = lock_for_bands(want, on)?;
    }
    if lock.is_none() {
        match RawGuard::try_one(want, on) {
            Err(error @ Error::OutOfMemory(_)) if end - start > memory.band_len() => {
                lock = Some(lock_for_bands(want, on)?.ok_or(error)?);
            }
            raw => return fill_part(want, raw?),
        }
    }
    let (step, _lock) = (memory.band_len(), lock);
    (start..end).step_by(step).try_for_each(|first| {
        let band =
            BorrowRequest { purpose: Purpose::Band, ..want.part(first..end.min(first + step)) };
        fill_part(&band, RawGuard::try_one(&band, on)?)
    })
}

/// Locks the whole range, so that no other thread sees some bands without the rest. `None` if it
/// cannot be written in bands.
pub(super) fn lock_for_bands(want: &BorrowRequest, on: &Stream) -> Result<Option<RangeLock>> {
    let stream_state = on.state(&want.header.memory)?;
    if stream_state.is_capturing()? || !stream_state.allocator.may_evict() {
        return Ok(None);
    }
    RangeLock::for_windows(want)
}

//! Reads an array into a slice, from the device or from where it is on the host.

use super::Stream;
use super::borrow::BorrowRequest;
use super::partial::RangeLock;
use super::raw_guard::RawGuard;
use crate::backend::team::Team;
use crate::backend::{Direction, Transfer};
use crate::error::{Error, Result};
use crate::memory::{DeviceState, HostBuffer, Unread, chunk_len};
use crate::thread;

/// Copies a range that is to be read to a slice of its length.
pub(crate) fn read_contents(want: &BorrowRequest, to: &mut [u8], stream: &Stream) -> Result<()> {
    let stream_state = stream.state(&want.header.memory)?;
    if to.is_empty() {
        return RawGuard::one(want, stream).map(drop);
    }
    stream_state.refuse_capture()?;
    thread::note_use();
    let is_stored = || want.header.lock().is_stored(&want.header.memory);
    if !is_stored() {
        match RawGuard::one(want, stream) {
            // It has been recomputed on the host, or has been evicted meanwhile.
            Err(Error::OutOfMemory(_)) if is_stored() => {}
            raw => return download_slice(raw?, to),
        }
    }
    let _lock = stream.with_waiting(std::slice::from_ref(want), || RangeLock::new(want))?;
    read_locked(want, to, stream)
}

/// Reads a range that the caller has locked, one run at a time.
pub(crate) fn read_locked(want: &BorrowRequest, mut to: &mut [u8], stream: &Stream) -> Result<()> {
    let mut start = want.range.start;
    while !to.is_empty() {
        let (len, unread) = want.header.read_run(start, to)?;
        let run;
        (run, to) = to.split_at_mut(len);
        match unread {
            Unread::Nothing => {}
            Unread::NeedsGuard => {
                let part =
                    BorrowRequest::new(want.header, start..start + len, want.access, want.purpose);
                download_slice(RawGuard::try_one(&part, stream)?, run)?;
            }
            Unread::InWindow(window, offset) => {
                let (header, range) = (&window.header, offset..offset + len);
                // This keeps a resident window from being evicted before it is guarded.
                let part = BorrowRequest::new(header, range, want.access, want.purpose);
                let _lock = RangeLock::new(&part)?;
                read_locked(&part, run, stream)?;
            }
        }
        start += len;
    }
    Ok(())
}

/// Copies from a guard's range, with the next chunk on its way while one is read out.
fn download_slice(raw: RawGuard, bytes: &mut [u8]) -> Result<()> {
    let (memory, address, stream) =
        (&**raw.stream.memory(), raw.borrow.address, raw.stream_state.id());
    if memory.driver().info().immediate {
        let (to, len) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        let copy = Transfer { direction: Direction::Down, to, from: address, len };
        // SAFETY: the guard keeps the source valid, and the copy is over when the call returns.
        return memory.driver().call(|device| unsafe { device.copy(copy, raw.stream_state.raw()) });
    }
    let step = chunk_len(bytes.len());
    Team::with(bytes.len(), |team| {
        let mut read_out = |(buffer, chunk): (HostBuffer<&DeviceState>, &mut [u8])| {
            // SAFETY: the buffer is this function's alone, and as long as the chunk.
            let from = unsafe { buffer.elements(chunk.len(), false)?.as_ref() };
            team.copy(chunk, from);
            Ok(())
        };
        let mut on_its_way = None;
        for (chunk, from) in bytes.chunks_mut(step).zip((address..).step_by(step)) {
            let mut buffer = HostBuffer::new(memory, chunk.len())?;
            // SAFETY: the buffer is as long as the chunk, and the guard orders and stamps the array.
            unsafe { buffer.transfer(Direction::Down, from, chunk.len(), stream) }?;
            on_its_way.replace((buffer, chunk)).map_or(Ok(()), &mut read_out)?;
        }
        // Other threads may use the array, or its memory, while this one waits.
        drop(raw);
        on_its_way.map_or(Ok(()), read_out)
    })
}

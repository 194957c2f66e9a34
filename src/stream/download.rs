//! Reads an array into a slice, from the device or from where it is on the host.

use super::Stream;
use super::borrow::BorrowRequest;
use super::raw_guard::RawGuard;
use crate::backend::team::{self, Team};
use crate::backend::{Direction, Transfer};
use crate::error::{Error, Result};
use crate::memory::{Backing, DeviceState, HostBuffer, Residency, chunk_len};
use crate::thread;

/// Copies a range that is to be read to a slice of its length.
pub(crate) fn read_contents(want: &BorrowRequest, to: &mut [u8], stream: &Stream) -> Result<()> {
    let stream_state = stream.state(&want.header.memory)?;
    if !to.is_empty() {
        stream_state.refuse_capture()?;
    }
    thread::note_use();
    if read_backing(want, to)? {
        return Ok(());
    }
    download_slice(RawGuard::one(want, stream)?, to)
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

/// Reads an array that is off the device, where it is. Returns false if it is not.
fn read_backing(want: &BorrowRequest, to: &mut [u8]) -> Result<bool> {
    let (header, range) = (want.header, want.range.clone());
    let (memory, order) = (&header.memory, &header.memory.order);
    loop {
        let state = header.lock_settled();
        let spill = match &state.residency {
            _ if want.finds_freed(&state) => return Err(Error::Freed),
            _ if to.is_empty() => return Ok(true),
            Residency::Elsewhere(Backing::Original(data)) => {
                team::copy(to, &(**data).as_ref()[range]);
                return Ok(true);
            }
            Residency::Elsewhere(Backing::Spill(spill)) => spill,
            _ => return Ok(false),
        };
        let mut unfinished = spill.fences();
        order.prune(&mut unfinished);
        if unfinished.is_empty() {
            // SAFETY: the fences have passed, and the lock keeps new copies from starting.
            return unsafe { memory.spills.read(spill, range.start, to, order) }.map(|()| true);
        }
        drop(state);
        order.finish_all(&unfinished)?;
    }
}

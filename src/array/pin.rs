//! Lasting raw addresses.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::Array;
use crate::error::Result;
use crate::memory::{Access, ArrayHeader};
use crate::stream::{Borrow, BorrowRequest, Purpose, Stream, StreamState};

/// Keeps an array at one device address, for code that holds on to raw pointers.
///
/// The address may be read and written by work on the streams that the pin names, which start
/// behind all earlier work on the array. Guards and copies still work, and follow what those
/// streams have been given so far; the holder orders its own later work against theirs. The block
/// is reused only after the work that the streams have when the pin drops.
///
/// A pin keeps its array alive, can be sent to another thread, and leaks the block if forgotten.
///
/// ```
/// # let rt = gpugc::Runtime::builder().build()?;
/// # let stream = rt.stream()?;
/// let array = rt.zeros::<f32>(1024, &stream)?;
/// let pin = array.pin(&stream)?;
/// rt.release_all()?; // evicts all but pinned arrays
/// assert_eq!(array.read(&stream)?.address(), pin.address());
/// # Ok::<(), gpugc::Error>(())
/// ```
pub struct Pin {
    users: SmallVec<[User; 1]>,
    header: Arc<ArrayHeader>,
    range: Range<usize>,
    access: Access,
}

/// One stream of a pin. The borrow is the first field, so that it ends while the stream is open.
struct User {
    borrow: Borrow,
    stream_state: Arc<StreamState>,
    waited: bool,
}

impl<T: Pod> Array<T> {
    /// Pins the array for use on `stream`. It counts as written from then on.
    pub fn pin(&self, stream: &Stream) -> Result<Pin> {
        self.pin_for(Access::Write, stream)
    }

    /// As [`pin`](Self::pin), for work that only reads. The array keeps any copy that it has on the
    /// host, so evicting it afterwards moves nothing. A write through the address may be lost.
    pub fn pin_for_reading(&self, stream: &Stream) -> Result<Pin> {
        self.pin_for(Access::Read, stream)
    }

    fn pin_for(&self, access: Access, stream: &Stream) -> Result<Pin> {
        let (header, range) = (Arc::clone(&self.handle), self.bytes());
        let mut pin = Pin { users: SmallVec::new(), header, range, access };
        pin.add_stream(stream)?;
        Ok(pin)
    }
}

impl Pin {
    /// The device address of the first element, or zero if there is none.
    pub fn address(&self) -> u64 {
        self.users.first().map_or(0, |user| user.borrow.address as u64)
    }

    /// Names one more stream that uses the address, and puts it behind the others' work so far.
    pub fn add_stream(&mut self, stream: &Stream) -> Result<()> {
        self.name(stream, Purpose::Pin)
    }

    /// As [`add_stream`](Self::add_stream), for a stream that the holder orders itself, as with
    /// PyTorch's `record_stream`. The stream waits for nothing, and it works after `unsafe_free`.
    pub fn record_stream(&mut self, stream: &Stream) -> Result<()> {
        self.name(stream, Purpose::PinWithoutWaiting)
    }

    fn name(&mut self, stream: &Stream, purpose: Purpose) -> Result<()> {
        let stream_state = stream.state(&self.header.memory)?;
        let waited = purpose == Purpose::Pin;
        let named = self
            .users
            .iter()
            .position(|user| user.stream_state.reference == stream_state.reference);
        let empty = self.users.first().is_some_and(|user| user.borrow.address == 0);
        if empty || named.is_some_and(|named| self.users[named].waited || !waited) {
            return Ok(());
        }
        let (header, range) = (&self.header, self.range.clone());
        let want = BorrowRequest::new(header, range, self.access, purpose);
        let mut borrow = Borrow::for_pin(&want, stream)?;
        borrow.commit();
        let user = User { borrow, stream_state: Arc::clone(&stream_state), waited };
        match named {
            Some(named) => self.users[named] = user,
            None => self.users.push(user),
        }
        Ok(())
    }
}

impl Drop for Pin {
    #[inline]
    fn drop(&mut self) {
        if let Some(user) = self.users.first()
            && self.header.handles() > 0
            && !self.range.is_empty()
        {
            // Ending a pin writes nothing. One that writes left the array dirty when it began.
            let (header, range) = (&self.header, self.range.clone());
            let want = BorrowRequest::new(header, range, Access::Read, Purpose::Pin);
            user.stream_state.note_unpinning(&want);
        }
    }
}

impl fmt::Debug for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = format_args!("{:#x}", self.address());
        f.debug_struct("Pin").field("address", &address).field("bytes", &self.range.len()).finish()
    }
}

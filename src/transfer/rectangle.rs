//! Copies rectangles: rows that lie a pitch apart.
//!
//! A guard covers everything from a rectangle's first element to its last. So the rows go in bands,
//! and an array that is larger than the budget needs only one band's span on the device. On the host's
//! side each band is packed in a page-locked buffer, and the device copies it with one call.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;

use crate::array::Array;
use crate::backend::{Direction, Rows, Transfer};
use crate::error::{Error, Result};
use crate::memory::{Access, DeviceState, HostBuffer};
use crate::space::Fit;
use crate::stream::{BorrowRequest, RangeLock, RawGuard, Stream, read_locked};
use crate::tuning::COPY_CHUNK;

/// The shape of a copy between two images or matrices, in elements. It starts at the first element of
/// each side, so take a view or a subslice to start elsewhere.
///
/// ```
/// # let rt = gpugc::Runtime::builder().build()?;
/// # let stream = rt.stream()?;
/// let image = rt.zeros::<u8>(4 * 3, &stream)?; // three rows of four
/// let tile = gpugc::Rectangle { width: 2, height: 2, from_pitch: 2, to_pitch: 4 };
/// image.slice(4 + 1..)?.copy_rectangle_from(&[1, 2, 3, 4], tile, &stream)?;
/// assert_eq!(image.to_vec(&stream)?, [0, 0, 0, 0, 0, 1, 2, 0, 0, 3, 4, 0]);
/// # Ok::<(), gpugc::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rectangle {
    /// The length of a row.
    pub width: usize,
    /// The number of rows.
    pub height: usize,
    /// The distance between the starts of two rows in the source. It is at least the width.
    pub from_pitch: usize,
    /// The same in the target.
    pub to_pitch: usize,
}

impl Rectangle {
    /// The same in bytes, once it is known to fit sides of these lengths. `None` if it is empty.
    fn in_bytes<T>(self, from_len: usize, to_len: usize) -> Result<Option<Self>> {
        let Self { width, height, .. } = self;
        if width == 0 || height == 0 {
            return Ok(None);
        }
        let mut pitches = [(self.from_pitch, from_len), (self.to_pitch, to_len)];
        for (pitch, len) in &mut pitches {
            *pitch = if height == 1 { width } else { *pitch };
            if *pitch < width {
                let cause = format_args!("{pitch} is less than the rectangle's width, {width}");
                return Err(Error::bad_setting("pitch", cause));
            }
            let end = (height - 1).saturating_mul(*pitch).saturating_add(width);
            if end > *len {
                return Err(Error::OutOfBounds { start: 0, end, len: *len });
            }
        }
        let [from_pitch, to_pitch] = pitches.map(|(pitch, _)| pitch * size_of::<T>());
        let width = width * size_of::<T>();
        Ok((width > 0).then_some(Self { width, height, from_pitch, to_pitch }))
    }

    /// Cuts it into bands of whole rows, whose span at `pitch` is at most `len` if it can be. A row
    /// that is longer than that is cut too.
    fn bands(self, pitch: usize, len: usize) -> impl Iterator<Item = Band> {
        let (rows, columns) = ((len / pitch).max(1), self.width.min(len));
        (0..self.height).step_by(rows).flat_map(move |row| {
            (0..self.width).step_by(columns).map(move |column| {
                let (count, width) =
                    (rows.min(self.height - row), columns.min(self.width - column));
                let span = |pitch| {
                    let start = row * pitch + column;
                    start..start + (count - 1) * pitch + width
                };
                let rows = Rows { count, from_pitch: self.from_pitch, to_pitch: self.to_pitch };
                Band { width, rows, from: span(self.from_pitch), to: span(self.to_pitch) }
            })
        })
    }
}

/// Some rows, with their spans on both sides.
struct Band {
    width: usize,
    rows: Rows,
    from: Range<usize>,
    to: Range<usize>,
}

impl Band {
    fn packed_len(&self) -> usize {
        self.width * self.rows.count
    }

    /// Rows that leave no gaps need none of the target's old contents.
    fn access(&self) -> Access {
        if self.packed_len() == self.to.len() { Access::Overwrite } else { Access::Write }
    }
}

impl<T: Pod> Array<T> {
    /// Replaces a rectangle of the array with one of a slice, in stream order. A failure may leave
    /// some rows replaced, and another thread may see that too.
    pub fn copy_rectangle_from(&self, from: &[T], shape: Rectangle, stream: &Stream) -> Result<()> {
        self.refuse_capture(stream)?;
        let Some(shape) = shape.in_bytes::<T>(from.len(), self.len)? else { return Ok(()) };
        let (memory, from) = (&*self.handle.memory, bytemuck::cast_slice::<T, u8>(from));
        for band in shape.bands(shape.to_pitch, band_len(memory)) {
            let mut buffer = HostBuffer::new(memory, band.packed_len())?;
            // SAFETY: the buffer is this function's alone.
            let packed = unsafe { buffer.elements::<u8>(band.packed_len(), true)?.as_mut() };
            for (to, row) in
                packed.chunks_mut(band.width).zip(from[band.from.clone()].chunks(shape.from_pitch))
            {
                to.copy_from_slice(&row[..band.width]);
            }
            let mut raw = RawGuard::one(&self.span(&band.to, band.access()), stream)?;
            let (rows, first) =
                (Rows { from_pitch: band.width, ..band.rows }, (raw.borrow.address, band.width));
            // SAFETY: the rows lie in the buffer and in the guard's range, which it orders and stamps.
            let queued =
                unsafe { buffer.transfer_rows(Direction::Up, first, rows, raw.stream_state.id()) };
            raw.commit_after(queued.map(drop))?;
        }
        Ok(())
    }

    /// Copies a rectangle of the array to one of a slice, waiting for earlier writes. An array that is
    /// not resident is read where it is.
    pub fn copy_rectangle_to(&self, to: &mut [T], shape: Rectangle, stream: &Stream) -> Result<()> {
        self.refuse_capture(stream)?;
        let Some(shape) = shape.in_bytes::<T>(self.len, to.len())? else { return Ok(()) };
        let (memory, to) = (&*self.handle.memory, bytemuck::cast_slice_mut::<T, u8>(to));
        for band in shape.bands(shape.from_pitch, band_len(memory)) {
            let want = self.span(&band.from, Access::Read);
            let rows =
                to[band.to.clone()].chunks_mut(shape.to_pitch).map(|row| &mut row[..band.width]);
            if self.handle.lock().is_stored(memory) {
                let _lock =
                    stream.with_waiting(std::slice::from_ref(&want), || RangeLock::new(&want))?;
                for (row, start) in rows.zip(want.range.clone().step_by(shape.from_pitch)) {
                    read_locked(&want.part(start..start + band.width), row, stream)?;
                }
                continue;
            }
            let mut buffer = HostBuffer::new(memory, band.packed_len())?;
            let raw = RawGuard::one(&want, stream)?;
            let (packed, first) =
                (Rows { to_pitch: band.width, ..band.rows }, (raw.borrow.address, band.width));
            // SAFETY: the rows lie in the buffer and in the guard's range, which it orders and stamps.
            unsafe { buffer.transfer_rows(Direction::Down, first, packed, raw.stream_state.id()) }?;
            drop(raw);
            // SAFETY: the buffer is this function's alone.
            let packed = unsafe { buffer.elements::<u8>(band.packed_len(), false)?.as_ref() };
            rows.zip(packed.chunks(band.width)).for_each(|(to, from)| to.copy_from_slice(from));
        }
        Ok(())
    }

    /// Queues a copy of a rectangle from another array, which may be of another runtime. It may also be
    /// this array, even if the rectangles overlap. A failure may leave some rows replaced, and another
    /// thread may see that too.
    pub fn copy_rectangle_from_array(
        &self,
        from: &Self,
        shape: Rectangle,
        stream: &Stream,
    ) -> Result<()> {
        let (memory, caller) = (stream.memory(), Location::caller());
        stream.state(&self.handle.memory)?;
        let Some(shape) = shape.in_bytes::<T>(from.len, self.len)? else { return Ok(()) };
        let (to, from) = (self.cast::<u8>()?, from.cast::<u8>()?);
        let temporary = |len| Array::<u8>::allocate(memory, len, Fit::Quick, stream, caller);
        if !Arc::ptr_eq(&from.handle.memory, memory) {
            return shape.bands(shape.from_pitch, memory.band_len()).try_for_each(|band| {
                let (span, height) = (temporary(band.from.len())?, band.rows.count);
                span.copy_from_array(&from.slice(band.from)?, stream)?;
                let rows = Rectangle { width: band.width, height, ..shape };
                to.slice(band.to)?.copy_rows(&span, rows, stream)
            });
        }
        let end =
            |side: &Array<u8>, pitch| side.bytes().start + (shape.height - 1) * pitch + shape.width;
        let overlap = from.bytes().start.max(to.bytes().start)
            < end(&from, shape.from_pitch).min(end(&to, shape.to_pitch));
        if !(from.shares_storage(&to) && overlap) {
            return to.copy_rows(&from, shape, stream);
        }
        let packed = temporary(shape.width * shape.height)?;
        packed.copy_rows(&from, Rectangle { to_pitch: shape.width, ..shape }, stream)?;
        to.copy_rows(&packed, Rectangle { from_pitch: shape.width, ..shape }, stream)
    }

    /// The shape is in bytes and fits both arrays, which are the stream's runtime's and do not overlap.
    fn copy_rows(&self, from: &Self, shape: Rectangle, stream: &Stream) -> Result<()> {
        let (memory, stream_state) = (stream.memory(), stream.state(stream.memory())?);
        for band in shape.bands(shape.from_pitch.max(shape.to_pitch), memory.band_len()) {
            let wants = [from.span(&band.from, Access::Read), self.span(&band.to, band.access())];
            let mut guards = RawGuard::all(&wants, stream)?;
            let (from, to, len) = (guards[0].borrow.address, guards[1].borrow.address, band.width);
            let (first, raw) =
                (Transfer { direction: Direction::Within, to, from, len }, stream_state.raw());
            // SAFETY: the rows lie in the guards' ranges, which those keep valid, apart and ordered.
            let queued =
                memory.driver().call(|device| unsafe { device.copy_rows(first, band.rows, raw) });
            guards[1].commit_after(queued.inspect_err(|it| stream_state.fail_capture(it)))?;
        }
        Ok(())
    }

    /// A request for some of the view's bytes.
    fn span(&self, bytes: &Range<usize>, access: Access) -> BorrowRequest<'_> {
        let start = self.bytes().start;
        self.want_for_copy(access).part(start + bytes.start..start + bytes.end)
    }
}

fn band_len(memory: &DeviceState) -> usize {
    memory.band_len().min(COPY_CHUNK)
}

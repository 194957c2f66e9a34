//! Copies a range of an array from wherever its bytes are, without loading the array.
//!
//! The range is taken one *run* at a time: some bytes that lie together, in the block, in a piece of
//! a spill, in a window or in the caller's data. A run is found under the array's lock. If it is in
//! the block or on the host, its copy is queued there. Any other is read once the lock is released.

use std::ops::Range;
use std::sync::Arc;

use super::DeviceState;
use super::header::ArrayHeader;
use super::host_buffer::upload_stored;
use super::residency::{Backing, Residency};
use super::state::ArrayState;
use super::windows::{Owner, Window};
use crate::backend::team::Team;
use crate::backend::{Address, Direction, Transfer};
use crate::error::{Error, Result};
use crate::order::{Fences, Stamp, StreamRef};
use crate::space::ArrayIndex;
use crate::spill::{Found, Stored, read_piece};

enum Run<'a> {
    /// In a piece of a spill, with the work on that.
    Host(Address, &'a mut Fences),
    Later(Later),
}

/// A run that is read with no lock held.
enum Later {
    Stored(Stored),
    /// From this offset of a window, which the run keeps alive.
    Window(Arc<Window>, usize),
    /// From this offset of the array that a window is for.
    Array(ArrayIndex, usize),
    Zeros,
    /// Padding, or bytes that are superseded.
    Nothing,
}

impl Backing {
    /// The length of the range's first run, and where it is.
    fn first_run(&mut self, range: Range<usize>) -> Result<(usize, Run<'_>)> {
        let up_to = |end: usize| end.min(range.end) - range.start;
        let (len, later) = match self {
            Self::Original(data) if range.start >= data.len() => (range.len(), Later::Nothing),
            Self::Original(data) => {
                let len = up_to(data.len());
                (len, Later::Stored(data.slice(range.start..range.start + len)))
            }
            Self::Spill(spill) => match spill.find(range) {
                (len, Found::Host(address, fences)) => {
                    return Ok((len, Run::Host(address, fences)));
                }
                (len, Found::Disk(stored)) => (len, Later::Stored(stored)),
                (len, Found::Gap) => (len, Later::Nothing),
            },
            Self::Windows(windows) => {
                let next = windows.owners.overlapping(&range).next();
                match next.map(|(owned, owner)| (owned.clone(), owner.clone())) {
                    Some((owned, Owner::Window(window))) if owned.start <= range.start => {
                        let offset = window.place_of(&range).start;
                        (up_to(owned.end), Later::Window(window, offset))
                    }
                    Some((owned, _)) if owned.start <= range.start => {
                        (up_to(owned.end), Later::Zeros)
                    }
                    next => {
                        let len = up_to(next.map_or(range.end, |(owned, _)| owned.start));
                        match &mut windows.base {
                            Some(base) => return base.first_run(range.start..range.start + len),
                            None => (len, Later::Zeros),
                        }
                    }
                }
            }
            Self::Array(source) => {
                let (index, covered) = &**source;
                let padding = covered.start % crate::space::ALIGNMENT;
                match range.start.checked_sub(padding) {
                    None => (up_to(padding), Later::Nothing),
                    Some(skipped) if skipped >= covered.len() => (range.len(), Later::Nothing),
                    Some(skipped) => {
                        let len = up_to(padding + covered.len());
                        (len, Later::Array(*index, covered.start + skipped))
                    }
                }
            }
            Self::Recipe => return Err(Error::dropped()),
        };
        Ok((len, Run::Later(later)))
    }
}

/// Where a range is copied to, on this device or a peer.
///
/// Whoever makes one has put both streams behind all work on the bytes, and stamps those afterwards.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    memory: &'a DeviceState,
    address: Address,
    /// The stream for the bytes that come from the host.
    link: StreamRef,
    /// The stream for those on a device. They may have to wait for kernels, which would hold up the
    /// link.
    device: StreamRef,
}

impl<'a> Target<'a> {
    /// # Safety
    ///
    /// The bytes that are copied fit at `address`, where nothing else uses them, and neither stream
    /// is capturing. Both are behind all earlier work there, and the caller stamps the bytes with both
    /// afterwards, even after an error.
    pub(crate) unsafe fn new(
        memory: &'a DeviceState,
        address: Address,
        [link, device]: [StreamRef; 2],
    ) -> Self {
        Self { memory, address, link, device }
    }

    /// Queues a copy behind `fences`, which are the source's. Returns a stamp for it, in the source's
    /// terms too.
    ///
    /// # Safety
    ///
    /// The source's bytes are valid, the fences cover their writes, and the caller stamps them.
    unsafe fn copy(
        &self,
        direction: Direction,
        (source, from, len): (&DeviceState, Address, usize),
        fences: &Fences,
    ) -> Result<Stamp> {
        let stream = if direction == Direction::Up { self.link } else { self.device };
        let copy = Transfer { direction, to: self.address, from, len };
        // SAFETY: the caller vouches for the source, and the maker of `self` for the target.
        unsafe { self.memory.order.copy_behind(copy, stream, &source.order, fences) }
    }

    fn advance(&mut self, len: usize) {
        self.address += len;
    }
}

impl ArrayState {
    /// Queues the copy of a range of its block.
    fn copy_block_to(
        &mut self,
        range: Range<usize>,
        target: Target,
        memory: &DeviceState,
    ) -> Result<()> {
        let from = self.block().ok_or(Error::Freed)?.address + range.start;
        let mut fences = self.usage.writes.clone();
        for group in self.borrows.clashing(range.clone(), false) {
            if group.holder.is_guard() {
                return Err(Error::Conflict);
            }
            // A pin has not stamped the array yet.
            fences.add(memory.order.stamp(group.stream.id));
        }
        // SAFETY: the lock keeps the block in place, no guard is writing the range, and the stamp
        // puts later work behind the copy.
        let stamp = unsafe { target.copy(Direction::Within, (memory, from, range.len()), &fences) };
        self.usage.read(stamp?, false);
        Ok(())
    }
}

impl Run<'_> {
    /// Queues the copy if that can be done under the lock, and otherwise returns the run.
    fn queue(self, len: usize, target: Target, memory: &DeviceState) -> Result<Option<Later>> {
        match self {
            Self::Host(address, fences) => {
                // SAFETY: the run lies in the piece, whose fences are replaced by the copy's stamp.
                let stamp = unsafe { target.copy(Direction::Up, (memory, address, len), fences) }?;
                *fences = stamp.into();
                Ok(None)
            }
            Self::Later(later) => Ok(Some(later)),
        }
    }
}

impl Later {
    fn copy_to(self, len: usize, target: Target, memory: &DeviceState) -> Result<()> {
        let order = &target.memory.order;
        match self {
            Self::Stored(stored) => {
                let upload =
                    || upload_stored(target.memory, &stored, target.address, target.link.id);
                let queued = order.end_batch(target.link.id).and_then(|()| upload());
                stored.release();
                queued
            }
            Self::Window(window, start) => window.header.copy_to(start..start + len, target),
            Self::Array(index, start) => {
                memory.table.get(index).ok_or(Error::Freed)?.copy_to(start..start + len, target)
            }
            Self::Zeros => {
                order.end_batch(target.device.id)?;
                let stream = order.raw_stream(target.device.id);
                // SAFETY: the maker of the target vouches for its bytes and their order.
                order.driver.call(|device| unsafe { device.zero(target.address, len, stream) })
            }
            Self::Nothing => Ok(()),
        }
    }
}

impl Backing {
    /// Queues the copy of the first `len` bytes of a backing that no array has at the moment.
    pub(super) fn copy_to(
        &mut self,
        len: usize,
        mut target: Target,
        memory: &DeviceState,
    ) -> Result<()> {
        let mut done = 0;
        while done < len {
            let (run_len, run) = self.first_run(done..len)?;
            if let Some(later) = run.queue(run_len, target, memory)? {
                later.copy_to(run_len, target, memory)?;
            }
            done += run_len;
            target.advance(run_len);
        }
        Ok(())
    }
}

/// What is left to do about the first bytes of a range, after [`ArrayHeader::read_run`].
pub(crate) enum Unread {
    Nothing,
    /// They are in the array's block, or only its recipe can make them.
    NeedsGuard,
    /// They are at this offset of a window.
    InWindow(Arc<Window>, usize),
}

impl ArrayHeader {
    /// Queues the copy of a range. Unless the caller has locked that, the copy may mix the contents
    /// from before and after another thread's write.
    pub(crate) fn copy_to(&self, mut range: Range<usize>, mut target: Target) -> Result<()> {
        while !range.is_empty() {
            let mut state = self.lock_as_source();
            let (len, later) = match &mut state.residency {
                Residency::Elsewhere(backing) => {
                    let (len, run) = backing.first_run(range.clone())?;
                    (len, run.queue(len, target, &self.memory)?)
                }
                Residency::Blank => return Ok(()),
                _ => return state.copy_block_to(range, target, &self.memory),
            };
            drop(state);
            later.map_or(Ok(()), |later| later.copy_to(len, target, &self.memory))?;
            range.start += len;
            target.advance(len);
        }
        Ok(())
    }

    /// Reads the first run from `start` on into `to`, if the host can reach it. Returns its length.
    pub(crate) fn read_run(&self, start: usize, to: &mut [u8]) -> Result<(usize, Unread)> {
        let order = &self.memory.order;
        let (len, later) = loop {
            let mut state = self.lock_settled();
            let backing = match &mut state.residency {
                Residency::Elsewhere(Backing::Recipe | Backing::Array(_)) => None,
                Residency::Elsewhere(backing) => Some(backing),
                _ => None,
            };
            let Some(backing) = backing else { return Ok((to.len(), Unread::NeedsGuard)) };
            let (len, address, fences) = match backing.first_run(start..start + to.len())? {
                (len, Run::Host(address, fences)) => (len, address, fences),
                (len, Run::Later(later)) => break (len, later),
            };
            order.prune(fences);
            if fences.is_empty() {
                // SAFETY: the fences have passed, and the lock keeps the piece as it is.
                unsafe { read_piece(address, &mut to[..len], order) }?;
                return Ok((len, Unread::Nothing));
            }
            let unfinished = fences.clone();
            drop(state);
            order.finish_all(&unfinished)?;
        };
        match later {
            Later::Stored(stored) => {
                let read = Team::with(len, |team| stored.read(0, &mut to[..len], team));
                stored.release();
                read?;
            }
            Later::Window(window, offset) => return Ok((len, Unread::InWindow(window, offset))),
            Later::Zeros | Later::Nothing | Later::Array(..) => to[..len].fill(0),
        }
        Ok((len, Unread::Nothing))
    }
}

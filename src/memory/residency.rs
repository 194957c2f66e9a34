//! Where an array's contents are, and the steps from one such place to another.
//!
//! These only change the state. `migrate` queues the copies that go with them.

use std::mem;
use std::ops::Range;

use super::DeviceState;
use super::windows::Windows;
use crate::space::{ArrayIndex, Block};
use crate::spill::{Spill, Stored};

/// Where an array's contents are.
pub(crate) enum Residency {
    Device(Block, Contents),
    Elsewhere(Backing),
    /// A thread is bringing them to the device, without the array's lock. That thread has the block
    /// and the backing; others that need the contents wait in `ArrayHeader::lock_settled`.
    InTransit,
    /// There is no block, and nothing to preserve: the array is empty, or was never used.
    Blank,
    /// `unsafe_free` or `discard` gave them up.
    Freed,
}

/// What the block of a resident array holds.
pub(crate) enum Contents {
    /// Nothing that anyone has seen, so eviction needs no copy.
    Blank,
    /// The only copy.
    Dirty,
    /// The same as the backing, so eviction needs no copy.
    Clean(Backing),
    /// Nothing yet: the block was taken for an overwrite, which may still back out.
    Unloaded(Backing),
    /// As `Clean`, after `unsafe_free`. The block goes when the last borrow ends.
    Unwanted(Backing),
    /// The array was freed while it was borrowed. The block goes when the last borrow ends.
    Freed,
}

/// Where an array's contents can be had from, other than the device.
pub(crate) enum Backing {
    /// The data that the array was made from.
    Original(Box<Stored>),
    Spill(Box<Spill>),
    /// The array is on the device in part, or has been written in parts.
    Windows(Box<Windows>),
    /// For a window that has not been written: the array and the range that it is for.
    Array(Box<(ArrayIndex, Range<usize>)>),
    /// The array is dropped, and the recipe of its value makes the contents again.
    Recipe,
}

impl Backing {
    /// Whether it is the caller's data, which nothing has changed.
    pub(super) fn is_original(&self) -> bool {
        match self {
            Self::Windows(windows) => windows.is_original(),
            other => matches!(other, Self::Original(_)),
        }
    }

    /// The host memory that it takes, without that of any windows.
    pub(super) fn host_bytes(&self) -> usize {
        match self {
            Self::Original(data) => data.host_bytes(),
            Self::Spill(spill) => spill.host_bytes(),
            Self::Windows(windows) => windows.base.as_ref().map_or(0, Self::host_bytes),
            Self::Array(_) | Self::Recipe => 0,
        }
    }

    fn spill_mut(&mut self) -> Option<&mut Spill> {
        match self {
            Self::Spill(spill) => Some(spill),
            Self::Windows(windows) => windows.base.as_mut()?.spill_mut(),
            _ => None,
        }
    }

    /// Forgets any windows. `None` if they had some of the contents.
    pub(super) fn without_windows(self, memory: &DeviceState) -> Option<Self> {
        match self {
            Self::Windows(windows) => windows.into_base(memory),
            other => Some(other),
        }
    }
}

impl Contents {
    fn into_backing(self) -> Option<Backing> {
        match self {
            Self::Clean(backing) | Self::Unloaded(backing) | Self::Unwanted(backing) => {
                Some(backing)
            }
            Self::Blank | Self::Dirty | Self::Freed => None,
        }
    }
}

impl Residency {
    #[inline(always)]
    pub(crate) fn block(&self) -> Option<&Block> {
        match self {
            Self::Device(block, _) => Some(block),
            _ => None,
        }
    }

    pub(crate) fn backing(&self) -> Option<&Backing> {
        use Contents::{Clean, Unloaded, Unwanted};
        match self {
            Self::Elsewhere(backing)
            | Self::Device(_, Clean(backing) | Unloaded(backing) | Unwanted(backing)) => {
                Some(backing)
            }
            _ => None,
        }
    }

    pub(super) fn spill_mut(&mut self) -> Option<&mut Spill> {
        match self {
            Self::Elsewhere(backing)
            | Self::Device(_, Contents::Clean(backing) | Contents::Unloaded(backing)) => {
                backing.spill_mut()
            }
            _ => None,
        }
    }

    pub(crate) fn is_freed(&self) -> bool {
        matches!(self, Self::Freed | Self::Device(_, Contents::Freed))
    }

    pub(crate) fn is_unloaded(&self) -> bool {
        matches!(self, Self::Device(_, Contents::Unloaded(_)))
    }

    /// Takes a block without filling it.
    #[inline(always)]
    pub(super) fn set_block(&mut self, block: Block) {
        debug_assert!(matches!(self, Self::Blank | Self::Elsewhere(_)));
        let contents = match mem::replace(self, Self::Blank) {
            Self::Elsewhere(backing) => Contents::Unloaded(backing),
            _ => Contents::Blank,
        };
        *self = Self::Device(block, contents);
    }

    /// Gives up the block, which the caller has saved if it is dirty.
    #[inline(always)]
    pub(super) fn take_block(&mut self) -> Option<Block> {
        self.block()?;
        let Self::Device(block, contents) = mem::replace(self, Self::Blank) else { return None };
        match contents {
            Contents::Blank | Contents::Dirty => {}
            Contents::Freed => *self = Self::Freed,
            Contents::Clean(backing)
            | Contents::Unloaded(backing)
            | Contents::Unwanted(backing) => {
                *self = Self::Elsewhere(backing);
            }
        }
        Some(block)
    }

    /// Makes the block the only copy, if there are two.
    pub(crate) fn drop_backing(&mut self, memory: &DeviceState) {
        if self.block().is_some() && self.backing().is_some() {
            self.forget(Contents::Dirty, Self::Blank, memory);
        }
    }

    /// Releases a spill that the block has a copy of.
    pub(crate) fn drop_clean_spill(&mut self, memory: &DeviceState) {
        if let Self::Device(_, Contents::Clean(Backing::Spill(_))) = self {
            self.drop_backing(memory);
        }
    }

    /// Releases any backing. An array with a block gets the contents `resident`, and one without
    /// becomes `absent`.
    pub(super) fn forget(&mut self, resident: Contents, absent: Self, memory: &DeviceState) {
        let backing = match self {
            Self::Device(_, contents) => mem::replace(contents, resident).into_backing(),
            _ => match mem::replace(self, absent) {
                Self::Elsewhere(backing) => Some(backing),
                _ => None,
            },
        };
        backing.into_iter().for_each(|backing| backing.release(memory));
    }

    /// Carries out `unsafe_free` or, without `keep_original`, `discard`. The block stays for now.
    pub(super) fn free(&mut self, keep_original: bool, memory: &DeviceState) {
        if !(keep_original && self.backing().is_some_and(Backing::is_original)) {
            self.forget(Contents::Freed, Self::Freed, memory);
        } else if let Self::Device(_, contents) = self {
            *contents = match mem::replace(contents, Contents::Blank) {
                Contents::Clean(original) => Contents::Unwanted(original),
                other => other,
            };
        } else if let Self::Elsewhere(backing) = mem::replace(self, Self::Freed) {
            *self = backing.without_windows(memory).map_or(Self::Freed, Self::Elsewhere);
        }
    }
}

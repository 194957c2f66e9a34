//! Growing and shrinking arrays.
//!
//! An array that grows gets an eighth more storage than it needs, so appending copies each element
//! about nine times in all. If the old and the new storage would not both fit, the array is evicted
//! and its capacity raised where it is, and its next guard loads it into a larger block.

use std::panic::Location;

use bytemuck::Pod;

use crate::array::{Array, Extent, byte_len};
use crate::error::{Error, Result};
use crate::memory::Access;
use crate::space::{ALIGNMENT, Fit};
use crate::stream::{RangeLock, Stream};
use crate::tuning::GROWTH_SHARE;

impl<T: Pod> Array<T> {
    /// Changes the length to `len`, keeping the first elements and setting any new ones to zero.
    /// Appending this way takes amortised constant time, and works for an array of over half the
    /// budget. If it fails, the array is as it was.
    ///
    /// As with `Arc::make_mut`, an array that is not [unique](Self::is_unique) first gets storage of
    /// its own. Its earlier clones and views keep the old one.
    ///
    /// ```
    /// # let rt = gpugc::Runtime::builder().build()?;
    /// # let stream = rt.stream()?;
    /// let mut cache = rt.array(vec![1, 2])?;
    /// cache.resize(4, &stream)?;
    /// cache.slice(3..)?.copy_from(&[9], &stream)?;
    /// assert_eq!(cache.to_vec(&stream)?, [1, 2, 0, 9]);
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    #[track_caller]
    pub fn resize(&mut self, len: usize, stream: &Stream) -> Result<()> {
        let (memory, bytes) = (&self.handle.memory, byte_len::<T>(len)?);
        let stream_state = stream.state(memory)?;
        stream_state.refuse_capture()?;
        let (capacity, is_freed) =
            self.handle.with_state_unchanged(|it| (it.capacity, it.is_freed()));
        if is_freed {
            return Err(Error::Freed);
        }
        let is_own = self.extent == Extent::Whole && self.is_unique();
        let is_roomy = bytes <= capacity && capacity <= (2 * bytes).max(ALIGNMENT);
        let wanted = if len > self.len { with_spare(bytes, memory.budget()) } else { bytes };
        let may_evict = is_own && bytes > capacity && stream_state.allocator.may_evict();
        let has_grown = may_evict && self.grow_off_the_device(wanted)?;
        let mut resized = if is_own && is_roomy || has_grown {
            self.clone()
        } else {
            match self.copy_to_new(len, wanted, stream) {
                Err(Error::OutOfMemory(_)) if wanted > bytes => {
                    self.copy_to_new(len, bytes, stream)
                }
                // It shrinks in place, and keeps its storage.
                Err(Error::OutOfMemory(_)) if is_own && bytes <= capacity => Ok(self.clone()),
                copied => copied,
            }?
        };
        resized.len = len;
        if len > self.len {
            let tail = resized.slice(self.len..)?;
            // The capacity stays raised, so these zeros must need no memory.
            let want = tail.want_for_copy(Access::Overwrite);
            match has_grown.then(|| RangeLock::for_windows(&want)).transpose()?.flatten() {
                Some(lock) => lock.fill_zero(want.range.clone()),
                None => tail.fill_zero(stream)?,
            }
        }
        *self = resized;
        Ok(())
    }

    /// Raises the capacity, if the array is off the device or a copy would not fit beside it. Returns
    /// whether it did.
    fn grow_off_the_device(&self, capacity: usize) -> Result<bool> {
        let (header, memory) = (&self.handle, &*self.handle.memory);
        if capacity > memory.budget().max(memory.spills.capacity()) {
            return Ok(false);
        }
        if header.lock().capacity + capacity > memory.budget() && header.lock().block().is_some() {
            match memory.evict(header) {
                Ok(_) | Err(Error::OutOfHostMemory { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        let mut state = header.lock_settled();
        let can_grow = state.is_usable_in_parts(memory)
            && state.borrows.is_empty()
            && state.try_lose_value(header.index, memory);
        if can_grow {
            // To the eviction policy and the log it is a new array.
            (state.capacity, state.generation) =
                (capacity.next_multiple_of(ALIGNMENT), state.generation + 1);
            memory.with_log(|log, driver| log.freed(header.index, driver));
        }
        Ok(can_grow)
    }

    /// New storage of `capacity` bytes, with a copy of the elements that are to stay.
    #[track_caller]
    fn copy_to_new(&self, len: usize, capacity: usize, stream: &Stream) -> Result<Self> {
        let (memory, source) = (&self.handle.memory, self.handle.source());
        let room = capacity.checked_div(size_of::<T>()).unwrap_or(len);
        let new =
            Self::allocate(memory, room, Fit::Quick, stream, source.unwrap_or(Location::caller()))?;
        let label = self.handle.lock().extras.as_ref().and_then(|extras| extras.label.clone());
        label.into_iter().for_each(|label| new.set_label(&label));
        let kept = len.min(self.len);
        new.slice(..kept)?.copy_from_array(&self.slice(..kept)?, stream)?;
        Ok(new)
    }
}

/// Spare storage never takes an array past the budget, where it could not be guarded whole.
fn with_spare(bytes: usize, budget: usize) -> usize {
    let wanted = bytes.saturating_add(bytes / GROWTH_SHARE).min(isize::MAX as usize);
    if bytes <= budget { wanted.min(budget) } else { wanted }
}

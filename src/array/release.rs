//! Telling the runtime what an array will need: freeing early, and hints on residency.

use bytemuck::Pod;

use super::Array;
use crate::error::{Error, Result};
use crate::memory::{Access, Announcement, Detour, Effort};
use crate::stream::{BorrowRequest, Stream};
use crate::tuning::MOST_ANNOUNCED_STEPS;

impl<T: Pod> Array<T> {
    /// Gives the device's copy to the nursery now, though handles remain. Through a view it frees
    /// the whole array, and calling it twice is harmless. The name is Accelerate's; it is safe.
    ///
    /// An array from [`Runtime::array`](crate::Runtime::array) that was never written or pinned is
    /// uploaded again at its next use. Any other gives [`Error::Freed`] from then on, through every
    /// clone and view. Open guards, pins and graphs keep the block until they end.
    ///
    /// ```
    /// # let rt = gpugc::Runtime::builder().build()?;
    /// # let stream = rt.stream()?;
    /// let (input, output) = (rt.array(vec![1u8])?, rt.zeros::<u8>(1, &stream)?);
    /// input.unsafe_free();
    /// output.unsafe_free();
    /// assert_eq!(input.to_vec(&stream)?, [1]);
    /// assert!(matches!(output.to_vec(&stream), Err(gpugc::Error::Freed)));
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    pub fn unsafe_free(&self) {
        self.free(true);
    }

    /// As [`unsafe_free`](Self::unsafe_free), but drops the host's data too, so that every array
    /// gives [`Error::Freed`] afterwards.
    pub fn discard(&self) {
        self.free(false);
    }

    fn free(&self, keep_original: bool) {
        let header = &self.handle;
        if !header.memory.driver().forked() {
            header.lock_settled().free(keep_original, header.index, &header.memory);
        }
    }

    /// Whether the whole array has a block on the device at this moment.
    pub fn is_resident(&self) -> bool {
        let state = self.handle.lock_unless_forked();
        state.is_some_and(|state| {
            state.block().is_some() && !(state.is_retained() && state.borrows.is_empty())
        })
    }

    /// Starts bringing the whole array to the device for `stream`, beside the stream's work, so
    /// that a later guard has less to wait for. The copy of an array of up to 64 KiB waits for others
    /// to join it, at most until the array is needed. It does nothing for an array that is larger than
    /// the budget.
    pub fn prefetch(&self, stream: &Stream) -> Result<()> {
        let memory = &self.handle.memory;
        let (stream_state, wait) = (stream.state(memory)?, &mut stream.wait_state());
        if self.handle.with_state_unchanged(|it| {
            it.is_usable_in_parts(memory) && it.capacity > memory.budget()
        }) {
            return Ok(());
        }
        let whole = BorrowRequest { range: 0..usize::MAX, ..self.want(Access::Read) };
        stream.with_recomputed(&[whole], || {
            stream_state.make_resident(&self.handle, wait, Effort::Full)
        })
    }

    /// Says when the whole array will be used, so that eviction and prefetching need not guess.
    ///
    /// `steps` are positions in your own schedule, such as the indices of a graph's kernels: number
    /// them one by one, and keep counting from one graph to the next. The runtime works out which
    /// step it has reached from the arrays that you guard. A later call replaces an earlier one,
    /// and after the last step the array is among the first to be evicted. Only the first 65,536
    /// steps are read.
    ///
    /// It is only a hint. It keeps nothing alive, a wrong one costs only time, and
    /// [`Eviction::Lru`](crate::Eviction::Lru) ignores it.
    ///
    /// ```
    /// # let rt = gpugc::Runtime::builder().build()?;
    /// # let stream = rt.stream()?;
    /// let activation = rt.alloc::<f32>(1024, &stream)?;
    /// activation.announce([7, 8, 93]); // written by kernel 7, and read by kernels 8 and 93
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    pub fn announce(&self, steps: impl IntoIterator<Item = u64>) {
        let mut steps: Vec<_> = steps.into_iter().take(MOST_ANNOUNCED_STEPS).collect();
        steps.sort_unstable();
        let (header, memory) = (&self.handle, &*self.handle.memory);
        let Some(mut state) = header.lock_unless_forked() else { return };
        let is_fresh = memory.detours().has(Detour::Learning);
        state.extras.get_or_insert_default().announcement =
            Some(Announcement { steps: steps.into(), is_fresh });
        if is_fresh {
            memory.announced.lock().insert(header.index);
        }
    }

    /// Starts moving the whole array to the host, whether or not automatic eviction is on. Returns
    /// whether it is now off the device: a guard, pin or graph keeps it there. Small arrays go in
    /// batches, as for [`prefetch`](Self::prefetch). One that is cheaper to
    /// [recompute](crate::Runtime::compute) is dropped.
    pub fn evict(&self) -> Result<bool> {
        let memory = &self.handle.memory;
        memory.driver().check()?;
        if self.handle.lock_settled().is_freed() {
            return Err(Error::Freed);
        }
        let is_gone = memory.evict(&self.handle)?;
        memory.demote_spills().map(|()| is_gone)
    }
}

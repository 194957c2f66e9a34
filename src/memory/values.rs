//! Keeps an array and its value in the [lineage](crate::lineage) in step.
//!
//! An array loses its value when it is written, freed or dies. If a dropped array still needs those
//! bytes, they are retained. An array that is freed or dies does that itself, hidden from the
//! program. One that is written first copies them to a spill, which a new hidden array owns. A
//! retained array is evicted like any other, and dies once nothing needs it.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::DeviceState;
use super::header::{ArrayHeader, HeaderRef};
use super::residency::{Backing, Contents, Residency};
use super::state::ArrayState;
use crate::error::{Error, Result};
use crate::lineage::{Place, Price, Release, Releaser, ValueId};
use crate::log::event;
use crate::space::{ArrayIndex, Fenced};
use crate::spill::Stored;

impl ArrayState {
    /// Whether only its recipe can bring its contents back.
    pub(crate) fn is_dropped(&self) -> bool {
        matches!(self.residency, Residency::Elsewhere(Backing::Recipe))
    }

    /// Whether the program is done with it, and it is kept only for dropped arrays.
    pub(crate) fn is_retained(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.is_retained)
    }

    /// How many recomputations have a handle to it.
    pub(crate) fn recomputations_using(&self) -> usize {
        self.extras.as_ref().map_or(0, |extras| extras.recomputations_using)
    }

    /// What evicting it and bringing it back would cost without its recipe.
    pub(crate) fn price_of_copies(&self) -> Price {
        if self.is_dirty() { Price::SPILL } else { Price::LOAD }
    }

    /// Gives up the block of an array with no borrows, if recomputing is within the price.
    pub(crate) fn drop_contents(&mut self, price: Price, memory: &DeviceState) -> Option<Fenced> {
        let value = self.value.filter(|_| self.block().is_some() && self.borrows.is_empty())?;
        if !memory.lineage.try_drop(value, price) {
            return None;
        }
        event!(DEBUG, "evict/drop", bytes = self.capacity);
        self.residency.forget(Contents::Clean(Backing::Recipe), Residency::Blank, memory);
        self.take_block()
    }

    /// Whether no work has ended on it since a write took this value from it.
    pub(crate) fn has_just_replaced(&self, value: ValueId) -> bool {
        self.extras.as_ref().is_some_and(|it| it.replaced == Some((value, self.usage.stamps)))
    }

    /// Whether the array may get a block for an overwrite without its contents being loaded.
    pub(crate) fn may_skip_loading(&mut self, memory: &DeviceState) -> bool {
        self.value.is_none_or(|value| memory.lineage.try_replace(value))
    }

    /// Gives up the array's value, unless its bytes are needed. Returns whether it has none now.
    pub(crate) fn try_lose_value(&mut self, owner: ArrayIndex, memory: &DeviceState) -> bool {
        self.value.take_if(|&mut value| memory.lineage.try_detach(value, owner));
        if let (None, Some(extras)) = (self.value, &mut self.extras) {
            extras.is_retained = false;
        }
        self.value.is_none()
    }

    /// The program cannot drop a retained array to make room, so its spill must not be in the way.
    pub(super) fn exempt_if_retained(&mut self, memory: &DeviceState) {
        if self.is_retained()
            && let Some(spill) = self.residency.spill_mut()
        {
            memory.spills.exempt(spill);
        }
    }

    /// Called when the array is freed or dies. Returns whether it must be retained.
    #[cold]
    pub(super) fn retain_if_needed(&mut self, owner: ArrayIndex, memory: &DeviceState) -> bool {
        let Some(value) = self.value.filter(|_| !self.try_lose_value(owner, memory)) else {
            return false;
        };
        if !mem::replace(&mut self.extras.get_or_insert_default().is_retained, true) {
            memory.lineage.retain(value, owner);
            self.exempt_if_retained(memory);
            memory.with_log(|log, driver| log.freed(owner, driver));
        }
        true
    }
}

impl ArrayHeader {
    /// Whether it has a handle or is retained, and so may be moved or evicted while not borrowed.
    pub(crate) fn is_owned(&self, state: &ArrayState) -> bool {
        self.handles() > 0 || state.is_retained()
    }

    /// Gives up the value of a loaded array that is about to be written.
    #[cold]
    pub(crate) fn prepare_to_write(&self, state: &mut ArrayState) -> Result<()> {
        let memory = &self.memory;
        // Only a graph writes an array that has been freed.
        let (old, was_freed) = (state.value, state.is_retained());
        if let Some(value) = state.value.filter(|_| !state.try_lose_value(self.index, memory)) {
            // Failing at the spill limit would make a recipe change what the program can do.
            let spill = state.copy_to_spill(usize::MAX, memory)?;
            let holder = Self::with_state(memory, |held| {
                (held.capacity, held.value) = (state.capacity, Some(value));
                held.residency = Residency::Elsewhere(Backing::Spill(spill));
                held.extras.get_or_insert_default().is_retained = true;
                held.exempt_if_retained(memory);
            });
            self.source().into_iter().for_each(|source| holder.set_source(source));
            state.value = None;
            state.extras.iter_mut().for_each(|extras| extras.is_retained = false);
            memory.lineage.set_place(value, Place::Host);
            memory.lineage.retain(value, holder.index);
            // This becomes the strong reference that a live array has.
            mem::forget(holder);
        }
        state.extras.get_or_insert_default().replaced = old.map(|old| (old, state.usage.stamps));
        if was_freed {
            state.residency.free(false, memory);
        }
        Ok(())
    }
}

impl Releaser for DeviceState {
    fn release(&self) {
        self.lineage.release_all(|release| match release {
            Release::Work(work) => self.driver().contain("dropping a recipe", || drop(work)),
            Release::Array(index, value) => self.release_retained(index, value),
        });
    }
}

impl DeviceState {
    fn release_retained(&self, index: ArrayIndex, value: ValueId) {
        let Some(header) = self.table.get(index) else { return };
        let mut state = header.lock();
        // A recomputation asks again when it ends.
        if state.value != Some(value) || !state.is_retained() || state.recomputations_using() > 0 {
            return;
        }
        if header.handles() == 0 && state.borrows.is_empty() {
            // SAFETY: the array is alive only because it is retained, and this is under its lock.
            unsafe { HeaderRef::of(&header).recycle(state) };
        } else {
            state.free(false, index, self);
        }
    }

    /// Takes the retained arrays off the device, and returns their bytes.
    pub(crate) fn evict_retained(&self) -> Result<usize> {
        let mut evicted = 0;
        for header in self.table.iter().take_while(|_| self.lineage.has_dropped()) {
            let mut state = header.lock();
            if state.is_retained()
                && let Some(fenced) = state.evict(0, self)?
            {
                evicted += fenced.block.len;
                self.give_up(fenced, None);
            }
        }
        Ok(evicted)
    }
}

/// A recomputation's handle to an array, which the program's weak handles do not count.
pub(crate) struct StepHandle(HeaderRef);

impl StepHandle {
    /// A handle to the array at `index`, if that has the value.
    pub(crate) fn to_value(memory: &DeviceState, index: ArrayIndex, id: ValueId) -> Option<Self> {
        let header = memory.table.get(index)?;
        let mut state = header.lock();
        state.value.filter(|&value| value == id)?;
        state.extras.get_or_insert_default().recomputations_using += 1;
        header.handles.fetch_add(1, Relaxed);
        // SAFETY: an array that has a value is alive, and the handle was counted under its lock.
        Some(Self(unsafe { HeaderRef::of(&header) }))
    }

    /// A new array, which gets a block at its first guard.
    pub(crate) fn blank(memory: &Arc<DeviceState>, capacity: usize) -> Self {
        let header = ArrayHeader::with_state(memory, |state| {
            state.capacity = capacity;
            state.extras.get_or_insert_default().recomputations_using = 1;
        });
        header.handles.fetch_add(1, Relaxed);
        header.touch();
        Self(HeaderRef::owning(header))
    }

    /// Takes the array's value from it if that is retained for this step alone, so that the step can
    /// update the array in place. Returns whether it did.
    pub(crate) fn try_consume(&self) -> bool {
        let mut state = self.lock();
        let is_alone = self.handles() == 1 && state.borrows.is_empty();
        let lineage = &self.memory.lineage;
        let consumed = state.value.take_if(|&mut id| is_alone && lineage.try_consume(id)).is_some();
        if consumed {
            state.extras.iter_mut().for_each(|extras| extras.is_retained = false);
        }
        consumed
    }

    /// Gives this array, which is a step's output and has no borrow, contents on the host.
    pub(crate) fn replace_with_host_data(&self, bytes: &[u8]) -> Result<()> {
        let (memory, mut data) = (&*self.memory, Vec::new());
        data.try_reserve_exact(bytes.len()).map_err(|_| Error::OutOfHostMemory {
            requested: bytes.len(),
            cause: "the host's allocator refused them",
        })?;
        data.extend_from_slice(bytes);
        let mut state = self.lock();
        state.residency.forget(Contents::Blank, Residency::Blank, memory);
        state.take_block().into_iter().for_each(|block| memory.give_up(block, None));
        state.residency = Residency::Elsewhere(memory.adopt_host_data(Stored::Memory(data.into())));
        Ok(())
    }

    /// Hands this array's contents, which are the held value's, to whatever is waiting for them.
    /// Returns false if that array is being overwritten.
    pub(crate) fn publish(&self, value: ValueId) -> bool {
        let memory = &*self.memory;
        // This keeps compaction and eviction away while the block is in neither array.
        let mut pool = memory.pool();
        let mut own = self.lock();
        let place = if own.block().is_some() { Place::Device } else { Place::Host };
        let Some(index) = memory.lineage.offer(value, self.index, place) else { return true };
        memory.traffic.recomputed.fetch_add(own.capacity as u64, Relaxed);
        event!(DEBUG, "recompute", bytes = own.capacity);
        if index == self.index {
            own.value = Some(value);
            own.extras.get_or_insert_default().is_retained = true;
            return true;
        }
        let mut residency = mem::replace(&mut own.residency, Residency::Blank);
        let (mut usage, home) = (mem::take(&mut own.usage), own.home);
        drop(own);
        let mut is_done_with = true;
        if let Some(header) = memory.table.get(index) {
            let mut state = header.lock();
            is_done_with = state.value != Some(value) || !state.residency.is_unloaded();
            if state.value == Some(value) && state.is_dropped() {
                residency.block().into_iter().for_each(|block| pool.set_owner(block, index));
                usage.stamps = state.usage.stamps.wrapping_add(1);
                state.residency = mem::replace(&mut residency, Residency::Blank);
                (state.usage, state.home) = (mem::take(&mut usage), home);
                state.extras.get_or_insert_default().recomputations += 1;
                state.note_return(memory);
                if let Some(spill) = state.residency.spill_mut() {
                    memory.spills.set_owner(spill.serial, index);
                }
                memory.lineage.set_place(value, place);
                header.touch();
            }
        }
        let mut own = self.lock();
        (own.residency, own.usage) = (residency, usage);
        is_done_with
    }
}

impl std::ops::Deref for StepHandle {
    type Target = Arc<ArrayHeader>;

    fn deref(&self) -> &Arc<ArrayHeader> {
        &self.0
    }
}

impl Drop for StepHandle {
    fn drop(&mut self) {
        let Some(mut state) = self.0.lock_unless_forked() else { return };
        state.extras.iter_mut().for_each(|extras| extras.recomputations_using -= 1);
        if self.0.handles.fetch_sub(1, AcqRel) > 1 {
            return;
        }
        if state.borrows.is_empty() {
            // SAFETY: this was the last handle, there is no borrow, and the handle is being dropped.
            unsafe { self.0.recycle(state) };
        }
    }
}

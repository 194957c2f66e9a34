//! Memory for objects.
//!
//! Small objects share pages, each cut into slots of one size. A page hands out its freed slots
//! first and untouched ones after. An empty page becomes a spare, for any size; spares beyond half
//! the pages in use go back to the allocator. Any other object gets a page to itself.
//!
//! With debug assertions every object gets its own page, so that AddressSanitizer and valgrind see
//! each use after free.
//!
//! A page keeps its heap's state alive, which is why objects may outlive the `Heap`.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ptr::NonNull;
use std::rc::Rc;

use crate::list::{self, Links, List, Node};
use crate::object::Header;
use crate::state::HeapState;

const PAGE_BYTES: usize = 16 << 10;
const GRAIN: usize = align_of::<Header>();
const SMALLEST_SLOT: usize = size_of::<Header>();
const LARGEST_SLOT: usize = 288;
const SIZES: usize = (LARGEST_SLOT - SMALLEST_SLOT) / GRAIN + 1;
/// Spares that even an empty heap may keep.
const MIN_SPARES: usize = 32;

/// The start of a page. Its slots follow directly.
#[repr(align(8))]
pub(crate) struct Page {
    links: Links,
    pub(crate) heap: Rc<HeapState>,
    /// Freed slots, chained through their first word.
    freed: Cell<Option<NonNull<Header>>>,
    used: Cell<u32>,
    /// One for a page that is not shared.
    capacity: Cell<u32>,
    slot_bytes: Cell<usize>,
    /// What the only object of this page owns elsewhere.
    charge: usize,
    /// The allocation starts this far before the page, to align the value.
    padding: usize,
    layout: Layout,
}

// SAFETY: `links` is a `Links`.
unsafe impl Node for Page {
    const OFFSET: usize = memoffset::offset_of!(Page, links);
}

impl Page {
    #[inline]
    pub(crate) fn slot_bytes(&self) -> usize {
        self.slot_bytes.get()
    }

    /// What each object here counts for in pacing and statistics.
    #[inline]
    pub(crate) fn object_bytes(&self) -> usize {
        self.slot_bytes().saturating_add(self.charge)
    }
}

/// Room for a header and a value.
pub(crate) struct Slot {
    pub(crate) header: NonNull<Header>,
    pub(crate) page_offset: u16,
}

#[derive(Default)]
pub(crate) struct Pool {
    /// For each slot size, the pages that are neither full nor empty.
    partial: [List<Page>; SIZES],
    spares: List<Page>,
    spare_count: Cell<usize>,
    pages_in_use: Cell<usize>,
    closed: Cell<bool>,
}

#[inline]
pub(crate) fn take(heap: &Rc<HeapState>, value: Layout, charge: usize) -> Slot {
    let slot_bytes = SMALLEST_SLOT + value.size().next_multiple_of(GRAIN);
    let ordinary = slot_bytes <= LARGEST_SLOT && value.align() <= GRAIN && charge == 0;
    if ordinary && !cfg!(debug_assertions) {
        take_shared(heap, slot_bytes)
    } else {
        take_private(heap, slot_bytes, value.align(), charge)
    }
}

#[inline]
fn take_shared(heap: &Rc<HeapState>, slot_bytes: usize) -> Slot {
    let first = heap.pool.partial(slot_bytes).first();
    let start = first.unwrap_or_else(|| add_page(heap, slot_bytes));
    // SAFETY: the page is in a partial list, so it is allocated and has a slot left. With no freed
    // slot, those in use are exactly the first `used`.
    unsafe {
        let page = start.as_ref();
        let used = page.used.get();
        let header = match page.freed.get() {
            Some(slot) => {
                page.freed.set(slot.cast().read());
                slot
            }
            None => start.add(1).byte_add(used as usize * slot_bytes).cast(),
        };
        page.used.set(used + 1);
        if used + 1 == page.capacity.get() {
            list::unlink(start);
        }
        let page_offset = (header.addr().get() - start.addr().get()) as u16;
        Slot { header, page_offset }
    }
}

#[cold]
fn add_page(heap: &Rc<HeapState>, slot_bytes: usize) -> NonNull<Page> {
    let pool = &heap.pool;
    let spare = pool.pop_spare();
    let start = spare.unwrap_or_else(|| new_page(heap, PAGE_BYTES - size_of::<Page>(), GRAIN, 0));
    pool.pages_in_use.set(pool.pages_in_use.get() + 1);
    // SAFETY: the page is empty and in no list, and it keeps the pool alive.
    unsafe {
        let page = start.as_ref();
        let capacity = (PAGE_BYTES - size_of::<Page>()) / slot_bytes;
        page.freed.set(None);
        page.capacity.set(capacity as u32);
        page.slot_bytes.set(slot_bytes);
        pool.partial(slot_bytes).push_back(start);
    }
    start
}

fn take_private(heap: &Rc<HeapState>, slot_bytes: usize, align: usize, charge: usize) -> Slot {
    let start = new_page(heap, slot_bytes, align, charge);
    Slot {
        // SAFETY: the slot follows the page in one allocation.
        header: unsafe { start.add(1) }.cast(),
        page_offset: size_of::<Page>() as u16,
    }
}

/// A page of one slot, whose value is aligned to `align`.
fn new_page(heap: &Rc<HeapState>, slot_bytes: usize, align: usize, charge: usize) -> NonNull<Page> {
    let before_value = size_of::<Page>() + size_of::<Header>();
    let padding = before_value.next_multiple_of(align) - before_value;
    let size = padding + size_of::<Page>() + slot_bytes;
    let layout = Layout::from_size_align(size, align.max(GRAIN)).expect("object too large");
    // SAFETY: the size is not zero, and it covers the padding and the page.
    unsafe {
        let Some(base) = NonNull::new(alloc::alloc(layout)) else {
            alloc::handle_alloc_error(layout)
        };
        let start = base.add(padding).cast::<Page>();
        start.write(Page {
            links: Links::unlinked(),
            heap: Rc::clone(heap),
            freed: Cell::new(None),
            used: Cell::new(0),
            capacity: Cell::new(1),
            slot_bytes: Cell::new(slot_bytes),
            charge,
            padding,
            layout,
        });
        start
    }
}

/// # Safety
///
/// `slot` was taken from the page at `start`, and nothing refers to it any more.
#[inline]
pub(crate) unsafe fn free(start: NonNull<Page>, slot: NonNull<Header>) {
    // SAFETY: the slot has kept the page allocated. A full page is in no list.
    unsafe {
        let page = start.as_ref();
        let used = page.used.get();
        if used <= 1 {
            return retire(start);
        }
        if used == page.capacity.get() {
            page.heap.pool.partial(page.slot_bytes()).push_back(start);
        }
        slot.cast().write(page.freed.replace(Some(slot)));
        page.used.set(used - 1);
    }
}

/// # Safety
///
/// The page's last slot has just been freed.
#[inline(never)]
unsafe fn retire(start: NonNull<Page>) {
    // SAFETY: a shared page with one slot in use is in a partial list; a private one is in none.
    unsafe {
        let page = start.as_ref();
        if page.capacity.get() == 1 {
            return delete(start);
        }
        // This page may be deleted below, and may be the last to hold the pool.
        let heap = Rc::clone(&page.heap);
        let pool = &heap.pool;
        page.used.set(0);
        list::unlink(start);
        pool.spares.push_back(start);
        pool.spare_count.set(pool.spare_count.get() + 1);
        pool.pages_in_use.set(pool.pages_in_use.get() - 1);
        pool.trim();
    }
}

/// # Safety
///
/// The page is empty and in no list.
unsafe fn delete(start: NonNull<Page>) {
    // SAFETY: this undoes `new_page`.
    unsafe {
        let page = start.read();
        alloc::dealloc(start.byte_sub(page.padding).cast().as_ptr(), page.layout);
    }
}

impl Pool {
    /// Keeps no spares from now on: they would hold the heap's state for ever.
    pub(crate) fn close(&self) {
        self.closed.set(true);
        self.trim();
    }

    #[inline]
    fn partial(&self, slot_bytes: usize) -> &List<Page> {
        &self.partial[(slot_bytes - SMALLEST_SLOT) / GRAIN]
    }

    fn pop_spare(&self) -> Option<NonNull<Page>> {
        let start = self.spares.first()?;
        // SAFETY: it is in the list of spares.
        unsafe { list::unlink(start) };
        self.spare_count.set(self.spare_count.get() - 1);
        Some(start)
    }

    fn trim(&self) {
        let limit = match self.closed.get() {
            true => 0,
            false => MIN_SPARES.max(self.pages_in_use.get() / 2),
        };
        while self.spare_count.get() > limit
            && let Some(start) = self.pop_spare()
        {
            // SAFETY: a spare is empty, and this one has left its list.
            unsafe { delete(start) };
        }
    }
}

#[cfg(test)]
mod tests;

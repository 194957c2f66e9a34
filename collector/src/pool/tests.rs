//! Debug builds bypass shared pages, so these tests call them directly.

use std::collections::HashSet;

use super::*;

fn give_back(slot: Slot) {
    // SAFETY: the slot came from this page and is consumed.
    unsafe {
        let start = slot.header.byte_sub(slot.page_offset.into());
        free(start.cast(), slot.header);
    }
}

fn contents(slot: &mut Slot, bytes: usize) -> &mut [u8] {
    // SAFETY: the tests pass the slot's own size, and fill a slot before they read it.
    unsafe { std::slice::from_raw_parts_mut(slot.header.cast().as_ptr(), bytes) }
}

#[test]
fn slots_of_mixed_sizes_never_overlap() {
    let heap = Rc::new(HeapState::default());
    let mut held = Vec::new();
    for step in 0..if cfg!(miri) { 900 } else { 30_000 } {
        let bytes = [SMALLEST_SLOT, 64, LARGEST_SLOT][step % 7 % 3];
        let slot = take_shared(&heap, bytes);
        // SAFETY: the slot is this long.
        unsafe { slot.header.cast::<u8>().write_bytes(step as u8, bytes) };
        held.push((slot, bytes, step as u8));
        if step % 3 == 0 {
            give_back(held.swap_remove(step * 31 % held.len()).0);
        }
    }
    for (mut slot, bytes, fill) in held {
        assert_eq!(contents(&mut slot, bytes), vec![fill; bytes]);
        give_back(slot);
    }
    assert_eq!(heap.pool.pages_in_use.get(), 0);
    assert!(heap.pool.spare_count.get() <= MIN_SPARES);
    heap.pool.close();
    assert_eq!(Rc::strong_count(&heap), 1);
}

#[test]
fn freed_slots_of_full_pages_are_reused() {
    let heap = Rc::new(HeapState::default());
    let mut held: Vec<_> = (0..500).map(|_| take_shared(&heap, 256)).collect();
    let freed: HashSet<_> = held[..10].iter().map(|slot| slot.header).collect();
    held.drain(..10).for_each(give_back);
    held.extend((0..100).map(|_| take_shared(&heap, 256)));
    let reused = held.iter().filter(|slot| freed.contains(&slot.header));
    assert_eq!(reused.count(), 10);

    // Pages that empty after the heap has gone must not become spares.
    heap.pool.close();
    let state = Rc::downgrade(&heap);
    drop(heap);
    held.into_iter().for_each(give_back);
    assert_eq!(state.strong_count(), 0);
}

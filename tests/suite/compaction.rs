//! Fragmentation never causes an out-of-memory error.

use gpugc::{Array, Backend, Stream};

use crate::support::{KIB, MIB, Rig, mib};

cases! {
    the_window_that_moves_the_fewest_bytes_is_slid_with_no_host_wait,
    a_slide_onto_itself_is_right_at_any_distance,
    pages_are_remapped_around_blocks_that_cannot_move,
    perform_gc_frees_the_pages_that_small_survivors_held,
    arrays_move_across_the_holes_that_a_purge_left,
}

fn without_eviction(backend: Backend, budget: usize) -> Rig {
    Rig::new(backend, |builder| builder.budget(budget).evict(false))
}

/// Lays arrays of these many words side by side, and keeps every second, from the second on.
fn comb(rig: &Rig, lens: &[usize], stream: &Stream) -> Vec<(u32, Array<u32>)> {
    let all: Vec<_> = (0..)
        .zip(lens)
        .map(|(seed, &len)| (seed, rig.filled(len, seed, stream).unwrap()))
        .collect();
    all.into_iter().skip(1).step_by(2).collect()
}

fn the_window_that_moves_the_fewest_bytes_is_slid_with_no_host_wait(backend: Backend) {
    let rig = without_eviction(backend, 20 * MIB).slow(500);
    let (stream, other) = (rig.stream(), rig.stream());
    let kept = comb(&rig, &[2, 5, 2, 1, 2, 3, 2, 3].map(mib), &stream);
    let wide = rig.filled(mib(4), 9, &other).unwrap();
    let stats = rig.rt.stats();
    assert_eq!(
        (stats.moved_bytes, stats.host_waits, stats.peak_reserved_bytes),
        (MIB, 0, 20 * MIB)
    );
    rig.check(&wide, 9, &stream);
    kept.iter().for_each(|(seed, array)| rig.check(array, *seed, &other));
}

fn a_slide_onto_itself_is_right_at_any_distance(backend: Backend) {
    // On a GPU the block is long enough to go several times round the kernel's ring of tickets.
    let budget = if backend == Backend::Cuda { 512 * MIB } else { 4 * MIB };
    let rig = without_eviction(backend, budget);
    let stream = rig.stream();
    for distance in [256, 768, 32 * KIB - 256, 32 * KIB, 32 * KIB + 256, MIB + 512, budget / 4] {
        rig.rt.purge_nursery().unwrap();
        let (moved, block) = (rig.rt.stats().moved_bytes, budget - distance - 256);
        let kept = comb(&rig, &[distance / 4, block / 4, 64], &stream);
        let gathered = rig.filled((distance + 256) / 4, 7, &stream).unwrap();
        assert_eq!(rig.rt.stats().moved_bytes - moved, block);
        rig.check(&kept[0].1, 1, &stream);
        rig.check(&gathered, 7, &stream);
    }
}

fn pages_are_remapped_around_blocks_that_cannot_move(backend: Backend) {
    let rig = without_eviction(backend, 16 * MIB).slow(500);
    let stream = rig.stream();
    let kept = comb(&rig, &[mib(2); 8], &stream);
    let pins: Vec<_> = kept.iter().map(|(_, array)| array.pin(&stream).unwrap()).collect();
    let mut highest = 0;
    for round in 0..20 {
        let wide = rig.filled(mib(8), round, &stream).unwrap();
        highest = highest.max(wide.read(&stream).unwrap().address());
        rig.check(&wide, round, &stream);
        drop(wide);
        rig.rt.purge_nursery().unwrap();
        drop([(); 4].map(|()| rig.filled(mib(2), 0, &stream).unwrap()));
    }
    assert_eq!(highest, pins[3].address() + 2 * MIB as u64, "addresses are reused");
    for ((seed, array), pin) in kept.iter().zip(&pins) {
        assert_eq!(array.read(&stream).unwrap().address(), pin.address());
        rig.check(array, *seed, &stream);
    }
    assert_eq!((rig.rt.stats().moved_bytes, rig.rt.stats().peak_reserved_bytes), (0, 16 * MIB));
}

fn perform_gc_frees_the_pages_that_small_survivors_held(backend: Backend) {
    for virtual_memory in [true, false] {
        let rig =
            Rig::new(backend, |builder| builder.budget(32 * MIB).virtual_memory(virtual_memory));
        let stream = rig.stream();
        let kept = comb(&rig, &[mib(2) - 64, 64].repeat(16), &stream);
        assert_eq!(rig.rt.purge_nursery().unwrap(), 0);
        assert_eq!(rig.rt.perform_gc().unwrap().returned_bytes, 30 * MIB);
        assert_eq!(rig.rt.perform_gc().unwrap(), gpugc::GcReport::default());
        kept.iter().for_each(|(seed, array)| rig.check(array, *seed, &stream));
    }
}

fn arrays_move_across_the_holes_that_a_purge_left(backend: Backend) {
    let rig = without_eviction(backend, 32 * MIB);
    let stream = rig.stream();
    let kept = comb(&rig, &[mib(4) - 300 * KIB, 300 * KIB].repeat(8), &stream);
    assert_eq!(rig.rt.purge_nursery().unwrap(), 16 * MIB);
    rig.check(&rig.filled(mib(22), 99, &stream).unwrap(), 99, &stream);
    kept.iter().for_each(|(seed, array)| rig.check(array, *seed, &stream));
}

//! Windows, their locks and the calls that wait for them must not cost other calls their room.

use std::cell::RefCell;
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use gpugc::{Backend, Error, Rectangle};

use crate::support::{MIB, Rig, mib, pattern};

cases! {
    a_small_view_does_not_hold_a_large_window,
    a_prefetch_does_not_make_a_small_guard_hold_its_whole_array,
    a_program_that_fits_can_pin_beside_a_write_guard,
    a_call_that_waits_for_memory_leaves_its_range_unlocked,
    a_thread_that_waits_for_a_guard_collects_when_asked,
    a_resize_of_an_array_that_is_off_the_device_needs_no_room,
    a_column_from_another_runtime_needs_no_room_for_its_span,
    threads_that_evict_wait_for_each_others_demotions,
    the_sizes_of_one_call_do_not_overflow,
}

const MINUTE: Duration = Duration::from_secs(60);

fn a_small_view_does_not_hold_a_large_window(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let [x, y] = [(); 2].map(|()| rig.rt.zeros::<u32>(mib(64), &stream).unwrap());
    rig.fill(&mut x.slice(..mib(6)).unwrap().write(&stream).unwrap(), 1, &stream).unwrap();
    let (small, large) = (x.slice(..256).unwrap(), y.slice(..mib(6)).unwrap());
    stream.guards((small.reading(), large.writing())).unwrap();
    rig.check(&x.slice(..mib(6)).unwrap(), 1, &stream);
}

fn a_prefetch_does_not_make_a_small_guard_hold_its_whole_array(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, x) = (rig.stream(), rig.rt.array(pattern(mib(6), 1)).unwrap());
    let _guard = x.slice(..4).unwrap().read(&stream).unwrap();
    x.prefetch(&stream).unwrap();
    assert!(!x.is_resident());
    rig.rt.alloc::<u32>(mib(6), &stream).unwrap();
}

fn a_program_that_fits_can_pin_beside_a_write_guard(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, x) = (rig.stream(), rig.rt.array(pattern(mib(1), 1)).unwrap());
    let guard = x.slice(..4).unwrap().write(&stream).unwrap();
    assert_eq!(x.slice(4..).unwrap().pin(&stream).unwrap().address(), guard.address() + 16);
}

fn a_call_that_waits_for_memory_leaves_its_range_unlocked(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, x) = (rig.stream(), rig.rt.array(pattern(mib(16), 1)).unwrap());
    let held = rig.rt.alloc::<u32>(mib(6), &stream).unwrap().write(&stream).unwrap();
    let (is_short, shortages) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            let stream = rig.stream().with_patience(MINUTE);
            let _hook = rig.rt.attach_hook(move |_| _ = is_short.send(()));
            x.slice(..mib(6)).unwrap().write(&stream).map(drop).unwrap();
        });
        shortages.recv().unwrap();
        // The other thread can get its memory only after this read.
        rig.check(&x.slice(..4).unwrap(), 1, &stream);
        drop(held);
    });
}

fn a_thread_that_waits_for_a_guard_collects_when_asked(backend: Backend) {
    let rig = Rig::new(backend, |it| it.budget(8 * MIB).evict(false).patience(MINUTE));
    let (stream, ready) = (rig.stream(), Barrier::new(2));
    let x = rig.rt.zeros::<u32>(1, &stream).unwrap();
    let guard = x.write(&stream).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let stream = rig.stream().with_patience(MINUTE);
            let garbage = RefCell::new(Some(rig.rt.alloc::<u32>(mib(5), &stream).unwrap()));
            let _hook = rig.rt.attach_hook(move |_| drop(garbage.take()));
            ready.wait();
            x.write(&stream).map(drop).unwrap();
        });
        ready.wait();
        rig.rt.alloc::<u32>(mib(5), &stream).unwrap();
        drop(guard);
    });
}

fn a_resize_of_an_array_that_is_off_the_device_needs_no_room(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, mut x) = (rig.stream(), rig.rt.array(pattern(mib(1), 1)).unwrap());
    let _all = rig.rt.alloc_immovable(8 * MIB, &stream).unwrap();
    x.resize(mib(5), &stream).unwrap();
    rig.check(&x.slice(..mib(1)).unwrap(), 1, &stream);
    assert!(x.slice(mib(1)..).unwrap().to_vec(&stream).unwrap().iter().all(|&word| word == 0));
}

fn a_column_from_another_runtime_needs_no_room_for_its_span(backend: Backend) {
    let [source, rig] = [(); 2].map(|()| Rig::new(backend, |it| it.budget(4 * MIB).spill_limit(0)));
    let (stream, words) = (rig.stream(), pattern(mib(16), 1));
    let (from, to) = (source.rt.array(words.clone()).unwrap(), rig.rt.zeros(256, &stream).unwrap());
    let column = Rectangle { width: 1, height: 256, from_pitch: words.len() / 256, to_pitch: 1 };
    to.copy_rectangle_from_array(&from, column, &stream).unwrap();
    assert!(to.to_vec(&stream).unwrap().iter().eq(words.iter().step_by(column.from_pitch)));
}

fn threads_that_evict_wait_for_each_others_demotions(backend: Backend) {
    // The disk holds the four arrays exactly, so bytes on their way there must not count twice.
    let disk = std::env::temp_dir();
    let rig = Rig::new(backend, |it| it.budget(8 * MIB).spill_limit(0).disk(disk, 6 * MIB));
    let evict_again_and_again = || {
        let stream = rig.stream();
        let x = rig.rt.alloc::<u8>(3 * MIB / 2, &stream).unwrap();
        for _ in 0..40 {
            drop(x.overwrite(&stream).unwrap());
            assert!(x.evict().unwrap());
        }
        x
    };
    let _kept = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(evict_again_and_again)).map(|it| it.join().unwrap())
    });
    assert_eq!(rig.rt.stats().disk_bytes, 6 * MIB);
}

fn the_sizes_of_one_call_do_not_overflow(backend: Backend) {
    let rig = Rig::new(backend, |it| it.budget(8 * MIB).spill_limit(usize::MAX));
    let stream = rig.stream();
    let [a, b, c] = [4, isize::MAX as usize, isize::MAX as usize]
        .map(|len| rig.rt.alloc::<u8>(len, &stream).unwrap());
    let opened = stream.guards([a.reading(), b.reading(), c.reading()]);
    assert!(matches!(opened, Err(Error::OutOfMemory(_))));
}

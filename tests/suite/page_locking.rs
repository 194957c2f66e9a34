//! How host memory is page-locked: by registering huge pages, and ahead of need.

use gpugc::sim::{Call, Simulator};
use gpugc::{Array, Backend, Stream};

use crate::support::{GIB, MIB, Rig, mib};

const SLAB: usize = 64 * MIB;

/// Spills this many more arrays of 16 MiB.
fn spill(rig: &Rig, count: usize, stream: &Stream) -> Vec<Array<u32>> {
    let spilled = |_| {
        let array = rig.rt.zeros(mib(16), stream).unwrap();
        assert!(array.evict().unwrap());
        array
    };
    (0..count).map(spilled).collect()
}

fn spare(rig: &Rig) -> usize {
    rig.rt.stats().pinned_host_bytes - rig.rt.stats().spilled_bytes
}

/// A simulator whose spills cost the host nothing.
fn unbacked(spill_limit: usize) -> (Rig, Stream, Simulator) {
    let simulator = Simulator::builder().backed(false).build().unwrap();
    let rig = Rig::new(Backend::Sim, |builder| {
        builder.simulator(&simulator).budget(64 * MIB).spill_limit(spill_limit)
    });
    let stream = rig.stream();
    (rig, stream, simulator)
}

#[test]
fn what_is_ready_ahead_is_bounded_counted_and_given_back() {
    let (rig, stream, simulator) = unbacked(16 * GIB);
    let mut arrays = Vec::new();
    for (count, ahead) in [(4, 0), (28, 256 * MIB), (224, GIB)] {
        arrays.extend(spill(&rig, count, &stream));
        assert_eq!(spare(&rig), ahead);
        assert_eq!(rig.rt.stats().pinned_host_bytes, simulator.usage(0).pinned_bytes);
    }
    rig.rt.perform_gc().unwrap();
    assert_eq!((spare(&rig), simulator.usage(0).pinned_bytes), (0, 4 * GIB));
    // What was spilled before the trim is no reason to expect more.
    arrays.extend(spill(&rig, 1, &stream));
    assert!(spare(&rig) < SLAB);
}

#[test]
fn nothing_is_page_locked_ahead_past_the_limit_or_in_a_steady_state() {
    for limit in [520 * MIB, 16 * GIB] {
        let (rig, stream, simulator) = unbacked(limit);
        drop(spill(&rig, 32, &stream));
        let (stats, calls) = (rig.rt.stats(), simulator.calls(Call::AllocatePinned));
        assert!(stats.pinned_host_bytes <= limit && stats.pageable_host_bytes == 0, "{stats:?}");
        (0..3).for_each(|_| drop(spill(&rig, 32, &stream)));
        assert_eq!(simulator.calls(Call::AllocatePinned), calls);
    }
}

#[test]
fn a_slab_that_was_only_wanted_ahead_fails_no_call() {
    for (plan, errors) in [(Simulator::fail_nth as fn(&_, _, _), 1), (Simulator::refuse_nth, 0)] {
        let (rig, stream, simulator) = unbacked(16 * GIB);
        let _first = spill(&rig, 32, &stream);
        plan(&simulator, Call::AllocatePinned, 1);
        let _more = spill(&rig, 96, &stream);
        let stats = rig.rt.stats();
        assert_eq!((stats.cleanup_errors, stats.pageable_host_bytes), (errors, 0));
        assert_eq!((stats.pinned_host_bytes, spare(&rig)), (simulator.usage(0).pinned_bytes, GIB));
    }
}

/// The CUDA back end and its background thread, on a mock driver or a real one.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod driver {
    use std::time::Duration;
    use std::{fs, thread};

    use gpugc::cudarc::driver::sys;

    use super::*;
    use crate::driver::{DRIVER, child, mock};
    use crate::process::{alone, role, succeed};
    use crate::support::{assert_words, pattern};

    /// Makes `NAME::mock` and `NAME::cuda` of each `fn NAME()`. Each has a process of its own.
    macro_rules! on_both {
        ($($case:ident),+ $(,)?) => {$(
            mod $case {
                #[test]
                fn mock() { super::mocked("0", super::$case) }
                #[test]
                #[ignore = "needs a GPU"]
                fn cuda() { super::alone(super::$case) }
            }
        )+};
    }

    on_both! {
        the_thread_starts_with_spilling_and_ends_with_the_runtime,
        a_trim_gives_back_what_is_on_its_way,
        a_forked_child_has_neither_the_thread_nor_the_slabs,
        a_process_may_exit_while_slabs_are_on_their_way,
    }

    fn mocked(register_status: &str, case: impl FnOnce()) {
        if role().is_some() {
            return case();
        }
        let driver = mock(DRIVER, &["libcuda.so", "libcuda.so.1"]);
        succeed(child("mock", &[&driver]).env("MOCK_REGISTER", register_status));
    }

    fn open() -> (Rig, Stream) {
        let rig = Rig::new(Backend::Cuda, |builder| builder.budget(64 * MIB).spill_limit(GIB));
        let stream = rig.stream();
        (rig, stream)
    }

    fn page_locking_threads() -> usize {
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = tasks.flat_map(|task| fs::read_to_string(task.path().join("comm")));
        names.filter(|name| name.trim() == "gpugc-page-lock").count()
    }

    /// The bytes of the anonymous mappings that a fork leaves out.
    fn registered_bytes() -> usize {
        let (mut total, mut size) = (0, 0);
        for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
            if let Some(kib) = line.strip_prefix("Anonymous:") {
                size = kib.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10;
            } else if line.starts_with("VmFlags:") && line.contains(" dc") {
                total += size;
            }
        }
        total
    }

    #[track_caller]
    fn eventually(holds: impl Fn() -> bool) {
        let nap = || thread::sleep(Duration::from_millis(10));
        assert!((0..6000).any(|_| holds() || (nap(), false).1));
    }

    fn the_thread_starts_with_spilling_and_ends_with_the_runtime() {
        for _ in 0..3 {
            let (rig, stream) = open();
            let before = registered_bytes();
            let few = spill(&rig, 4, &stream);
            assert_eq!((page_locking_threads(), spare(&rig)), (0, 0));
            let more = spill(&rig, 12, &stream);
            assert!(spare(&rig) >= 2 * SLAB);
            eventually(|| registered_bytes() >= before + rig.rt.stats().pinned_host_bytes);
            assert_eq!(page_locking_threads(), 1);
            let last = spill(&rig, 4, &stream);
            drop((few, more, last, stream, rig));
            assert!(registered_bytes() <= before);
            eventually(|| page_locking_threads() == 0);
        }
    }

    fn a_trim_gives_back_what_is_on_its_way() {
        let (rig, stream) = open();
        let before = registered_bytes();
        drop(spill(&rig, 16, &stream));
        rig.rt.perform_gc().unwrap();
        thread::sleep(Duration::from_millis(200));
        assert_eq!((rig.rt.stats().pinned_host_bytes, registered_bytes()), (0, before));
        drop(stream);
        rig.finish();
    }

    fn a_forked_child_has_neither_the_thread_nor_the_slabs() {
        let (rig, stream) = open();
        let array = rig.rt.alloc(mib(16), &stream).unwrap();
        array.copy_from(&pattern(mib(16), 1), &stream).unwrap();
        assert!(array.evict().unwrap());
        let others = spill(&rig, 15, &stream);
        // SAFETY: the child takes no lock but the allocator's, which the C library resets.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let refused = matches!(array.to_vec(&stream), Err(gpugc::Error::Forked));
            drop((array, others, stream, rig.rt));
            // SAFETY: the exit handlers are part of what is tested.
            unsafe { libc::exit(i32::from(!refused || registered_bytes() > 8 * MIB)) };
        }
        let mut status = -1;
        // SAFETY: the pointer is to a live local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        drop(array.read(&stream).unwrap());
        rig.check(&array, 1, &stream);
    }

    fn a_process_may_exit_while_slabs_are_on_their_way() {
        let (rig, stream) = open();
        std::mem::forget((spill(&rig, 24, &stream), stream, rig));
    }

    #[test]
    fn where_registering_is_refused_the_driver_allocates() {
        for status in ["2", "304", "801"] {
            mocked(status, || {
                let (rig, stream) = open();
                let array = rig.rt.array(pattern(mib(9), 1)).unwrap();
                drop(array.write(&stream).unwrap());
                assert!(array.evict().unwrap());
                assert_words(&array.to_vec(&stream).unwrap(), &pattern(mib(9), 1));
                assert_eq!((rig.rt.stats().pageable_host_bytes, registered_bytes()), (0, 0));
                drop((array, stream));
                rig.finish();
            });
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_capture_in_the_global_mode_survives_page_locking_on_other_threads() {
        let (rig, stream) = open();
        let theirs = rig.rt.cuda().unwrap().new_stream().unwrap();
        let mut slice = theirs.alloc_zeros::<u32>(64).unwrap();
        let raw = gpugc::cudarc::driver::DevicePtrMut::device_ptr_mut(&mut slice, &theirs).0;
        theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        // SAFETY: the slice has these bytes, and the graph is never launched.
        unsafe { sys::cuMemsetD8Async(raw, 1, 256, theirs.cu_stream()) }.result().unwrap();
        let arrays = spill(&rig, 32, &stream);
        eventually(|| registered_bytes() >= rig.rt.stats().pinned_host_bytes);
        drop(arrays);
        rig.rt.perform_gc().unwrap();
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        assert!(theirs.end_capture(flags).unwrap().is_some());
    }
}

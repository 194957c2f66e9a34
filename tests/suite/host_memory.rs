//! Host memory is bounded, counted, reported and given back.

use std::sync::mpsc;
use std::time::Duration;

use gpugc::inspect::CauseKind;
use gpugc::sim::Call;
use gpugc::{Array, Backend, Heap, Runtime};

use crate::support::{MIB, Rig, mib, pattern, tie};

cases! {
    host_arrays_in_dead_cycles_are_collected,
    slow_collections_do_not_let_host_garbage_pile_up,
    the_report_names_host_memory,
    staging_buffers_of_any_sizes_keep_little_more_than_the_largest,
    staging_buffers_of_alternating_sizes_settle,
    an_idle_runtime_gives_back_its_host_memory,
    the_spills_of_resumed_arrays_are_given_back,
    a_few_survivors_do_not_keep_all_the_spills,
}
cases! { [sim] the_idle_trim_can_drop_the_last_handle_of_its_runtime }

fn host_bytes(rt: &Runtime) -> usize {
    let stats = rt.stats();
    stats.pinned_host_bytes + stats.pageable_host_bytes
}

fn many(rig: &Rig, count: u32, len: usize) -> Vec<Array<u32>> {
    let stream = rig.stream();
    (0..count).map(|seed| rig.filled(len, seed, &stream).unwrap()).collect()
}

fn host_arrays_in_dead_cycles_are_collected(backend: Backend) {
    let rig = Rig::with_budget(backend, 256 * MIB);
    let heap = Heap::new();
    let _attached = rig.rt.attach(&heap);
    // The second run keeps each cycle alive for long enough to grow old.
    for (lifetime, most) in [(0, 96 * MIB), (200, 1536 * MIB)] {
        let mut young = std::collections::VecDeque::new();
        for _ in 0..3000 {
            // Nothing touches these pages, so the test itself stays small.
            young.push_back(tie(&heap, rig.rt.array(vec![0; mib(2)]).unwrap()));
            young.drain(..young.len().saturating_sub(lifetime));
            assert!(rig.rt.stats().host_data_bytes <= most, "{:?}", rig.rt.stats());
        }
    }
    assert_eq!(rig.rt.stats().reserved_bytes, 0);
}

fn slow_collections_do_not_let_host_garbage_pile_up(backend: Backend) {
    let rig = Rig::with_budget(backend, 256 * MIB);
    let heap = Heap::new();
    let _attached = rig.rt.attach(&heap);
    let _slow = rig.rt.attach_hook(|_| std::thread::sleep(Duration::from_millis(5)));
    for _ in 0..1000 {
        drop(tie(&heap, rig.rt.array(vec![0; mib(2)]).unwrap()));
        assert!(rig.rt.stats().host_data_bytes <= 96 * MIB, "{:?}", rig.rt.stats());
    }
    assert!(rig.rt.stats().young_collections > 20);
}

fn the_report_names_host_memory(backend: Backend) {
    let rig = Rig::with_budget(backend, 256 * MIB);
    let heap = Heap::new();
    let _attached = rig.rt.attach(&heap);
    let on_host = |size| rig.rt.array(vec![0; mib(size)]).unwrap();
    let (_root, _plain) = (tie(&heap, on_host(2)), on_host(1));
    drop(tie(&heap, on_host(4)));
    let report = rig.rt.report();
    assert_eq!((report.stats.host_data_bytes, report.garbage_host_bytes), (7 * MIB, 4 * MIB));
    let on_host = report.causes.iter().filter(|cause| cause.explanation.contains("host memory"));
    assert_eq!(
        Vec::from_iter(on_host.map(|cause| (cause.kind, cause.bytes / MIB))),
        [(CauseKind::DeadCycles, 4), (CauseKind::Root, 2), (CauseKind::Host, 1)]
    );
}

fn staging_buffers_of_any_sizes_keep_little_more_than_the_largest(backend: Backend) {
    let rig = Rig::with_budget(backend, 256 * MIB);
    let peak_over = |sizes: &mut dyn Iterator<Item = usize>| {
        let held = sizes.map(|size| rig.rt.staging::<u8>(size * MIB).map(|_| host_bytes(&rig.rt)));
        held.map(Result::unwrap).max().unwrap()
    };
    assert!(peak_over(&mut (64..=128).step_by(8)) <= 192 * MIB);
    // Sizes that come back cost nothing, and a small buffer does not keep a huge slab.
    peak_over(&mut [1, 128, 40].into_iter());
    let before = rig.rt.stats().driver_allocations;
    peak_over(&mut [1, 128, 40].into_iter().cycle().take(30));
    assert_eq!(rig.rt.stats().driver_allocations, before);
    let _small = rig.rt.staging::<u8>(MIB).unwrap();
    rig.rt.perform_gc().unwrap();
    assert!(host_bytes(&rig.rt) <= 64 * MIB);
}

fn staging_buffers_of_alternating_sizes_settle(backend: Backend) {
    let rig = Rig::with_budget(backend, 256 * MIB);
    let round = || {
        for size in [500, 100] {
            drop(rig.rt.staging::<u8>(size * MIB).unwrap());
        }
        (rig.rt.stats().driver_allocations, host_bytes(&rig.rt) / MIB)
    };
    // A large buffer that was needed only once does not stay.
    assert_eq!([(); 4].map(|()| round()), [(2, 100), (3, 600), (3, 600), (3, 600)]);
}

fn an_idle_runtime_gives_back_its_host_memory(backend: Backend) {
    let period = Duration::from_millis(5);
    let rig = Rig::new(backend, |builder| builder.budget(4 * MIB).idle_trim(period));
    let used = (many(&rig, 8, mib(2)), rig.rt.staging::<u8>(MIB).unwrap());
    assert!(host_bytes(&rig.rt) >= 13 * MIB);
    drop(used);
    while rig.rt.stats().reserved_bytes + host_bytes(&rig.rt) > 0 {
        std::thread::sleep(period);
    }
}

fn the_spills_of_resumed_arrays_are_given_back(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB);
    let (stream, arrays) = (rig.stream(), many(&rig, 4, mib(2)));
    rig.rt.release_all().unwrap();
    arrays.iter().for_each(|array| drop(array.read(&stream).unwrap()));
    assert_eq!(rig.rt.stats().spilled_bytes, 8 * MIB);
    rig.rt.perform_gc().unwrap();
    assert!(host_bytes(&rig.rt) == 0 && arrays.iter().all(Array::is_resident));
    rig.rt.release_all().unwrap();
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
}

fn a_few_survivors_do_not_keep_all_the_spills(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, arrays) = (rig.stream(), many(&rig, 200, mib(1) + 64));
    rig.rt.release_all().unwrap();
    let kept: Vec<_> = (0..).zip(arrays).step_by(10).collect();
    assert!(host_bytes(&rig.rt) > 200 * MIB);
    rig.rt.perform_gc().unwrap();
    assert!(host_bytes(&rig.rt) <= 85 * MIB, "{:?}", rig.rt.stats());
    for (seed, array) in &kept {
        rig.check(array, *seed, &stream);
        drop(array.read(&stream).unwrap());
        rig.check(array, *seed, &stream);
    }
}

fn the_idle_trim_can_drop_the_last_handle_of_its_runtime(backend: Backend) {
    struct Owner(Option<Runtime>, mpsc::Sender<Option<String>>);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0 = None;
            self.1.send(std::thread::current().name().map(String::from)).unwrap();
        }
    }
    let rig = Rig::new(backend, |builder| builder.idle_trim(Duration::from_millis(200)));
    let (simulator, (sender, dropped_on)) = (rig.simulator.clone().unwrap(), mpsc::channel());
    let stream = rig.adopted_raw(Owner(Some(rig.rt.clone()), sender)).unwrap();
    // The stream's last event fails, so releasing its owner is left to the next purge.
    drop(rig);
    simulator.fail_nth(Call::Record, 1);
    drop(stream);
    assert_eq!(dropped_on.recv().unwrap().as_deref(), Some("gpugc-idle-trim"));
}

#[test]
fn where_the_driver_page_locks_no_more_ordinary_memory_does() {
    let rig = Rig::with_budget(Backend::Sim, 4 * MIB);
    let (stream, simulator) = (rig.stream(), rig.simulator.clone().unwrap());
    (1..=200).for_each(|nth| simulator.refuse_nth(Call::AllocatePinned, nth));
    let (arrays, input) = (many(&rig, 8, mib(2)), rig.rt.array(pattern(mib(3), 9)).unwrap());
    for (seed, array) in (0..).zip(&arrays).chain([(9, &input)]) {
        drop(array.read(&stream).unwrap());
        rig.check(array, seed, &stream);
    }
    let mut buffer = rig.rt.staging(mib(2)).unwrap();
    arrays[1].download(&mut buffer, &stream).unwrap();
    assert!(buffer.host().unwrap() == pattern(mib(2), 1));
    let stats = rig.rt.stats();
    assert!(stats.pinned_host_bytes == 0 && stats.pageable_host_bytes >= 16 * MIB, "{stats:?}");
    drop((arrays, input, buffer, stream));
    rig.finish();
}

#[test]
fn spills_are_packed_even_if_copies_were_running_when_the_collection_began() {
    let rig = Rig::with_budget(Backend::Sim, 8 * MIB);
    let (stream, arrays) = (rig.stream(), many(&rig, 16, mib(1)));
    rig.rt.release_all().unwrap();
    // The last two slabs hold 4 and 8 MiB. Each keeps one spill, and the fuller one has room.
    let kept: Vec<_> = (0..).zip(arrays).filter(|(seed, _)| [4, 15].contains(seed)).collect();
    rig.simulator.as_ref().unwrap().pause(true);
    for (_, array) in &kept {
        drop(array.read(&stream).unwrap());
        assert!(array.evict().unwrap());
    }
    // The array takes the block that the uploads filled, so giving back pages waits for nothing.
    let _resident = rig.rt.alloc::<u32>(mib(2), &stream).unwrap();
    rig.rt.perform_gc().unwrap();
    assert_eq!(host_bytes(&rig.rt), 4 * MIB);
    kept.iter().for_each(|(seed, array)| rig.check(array, *seed, &stream));
}

#[test]
fn spills_past_the_limit_are_page_locked_too() {
    let rig = Rig::new(Backend::Sim, |builder| builder.budget(2 * MIB).spill_limit(2 * MIB));
    let (stream, arrays) = (rig.stream(), many(&rig, 2, mib(2)));
    drop(arrays[0].read(&stream).unwrap());
    let stats = rig.rt.stats();
    assert_eq!((stats.pinned_host_bytes, stats.pageable_host_bytes), (4 * MIB, 0));
    (0..).zip(&arrays).for_each(|(seed, array)| rig.check(array, seed, &stream));
}

#[cfg(target_os = "linux")]
#[test]
fn a_buffer_is_refused_only_if_the_host_lacks_its_own_length() {
    crate::process::alone(|| {
        let rig = Rig::with_budget(Backend::Host, 4 * MIB);
        let staging = |size| rig.rt.staging::<u8>(size * MIB);
        let first = staging(64).unwrap();
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
        // SAFETY: the pointer is to a live local, and the process is this test's alone.
        unsafe {
            let most = pages * libc::sysconf(libc::_SC_PAGESIZE) as u64 + 32 * MIB as u64;
            let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
            assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &limit), 0);
        }
        // The pool would rather have doubled.
        let second = staging(1).unwrap();
        assert_eq!(host_bytes(&rig.rt), 65 * MIB);
        drop((first, second));
        // It would rather have kept the first slab.
        let _third = staging(80).unwrap();
        assert_eq!(host_bytes(&rig.rt), 80 * MIB);
        assert!(matches!(staging(40), Err(gpugc::Error::OutOfHostMemory { .. })));
    });
}

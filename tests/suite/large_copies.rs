//! Copies of slices that are large enough for several threads.

use gpugc::sim::{Call, Simulator};
use gpugc::{Backend, Error};

use crate::support::{MIB, Rig, mib, pattern};

cases! { large_copies_of_odd_lengths_and_views_are_exact }

/// No byte repeats at a distance that is a power of two.
fn bytes(len: usize, seed: u32) -> Vec<u8> {
    gpugc::bytemuck::cast_slice(&pattern(len.div_ceil(4), seed))[..len].to_vec()
}

fn large_copies_of_odd_lengths_and_views_are_exact(backend: Backend) {
    let rig = Rig::with_budget(backend, 64 * MIB);
    let (stream, mut expected) = (rig.stream(), bytes(35 * MIB + 13, 1));
    let array = rig.rt.array(expected.clone()).unwrap();
    let check = |expected: &[u8]| {
        assert!(array.to_vec(&stream).unwrap() == expected);
        let (view, mut to) = (array.slice(5..21 * MIB + 2).unwrap(), vec![9; 21 * MIB]);
        view.copy_to(&mut to[1..21 * MIB - 2], &stream).unwrap();
        assert!(to == [&[9], &expected[5..21 * MIB + 2], &[9, 9]].concat());
    };
    check(&expected);
    drop(array.read(&stream).unwrap());
    check(&expected);
    for (seed, range) in [(2, 3..4 * MIB + 4), (3, MIB + 1..27 * MIB)] {
        let new = &bytes(range.len() + 1, seed)[1..];
        array.slice(range.clone()).unwrap().copy_from(new, &stream).unwrap();
        expected[range].copy_from_slice(new);
    }
    check(&expected);
    assert!(array.evict().unwrap());
    check(&expected);
    drop((array, stream));
    rig.finish();
}

#[test]
fn the_largest_slices_go_in_chunks_twice_as_large() {
    let simulator = Simulator::builder().backed(false).build().unwrap();
    let rig = Rig::new(Backend::Sim, |builder| builder.simulator(&simulator).budget(1024 * MIB));
    let stream = rig.stream();
    for (size, chunks) in [(504, 63), (520, 33)] {
        let (array, before) =
            (rig.rt.alloc(mib(size), &stream).unwrap(), simulator.calls(Call::Copy));
        array.copy_from(&vec![0u32; mib(size)], &stream).unwrap();
        assert_eq!(simulator.calls(Call::Copy) - before, chunks);
    }
}

#[test]
fn a_large_copy_that_fails_replaces_a_prefix_and_can_be_repeated() {
    let rig = Rig::with_budget(Backend::Sim, 64 * MIB);
    let (stream, simulator) = (rig.stream(), rig.simulator.clone().unwrap());
    let (old, new) = (pattern(mib(20), 1), pattern(mib(20), 2));
    let array = rig.rt.alloc(mib(20), &stream).unwrap();
    for call in [Call::Copy, Call::HostAccess] {
        for chunk in 0..3 {
            array.copy_from(&old, &stream).unwrap();
            simulator.fail_nth(call, chunk as u64 + 1);
            assert!(matches!(array.copy_from(&new, &stream), Err(Error::Driver { .. })));
            simulator.fail_nth(call, chunk as u64 + 1);
            assert!(matches!(array.to_vec(&stream), Err(Error::Driver { .. })));
            let replaced = mib(8 * chunk);
            assert!(
                array.to_vec(&stream).unwrap() == [&new[..replaced], &old[replaced..]].concat()
            );
        }
    }
    drop((array, stream));
    rig.finish();
}

/// Whoever first touches a fresh page takes its fault, so the kernel's counts show who copied.
#[cfg(target_os = "linux")]
#[test]
fn other_threads_share_each_large_copy_and_no_small_one() {
    fn faults_elsewhere() -> i64 {
        let [process, thread] = [libc::RUSAGE_SELF, libc::RUSAGE_THREAD].map(|who| {
            // SAFETY: the struct is plain integers, and the pointer is to a live local.
            unsafe {
                let mut usage = std::mem::zeroed();
                libc::getrusage(who, &mut usage);
                usage.ru_minflt
            }
        });
        process - thread
    }
    crate::process::alone(|| {
        let rig = Rig::with_budget(Backend::Sim, 128 * MIB);
        let stream = rig.stream();
        let cores = std::thread::available_parallelism().unwrap().get();
        for (len, shared) in [(mib(40), cores > 1), (mib(3), false)] {
            let [resident, evicted] = [1, 2].map(|seed| rig.filled(len, seed, &stream).unwrap());
            assert!(evicted.evict().unwrap());
            let copies: [&dyn Fn(); 5] = [
                &|| resident.copy_from(&vec![0; len], &stream).unwrap(),
                &|| resident.copy_to(&mut vec![0; len], &stream).unwrap(),
                &|| evicted.copy_to(&mut vec![0; len], &stream).unwrap(),
                &|| drop(resident.to_vec(&stream).unwrap()),
                &|| drop(rig.rt.array(vec![0u32; len]).unwrap().read(&stream).unwrap()),
            ];
            for (index, copy) in copies.into_iter().enumerate() {
                // On a busy machine the caller may finish before a helper gets a core.
                let helped = (0..if shared { 200 } else { 3 }).any(|_| {
                    let before = faults_elsewhere();
                    copy();
                    faults_elsewhere() - before > 2
                });
                assert_eq!(helped, shared, "copy {index} of {len} words");
            }
        }
    });
}

//! The disk tier, behind the host's.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::{fs, thread};

use gpugc::{Array, Backend, Error, Runtime, Stream};

use crate::process::{again, alone, role};
use crate::support::{self, MIB, Rig, assert_words, mib, pattern};

cases! {
    four_times_the_budget_and_the_spill_limit_come_back_intact,
    one_array_larger_than_both_is_swept_through_the_disk,
    the_disk_is_untouched_while_the_host_has_room,
    at_the_disks_limit_an_allocation_fails_and_nothing_is_lost,
    a_write_that_fails_gives_a_clear_error_and_loses_nothing,
    threads_share_the_disk,
}

cases! { [host]
    no_file_outlives_a_killed_process,
    a_folder_that_cannot_be_used_is_a_bad_setting,
}

/// The budget and the spill limit are 2 MiB each.
fn with_disk(backend: Backend, folder: &Path, limit: usize) -> Rig {
    Rig::new(backend, |builder| builder.budget(2 * MIB).spill_limit(2 * MIB).disk(folder, limit))
}

fn many(rig: &Rig, count: u32, stream: &Stream) -> Vec<Array<u32>> {
    (0..count).map(|seed| rig.filled(mib(1), seed, stream).unwrap()).collect()
}

/// Makes arrays of 1 MiB until that fails.
fn until_refused(rig: &Rig, stream: &Stream) -> (Vec<Array<u32>>, Error) {
    let mut arrays = Vec::new();
    for seed in 0..32 {
        match rig.filled(mib(1), seed, stream) {
            Ok(array) => arrays.push(array),
            Err(error) => return (arrays, error),
        }
    }
    panic!("nothing was refused: {:?}", rig.rt.stats())
}

#[track_caller]
fn check_all(rig: &Rig, arrays: &[Array<u32>], stream: &Stream) {
    (0..).zip(arrays).for_each(|(seed, array)| rig.check(array, seed, stream));
}

#[track_caller]
fn finish(rig: Rig) {
    assert_eq!(rig.rt.stats().disk_bytes, 0);
    rig.finish();
}

fn four_times_the_budget_and_the_spill_limit_come_back_intact(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let rig = with_disk(backend, folder.path(), 32 * MIB).slow(200);
    let stream = rig.stream();
    let arrays = many(&rig, 16, &stream);
    assert!(rig.rt.stats().disk_bytes >= 10 * MIB, "{:?}", rig.rt.stats());
    assert!(rig.rt.report().to_string().contains("on the disk"));
    for array in &arrays {
        rig.step(&mut array.write(&stream).unwrap(), &stream).unwrap();
        // The host may pass its limit by one array and an eighth of the budget.
        let stats = rig.rt.stats();
        assert!(
            stats.spilled_bytes <= 3 * MIB + MIB / 4 && stats.disk_bytes <= 16 * MIB,
            "{stats:?}"
        );
    }
    for (seed, array) in (0..).zip(arrays) {
        let mut expected = pattern(mib(1), seed);
        support::step(&mut expected);
        assert_words(&array.to_vec(&stream).unwrap(), &expected);
    }
    drop(stream);
    finish(rig);
}

fn one_array_larger_than_both_is_swept_through_the_disk(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    // Superseded extents must be reused, since the disk could not hold two copies.
    let rig = with_disk(backend, folder.path(), 12 * MIB);
    let (stream, len) = (rig.stream(), mib(10));
    let (array, mut expected) = (rig.rt.alloc(len, &stream).unwrap(), pattern(len, 1));
    array.copy_from(&expected, &stream).unwrap();
    for band in [100_000, 177_777, 65_536] {
        for start in (0..len).step_by(band) {
            let view = array.slice(start..len.min(start + band)).unwrap();
            rig.step(&mut view.write(&stream).unwrap(), &stream).unwrap();
        }
        support::step(&mut expected);
        assert!(rig.rt.stats().disk_bytes >= 4 * MIB, "{:?}", rig.rt.stats());
    }
    assert_words(&array.to_vec(&stream).unwrap(), &expected);
    drop((array, stream));
    finish(rig);
}

fn the_disk_is_untouched_while_the_host_has_room(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let rig = with_disk(backend, folder.path(), 32 * MIB);
    let stream = rig.stream();
    let arrays = many(&rig, 4, &stream);
    assert_eq!((rig.rt.stats().spilled_bytes, rig.rt.stats().disk_bytes), (2 * MIB, 0));

    rig.rt.release_all().unwrap();
    let stats = rig.rt.stats();
    assert_eq!(
        (stats.reserved_bytes, stats.spilled_bytes, stats.disk_bytes),
        (0, 2 * MIB, 2 * MIB)
    );
    check_all(&rig, &arrays, &stream);
    drop((arrays, stream));
    finish(rig);
}

fn at_the_disks_limit_an_allocation_fails_and_nothing_is_lost(backend: Backend) {
    for limit in [0, 4 * MIB] {
        let folder = tempfile::tempdir().unwrap();
        let rig = with_disk(backend, folder.path(), limit);
        let stream = rig.stream();
        let (mut arrays, error) = until_refused(&rig, &stream);
        assert!(matches!(error, Error::OutOfMemory(_) | Error::OutOfHostMemory { .. }), "{error}");
        assert_eq!((arrays.len() * MIB, rig.rt.stats().disk_bytes), (4 * MIB + limit, limit));
        assert!(limit == 0 || error.to_string().contains("disk"), "{error}");
        check_all(&rig, &arrays, &stream);

        // The oldest array is the one on the disk.
        arrays.remove(0);
        arrays.insert(0, rig.filled(mib(1), 0, &stream).unwrap());
        check_all(&rig, &arrays, &stream);
        drop((arrays, stream));
        finish(rig);
    }
}

fn limit_file_size(bytes: Option<usize>) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers are to a live local, and no handler is installed.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        assert_eq!(libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit), 0);
        limit.rlim_cur = bytes.map_or(limit.rlim_max, |bytes| bytes as _);
        assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
    }
}

fn a_write_that_fails_gives_a_clear_error_and_loses_nothing(backend: Backend) {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let rig = with_disk(backend, folder.path(), 64 * MIB);
        let stream = rig.stream();
        // The second array's write is cut short.
        limit_file_size(Some(MIB + MIB / 2));
        let (mut arrays, error) = until_refused(&rig, &stream);
        assert!(matches!(error, Error::OutOfMemory(_)), "{error:?}");
        let asked = arrays.last().unwrap().evict().unwrap_err();
        assert!(matches!(asked, Error::Io { .. }), "{asked:?}");
        let cause = std::io::Error::from_raw_os_error(libc::EFBIG);
        let cause = format!("spilling to {:?} failed: {cause}", folder.path());
        assert!(error.to_string().contains(&cause) && asked.to_string() == cause, "{error}");
        assert_eq!(rig.rt.stats().disk_bytes, MIB);
        check_all(&rig, &arrays, &stream);

        limit_file_size(None);
        let more = arrays.len() as u32..12;
        arrays.extend(more.map(|seed| rig.filled(mib(1), seed, &stream).unwrap()));
        check_all(&rig, &arrays, &stream);
        drop((arrays, stream));
        finish(rig);
    });
}

fn threads_share_the_disk(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let rig = with_disk(backend, folder.path(), 32 * MIB);
    let work = |first: u32| {
        let (stream, len) = (rig.stream(), mib(1) / 4);
        let arrays: Vec<_> = (0..8).map(|i| rig.filled(len, first + i, &stream).unwrap()).collect();
        for array in arrays.iter().chain(&arrays) {
            rig.step(&mut array.write(&stream).unwrap(), &stream).unwrap();
        }
        for (seed, array) in (first..).zip(&arrays) {
            let mut expected = pattern(len, seed);
            (0..2).for_each(|_| support::step(&mut expected));
            assert_words(&array.to_vec(&stream).unwrap(), &expected);
        }
        arrays
    };
    // The arrays outlive their threads, so the disk is used even if those run in turn.
    let arrays = thread::scope(|scope| {
        [0, 10, 20, 30].map(|first| scope.spawn(move || work(first))).map(|it| it.join().unwrap())
    });
    assert!(rig.rt.stats().disk_bytes >= 2 * MIB);
    drop(arrays);
    finish(rig);
}

fn no_file_outlives_a_killed_process(backend: Backend) {
    if let Some(folder) = role() {
        let rig = with_disk(backend, folder.as_ref(), 32 * MIB);
        let _arrays = many(&rig, 8, &rig.stream());
        println!("has spilled: {}", rig.rt.stats().disk_bytes > 0);
        return std::io::stdin().lines().for_each(drop);
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = again(folder.path().to_str().unwrap());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.find(|line| line.contains("has spilled: ")).unwrap().ends_with("true"));
    if let Ok(open) = fs::read_dir(format!("/proc/{}/fd", child.id())) {
        let mut targets = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        assert!(targets.any(|target| target.starts_with(folder.path().canonicalize().unwrap())));
    }
    child.kill().unwrap();
    assert!(!child.wait().unwrap().success());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn a_folder_that_cannot_be_used_is_a_bad_setting(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("plain-file"), "").unwrap();
    for name in ["missing", "plain-file"] {
        let builder = Runtime::builder().environment(false).backend(backend);
        let error = builder.disk(folder.path().join(name), MIB).build().unwrap_err();
        assert!(matches!(error, Error::BadSetting { name: "disk", .. }), "{error:?}");
        assert!(error.to_string().contains(name), "{error}");
    }
}

//! Arrays of shared host data, and of ranges of files.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use gpugc::bytemuck::cast_slice;
use gpugc::{Array, Backend, Error, Rectangle, Stream};

use crate::large_arrays::seen_by_a_kernel;
use crate::support::{self, KIB, MIB, Rig, assert_words, mib, pattern};

cases! {
    clean_data_is_dropped_and_never_spilled,
    shared_data_is_held_only_while_the_array_needs_it,
    writes_never_reach_the_callers_data,
    a_file_is_read_on_demand_from_any_offset,
    a_range_that_is_not_in_a_file_is_refused,
    a_file_that_has_shrunk_gives_a_clear_error,
    a_copy_that_cannot_read_its_source_replaces_at_most_a_prefix,
}

fn file_of(words: &[u32]) -> Arc<File> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(cast_slice(words)).unwrap();
    Arc::new(file)
}

#[track_caller]
fn sweep(rig: &Rig, array: &Array<u32>, expected: &[u32], stream: &Stream) {
    for (start, band) in (0..).step_by(mib(1) / 2).zip(expected.chunks(mib(1) / 2)) {
        let view = array.slice(start..start + band.len()).unwrap();
        assert_words(&seen_by_a_kernel(rig, &view, stream), band);
    }
}

fn clean_data_is_dropped_and_never_spilled(backend: Backend) {
    // One array is loaded whole and the other through windows.
    for len in [mib(1), mib(5)] {
        let rig = Rig::new(backend, |builder| builder.budget(2 * MIB).spill_limit(0));
        let (stream, words) = (rig.stream(), Arc::<[u32]>::from(pattern(len, 1)));
        let shared = rig.rt.shared_array(words.clone()).unwrap();
        let arrays = [shared, rig.rt.file_array(file_of(&words), 0, len).unwrap()];
        for array in arrays.iter().chain(&arrays) {
            assert_eq!(array.read(&stream).is_ok(), len == mib(1));
            sweep(&rig, array, &words, &stream);
        }
        let stats = rig.rt.stats();
        assert!(stats.evicted_bytes >= 2 * 4 * len, "{stats:?}");
        assert_eq!((stats.spilled_bytes, stats.written_back_bytes), (0, 0));
        assert_eq!(stats.host_data_bytes, 4 * len);
        drop((arrays, stream));
        rig.finish();
    }
}

fn shared_data_is_held_only_while_the_array_needs_it(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let in_bands = |array: &Array<u32>| array.copy_from(&pattern(array.len(), 2), &stream).unwrap();
    type Ending<'a> = &'a dyn Fn(&Array<u32>);
    let endings: [Ending; 3] =
        [&|array| array.discard(), &|array| array.fill_zero(&stream).unwrap(), &in_bands];
    for len in [mib(1), mib(3)] {
        let words = Arc::<[u32]>::from(pattern(len, 1));
        let holders = || (Arc::strong_count(&words) - 1, rig.rt.stats().host_data_bytes);
        let used = || {
            let array = rig.rt.shared_array(words.clone()).unwrap();
            drop(array.slice(..1000).unwrap().read(&stream).unwrap());
            assert_eq!(holders(), (1, 4 * len));
            array
        };
        let view = used().slice(5..7).unwrap();
        assert_eq!(view.to_vec(&stream).unwrap(), words[5..7]);
        drop(view);
        assert_eq!(holders(), (0, 0));
        for (index, end) in endings.iter().enumerate() {
            let array = used();
            end(&array);
            assert_eq!(holders(), (0, 0), "ending {index} of {len} words");
        }
    }
    drop(stream);
    rig.finish();
}

fn writes_never_reach_the_callers_data(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, words) = (rig.stream(), Arc::<[u32]>::from(pattern(mib(3), 1)));
    let (file, mut expected) = (file_of(&words), words.to_vec());
    support::step(&mut expected[7..mib(1)]);
    for array in [rig.rt.shared_array(words.clone()), rig.rt.file_array(file.clone(), 0, mib(3))] {
        let array = array.unwrap();
        rig.step(&mut array.slice(7..mib(1)).unwrap().write(&stream).unwrap(), &stream).unwrap();
        rig.rt.release_all().unwrap();
        // Only what was written needs a spill.
        assert_eq!(rig.rt.stats().spilled_bytes, MIB);
        sweep(&rig, &array, &expected, &stream);
    }
    assert_words(&words, &pattern(mib(3), 1));
    rig.check(&rig.rt.file_array(file.clone(), 0, mib(3)).unwrap(), 1, &stream);
    assert_eq!(Arc::strong_count(&file), 1);
    drop(stream);
    rig.finish();
}

fn a_file_is_read_on_demand_from_any_offset(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, file) = (rig.stream(), file_of(&[]));
    // The file is sparse, and the offset is odd and past what 32 bits can hold.
    let (offset, len, words) = ((5 << 30) + 3, mib(1024), pattern(1000, 1));
    file.write_all_at(cast_slice(&words), offset + 4 * (len as u64 - 1000)).unwrap();
    let array = rig.rt.file_array::<u32>(file, offset, len).unwrap();
    assert_eq!((array.len(), rig.rt.stats().loaded_bytes), (len, 0));
    let tail = array.slice(len - 1000..).unwrap();
    assert_words(&tail.to_vec(&stream).unwrap(), &words);
    assert_words(&seen_by_a_kernel(&rig, &tail, &stream), &words);
    let stats = rig.rt.stats();
    assert!((4000..5 * KIB).contains(&stats.loaded_bytes) && stats.host_data_bytes == 0);
    drop((array, tail, stream));
    rig.finish();
}

fn a_range_that_is_not_in_a_file_is_refused(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (rt, file) = (&rig.rt, file_of(&[1, 2, 3]));
    for (offset, len) in [(0, 4), (1, 3), (13, 0), (u64::MAX, 1)] {
        let error = rt.file_array::<u32>(file.clone(), offset, len).unwrap_err();
        assert!(matches!(error, Error::Io { .. }) && error.to_string().contains("only 12 bytes"));
    }
    let too_long = rt.file_array::<u32>(file.clone(), 0, usize::MAX);
    assert!(matches!(too_long, Err(Error::SizeOverflow { .. })));
    let folder = tempfile::tempdir().unwrap();
    let error = rt.file_array::<u8>(File::open(folder.path()).unwrap(), 0, 0).unwrap_err();
    assert!(error.to_string().contains("not a regular file"), "{error}");

    let mut write_only = File::create(folder.path().join("data")).unwrap();
    write_only.write_all(&[0; 4]).unwrap();
    let unreadable = rt.file_array::<u32>(write_only, 0, 1).and_then(|it| it.to_vec(&rig.stream()));
    assert!(matches!(unreadable, Err(Error::Io { .. })), "{unreadable:?}");
    assert_eq!(rt.file_array::<u32>(file, 12, 0).unwrap().to_vec(&rig.stream()).unwrap(), [0; 0]);
    rig.finish();
}

fn a_file_that_has_shrunk_gives_a_clear_error(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let (stream, words) = (rig.stream(), pattern(mib(3), 1));
    let file = file_of(&words);
    let array = rig.rt.file_array::<u32>(file.clone(), 0, mib(3)).unwrap();
    let small = rig.rt.file_array::<u32>(file.clone(), 2 * MIB as u64, 100).unwrap();
    let other = rig.filled(mib(3), 2, &stream).unwrap();
    file.set_len(MIB as u64).unwrap();

    let across = array.slice(mib(1) - 50..mib(1) + 50).unwrap();
    let rows = Rectangle { width: 10, height: 10, from_pitch: 10, to_pitch: 10 };
    for lost in [&array, &across, &small] {
        let outcomes = [
            lost.read(&stream).map(drop),
            lost.write(&stream).map(drop),
            lost.pin(&stream).map(drop),
            lost.to_vec(&stream).map(drop),
            lost.slice(lost.len() - 100..).unwrap().copy_rectangle_to(&mut [0; 100], rows, &stream),
        ];
        for error in outcomes.map(Result::unwrap_err) {
            assert!(matches!(error, Error::Io { .. }), "{error:?}");
            assert!(error.to_string().contains("shrunk to 1048576 bytes"), "{error}");
        }
    }
    rig.check(&other, 2, &stream);
    sweep(&rig, &array, &words[..mib(1)], &stream);

    // No failed load may have left a block that passes for the contents.
    file.write_all_at(cast_slice(&words), 0).unwrap();
    assert_words(&seen_by_a_kernel(&rig, &small, &stream), &words[mib(2)..][..100]);
    assert_words(&seen_by_a_kernel(&rig, &across, &stream), &words[mib(1) - 50..][..100]);
    sweep(&rig, &array, &words, &stream);
    drop((array, small, other, across, stream));
    rig.finish();
}

fn a_copy_that_cannot_read_its_source_replaces_at_most_a_prefix(backend: Backend) {
    for (len, is_resident) in [(mib(1), true), (mib(1), false), (mib(3), false)] {
        let rig = Rig::with_budget(backend, 2 * MIB);
        let (stream, old, new) = (rig.stream(), pattern(len, 1), pattern(len, 2));
        let (file, to) = (file_of(&new), rig.rt.alloc(len, &stream).unwrap());
        let from = rig.rt.file_array::<u32>(file.clone(), 0, len).unwrap();
        to.copy_from(&old, &stream).unwrap();
        if !is_resident {
            rig.rt.release_all().unwrap();
        }
        file.set_len(3 * len as u64).unwrap();
        assert!(matches!(to.copy_from_array(&from, &stream), Err(Error::Io { .. })));
        let words = to.to_vec(&stream).unwrap();
        let replaced = words.iter().zip(&new).take_while(|(word, new)| word == new).count();
        assert_words(&words[replaced..], &old[replaced..]);
        drop((from, to, stream));
        rig.finish();
    }
}

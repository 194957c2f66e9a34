//! Copies of rows that lie a pitch apart.

use gpugc::{Backend, Error, Rectangle};

use crate::large_arrays::evicted;
use crate::support::{KIB, MIB, Rig, assert_words, mib, pattern};

cases! {
    rectangles_go_up_down_and_across_wherever_the_arrays_are,
    rows_of_bytes_need_no_alignment,
    overlapping_rectangles_copy_the_old_contents,
    a_bad_shape_is_refused_and_an_empty_one_does_nothing,
    rectangles_of_arrays_above_the_budget_go_in_bands,
    a_tile_of_an_array_on_the_host_loads_at_most_its_span,
}

pub(crate) fn shape(width: usize, height: usize, from_pitch: usize, to_pitch: usize) -> Rectangle {
    Rectangle { width, height, from_pitch, to_pitch }
}

pub(crate) fn copy_rows<T: Copy>(to: &mut [T], from: &[T], shape: Rectangle) {
    for row in 0..shape.height {
        let from = &from[row * shape.from_pitch..][..shape.width];
        to[row * shape.to_pitch..][..shape.width].copy_from_slice(from);
    }
}

fn rectangles_go_up_down_and_across_wherever_the_arrays_are(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB).slow(1000);
    let (writer, stream, len) = (rig.stream(), rig.stream(), 30_000);
    // A slow kernel on another stream may still be writing a resident one.
    let make = |place, seed| match place {
        0 => rig.filled(len, seed, &writer).unwrap(),
        1 => evicted(&rig, len, seed, &writer),
        _ => rig.rt.array(pattern(len, seed)).unwrap(),
    };
    let words = pattern(len, 1);
    let shapes =
        [shape(37, 50, 101, 64), shape(1, 290, 100, 1), shape(64, 9, 64, 64), shape(999, 1, 0, 0)];
    for shape in shapes {
        let mut expected = pattern(len, 2);
        copy_rows(&mut expected[7..], &words[3..], shape);
        for place in 0..3 {
            let (from, mut on_host) = (make(place, 1).slice(3..).unwrap(), pattern(len, 2));
            from.copy_rectangle_to(&mut on_host[7..], shape, &stream).unwrap();
            assert_words(&on_host, &expected);

            let to = make(place, 2);
            to.slice(7..).unwrap().copy_rectangle_from(&words[3..], shape, &stream).unwrap();
            assert_words(&to.to_vec(&writer).unwrap(), &expected);

            for from_place in 0..3 {
                let (from, to) = (make(from_place, 1).slice(3..).unwrap(), make(place, 2));
                to.slice(7..).unwrap().copy_rectangle_from_array(&from, shape, &stream).unwrap();
                assert_words(&to.to_vec(&writer).unwrap(), &expected);
            }
        }
    }
    drop((writer, stream));
    rig.finish();
}

fn rows_of_bytes_need_no_alignment(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, bytes) = (rig.stream(), Vec::from_iter(0..=255u8));
    let [first, second] =
        [1, 3].map(|start| rig.rt.zeros::<u8>(99, &stream).unwrap().slice(start..).unwrap());
    let (up, across, down) = (shape(3, 5, 7, 11), shape(3, 5, 11, 13), shape(3, 5, 13, 5));
    let (mut back, mut expected) = ([9; 23], [9; 23]);
    first.copy_rectangle_from(&bytes, up, &stream).unwrap();
    second.copy_rectangle_from_array(&first, across, &stream).unwrap();
    second.copy_rectangle_to(&mut back, down, &stream).unwrap();
    copy_rows(&mut expected, &bytes, shape(3, 5, 7, 5));
    assert_eq!(back, expected);
    drop((first, second, stream));
    rig.finish();
}

fn overlapping_rectangles_copy_the_old_contents(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    for height in [40, 800] {
        let words = pattern(1000 * (height + 2), 1);
        // These scroll down, up and sideways, and then copy between rows that only interleave.
        for (from, to, width) in [(0, 1001, 900), (1001, 0, 900), (0, 1, 999), (0, 500, 500)] {
            let (array, mut expected) = (rig.rt.array(words.clone()).unwrap(), words.clone());
            let (source, shape) = (array.slice(from..).unwrap(), shape(width, height, 1000, 1000));
            array.slice(to..).unwrap().copy_rectangle_from_array(&source, shape, &stream).unwrap();
            copy_rows(&mut expected[to..], &words[from..], shape);
            assert_words(&array.to_vec(&stream).unwrap(), &expected);
        }
    }
    assert!(rig.rt.stats().evicted_bytes > 0);
    drop(stream);
    rig.finish();
}

fn a_bad_shape_is_refused_and_an_empty_one_does_nothing(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let [from, to] = [1, 2].map(|seed| rig.filled(100, seed, &stream).unwrap());
    let (mut on_host, most) = (pattern(100, 3), usize::MAX);
    let mut all_three = |shape| {
        [
            to.copy_rectangle_from(&on_host, shape, &stream),
            from.copy_rectangle_to(&mut on_host, shape, &stream),
            to.copy_rectangle_from_array(&from, shape, &stream),
        ]
    };
    for narrow in [shape(10, 2, 9, 10), shape(10, 2, 10, 0)] {
        for error in all_three(narrow).map(Result::unwrap_err) {
            assert!(matches!(error, Error::BadSetting { name: "pitch", .. }), "{error:?}");
        }
    }
    let by_one = [shape(11, 2, 90, 11), shape(11, 2, 11, 90), shape(101, 1, 0, 0)];
    let overflowing = [shape(1, most, 2, 2), shape(1, 2, most, 1), shape(most, most, most, most)];
    for error in by_one.into_iter().chain(overflowing).flat_map(&mut all_three) {
        assert!(matches!(error, Err(Error::OutOfBounds { len: 100, .. })), "{error:?}");
    }
    for empty in [shape(0, most, 1, 1), shape(most, 0, 0, 0)] {
        all_three(empty).into_iter().for_each(Result::unwrap);
    }
    let guard = to.slice(90..91).unwrap().read(&stream).unwrap();
    let [up, _, across] = all_three(shape(10, 2, 90, 90));
    assert!(matches!((up, across), (Err(Error::Conflict), Err(Error::Conflict))));
    drop(guard);
    rig.check(&to, 2, &stream);
    assert_words(&on_host[10..90], &pattern(100, 3)[10..90]);
    drop((from, to, stream));
    rig.finish();
}

fn rectangles_of_arrays_above_the_budget_go_in_bands(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, len) = (rig.stream(), mib(5));
    let words = pattern(len, 1);
    // In the last two, a row and a pitch are each longer than the budget.
    let long = mib(2) + 9;
    for (width, height, pitch) in [(1000, 1200, 1024), (long, 2, long + 5), (3, 3, long)] {
        let [first, second] = [(); 2].map(|()| rig.rt.zeros::<u32>(len, &stream).unwrap());
        let (up, across) =
            (shape(width, height, width, pitch), shape(width, height, pitch, pitch + 7));
        first.copy_rectangle_from(&words, up, &stream).unwrap();
        second.copy_rectangle_from_array(&first, across, &stream).unwrap();
        let (mut back, down) = (vec![0; width * height], shape(width, height, pitch + 7, width));
        second.copy_rectangle_to(&mut back, down, &stream).unwrap();
        assert_words(&back, &words[..width * height]);
        let mut expected = vec![0; len];
        copy_rows(&mut expected, &words, shape(width, height, width, pitch + 7));
        assert_words(&second.to_vec(&stream).unwrap(), &expected);
    }
    assert_eq!(rig.rt.stats().peak_reserved_bytes, 2 * MIB);
    drop(stream);
    rig.finish();
}

fn a_tile_of_an_array_on_the_host_loads_at_most_its_span(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let (image, mut expected) = (evicted(&rig, mib(4), 1, &stream), pattern(mib(4), 1));
    let (at, tile) = (|row: usize| image.slice(row * KIB + 5..).unwrap(), &mut [0; 256]);
    at(100).copy_rectangle_to(tile, shape(16, 16, KIB, 16), &stream).unwrap();
    assert_eq!(rig.rt.stats().loaded_bytes, 0);
    at(200).copy_rectangle_from(tile, shape(16, 16, 16, KIB), &stream).unwrap();
    at(300).copy_rectangle_from_array(&at(100), shape(16, 16, KIB, KIB), &stream).unwrap();
    assert!(rig.rt.stats().loaded_bytes <= 3 * 64 * KIB && !image.is_resident());

    let words = expected.clone();
    for row in [200, 300] {
        copy_rows(&mut expected[row * KIB + 5..], &words[100 * KIB + 5..], shape(16, 16, KIB, KIB));
    }
    assert_words(&image.to_vec(&stream).unwrap(), &expected);
    drop((image, stream));
    rig.finish();
}

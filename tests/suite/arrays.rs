//! Arrays, views, guards, pins and transfers.

use gpugc::{Array, Backend, Error, Runtime, Stream};

use crate::support::{self, MIB, Rig, assert_words, mib, pattern};

cases! {
    host_data_is_uploaded_once_at_first_use,
    zeros_clears_a_reused_block,
    views_and_casts_share_storage,
    guards_conflict_only_where_they_overlap_and_one_writes,
    several_guards_are_taken_all_or_none,
    write_preserves_and_overwrite_skips_the_upload,
    uniqueness_counts_every_kind_of_sharer,
    a_weak_handle_does_not_keep_its_array,
    a_guard_or_pin_outlives_its_handles,
    unsafe_free_keeps_only_unwritten_host_data,
    unsafe_free_leaves_the_block_to_open_guards_and_pins,
    copies_longer_than_a_chunk_are_whole,
    staged_transfers_order_across_streams,
    a_pin_is_ordered_with_guards_on_other_streams,
}

#[test]
fn handles_cross_threads() {
    fn shareable<T: Clone + Send + Sync>() {}
    shareable::<(Runtime, Stream, Array<f32>, gpugc::WeakArray<u8>, gpugc::Ticket, Error)>();
    fn sendable<T: Send + Sync>() {}
    sendable::<(gpugc::Pin, gpugc::Graph, gpugc::Staging<u8>)>();
}

fn host_data_is_uploaded_once_at_first_use(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (first, second) = (rig.stream(), rig.stream());
    let array = rig.rt.array(pattern(mib(1), 1)).unwrap();
    assert_eq!((array.is_resident(), rig.rt.stats().live_bytes), (false, 0));
    for stream in [&first, &second, &first] {
        drop(array.read(stream).unwrap());
        rig.check(&array, 1, stream);
    }
    assert_eq!((rig.rt.stats().live_bytes, rig.rt.stats().loaded_bytes), (MIB, MIB));
    drop((array, first, second));
    rig.finish();
}

fn zeros_clears_a_reused_block(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB).slow(2000);
    let stream = rig.stream();
    drop(rig.filled(1001, 5, &stream).unwrap());
    assert_eq!(rig.rt.zeros::<u32>(1001, &stream).unwrap().to_vec(&stream).unwrap(), [0; 1001]);
    assert_eq!(rig.rt.stats().nursery_hits, 1);
}

fn views_and_casts_share_storage(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let words = rig.rt.array((0..8u32).collect()).unwrap();
    let middle = words.slice(2..).unwrap().slice(..=3).unwrap();
    assert_eq!(middle.to_vec(&stream).unwrap(), [2, 3, 4, 5]);
    let bytes = middle.cast::<u8>().unwrap();
    bytes.slice(4..8).unwrap().copy_from(&77u32.to_ne_bytes(), &stream).unwrap();
    words.slice(6..).unwrap().copy_from_array(&words.slice(..2).unwrap(), &stream).unwrap();
    words.slice(..1).unwrap().copy_from(&[9], &stream).unwrap();
    words.slice(5..6).unwrap().fill_zero(&stream).unwrap();
    assert_eq!(words.to_vec(&stream).unwrap(), [9, 1, 2, 77, 4, 0, 0, 1]);
    assert!(bytes.shares_storage(&words));
    drop((words, middle));
    assert_eq!(bytes.cast::<[u32; 2]>().unwrap().to_vec(&stream).unwrap(), [[2, 77], [4, 0]]);
}

fn guards_conflict_only_where_they_overlap_and_one_writes(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB).slow(2000);
    let (first, second) = (rig.stream(), rig.stream());
    let array = rig.filled(100, 0, &first).unwrap();
    let [low, high, across] = [0..50, 50..100, 49..51].map(|range| array.slice(range).unwrap());
    {
        let _readers = (array.read(&first).unwrap(), low.read(&second).unwrap());
        assert!(matches!(high.write(&first), Err(Error::Conflict)));
    }
    {
        let (mut to_low, mut to_high) = (low.write(&first).unwrap(), high.write(&second).unwrap());
        assert!(matches!(across.read(&first), Err(Error::Conflict)));
        assert!(matches!(across.to_vec(&first), Err(Error::Conflict)));
        rig.fill(&mut to_low, 1, &first).unwrap();
        rig.fill(&mut to_high, 2, &second).unwrap();
    }
    assert!(matches!(array.copy_from_array(&array, &first), Err(Error::Conflict)));
    assert_eq!(array.to_vec(&rig.stream()).unwrap(), [pattern(50, 1), pattern(50, 2)].concat());
}

fn several_guards_are_taken_all_or_none(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let stream = rig.stream();
    let [a, b] = [1, 2].map(|seed| rig.rt.array(pattern(mib(1), seed)).unwrap());
    let large = rig.rt.array(pattern(mib(4), 3)).unwrap();
    let conflict = stream.guards((a.overwriting(), b.reading(), b.writing()));
    assert!(matches!(conflict, Err(Error::Conflict)));
    let too_much = stream.guards((a.overwriting(), vec![large.reading()]));
    assert!(matches!(too_much, Err(Error::OutOfMemory(_))));
    // Neither attempt counted as a write.
    a.unsafe_free();
    let (mut to, [from]) = stream.guards((a.writing(), [b.reading()])).unwrap();
    rig.mix(&mut to, &from, &stream).unwrap();
    drop((to, from));
    let mut expected = pattern(mib(1), 1);
    support::mix(&mut expected, &pattern(mib(1), 2));
    assert_words(&a.to_vec(&stream).unwrap(), &expected);
}

fn write_preserves_and_overwrite_skips_the_upload(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let [a, b, c] = [1, 2, 3].map(|seed| rig.rt.array(pattern(1024, seed)).unwrap());
    rig.fill(&mut a.overwrite(&stream).unwrap(), 4, &stream).unwrap();
    b.copy_from(&pattern(1024, 5), &stream).unwrap();
    assert_eq!(rig.rt.stats().loaded_bytes, 0);
    rig.fill(&mut c.slice(..10).unwrap().overwrite(&stream).unwrap(), 6, &stream).unwrap();
    rig.check(&a, 4, &stream);
    rig.check(&b, 5, &stream);
    assert_eq!(c.to_vec(&stream).unwrap(), [&pattern(10, 6), &pattern(1024, 3)[10..]].concat());
}

fn uniqueness_counts_every_kind_of_sharer(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let array = rig.filled(10, 0, &stream).unwrap();
    fn while_held<S>(array: &Array<u32>, sharer: S) {
        assert!(!array.is_unique());
        drop(sharer);
        assert!(array.is_unique());
    }
    while_held(&array, array.clone());
    while_held(&array, array.slice(1..2));
    while_held(&array, array.cast::<u8>());
    while_held(&array, array.downgrade());
    while_held(&array, array.read(&stream));
    while_held(&array, array.pin(&stream));
}

fn a_weak_handle_does_not_keep_its_array(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let array = rig.filled(64, 1, &stream).unwrap();
    let weak = array.slice(..8).unwrap().downgrade();
    assert_eq!(weak.upgrade().unwrap().to_vec(&stream).unwrap(), pattern(8, 1));
    drop(array);
    assert_eq!(rig.rt.stats().live_bytes, 0);
    let same_header = rig.filled(64, 2, &stream).unwrap();
    assert!(weak.upgrade().is_none() && same_header.is_unique());
    drop(same_header);
    rig.rt.perform_gc().unwrap();
    let same_index = rig.rt.array(vec![0u32; 64]).unwrap();
    assert!(weak.upgrade().is_none());
    drop((same_index, stream));
    rig.finish();
    assert!(weak.upgrade().is_none());
}

fn a_guard_or_pin_outlives_its_handles(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let guard = rig.filled(64, 1, &stream).unwrap().read(&stream).unwrap();
    let pin = rig.filled(64, 2, &stream).unwrap().pin(&stream).unwrap();
    let sum = rig.rt.zeros(64, &stream).unwrap();
    assert_eq!(rig.rt.stats().live_bytes, 3 * 256);
    rig.mix(&mut sum.write(&stream).unwrap(), &guard, &stream).unwrap();
    rig.check(&sum, 1, &stream);
    drop((guard, pin, sum));
    drop(stream);
    rig.finish();
}

fn unsafe_free_keeps_only_unwritten_host_data(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let [read, written, pinned, discarded] =
        [1, 2, 3, 4].map(|seed| rig.rt.array(pattern(64, seed)).unwrap());
    let (made, evicted) =
        (rig.filled(64, 5, &stream).unwrap(), rig.filled(64, 6, &stream).unwrap());
    drop((
        read.read(&stream).unwrap(),
        written.write(&stream).unwrap(),
        pinned.pin(&stream).unwrap(),
    ));
    assert!(evicted.evict().unwrap());
    discarded.discard();
    for array in [&read, &written, &pinned, &made, &evicted, &read] {
        array.slice(1..2).unwrap().unsafe_free();
    }
    let stats = rig.rt.stats();
    assert_eq!((stats.live_bytes, stats.nursery_bytes, stats.spilled_bytes), (0, 4 * 256, 0));
    for array in [written, pinned, discarded, made, evicted] {
        assert!(matches!(array.read(&stream), Err(Error::Freed)));
        assert!(matches!(array.slice(..0).unwrap().to_vec(&stream), Err(Error::Freed)));
        assert!(matches!(array.copy_from(&[0; 64], &stream), Err(Error::Freed)));
        assert!(matches!(array.pin(&stream), Err(Error::Freed)));
    }
    drop(read.read(&stream).unwrap());
    rig.check(&read, 1, &stream);
    assert_eq!(rig.rt.stats().nursery_hits, 1);
    drop((read, stream));
    rig.finish();
}

fn unsafe_free_leaves_the_block_to_open_guards_and_pins(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let (array, sum) = (rig.filled(64, 1, &stream).unwrap(), rig.rt.zeros(64, &stream).unwrap());
    let (pin, guard) = (array.pin(&stream).unwrap(), array.read(&stream).unwrap());
    array.unsafe_free();
    let _other = rig.filled(64, 2, &stream).unwrap();
    rig.mix(&mut sum.write(&stream).unwrap(), &guard, &stream).unwrap();
    drop(guard);
    assert_eq!(rig.rt.stats().nursery_bytes, 0);
    drop(pin);
    assert_eq!(rig.rt.stats().nursery_bytes, 256);
    rig.check(&sum, 1, &stream);
}

fn copies_longer_than_a_chunk_are_whole(backend: Backend) {
    let rig = Rig::with_budget(backend, 64 * MIB);
    let stream = rig.stream();
    let len = mib(17) + 3;
    let array = rig.rt.alloc(len, &stream).unwrap();
    array.copy_from(&pattern(len, 1), &stream).unwrap();
    rig.check(&array, 1, &stream);
    assert!(array.evict().unwrap());
    let straddling = mib(16) - 5..mib(16) + 7;
    let part = array.slice(straddling.clone()).unwrap().to_vec(&stream).unwrap();
    assert_eq!((&part[..], array.is_resident()), (&pattern(len, 1)[straddling], false));
    drop(array.read(&stream).unwrap());
    rig.check(&array, 1, &stream);
}

fn staged_transfers_order_across_streams(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB).slow(500);
    let [up, compute, down] = [(); 3].map(|()| rig.stream());
    let mut downloads = Vec::new();
    for seed in 0..12 {
        let [mut source, mut target] = [(); 2].map(|()| rig.rt.staging::<u32>(mib(1)).unwrap());
        support::fill(source.host_mut().unwrap(), seed);
        let array = rig.rt.alloc(mib(1), &up).unwrap();
        array.upload(&mut source, &up).unwrap();
        rig.step(&mut array.write(&compute).unwrap(), &compute).unwrap();
        downloads.push((seed, array.download(&mut target, &down).unwrap(), target));
    }
    for (seed, ticket, target) in downloads {
        while !ticket.is_done().unwrap() {}
        let waits = rig.rt.stats().host_waits;
        let mut expected = pattern(mib(1), seed);
        support::step(&mut expected);
        assert_words(target.host().unwrap(), &expected);
        assert_eq!(rig.rt.stats().host_waits, waits);
    }
    drop((up, compute, down));
    rig.finish();
}

fn a_pin_is_ordered_with_guards_on_other_streams(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB).slow(2000);
    let [first, second, third] = [(); 3].map(|()| rig.stream());
    let array = rig.filled(mib(2), 1, &first).unwrap();
    let (mut pin, mut expected) = (array.pin(&second).unwrap(), pattern(mib(2), 1));
    for stream in [&second, &third] {
        pin.add_stream(stream).unwrap();
        // SAFETY: the pin names the stream and covers the array.
        unsafe { rig.step_pinned(&pin, mib(2), stream) }.unwrap();
        support::step(&mut expected);
    }
    assert_words(&array.to_vec(&first).unwrap(), &expected);
    // SAFETY: as above.
    unsafe { rig.step_pinned(&pin, mib(2), &third) }.unwrap();
    drop((array, pin));
    let reused = rig.rt.zeros::<u32>(mib(2), &first).unwrap();
    third.synchronize().unwrap();
    assert_words(&reused.to_vec(&first).unwrap(), &vec![0; mib(2)]);
}

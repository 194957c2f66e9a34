//! No block is reused, moved or unmapped while work on it may still run.

use gpugc::sim::Call;
use gpugc::{Backend, Error};

use crate::support::{self, Adopted, MIB, Rig, assert_words, mib, pattern};

cases! {
    an_upload_into_a_block_freed_in_mid_kernel_wins,
    the_only_block_that_fits_is_taken_at_the_first_try_while_another_stream_uses_it,
    a_writer_follows_two_readers_and_so_does_the_next_owner,
    a_forgotten_guard_leaks_its_block,
    merged_blocks_wait_for_every_stream_that_used_a_part,
    pages_are_unmapped_only_after_their_work,
}
cases! { [sim] a_failed_event_record_on_an_adopted_stream_is_made_up_for }

fn an_upload_into_a_block_freed_in_mid_kernel_wins(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB).slow(5000);
    let (busy, other) = (rig.stream(), rig.stream());
    for (seed, uploader) in [(1, &busy), (2, &other)] {
        let doomed = rig.filled(mib(2), 0, &busy).unwrap();
        doomed.unsafe_free();
        let uploaded = rig.rt.array(pattern(mib(2), seed)).unwrap();
        drop(uploaded.read(uploader).unwrap());
        busy.synchronize().unwrap();
        rig.check(&uploaded, seed, uploader);
    }
}

fn the_only_block_that_fits_is_taken_at_the_first_try_while_another_stream_uses_it(
    backend: Backend,
) {
    let rig = Rig::new(backend, |builder| builder.budget(4 * MIB).evict(false));
    let (busy, other) = (rig.stream(), rig.stream());
    drop(rig.clone().slow(20_000).filled(mib(4), 0, &busy).unwrap());
    let array = rig.filled(mib(4), 1, &other).unwrap();
    assert_eq!(rig.rt.stats().host_waits, 0);
    busy.synchronize().unwrap();
    rig.check(&array, 1, &other);
}

fn a_writer_follows_two_readers_and_so_does_the_next_owner(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(6 * MIB).evict(false));
    let (readers, writer) = ([rig.stream(), rig.adopted(Adopted::New).unwrap()], rig.stream());
    for reuse in [false, true] {
        let mut shared = rig.filled(mib(2), 1, &writer).unwrap();
        let copies = [(&readers[0], 8000), (&readers[1], 4000)].map(|(stream, micros)| {
            let copy = rig.rt.zeros(mib(2), stream).unwrap();
            let (mut to, from) = stream.guards((copy.writing(), shared.reading())).unwrap();
            rig.clone().slow(micros).mix(&mut to, &from, stream).unwrap();
            copy
        });
        if reuse {
            drop(shared);
            shared = rig.rt.alloc(mib(2), &writer).unwrap();
        }
        rig.fill(&mut shared.write(&writer).unwrap(), 2, &writer).unwrap();
        copies.iter().for_each(|copy| rig.check(copy, 1, &writer));
        rig.check(&shared, 2, &readers[0]);
    }
}

fn a_forgotten_guard_leaks_its_block(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let stream = rig.stream();
    let guard = rig.filled(mib(2), 1, &stream).unwrap().read(&stream).unwrap();
    let leaked = guard.address();
    std::mem::forget(guard);
    drop(stream);
    let stream = rig.stream();
    rig.rt.release_all().unwrap();
    assert_eq!(rig.rt.stats().live_bytes, 2 * MIB);
    assert_ne!(rig.filled(mib(2), 2, &stream).unwrap().read(&stream).unwrap().address(), leaked);
    assert!(matches!(rig.rt.alloc::<u32>(mib(3), &stream), Err(Error::OutOfMemory(_))));
}

fn merged_blocks_wait_for_every_stream_that_used_a_part(backend: Backend) {
    let rig = Rig::with_budget(backend, 6 * MIB);
    let (users, next) = ([(); 3].map(|()| rig.stream()), rig.stream());
    for slowest in 0..3 {
        let fill = |part: usize| {
            rig.clone().slow(if part == slowest { 8000 } else { 0 }).filled(mib(2), 0, &users[part])
        };
        drop([0, 1, 2].map(fill).map(Result::unwrap));
        let whole = rig.filled(mib(6), 1, &next).unwrap();
        users.iter().for_each(|user| user.synchronize().unwrap());
        rig.check(&whole, 1, &next);
    }
}

fn pages_are_unmapped_only_after_their_work(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB).slow(20_000);
    let stream = rig.stream();
    let (kept, dropped) =
        (rig.rt.zeros(mib(2), &stream).unwrap(), rig.filled(mib(2), 1, &stream).unwrap());
    rig.mix(&mut kept.write(&stream).unwrap(), &dropped.read(&stream).unwrap(), &stream).unwrap();
    drop(dropped);
    assert_eq!(rig.rt.purge_nursery().unwrap(), 2 * MIB);
    rig.check(&kept, 1, &stream);
}

fn a_failed_event_record_on_an_adopted_stream_is_made_up_for(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (adopted, own) = (rig.adopted(Adopted::New).unwrap(), rig.stream());
    rig.simulator.as_ref().unwrap().fail_nth(Call::Record, 1);
    let array = rig.filled(64, 1, &adopted).unwrap();
    drop(adopted);
    rig.step(&mut array.write(&own).unwrap(), &own).unwrap();
    let mut expected = pattern(64, 1);
    support::step(&mut expected);
    assert_words(&array.to_vec(&own).unwrap(), &expected);
    assert_eq!(rig.rt.stats().cleanup_errors, 1);
}

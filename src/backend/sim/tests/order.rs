//! Races, and each kind of edge that prevents one.

use super::*;

#[test]
fn unordered_accesses_race_if_either_writes() {
    type Step = fn(&Rig, Address, usize, RawStream) -> Result<()>;
    let pairs: [(Step, Step); 3] =
        [(Rig::write, Rig::write), (Rig::write, Rig::read), (Rig::read, Rig::write)];
    for (first, second) in pairs {
        twins("race", |r, right| {
            first(r, r.slab, LEN, r.a)?;
            when(right, || r.order(r.a, r.b))?;
            second(r, r.slab, LEN, r.b)
        });
    }
}

#[test]
fn a_race_names_both_sides_and_the_shared_bytes() {
    let r = Rig::new();
    r.write(r.slab, LEN, r.a).unwrap();
    let message = r.read(r.slab + 16, LEN, r.b).unwrap_err().to_string();
    let shared = format!("{:#x?}", r.slab + 16..r.slab + LEN);
    let streams = [r.a, r.b].map(|stream| format!("stream {:#x}", stream.0));
    for part in ["write by a fill", "read by a kernel", &shared, &streams[0], &streams[1]] {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}

#[test]
fn one_shared_byte_is_enough() {
    twins("race", |r, right| {
        r.write(r.slab, LEN, r.a)?;
        r.write(r.slab + LEN - usize::from(!right), LEN, r.b)
    });
}

#[test]
fn a_writer_must_follow_every_reader() {
    twins("race", |r, right| {
        let c = r.create_stream()?;
        r.read(r.slab, LEN, r.a)?;
        r.read(r.slab, LEN, r.b)?;
        when(right, || r.order(r.a, c))?;
        r.order(r.b, c)?;
        r.write(r.slab, LEN, c)
    });
}

#[test]
fn a_wait_takes_the_event_as_it_is_recorded_then() {
    twins("race", |r, right| {
        let event = r.mark(r.a)?;
        r.write(r.slab, LEN, r.a)?;
        when(right, || r.record(event, r.a))?;
        r.wait(r.b, event)?;
        r.record(event, r.a)?;
        r.write(r.slab, LEN, r.b)
    });
}

#[test]
fn order_passes_through_a_stream_that_does_no_work() {
    twins("race", |r, right| {
        let between = r.create_stream()?;
        r.write(r.slab, LEN, r.a)?;
        when(right, || r.order(r.a, between))?;
        r.order(between, r.b)?;
        r.write(r.slab, LEN, r.b)
    });
}

#[test]
fn what_the_host_has_learned_orders_later_work() {
    let ways: [fn(&Rig) -> Result<()>; 3] = [
        |r| r.drain(r.a),
        |r| {
            while !r.is_idle(r.a)? {}
            Ok(())
        },
        |r| {
            let event = r.mark(r.a)?;
            while !r.is_complete(event)? {}
            Ok(())
        },
    ];
    for learn in ways {
        twins("race", |r, right| {
            r.write(r.slab, LEN, r.a)?;
            when(right, || learn(r))?;
            r.write(r.slab, LEN, r.b)
        });
    }
}

#[test]
fn work_that_ran_unobserved_still_races() {
    let r = Rig::new();
    r.fill(r.slab, LEN, 1, r.a).unwrap();
    while r.peek(r.slab) == 0 {
        r.is_idle(r.b).unwrap();
    }
    assert!(r.write(r.slab, LEN, r.b).is_err());
}

#[test]
fn the_host_races_on_device_and_pinned_memory() {
    for (direction, pinned, write) in [
        (Direction::Up, true, true),
        (Direction::Up, false, false),
        (Direction::Down, true, false),
        (Direction::Down, false, true),
    ] {
        twins("is known to have finished", |r, right| {
            let up = direction == Direction::Up;
            let (to, from) = if up { (r.slab, r.pinned) } else { (r.pinned, r.slab) };
            r.transfer(direction, to, from, LEN, r.a)?;
            r.host_access(from, LEN, false).unwrap();
            when(right, || r.drain(r.a))?;
            r.host_access(if pinned { r.pinned } else { r.slab }, LEN, write)
        });
    }
}

#[test]
fn streams_race_on_pinned_memory() {
    twins("a download", |r, right| {
        r.transfer(Direction::Down, r.pinned, r.slab, LEN, r.a)?;
        when(right, || r.order(r.a, r.b))?;
        r.transfer(Direction::Up, r.slab + LEN, r.pinned, LEN, r.b)
    });
}

#[test]
fn the_legacy_stream_is_ordered_with_per_thread_streams_only() {
    twins("race", |r, right| {
        let other = if right { RawStream::PER_THREAD } else { r.a };
        r.write(r.slab, LEN, RawStream::LEGACY)?;
        r.write(r.slab, LEN, other)
    });
    twins("race", |r, right| {
        let other = if right { RawStream::PER_THREAD } else { r.a };
        r.write(r.slab, LEN, other)?;
        r.write(r.slab, LEN, RawStream::LEGACY)
    });
}

#[test]
fn each_thread_has_its_own_per_thread_stream() {
    twins("per-thread stream", |r, right| {
        r.elsewhere(|| r.write(r.slab, LEN, RawStream::PER_THREAD))?;
        when(right, || r.mark(RawStream::LEGACY).map(drop))?;
        r.write(r.slab, LEN, RawStream::PER_THREAD)
    });
}

#[test]
fn a_reused_handle_is_a_new_stream() {
    twins("race", |r, right| {
        r.write(r.slab, LEN, r.a)?;
        let event = r.mark(r.a)?;
        r.destroy_stream(r.a)?;
        let heir = r.create_stream()?;
        assert_eq!(heir, r.a);
        assert!(r.is_idle(heir)?);
        when(right, || r.wait(heir, event))?;
        r.write(r.slab, LEN, heir)
    });
}

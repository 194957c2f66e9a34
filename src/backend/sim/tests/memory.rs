//! Obtaining, using and giving back memory.

use super::*;

/// A reservation of four pages whose first `mapped` are mapped.
fn pages(r: &Rig, mapped: usize) -> Result<Address> {
    let base = r.reserve(4 * PAGE)?.unwrap();
    assert_eq!(base % PAGE, 0);
    for page in (0..mapped).rev() {
        assert!(r.map(base + page * PAGE, PAGE)?);
    }
    Ok(base)
}

#[test]
fn work_may_cross_pages_but_not_holes() {
    twins("unmapped", |r, right| {
        let base = pages(r, 3)?;
        r.unmap(base + PAGE, PAGE)?;
        r.write(base, PAGE, r.a).unwrap();
        r.write(base + 2 * PAGE, PAGE, r.a).unwrap();
        when(right, || r.map(base + PAGE, PAGE).map(drop))?;
        r.write(base + PAGE - 1, PAGE + 2, r.a)?;
        r.drain(r.a)
    });
}

#[test]
fn freed_memory_and_overruns_are_reported() {
    twins("freed", |r, right| {
        when(!right, || r.free(r.slab, PAGE))?;
        r.read(r.slab, LEN, r.a)
    });
    twins("freed", |r, right| {
        when(!right, || r.free_page_locked(r.pinned, PAGE))?;
        r.host_access(r.pinned, LEN, false)
    });
    twins("unmapped", |r, right| r.write(r.slab + 1, PAGE - usize::from(right), r.a));
    twins("overflow", |r, right| r.write(r.slab, if right { LEN } else { usize::MAX }, r.a));
}

#[test]
fn a_transfer_needs_pinned_memory_on_the_host_side() {
    twins("pinned memory", |r, right| {
        r.transfer(Direction::Up, r.slab, if right { r.pinned } else { r.slab + LEN }, LEN, r.a)
    });
}

#[test]
fn memory_goes_back_only_after_its_work_is_known_to_be_over() {
    let in_flight = "is known to have finished";
    twins(in_flight, |r, right| {
        let base = pages(r, 2)?;
        r.read(base, LEN, r.a)?;
        r.unmap(base + PAGE, PAGE).unwrap();
        when(right, || r.drain(r.a))?;
        r.unmap(base, PAGE)
    });
    twins(in_flight, |r, right| {
        r.write(r.slab, LEN, r.a)?;
        r.drain(if right { r.a } else { r.b })?;
        r.free(r.slab, PAGE)
    });
    twins(in_flight, |r, right| {
        r.transfer(Direction::Up, r.slab, r.pinned, LEN, r.a)?;
        when(right, || r.drain(r.a))?;
        r.free_page_locked(r.pinned, PAGE)
    });
}

#[test]
fn memory_goes_back_exactly_as_it_came() {
    let half = |right| if right { 1 } else { 2 };
    twins("exactly", |r, right| r.free(r.slab, PAGE / half(right)));
    twins("exactly", |r, right| r.free_page_locked(if right { r.pinned } else { r.slab }, PAGE));
    twins("exactly", |r, right| r.unreserve(pages(r, 0)?, 4 * PAGE / half(right)));
    twins("exactly", |r, right| r.unmap(pages(r, 2)?, PAGE * half(right)));
    twins("exactly", |r, right| (0..half(right)).try_for_each(|_| r.free(r.slab, PAGE)));
    twins("still has the page", |r, right| r.unreserve(pages(r, half(right) - 1)?, 4 * PAGE));
}

#[test]
fn a_page_goes_into_an_aligned_gap_of_a_reservation() {
    for (words, offset) in [("already", 0), ("aligned", PAGE + 4096), ("inside", 4 * PAGE)] {
        twins(words, |r, right| {
            r.map(pages(r, 1)? + if right { PAGE } else { offset }, PAGE).map(drop)
        });
    }
    twins("multiple", |r, right| r.reserve(PAGE + usize::from(!right)).map(drop));
    let r = Rig::with(Simulator::builder().virtual_memory(false));
    assert!(!r.info().virtual_memory);
    assert!(matches!(r.reserve(PAGE), Err(Error::Fault(_))));
}

#[test]
fn sizes_are_not_zero() {
    let calls: [fn(&Rig, usize) -> Result<()>; 6] = [
        |r, len| r.reserve(len).map(drop),
        |r, len| r.allocate(len).map(drop),
        |r, len| r.allocate_page_locked(len).map(drop),
        |r, len| r.map(pages(r, 0)?, len).map(drop),
        |r, len| r.write(r.slab, len, r.a),
        |r, len| r.transfer(Direction::Up, r.slab, r.pinned, len, r.a),
    ];
    for call in calls {
        twins("is zero", |r, right| call(r, if right { PAGE } else { 0 }));
    }
}

#[test]
fn an_overlapping_copy_goes_down_and_is_aligned() {
    for wrong in [(256, 0, LEN), (0, 0, LEN), (0, 128, LEN), (0, 256, LEN - 1), (8, 264, LEN)] {
        twins("overlaps itself", |r, right| {
            let (to, from, len) = if right { (0, 256, LEN) } else { wrong };
            r.transfer(Direction::Within, r.slab + to, r.slab + from, len, r.a)
        });
    }
}

#[test]
fn another_process_takes_free_memory() -> Result<()> {
    let r = Rig::with(Simulator::builder().memory(4 * PAGE));
    let (sim, base) = (r.simulator(), pages(&r, 1)?);
    sim.set_foreign_memory(0, usize::MAX);
    assert_eq!(r.free_memory()?, 0);
    assert!(!r.map(base + PAGE, PAGE)?);
    assert_eq!(r.allocate(1)?, None);
    r.unmap(base, PAGE)?;
    assert_eq!(r.free_memory()?, PAGE);
    sim.set_foreign_memory(0, PAGE);
    assert_eq!(r.free_memory()?, 2 * PAGE);
    Ok(())
}

#[test]
fn absurd_sizes_are_refused() -> Result<()> {
    for backed in [true, false] {
        let r = Rig::with(Simulator::builder().backed(backed).memory(usize::MAX));
        assert_eq!(r.reserve(usize::MAX - PAGE + 1)?, None);
        assert_eq!(r.allocate(usize::MAX - PAGE)?, None);
        assert_eq!(r.allocate_page_locked(usize::MAX)?, None);
    }
    Ok(())
}

#[test]
fn an_unbacked_device_holds_more_than_the_host_could() -> Result<()> {
    let r = Rig::with(Simulator::builder().backed(false).memory(200 << 30));
    assert!(!r.info().backed && !r.info().addressable);
    // Enough to go round the device's addresses.
    for _ in 0..100 {
        r.unreserve(r.reserve(1 << 50)?.unwrap(), 1 << 50)?;
    }
    let base = r.reserve(1 << 40)?.unwrap();
    for page in 0..100 {
        assert!(r.map(base + (page << 30), 1 << 30)?);
    }
    r.write(base, 100 << 30, r.a)?;
    r.kernel(r.a, &[(base, 100 << 30)], &[], |_, _| panic!("the body ran"))?;
    r.drain(r.a)?;
    assert_eq!(r.simulator().usage(0).device_bytes, (100 << 30) + PAGE);
    Ok(())
}

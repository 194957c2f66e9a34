//! When work runs, and what it does to the bytes.

use std::collections::HashSet;

use super::*;
use crate::backend::sim::queue::CAPACITY;

#[test]
fn bytes_go_up_through_a_kernel_and_down() -> Result<()> {
    let r = Rig::new();
    r.host_access(r.pinned, LEN, true)?;
    // SAFETY: the buffer is live, and no work is queued.
    unsafe { os::pointer(r.pinned).write_bytes(20, LEN) };
    r.transfer(Direction::Up, r.slab, r.pinned, LEN, r.a)?;
    r.write(r.slab, 1, r.a)?;
    r.order(r.a, r.b)?;
    r.kernel(r.b, &[(r.slab, LEN); 2], &[(r.slab + LEN, LEN)], |inputs, outputs| {
        (0..LEN).for_each(|i| outputs[0][i] = inputs[0][i] + inputs[1][i] + 2);
    })?;
    r.transfer(Direction::Down, r.pinned, r.slab + LEN, LEN, r.b)?;
    assert_eq!(r.peek(r.pinned), 20);
    r.drain(r.b)?;
    assert_eq!([0, 1, LEN - 1, LEN].map(|at| r.peek(r.pinned + at)), [2, 42, 42, 0]);
    Ok(())
}

#[test]
fn a_kernels_slices_are_aligned_and_never_alias() -> Result<()> {
    let r = Rig::new();
    let (low, high) = ((r.slab, LEN), (r.slab + LEN - 1, LEN));
    assert!(matches!(r.kernel(r.a, &[low], &[high], |_, _| {}), Err(Error::Conflict)));
    assert!(matches!(r.kernel(r.a, &[], &[low, high], |_, _| {}), Err(Error::Conflict)));
    r.kernel(r.a, &[(0, 0), low], &[(r.slab + 1, 0)], |inputs, outputs| {
        assert!(inputs[0].is_empty() && outputs[0].is_empty());
        assert_eq!((inputs[0].as_ptr().addr() | outputs[0].as_ptr().addr()) % 256, 0);
    })?;
    r.drain(r.a)
}

#[test]
fn synchronising_runs_only_what_it_must() -> Result<()> {
    let r = Rig::new();
    r.fill(r.slab, 1, 1, r.a)?;
    let event = r.mark(r.a)?;
    r.fill(r.slab + 1, 1, 1, r.a)?;
    r.fill(r.slab + 2, 1, 1, r.b)?;
    r.destroy_stream(r.a)?;
    r.synchronize(event)?;
    assert_eq!([0, 1, 2].map(|at| r.peek(r.slab + at)), [1, 0, 0]);
    Ok(())
}

#[test]
fn a_pause_holds_work_in_flight() -> Result<()> {
    let r = Rig::new();
    r.simulator().pause(true);
    r.write(r.slab, LEN, r.a)?;
    let event = r.mark(r.a)?;
    for _ in 0..100 {
        assert!(!r.is_idle(r.a)? && !r.is_complete(event)?);
    }
    r.drain(r.a)?;
    r.write(r.slab, LEN, r.a)?;
    assert!(r.is_complete(event)? && !r.is_idle(r.a)?);
    r.simulator().pause(false);
    assert!((0..100).any(|_| r.is_idle(r.a).unwrap()));
    Ok(())
}

#[test]
fn a_full_queue_runs_without_the_host_learning_of_it() {
    let r = Rig::new();
    r.fill(r.slab, 1, 1, r.a).unwrap();
    (0..CAPACITY).try_for_each(|_| r.write(r.slab + 1, 1, r.b)).unwrap();
    assert_eq!(r.peek(r.slab), 1);
    assert!(r.host_access(r.slab, 1, false).is_err());
}

#[test]
fn the_seed_decides_the_order() {
    let history = |seed| {
        let r = Rig::with(Simulator::builder().seed(seed));
        for step in 1..=20 {
            r.fill(r.slab, 1, step, r.a).unwrap();
            r.fill(r.slab + 1, 1, step, r.b).unwrap();
        }
        let mut seen = Vec::new();
        while !r.is_idle(r.a).unwrap() {
            seen.push((r.peek(r.slab), r.peek(r.slab + 1)));
        }
        seen
    };
    assert_eq!(history(1), history(1));
    assert_eq!((0..10).map(history).collect::<HashSet<_>>().len(), 10);
}

#[test]
fn many_threads_share_a_device() {
    let r = Rig::new();
    let count = |at| {
        r.enter()?;
        for _ in 0..200 {
            r.kernel(RawStream::PER_THREAD, &[], &[(at, 1)], |_, outputs| outputs[0][0] += 1)?;
            r.is_idle(RawStream::PER_THREAD)?;
        }
        Ok::<_, Error>(())
    };
    std::thread::scope(|scope| {
        for at in r.slab..r.slab + 8 {
            scope.spawn(move || count(at).unwrap());
        }
    });
    r.drain(RawStream::LEGACY).unwrap();
    assert!((0..8).all(|at| r.peek(r.slab + at) == 200));
}

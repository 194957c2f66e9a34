//! The simulator's own memory stays flat, even where the host never learns that work is over.

use super::*;
use crate::backend::sim::queue::CAPACITY;

fn rig() -> Rig {
    Rig::with(Simulator::builder().backed(false))
}

#[track_caller]
fn assert_at_most(r: &Rig, components: usize, shadow: usize) {
    let gpu = &r.simulator().lock().gpus[0];
    let sizes = (gpu.streams.components.count(), gpu.shadow.size(), gpu.streams.queue.size());
    assert!(sizes.0 <= components && sizes.1 <= shadow && sizes.2 <= 4 * CAPACITY, "{sizes:?}");
}

/// Short-lived streams hand one block on, each to the next.
fn chain(r: &Rig, streams: usize) -> Result<()> {
    let event = r.create_event()?;
    for _ in 0..streams {
        let stream = r.create_stream()?;
        r.wait(stream, event)?;
        r.write(r.slab, LEN, stream)?;
        r.record(event, stream)?;
        r.destroy_stream(stream)?;
    }
    Ok(())
}

#[test]
fn a_chain_of_short_lived_streams_reuses_its_components() -> Result<()> {
    let r = rig();
    chain(&r, 100_000)?;
    assert_at_most(&r, 100, 10);
    Ok(())
}

#[test]
fn many_blocks_in_flight_do_not_let_clocks_grow() -> Result<()> {
    let r = rig();
    (0..100_000).try_for_each(|block| r.write(r.slab + LEN + block, 1, r.a))?;
    chain(&r, 10_000)?;
    assert_at_most(&r, 1000, 100_010);
    Ok(())
}

#[test]
fn one_stream_gathers_from_very_many() -> Result<()> {
    let r = rig();
    for _ in 0..100_000 {
        let stream = r.create_stream()?;
        r.read(r.slab, LEN, stream)?;
        r.order(stream, r.a)?;
        r.destroy_stream(stream)?;
    }
    r.write(r.slab, LEN, r.a)?;
    r.drain(r.a)?;
    r.free(r.slab, PAGE)
}

#[test]
fn dead_threads_leave_no_streams() -> Result<()> {
    let r = rig();
    for _ in 0..1000 {
        r.elsewhere(|| {
            r.write(r.slab, LEN, RawStream::PER_THREAD)?;
            r.drain(RawStream::PER_THREAD)
        })?;
    }
    assert_at_most(&r, 100, 10);
    Ok(())
}

/// Blocks wander among 1,000 streams, behind events.
fn shuffle_blocks(rounds: usize) -> Result<()> {
    const BLOCKS: usize = 100_000;
    let r = rig();
    let base = r.allocate(BLOCKS * LEN)?.unwrap();
    let streams = (0..1000).map(|_| r.create_stream()).collect::<Result<Vec<_>>>()?;
    let (event, mut owners) = (r.create_event()?, vec![r.a; BLOCKS]);
    for round in 0..rounds {
        let scattered = round.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
        let (block, stream) = (scattered % BLOCKS, streams[scattered / BLOCKS % streams.len()]);
        r.record(event, owners[block])?;
        r.wait(stream, event)?;
        r.write(base + block * LEN, LEN, stream)?;
        r.read(base + block * LEN, LEN, stream)?;
        owners[block] = stream;
    }
    assert_at_most(&r, 1010, 2 * BLOCKS);
    Ok(())
}

#[test]
fn many_blocks_on_many_streams() -> Result<()> {
    shuffle_blocks(100_000)
}

#[test]
#[ignore = "takes tens of seconds"]
fn ten_million_calls() -> Result<()> {
    shuffle_blocks(2_500_000)
}

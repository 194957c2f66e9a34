//! The cost of each operation at growing sizes. It stays level if cost grows only with the work.

use std::hint::black_box;
use std::time::{Duration, Instant};

use gpugc::{Array, Eviction, Runtime, Stream};

use super::seconds;
use crate::results::{Cell, Results, Series};
use crate::workloads::random_size;
use crate::{Result, device};

/// How long an operation is repeated for.
const TURN: Duration = Duration::from_millis(100);
const SMALL: usize = 256;
const MEDIUM: usize = 64 << 10;

pub(super) fn arrays(_: usize, results: &mut Results) {
    let titles = [
        "Allocate",
        "Guard",
        "Replace a random array",
        "`stats`",
        "`perform_gc` with none dead",
        "`perform_gc` with every other array dead, for each array",
        "Drop",
    ];
    tabulate(results, "live arrays", &[1000, 10_000, 100_000, 1_000_000], titles, among_arrays);
}

pub(super) fn streams(_: usize, results: &mut Results) {
    let titles = [
        "Make a stream",
        "Allocate, guard and drop 64 KiB, on each stream in turn",
        "The same with random sizes",
        "Allocate and write on one stream, read on the next, drop",
        "Write one array on each stream in turn",
        "Read one array on each stream in turn",
        "Drop a stream",
    ];
    tabulate(results, "streams", &[2, 10, 100, 1000], titles, among_streams);
}

pub(super) fn pressure(_: usize, results: &mut Results) {
    let titles = [
        "Allocate 256 KiB, when all holes are 64 KiB",
        "Allocate a quarter of the budget then, for each array moved",
        "Write to an evicted array, in turn",
        "Write to a random array, of which half are evicted",
    ];
    tabulate(results, "arrays under pressure", &[1000, 10_000, 100_000], titles, |count| {
        let ([small, large], [in_turn, at_random]) = (compacting(count)?, evicting(count)?);
        Ok([small, large, in_turn, at_random])
    });
}

fn tabulate<const N: usize>(
    results: &mut Results,
    among: &str,
    sizes: &[usize],
    titles: [&str; N],
    measure: fn(usize) -> Result<[f64; N]>,
) {
    let measured: Vec<_> = sizes.iter().map(|&size| (size, measure(size))).collect();
    results.scaling.extend(titles.iter().enumerate().map(|(index, &title)| {
        let points = measured.iter().map(|(size, times)| match times {
            Ok(times) => (*size, Cell::Samples(vec![times[index]])),
            Err(error) => (*size, Cell::Failed(error.to_string())),
        });
        Series { among: among.into(), title: title.into(), points: points.collect() }
    }));
}

/// The mean nanoseconds of `step`, called `most` times or for a turn, whichever ends first.
fn repeat(most: usize, mut step: impl FnMut(usize) -> gpugc::Result<()>) -> Result<f64> {
    let (start, mut done) = (Instant::now(), 0);
    while done < most && (done == 0 || start.elapsed() < TURN) {
        let end = most.min(done + done / 8 + 1);
        (done..end).try_for_each(&mut step)?;
        done = end;
    }
    Ok(start.elapsed().as_secs_f64() * 1e9 / done as f64)
}

/// As [`repeat`], after `warm_up` calls that are not timed.
fn steady(warm_up: usize, mut step: impl FnMut(usize) -> gpugc::Result<()>) -> Result<f64> {
    (0..warm_up).try_for_each(&mut step)?;
    repeat(usize::MAX, |turn| step(warm_up + turn))
}

/// The nanoseconds of `work`, shared among `count` things.
fn each(count: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    Ok(seconds(work)? * 1e9 / count as f64)
}

fn written(rt: &Runtime, bytes: usize, stream: &Stream) -> gpugc::Result<Array<u8>> {
    let array = rt.alloc(bytes, stream)?;
    drop(array.overwrite(stream)?);
    Ok(array)
}

fn drop_every_other(arrays: &mut Vec<Array<u8>>) {
    let mut keep = true;
    arrays.retain(|_| {
        keep = !keep;
        keep
    });
}

fn among_arrays(count: usize) -> Result<[f64; 7]> {
    let (rt, mut dice) = (device::open()?, fastrand::Rng::with_seed(0));
    let (stream, mut arrays) = (rt.stream()?, Vec::with_capacity(count));
    // Mapping the first page would outweigh a thousand allocations.
    arrays.push(rt.alloc::<u8>(SMALL, &stream)?);
    let allocate = each(count - 1, || {
        (1..count).try_for_each(|_| rt.alloc(SMALL, &stream).map(|array| arrays.push(array)))?;
        Ok(())
    })?;
    let guard = steady(count, |turn| arrays[turn % count].write(&stream).map(drop))?;
    let replace =
        steady(0, |_| rt.alloc(SMALL, &stream).map(|new| arrays[dice.usize(..count)] = new))?;
    let stats = steady(1, |_| {
        black_box(rt.stats());
        Ok(())
    })?;
    let all_live = steady(1, |_| rt.perform_gc().map(drop))?;
    drop_every_other(&mut arrays);
    let half_dead = each(count, || Ok(rt.perform_gc().map(drop)?))?;
    let free = each(arrays.len(), || {
        drop(arrays);
        Ok(())
    })?;
    Ok([allocate, guard, replace, stats, all_live, half_dead, free])
}

fn among_streams(count: usize) -> Result<[f64; 7]> {
    let (rt, mut dice) = (device::open()?, fastrand::Rng::with_seed(0));
    let mut streams = Vec::new();
    let make = each(count, || {
        Ok((0..count).try_for_each(|_| rt.stream().map(|stream| streams.push(stream)))?)
    })?;
    let (on, warm_up) = (|turn: usize| &streams[turn % count], 4 * count);
    let same = steady(warm_up, |turn| written(&rt, MEDIUM, on(turn)).map(drop))?;
    let sizes: Vec<_> = (0..100_003).map(|_| random_size(&mut dice)).collect();
    let mixed =
        steady(warm_up, |turn| written(&rt, sizes[turn % sizes.len()], on(turn)).map(drop))?;
    let handed =
        steady(warm_up, |turn| written(&rt, MEDIUM, on(turn))?.read(on(turn + 1)).map(drop))?;
    let shared = written(&rt, MEDIUM, on(0))?;
    let write = steady(warm_up, |turn| shared.write(on(turn)).map(drop))?;
    let read = steady(warm_up, |turn| shared.read(on(turn)).map(drop))?;
    let free = each(count, || {
        drop(streams);
        Ok(())
    })?;
    Ok([make, same, mixed, handed, write, read, free])
}

/// Fills the budget with `count` arrays and as many holes, so that anything larger needs a move.
fn compacting(count: usize) -> Result<[f64; 2]> {
    let budget = (2 * count * MEDIUM).next_multiple_of(32 << 20);
    let rt = device::with_budget(budget)?.evict(false).build()?;
    let stream = rt.stream()?;
    let arrays = (0..budget / MEDIUM).map(|_| written(&rt, MEDIUM, &stream));
    let mut arrays = arrays.collect::<gpugc::Result<Vec<_>>>()?;
    drop_every_other(&mut arrays);
    let mut allocate = |bytes| written(&rt, bytes, &stream).map(|array| arrays.push(array));
    // The first also sorts the dead blocks into the free space.
    allocate(4 * MEDIUM)?;
    let small = repeat(count / 16, |_| allocate(4 * MEDIUM))?;
    stream.synchronize()?;
    let before = rt.stats().moved_bytes;
    let large = each(1, || Ok(allocate(budget / 4).and_then(|()| stream.synchronize())?))?;
    Ok([small, large / ((rt.stats().moved_bytes - before) / MEDIUM).max(1) as f64])
}

/// `count` arrays, of which half fit in the budget. Under LRU, each write in turn finds its array
/// evicted.
fn evicting(count: usize) -> Result<[f64; 2]> {
    const BYTES: usize = 8 << 10;
    let budget = (count * BYTES / 2).next_multiple_of(2 << 20);
    let rt = device::with_budget(budget)?.eviction(Eviction::Lru).build()?;
    let (stream, mut dice) = (rt.stream()?, fastrand::Rng::with_seed(0));
    let arrays = (0..count).map(|_| written(&rt, BYTES, &stream));
    let arrays = arrays.collect::<gpugc::Result<Vec<_>>>()?;
    stream.synchronize()?;
    let write = |index: usize| arrays[index].write(&stream).map(drop);
    let in_turn = steady(1, |turn| write(turn % count))?;
    stream.synchronize()?;
    Ok([in_turn, steady(1, |_| write(dice.usize(..count)))?])
}

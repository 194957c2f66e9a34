//! Eviction and compaction on a GPU, beside plain copies of the same bytes in the same run.

#[path = "../tests/support/mod.rs"]
mod support;
mod timing;

use std::time::Instant;

use gpugc::{Backend, Bytes, Eviction, Result, Runtime, Stream};

use self::support::{GIB, KIB, MIB, Rig};
use self::timing::Spread;

const DATA: usize = 8 * GIB;
const ROUNDS: usize = 5;

/// Milliseconds until all the streams have finished the work, after one round to warm up.
fn time(streams: &[&Stream], mut work: impl FnMut() -> Result<()>) -> Result<Spread> {
    let mut round = || {
        let start = Instant::now();
        work()?;
        streams.iter().try_for_each(|stream| stream.synchronize())?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    round()?;
    (0..ROUNDS).map(|_| round()).collect::<Result<_>>().map(Spread::of)
}

fn rig(budget: usize, evict: bool) -> Result<Rig> {
    // Under LRU a loop loads every array in every round, which is what the bare copies move.
    let builder = Runtime::builder().backend(Backend::Cuda).eviction(Eviction::Lru);
    Ok(Rig::around(builder.budget(budget).evict(evict).build()?, None))
}

/// Copies `DATA` from page-locked memory and `DATA` to it, at once.
fn both_ways() -> Result<Spread> {
    let rig = rig(2 * GIB, false)?;
    let [up, down] = [rig.stream(), rig.stream()];
    let (to, from) = (rig.rt.zeros::<u8>(GIB, &up)?, rig.rt.zeros::<u8>(GIB, &down)?);
    let (mut source, mut target) = (rig.rt.staging(GIB)?, rig.rt.staging(GIB)?);
    time(&[&up, &down], || {
        (0..DATA / GIB).try_for_each(|_| {
            to.upload(&mut source, &up).and(from.download(&mut target, &down)).map(drop)
        })
    })
}

/// Updates every array in turn, so that each has been evicted since its last use.
fn sweep(array_bytes: usize) -> Result<Spread> {
    let rig = rig(DATA / 2, true)?;
    let stream = rig.stream();
    let arrays = (0..DATA / array_bytes).map(|_| rig.filled(array_bytes / 4, 1, &stream));
    let arrays = arrays.collect::<Result<Vec<_>>>()?;
    let spread = time(&[&stream], || {
        arrays.iter().try_for_each(|array| rig.step(&mut array.write(&stream)?, &stream))
    })?;
    let mut expected = support::pattern(array_bytes / 4, 1);
    (0..=ROUNDS).for_each(|_| support::step(&mut expected));
    for array in [&arrays[0], &arrays[arrays.len() - 1]] {
        support::assert_words(&array.to_vec(&stream)?, &expected);
    }
    Ok(spread)
}

/// Slides nearly 1 GiB down by `distance`.
fn slide(distance: usize) -> Result<Spread> {
    let rig = rig(GIB + distance.next_multiple_of(2 * MIB), false)?;
    let (stream, budget) = (rig.stream(), rig.rt.stats().budget_bytes);
    let round = |_| {
        rig.rt.purge_nursery()?;
        let [gap, block, tail] = [distance, budget - distance - 256, 256]
            .map(|bytes| rig.rt.zeros::<u8>(bytes, &stream));
        let _block = block?;
        drop((gap?, tail?));
        stream.synchronize()?;
        let start = Instant::now();
        drop(rig.rt.alloc::<u8>(distance + 256, &stream)?.write(&stream)?);
        stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    (0..ROUNDS).map(round).collect::<Result<_>>().map(Spread::of)
}

fn main() -> Result<()> {
    let plain = match rig(2 * GIB, false) {
        Err(error @ gpugc::Error::Unavailable(_)) => {
            println!("This benchmark needs a GPU. {error}");
            return Ok(());
        }
        other => other?,
    };
    println!("On {}, ms: median (least to most) of {ROUNDS} rounds", plain.rt.device_name());
    let link = both_ways()?;
    println!("8 GiB of page-locked memory, both ways at once: {link:.1}");
    for array_bytes in [4 * MIB, 64 * MIB, 512 * MIB] {
        let sweep = sweep(array_bytes)?;
        let (size, ratio) = (Bytes(array_bytes), sweep.median / link.median);
        println!("sweep of 8 GiB under 4 GiB, arrays of {size}: {sweep:.1}, {ratio:.2} times that");
    }
    let stream = plain.stream();
    let (from, to) = (plain.rt.zeros::<u8>(GIB, &stream)?, plain.rt.zeros::<u8>(GIB, &stream)?);
    let copy = time(&[&stream], || to.copy_from_array(&from, &stream))?;
    println!("1 GiB within the device, no overlap: {copy:.2}");
    for distance in [256, 48 * KIB, 64 * MIB] {
        let slide = slide(distance)?;
        println!(
            "slide of 1 GiB by {}: {slide:.2}, {:.2} times that",
            Bytes(distance),
            slide.median / copy.median
        );
    }
    Ok(())
}

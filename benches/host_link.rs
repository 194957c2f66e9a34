//! First spills, and copies of ordinary slices, beside the driver's own calls in the same run.
//!
//! Every time runs until the device has finished. The argument `spills` or `copies` runs one half.

#[path = "../tests/support/mod.rs"]
mod support;
mod timing;

use std::error::Error;
use std::time::{Duration, Instant};
use std::{env, thread};

use gpugc::cudarc::driver::result::{free_host, malloc_host};
use gpugc::{Array, Backend, Bytes, Runtime};

use self::support::{GIB, KIB, MIB, Rig, assert_words, pattern};
use self::timing::Spread;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SPILL_ROUNDS: usize = 3;

fn rig() -> gpugc::Result<Rig> {
    let builder = Runtime::builder().backend(Backend::Cuda).budget(9 * GIB);
    Ok(Rig::around(builder.build()?, None))
}

/// Milliseconds until the device is idle. What `work` returns is dropped after that.
fn time<T>(rig: &Rig, work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let context = rig.rt.cuda()?;
    context.synchronize()?;
    let start = Instant::now();
    let _made = work()?;
    context.synchronize()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn rounds(count: usize, mut round: impl FnMut() -> Result<f64>) -> Result<Spread> {
    (0..count).map(|_| round()).collect::<Result<_>>().map(Spread::of)
}

fn page_lock_at_once(rig: &Rig, bytes: usize) -> Result<f64> {
    rig.rt.cuda()?.bind_to_thread()?;
    let start = Instant::now();
    // SAFETY: the memory is never touched.
    let buffer = unsafe { malloc_host(bytes, 0) }?;
    let millis = start.elapsed().as_secs_f64() * 1e3;
    // SAFETY: it came from `malloc_host`, and is freed once.
    unsafe { free_host(buffer) }?;
    Ok(millis)
}

/// Runs `evict` on dirty arrays in a fresh runtime, and then checks what it spilled.
fn spill(
    bytes: usize,
    array_bytes: usize,
    evict: impl Fn(&Rig, &[Array<u32>]) -> Result<f64>,
) -> Result<Spread> {
    rounds(SPILL_ROUNDS, || {
        let rig = rig()?;
        let stream = rig.stream();
        let arrays = (0..bytes / array_bytes).map(|_| rig.filled(array_bytes / 4, 1, &stream));
        let arrays = arrays.collect::<gpugc::Result<Vec<_>>>()?;
        let millis = evict(&rig, &arrays)?;
        assert_eq!(rig.rt.stats().spilled_bytes, bytes);
        rig.check(&arrays[arrays.len() - 1].slice(..MIB / 4)?, 1, &stream);
        Ok(millis)
    })
}

fn spills(plain: &Rig) -> Result<()> {
    let at_once = |rig: &Rig, arrays: &[Array<u32>]| {
        time(rig, || Ok(arrays.iter().try_for_each(|array| array.evict().map(drop))?))
    };
    for (bytes, sizes) in [
        (4 * MIB, &[MIB][..]),
        (256 * MIB, &[4 * MIB]),
        (GIB, &[MIB, 16 * MIB]),
        (8 * GIB, &[4 * MIB, 64 * MIB, GIB]),
    ] {
        let driver = rounds(SPILL_ROUNDS, || page_lock_at_once(plain, bytes))?;
        println!("one cuMemHostAlloc of {}: {driver:.1}", Bytes(bytes));
        for &array_bytes in sizes {
            let ours = spill(bytes, array_bytes, at_once)?;
            let (size, ratio) = (Bytes(array_bytes), driver.median / ours.median);
            println!("  first spill, arrays of {size}: {ours:.1}, {ratio:.2} times as fast");
        }
    }
    let paced = spill(4 * GIB, 64 * MIB, |_, arrays| {
        arrays.iter().try_fold(0.0, |millis, array| {
            thread::sleep(Duration::from_millis(10));
            let start = Instant::now();
            array.evict()?;
            Ok(millis + start.elapsed().as_secs_f64() * 1e3)
        })
    })?;
    println!("the host's time in a first spill of 4 GiB, at 64 MiB each 10 ms: {paced:.1}");
    Ok(())
}

/// The first call is in a fresh runtime, which has no page-locked buffers yet.
fn compare(
    name: &str,
    bytes: usize,
    mut ours: impl FnMut(&Rig, &Array<u32>, &gpugc::Stream) -> Result<f64>,
    mut theirs: impl FnMut() -> Result<f64>,
) -> Result<()> {
    let (rig, count) = (rig()?, (GIB / bytes).clamp(3, 101));
    let stream = rig.stream();
    let array = rig.filled(bytes / 4, 1, &stream)?;
    let first = ours(&rig, &array, &stream)?;
    let (ours, theirs) =
        (rounds(count, || ours(&rig, &array, &stream))?, rounds(count, &mut theirs)?);
    println!(
        "  {name}: {ours:.3} against {theirs:.3}, {:.2} times as fast; first call {first:.3}, {:.2}",
        theirs.median / ours.median,
        theirs.median / first
    );
    Ok(())
}

fn copies(plain: &Rig) -> Result<()> {
    let raw = plain.rt.cuda()?.new_stream()?;
    for bytes in [4 * KIB, MIB, 4 * MIB, 16 * MIB, 128 * MIB, 2 * GIB] {
        println!("{}, against cudarc's memcpy_htod, memcpy_dtoh or clone_dtoh:", Bytes(bytes));
        let source = pattern(bytes / 4, 1);
        let mut slice = raw.clone_htod(&source)?;
        compare(
            "copy_from",
            bytes,
            |rig, array, stream| time(rig, || Ok(array.copy_from(&source, stream)?)),
            || time(plain, || Ok(raw.memcpy_htod(&source, &mut slice)?)),
        )?;
        compare(
            "first upload",
            bytes,
            |rig, _, stream| {
                let array = rig.rt.array(source.clone())?;
                time(rig, || Ok(array.read(stream).map(drop)?))
            },
            || time(plain, || Ok(raw.memcpy_htod(&source, &mut slice)?)),
        )?;
        let [mut target, mut their_target] = [(); 2].map(|()| vec![7; bytes / 4]);
        for (name, evicted) in [("copy_to", false), ("copy_to, evicted", true)] {
            compare(
                name,
                bytes,
                |rig, array, stream| {
                    if evicted {
                        array.evict()?;
                    }
                    time(rig, || Ok(array.copy_to(&mut target, stream)?))
                },
                || time(plain, || Ok(raw.memcpy_dtoh(&slice, &mut their_target)?)),
            )?;
            assert_words(&target, &source);
        }
        compare(
            "to_vec",
            bytes,
            |rig, array, stream| time(rig, || Ok(array.to_vec(stream)?)),
            || time(plain, || Ok(raw.clone_dtoh(&slice)?)),
        )?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let plain = match rig() {
        Err(error @ gpugc::Error::Unavailable(_)) => {
            println!("This benchmark needs a GPU. {error}");
            return Ok(());
        }
        other => other?,
    };
    let (name, cores) = (plain.rt.device_name(), thread::available_parallelism()?);
    println!("On {name} with {cores} cores, ms: median (least to most)");
    let only = |half| env::args().any(|argument| argument == half);
    if !only("copies") {
        spills(&plain)?;
    }
    if !only("spills") {
        copies(&plain)?;
    }
    Ok(())
}

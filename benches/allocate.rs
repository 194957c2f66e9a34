//! Allocating and dropping an array, beside `cudaMallocAsync` and its free in the same run.

mod timing;

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use gpugc::cudarc::driver::{result, sys};
use gpugc::{Runtime, Stream};

use self::timing::Spread;

const BYTES: usize = 64 << 10;
const PAIRS: u32 = 200_000;
const ROUNDS: usize = 15;

fn nanoseconds_each<E>(mut pair: impl FnMut() -> Result<(), E>) -> Result<f64, E> {
    let start = Instant::now();
    (0..PAIRS).try_for_each(|_| pair())?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(PAIRS))
}

/// Its best configuration: the pool never gives memory back.
fn keep_the_drivers_pool_warm(rt: &Runtime) -> Result<(), Box<dyn Error>> {
    let (mut pool, mut threshold) = (std::ptr::null_mut(), u64::MAX);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    rt.cuda()?.bind_to_thread()?;
    // SAFETY: the pointers are to live locals, and the attribute is a `u64`.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, rt.cuda()?.cu_device()).result()?;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()).result()?;
    }
    Ok(())
}

fn driver_round(stream: &Stream) -> Result<f64, Box<dyn Error>> {
    let raw = stream.cuda()?.cu_stream();
    // SAFETY: the memory is never touched, and is freed once.
    let pair = || unsafe { result::free_async(black_box(result::malloc_async(raw, BYTES)?), raw) };
    let time = nanoseconds_each(pair)?;
    stream.synchronize()?;
    Ok(time)
}

fn main() -> Result<(), Box<dyn Error>> {
    let rt = Runtime::builder().build()?;
    let (stream, on_gpu) = (rt.stream()?, rt.cuda().is_ok());
    if on_gpu {
        keep_the_drivers_pool_warm(&rt)?;
    }
    let (mut ours, mut guarded, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let allocate = || rt.alloc::<u8>(black_box(BYTES), &stream).map(black_box);
        ours.push(nanoseconds_each(|| allocate().map(drop))?);
        guarded.push(nanoseconds_each(|| allocate()?.write(&stream).map(drop))?);
        if on_gpu {
            theirs.push(driver_round(&stream)?);
        }
    }
    println!(
        "64 KiB on {}, ns a pair: median (least to most) of {ROUNDS} rounds",
        rt.device_name()
    );
    let ours = Spread::of(ours);
    println!("gpugc                        {ours:.1}");
    println!("gpugc, with a write guard    {:.1}", Spread::of(guarded));
    if on_gpu {
        let theirs = Spread::of(theirs);
        println!("cudaMallocAsync              {theirs:.1}");
        println!("gpugc is {:.1} times as fast", theirs.median / ours.median);
    } else {
        println!("cudaMallocAsync              needs a GPU");
    }
    Ok(())
}

//! Arrays that are larger than the budget, beside the bare copies or reads of the same bytes.
//!
//! The argument `stencil`, `file` or `disk` runs one part. Run `file` alone for its figure of host
//! memory, which is the process's peak. Files go in the temporary folder.

#[path = "../tests/support/mod.rs"]
mod support;
mod timing;

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs};

use gpugc::cudarc::driver::{LaunchConfig, result};
use gpugc::{Array, Backend, Builder, Bytes, Runtime, Stream, bytemuck};

use self::support::{GIB, MIB, Rig, assert_words, mib, pattern};
use self::timing::Spread;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: usize = 5;
/// In words, as are the lengths below.
const BAND: usize = mib(64);
const ROW: usize = 1 << 16;

const KERNELS: &str = r#"
extern "C" __global__ void stencil(unsigned* to, const unsigned* from, size_t n, size_t row) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        to[i] = from[i] + 3 * from[i + row] + 5 * from[i + 2 * row];
}
extern "C" __global__ void sum(unsigned long long* total, const unsigned* from, size_t n) {
    unsigned long long own = 0;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        own += from[i];
    atomicAdd(total, own);
}"#;
const GRID: LaunchConfig =
    LaunchConfig { grid_dim: (1024, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

fn rig(settings: impl FnOnce(Builder) -> Builder) -> Result<Rig> {
    Ok(Rig::around(settings(Runtime::builder().backend(Backend::Cuda)).build()?, None))
}

fn kernel(rig: &Rig, name: &str) -> Result<gpugc::cudarc::driver::CudaFunction> {
    let ptx = gpugc::cudarc::nvrtc::compile_ptx(KERNELS)?;
    Ok(rig.rt.cuda()?.load_module(ptx)?.load_function(name)?)
}

/// Milliseconds until the device is idle.
fn time(rig: &Rig, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let context = rig.rt.cuda()?;
    context.synchronize()?;
    let start = Instant::now();
    work()?;
    context.synchronize()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// Band number `n` holds `pattern(BAND, n)`.
fn filled_in_bands(rig: &Rig, len: usize, stream: &Stream) -> Result<Array<u32>> {
    let array = rig.rt.alloc(len, stream)?;
    for (number, start) in (0..).zip((0..len).step_by(BAND)) {
        rig.fill(&mut array.slice(start..start + BAND)?.overwrite(stream)?, number, stream)?;
    }
    Ok(array)
}

/// Uploads and downloads of page-locked memory, band by band, on a stream each at the same time.
fn bare_copies(rig: &Rig, bytes: usize) -> Result<Spread> {
    let (context, band) = (rig.rt.cuda()?, 4 * BAND);
    let (up, down) = (context.new_stream()?, context.new_stream()?);
    // SAFETY: the copies lie in the buffers, which are freed once those have finished.
    unsafe {
        let (host, device) = (result::malloc_host(bytes, 0)?, result::malloc_sync(2 * band)?);
        let part =
            |start| std::slice::from_raw_parts_mut(host.cast::<u8>().add(start % bytes), band);
        let round = || {
            for start in (0..bytes).step_by(band) {
                result::memcpy_htod_async(device, part(start), up.cu_stream())?;
                let from = device + band as u64;
                result::memcpy_dtoh_async(part(start + bytes / 2), from, down.cu_stream())?;
            }
            Ok(())
        };
        let times = (0..ROUNDS).map(|_| time(rig, round)).collect::<Result<_>>()?;
        result::free_host(host)?;
        result::free_sync(device)?;
        Ok(Spread::of(times))
    }
}

/// Each sweep sets every row but the first and the last from itself and its neighbours, in place. A
/// band's result waits in a scratch array until the next band has read its halo.
fn stencil() -> Result<()> {
    let (rig, len) = (rig(|it| it.budget(2 * GIB).spill_limit(32 * GIB))?, 16 * GIB / 4);
    let bare = bare_copies(&rig, 4 * len)?;
    let (stream, stencil) = (rig.stream(), kernel(&rig, "stencil")?);
    let grid = filled_in_bands(&rig, len, &stream)?;
    let sweep = || {
        let mut waiting: Option<(Array<u32>, Array<u32>)> = None;
        for start in (0..len).step_by(BAND) {
            let rows = start.max(ROW)..(start + BAND).min(len - ROW);
            let with_halo = grid.slice(rows.start - ROW..rows.end + ROW)?;
            let result = rig.rt.alloc::<u32>(rows.len(), &stream)?;
            let (from, mut to) = stream.guards((with_halo.reading(), result.overwriting()))?;
            // SAFETY: the source has a row more than the target at each end.
            unsafe {
                stream.launch(&stencil).arg(&mut to).arg(&from).arg(&rows.len()).arg(&ROW).run(GRID)
            }?;
            drop((from, to));
            if let Some((band, result)) = waiting.replace((grid.slice(rows)?, result)) {
                band.copy_from_array(&result, &stream)?;
            }
        }
        Ok(waiting.map_or(Ok(()), |(band, result)| band.copy_from_array(&result, &stream))?)
    };
    let (first, before) = (time(&rig, sweep)?, rig.rt.stats());
    let ours = Spread::of((0..ROUNDS).map(|_| time(&rig, sweep)).collect::<Result<_>>()?);
    let after = rig.rt.stats();
    check_stencil(&grid, 1 + ROUNDS, &stream)?;
    println!("16 GiB up and down at once: {bare:.0} ms");
    println!("a sweep under 2 GiB: {ours:.0} ms, {:.2} times that", ours.median / bare.median);
    println!(
        "  the first took {first:.0} ms; each later one loaded {} and evicted {}; {} page-locked",
        Bytes((after.loaded_bytes - before.loaded_bytes) / ROUNDS),
        Bytes((after.evicted_bytes - before.evicted_bytes) / ROUNDS),
        Bytes(after.pinned_host_bytes)
    );
    Ok(())
}

/// Compares every word with the host's own sweeps, band by band on several threads.
fn check_stencil(grid: &Array<u32>, sweeps: usize, stream: &Stream) -> Result<()> {
    let compare = |start: usize, actual: Vec<u32>| {
        // Errors from the ends of the halo reach one row further in each sweep.
        let first = start.saturating_sub(sweeps * ROW);
        let initial =
            |at| ((at / BAND) as u32).wrapping_add(((at % BAND) as u32).wrapping_mul(0x9E37_79B1));
        let mut words: Vec<_> =
            (first..grid.len().min(start + BAND + sweeps * ROW)).map(initial).collect();
        let mut next = words.clone();
        for _ in 0..sweeps {
            let neighbours = words.iter().zip(&words[ROW..]).zip(&words[2 * ROW..]);
            for (to, ((above, own), below)) in next[ROW..].iter_mut().zip(neighbours) {
                *to = above.wrapping_add(own.wrapping_mul(3)).wrapping_add(below.wrapping_mul(5));
            }
            std::mem::swap(&mut words, &mut next);
        }
        assert_words(&actual, &words[start - first..][..BAND]);
    };
    for batch in Vec::from_iter((0..grid.len()).step_by(BAND)).chunks(16) {
        std::thread::scope(|scope| {
            batch.iter().try_for_each(|&start| -> gpugc::Result<()> {
                let actual = grid.slice(start..start + BAND)?.to_vec(stream)?;
                scope.spawn(move || compare(start, actual));
                Ok(())
            })
        })?;
    }
    Ok(())
}

fn peak_host_memory() -> Result<String> {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    Ok(Bytes(peak.ok_or("the system reports no peak")?.parse::<usize>()? << 10).to_string())
}

/// The file has just been written, so both sides read it from the page cache.
fn file() -> Result<()> {
    let (rig, len) = (rig(|it| it.budget(GIB).spill_limit(GIB))?, 8 * GIB / 4);
    let (mut file, mut expected) = (tempfile::tempfile()?, 0);
    for number in 0..(len / BAND) as u32 {
        let words = pattern(BAND, number);
        expected += words.iter().map(|&word| u64::from(word)).sum::<u64>();
        file.write_all(bytemuck::cast_slice(&words))?;
    }
    file.sync_all()?;
    let (file, stream, sum): (Arc<File>, _, _) = (file.into(), rig.stream(), kernel(&rig, "sum")?);
    let mut buffer = vec![1; 8 * MIB];
    let mut read = || {
        let mut offsets = (0..4 * len as u64).step_by(buffer.len());
        Ok(offsets.try_for_each(|offset| file.read_exact_at(&mut buffer, offset))?)
    };
    let add_up = || {
        let words = rig.rt.file_array::<u32>(Arc::clone(&file), 0, len)?;
        let total = rig.rt.zeros::<u64>(1, &stream)?;
        for start in (0..len).step_by(BAND) {
            let band = words.slice(start..start + BAND)?;
            let (from, mut to) = stream.guards((band.reading(), total.writing()))?;
            // SAFETY: the kernel reads the band, and adds to one number.
            unsafe { stream.launch(&sum).arg(&mut to).arg(&from).arg(&BAND).run(GRID) }?;
        }
        assert_eq!(total.to_vec(&stream)?, [expected]);
        Ok(())
    };
    let (mut reads, mut sums) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        reads.push(time(&rig, &mut read)?);
        sums.push(time(&rig, add_up)?);
    }
    let (bare, ours) = (Spread::of(reads), Spread::of(sums));
    println!("reading 8 GiB on one thread: {bare:.0} ms");
    println!("summing it under 1 GiB: {ours:.0} ms, {:.2} times that", ours.median / bare.median);
    println!("  the process's peak of host memory: {}", peak_host_memory()?);
    Ok(())
}

/// Half the bytes are in one large array, and half in arrays of a band each.
fn disk() -> Result<()> {
    let rig = rig(|it| it.budget(GIB).spill_limit(GIB).disk(env::temp_dir(), 16 * GIB))?;
    let (stream, len, mut bands) = (rig.stream(), 4 * GIB / 4, Vec::new());
    let writing = time(&rig, || {
        let large = filled_in_bands(&rig, len, &stream)?;
        for (number, start) in (0..).zip((0..len).step_by(BAND)) {
            bands.push((large.slice(start..start + BAND)?, number));
            bands.push((rig.filled(BAND, !number, &stream)?, !number));
        }
        Ok(())
    })?;
    let on_disk = Bytes(rig.rt.stats().disk_bytes);
    let loading =
        time(&rig, || Ok(bands.iter().try_for_each(|(band, _)| band.read(&stream).map(drop))?))?;
    bands.iter().for_each(|(band, number)| rig.check(band, *number, &stream));
    println!(
        "writing 8 GiB under 1 GiB and a spill limit of 1 GiB: {writing:.0} ms, {on_disk} on disk"
    );
    println!(
        "  loading it all: {loading:.0} ms, intact; peak of host memory: {}",
        peak_host_memory()?
    );
    Ok(())
}

fn main() -> Result<()> {
    let parts = [("file", file as fn() -> _), ("disk", disk), ("stencil", stencil)];
    let chosen = env::args().find(|argument| parts.iter().any(|(name, _)| argument == name));
    let mut parts = parts.iter().filter(|(name, _)| chosen.as_ref().is_none_or(|it| it == name));
    parts.try_for_each(|(_, run)| run())
}

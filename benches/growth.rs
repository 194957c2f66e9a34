//! Work whose time could grow with the square of its size. Each case prints the time at ten times the
//! usual size over the time at the usual size, the best of three runs each; linear is 10. It needs no
//! GPU, and an argument picks the cases whose names contain it.

use std::time::Instant;

use gpugc::sim::Simulator;
use gpugc::{Array, Backend, Error, ResourceKind, Result, Runtime, Stream};

type Case = (&'static str, usize, fn(usize) -> Result<()>);

macro_rules! cases {
    ($($case:ident: $size:literal,)+) => { &[$((stringify!($case), $size, $case)),+] };
}

const CASES: &[Case] = cases! {
    guards_on_the_rows_of_one_array: 2000,
    many_guards_in_one_call_under_eviction: 400,
    charged_resources_in_a_full_budget: 500,
    large_arrays_among_scattered_pins: 700,
    clean_arrays_in_turn_with_no_room_to_spill: 300,
    pins_on_the_rows_of_one_array: 2000,
    many_graphs_that_share_an_array: 1000,
    captures_beside_many_arrays: 1000,
    many_temporaries_in_one_capture: 1000,
    swapping_at_the_spill_limit: 400,
    swapping_mixed_sizes_at_the_spill_limit: 400,
    evicting_among_finished_announcements: 1000,
};

fn main() -> Result<()> {
    let filter = std::env::args().skip(1).find(|it| !it.starts_with('-')).unwrap_or_default();
    for &(name, size, work) in CASES.iter().filter(|(name, ..)| name.contains(&filter)) {
        let best = |size| {
            (0..3).try_fold(f64::MAX, |best, _| {
                let start = Instant::now();
                work(size).map(|()| best.min(start.elapsed().as_secs_f64()))
            })
        };
        let (usual, large) = (best(size)?, best(10 * size)?);
        println!("{name:45} {:8.1} ms {:5.1}x", large * 1e3, large / usual);
    }
    Ok(())
}

fn open(builder: gpugc::Builder) -> (Runtime, Stream) {
    let rt = builder.environment(false).page_size(4096).build().expect("it needs no device");
    let stream = rt.stream().expect("it needs no device");
    (rt, stream)
}

fn host(budget: usize) -> (Runtime, Stream) {
    open(Runtime::builder().backend(Backend::Host).budget(budget))
}

fn simulated(budget: usize) -> (Runtime, Stream) {
    let simulator = Simulator::builder().backed(false).build().expect("the settings are valid");
    open(Runtime::builder().simulator(&simulator).budget(budget))
}

fn guards_on_the_rows_of_one_array(n: usize) -> Result<()> {
    let (rt, stream) = host(1 << 30);
    let array = rt.zeros::<u8>(16 * n, &stream)?;
    let rows = (0..n).map(|i| array.slice(16 * i..16 * (i + 1))).collect::<Result<Vec<_>>>()?;
    stream.guards(rows.iter().map(Array::writing).collect::<Vec<_>>()).map(drop)
}

fn many_guards_in_one_call_under_eviction(n: usize) -> Result<()> {
    let (rt, stream) = host(n * 1700);
    let all = (0..2 * n).map(|_| rt.zeros::<u8>(1024, &stream)).collect::<Result<Vec<_>>>()?;
    (0..4).try_for_each(|turn| {
        let half = all.iter().skip(turn % 2).step_by(2);
        stream.guards(half.map(Array::writing).collect::<Vec<_>>()).map(drop)
    })
}

fn charged_resources_in_a_full_budget(n: usize) -> Result<()> {
    let (rt, stream) = host(n * 4096);
    let plans: ResourceKind<usize> = rt.resource_kind("plan", n)?;
    let _all = (0..4 * n).map(|_| rt.alloc::<u8>(1024, &stream)).collect::<Result<Vec<_>>>()?;
    (0..n / 10)
        .map(|i| plans.create(4096, || Ok::<_, Error>(i)))
        .collect::<Result<Vec<_>>>()
        .map(drop)
}

fn large_arrays_among_scattered_pins(n: usize) -> Result<()> {
    let (rt, stream) = host(n * 16384);
    let (mut pins, mut idle) = (Vec::new(), Vec::new());
    for _ in 0..n {
        pins.push(rt.alloc::<u8>(256, &stream)?.pin(&stream)?);
        idle.push(rt.alloc::<u8>(16384 - 256, &stream)?);
    }
    drop(idle);
    (0..n / 4).map(|_| rt.alloc::<u8>(32768, &stream)).collect::<Result<Vec<_>>>().map(drop)
}

fn clean_arrays_in_turn_with_no_room_to_spill(n: usize) -> Result<()> {
    let rt = Runtime::builder().backend(Backend::Host).budget(n * 1024).spill_limit(0).build()?;
    let stream = rt.stream()?;
    let _dirty = (0..n / 2).map(|_| rt.zeros::<u8>(1024, &stream)).collect::<Result<Vec<_>>>()?;
    let clean = (0..n).map(|_| rt.array(vec![1u8; 1024])).collect::<Result<Vec<_>>>()?;
    (0..3 * n).try_for_each(|i| clean[i * 7919 % n].read(&stream).map(drop))
}

fn pins_on_the_rows_of_one_array(n: usize) -> Result<()> {
    let (rt, stream) = host(1 << 30);
    let array = rt.zeros::<u8>(16 * n, &stream)?;
    let pin = |i| array.slice(16 * i..16 * (i + 1))?.pin(&stream);
    let _pins = (0..n).map(pin).collect::<Result<Vec<_>>>()?;
    (0..n).try_for_each(|_| array.read(&stream).map(drop))
}

fn many_graphs_that_share_an_array(n: usize) -> Result<()> {
    let (rt, stream) = simulated(1 << 30);
    let shared = rt.zeros::<u8>(256, &stream)?;
    let capture = |_| stream.capture(|| shared.fill_zero(&stream));
    let graphs = (0..n).map(capture).collect::<Result<Vec<_>>>()?;
    graphs.iter().try_for_each(|graph| graph.launch(&stream))
}

fn captures_beside_many_arrays(n: usize) -> Result<()> {
    let (rt, stream) = simulated(1 << 30);
    let all = (0..n).map(|_| rt.zeros::<u8>(256, &stream)).collect::<Result<Vec<_>>>()?;
    all.iter().try_for_each(|array| stream.capture(|| array.fill_zero(&stream)).map(drop))
}

fn many_temporaries_in_one_capture(n: usize) -> Result<()> {
    let (rt, stream) = simulated(1 << 30);
    let step = |i: usize| rt.zeros::<u8>(256 * (1 + i % 7), &stream);
    let phase = |_| (0..n).map(step).collect::<Result<Vec<_>>>().map(drop);
    stream.capture(|| (0..3).try_for_each(phase)).map(drop)
}

fn swapping_at_the_spill_limit(n: usize) -> Result<()> {
    swap(n, |_| 2048)
}

/// Less than one array's worth is free at any size, so the slides that gather it grow longer.
fn swapping_mixed_sizes_at_the_spill_limit(n: usize) -> Result<()> {
    swap(n, |i| 512 * (1 + i % 7))
}

fn swap(n: usize, bytes: fn(usize) -> usize) -> Result<()> {
    let builder = Runtime::builder().backend(Backend::Host).page_size(4096);
    let rt = builder.budget(n * 2048).spill_limit(n * 2048).build()?;
    let stream = rt.stream()?;
    let all: Vec<_> = (0..).map_while(|i| rt.zeros::<u8>(bytes(i), &stream).ok()).collect();
    (0..3 * n).try_for_each(|i| all[i * 7919 % all.len()].write(&stream).map(drop))
}

fn evicting_among_finished_announcements(n: usize) -> Result<()> {
    let (rt, stream) = host(n * 1024);
    let many =
        |count| (0..count).map(|_| rt.zeros::<u8>(1024, &stream)).collect::<Result<Vec<_>>>();
    let all = many(n + 20)?;
    all.iter().for_each(|array| array.announce([0]));
    all[n].read(&stream)?;
    many(n).map(drop)
}

//! How the cost of resources and attached collectors grows. Each case prints its time at ten times
//! the size over its time at the usual size: linear growth gives 10, and quadratic growth 100.

use std::time::Instant;

use gpugc::sim::Simulator;
use gpugc::{Backend, Error, Heap, Resource, ResourceKind, Result, Runtime, Stream};

const SIZE: usize = 1000;
const ROUNDS: usize = 3;

type Case = fn(usize) -> Result<()>;

const CASES: [(&str, Case); 9] = [
    ("allocations beside many heaps", many_heaps),
    ("safe points beside many hooks", many_hooks),
    ("misses while most entries are held", most_entries_held),
    ("many kinds, emptied by one collection", many_kinds),
    ("many kinds that fill the budget", many_kinds_in_a_full_budget),
    ("dead resources with unfinished work", |n| unfinished(n, usize::MAX, 1)),
    ("the same, on a stream each", |n| unfinished(n / 4, usize::MAX, n / 4)),
    ("the same, at the kind's limit", |n| unfinished(n, n / 2, 1)),
    ("a chain through a cache", chain),
];

fn main() -> Result<()> {
    for (name, case) in CASES {
        let best = |size| {
            (0..ROUNDS).try_fold(f64::INFINITY, |best, _| {
                let start = Instant::now();
                case(size).map(|()| best.min(start.elapsed().as_secs_f64()))
            })
        };
        let (usual, large) = (best(SIZE)?, best(10 * SIZE)?);
        println!("{name:40} {:5.0}  ({:.1} ms)", large / usual, large * 1e3);
    }
    Ok(())
}

fn host(budget: usize) -> Result<(Runtime, Stream)> {
    let builder = Runtime::builder().environment(false).backend(Backend::Host);
    let rt = builder.budget(budget).page_size(4096).build()?;
    rt.stream().map(|stream| (rt, stream))
}

fn nothing() -> Result<()> {
    Ok(())
}

fn many_heaps(n: usize) -> Result<()> {
    let (rt, stream) = host(1 << 30)?;
    let heaps: Vec<_> = (0..n).map(|_| Heap::new()).map(|heap| (rt.attach(&heap), heap)).collect();
    heaps.iter().try_for_each(|_| rt.alloc::<u8>(256, &stream).map(drop))
}

fn many_hooks(n: usize) -> Result<()> {
    let (rt, _stream) = host(1 << 30)?;
    let hooks: Vec<_> = (0..n).map(|_| rt.attach_hook(|_| ())).collect();
    std::thread::scope(|scope| scope.spawn(|| rt.perform_gc()).join().unwrap())?;
    for hook in hooks.into_iter().rev() {
        rt.safepoint();
        drop(hook);
    }
    Ok(())
}

fn most_entries_held(n: usize) -> Result<()> {
    let (rt, _stream) = host(1 << 30)?;
    let plans = rt.resource_kind("plan", n)?;
    let plan = |key| plans.cached(key, 64, nothing);
    let _held = (0..n - 1).map(plan).collect::<Result<Vec<_>>>()?;
    (n..2 * n).try_for_each(|key| plan(key).map(drop))
}

fn kinds_with_an_entry(rt: &Runtime, n: usize, bytes: usize) -> Result<Vec<ResourceKind<()>>> {
    let with_an_entry = |kind: ResourceKind<()>| kind.cached((), bytes, nothing).map(|_| kind);
    (0..n).map(|_| rt.resource_kind("plan", 1).and_then(with_an_entry)).collect()
}

fn many_kinds(n: usize) -> Result<()> {
    let (rt, _stream) = host(1 << 30)?;
    let _kinds = kinds_with_an_entry(&rt, n, 0)?;
    rt.perform_gc().map(drop)
}

fn many_kinds_in_a_full_budget(n: usize) -> Result<()> {
    let (rt, _stream) = host(64 << 10)?;
    kinds_with_an_entry(&rt, n, 4096).map(drop)
}

fn unfinished(n: usize, limit: usize, streams: usize) -> Result<()> {
    let simulator = Simulator::new(0);
    let rt = Runtime::builder().environment(false).simulator(&simulator).build()?;
    let streams = (0..streams).map(|_| rt.stream()).collect::<Result<Vec<_>>>()?;
    let plans: ResourceKind<()> = rt.resource_kind("plan", limit)?;
    simulator.pause(true);
    streams.iter().try_for_each(|stream| stream.simulate().run(|_, _| ()))?;
    let mut turns = streams.iter().cycle().take(n);
    turns.try_for_each(|stream| plans.create(0, nothing)?.guard(stream).map(drop))
}

fn chain(n: usize) -> Result<()> {
    struct Link(#[expect(dead_code, reason = "only held")] Option<Resource<Link>>);
    let (rt, _stream) = host(1 << 30)?;
    let links = rt.resource_kind("link", n)?;
    let link = |next, key| links.cached(key, 0, || Ok::<_, Error>(Link(next))).map(Some);
    (0..n).try_fold(None, link)?;
    rt.perform_gc().map(drop)
}

//! What cyclic garbage costs: a loop that leaves 2,000 filled arrays of 64 MiB in dead cycles beside
//! a large live heap, against the same loop without cycles. Both are warm, and take turns.

#[path = "../tests/support/mod.rs"]
mod support;
mod timing;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gpugc::{Backend, Bytes, Gc, GcCell, Heap, Result, Runtime, Stream, Trace};

use self::support::{GIB, Knot, MIB, Rig, mib, tie};
use self::timing::Spread;

const ARRAYS: u32 = 2000;
const ROUNDS: usize = 5;

struct Case {
    name: &'static str,
    live_objects: usize,
    budget: usize,
    /// Device bytes that stay live throughout, besides the loop's own.
    ballast: usize,
    /// How many of the latest arrays stay alive.
    kept: usize,
    /// Young collections that each array survives, besides the runtime's.
    ageing: usize,
}

const YOUNG: Case = Case {
    name: "cycles die young",
    live_objects: 1_000_000,
    budget: 2 * GIB,
    ballast: 0,
    kept: 2,
    ageing: 0,
};

const CASES: [Case; 4] = [
    YOUNG,
    Case { live_objects: 10_000_000, ..YOUNG },
    Case { name: "cycles die old", ageing: 4, ..YOUNG },
    // With the two arrays that the loop keeps, 1,856 of 2,048 MiB.
    Case { name: "90% of the budget live", ballast: 1728 * MIB, ..YOUNG },
];

#[derive(Trace)]
struct Node(Option<Gc<Node>>);

#[derive(Default)]
struct Run {
    time: Duration,
    /// Inside the runtime's calls that collected, which includes finding the block afterwards.
    collecting: Duration,
    longest: Duration,
    /// The heap's own pauses, which lie within `collecting` unless the case forces them.
    paused: Duration,
    full_collections: u64,
}

fn run(case: &Case, cyclic: bool, rig: &Rig, heap: &Heap, stream: &Stream) -> Result<Run> {
    let (mut run, mut kept, before) = (Run::default(), VecDeque::new(), heap.stats());
    let collections = || heap.stats().young_collections + heap.stats().full_collections;
    let start = Instant::now();
    for seed in 0..ARRAYS {
        let (began, collected) = (Instant::now(), collections());
        let array = rig.rt.alloc(mib(64), stream)?;
        let knot = if cyclic {
            tie(heap, array)
        } else {
            heap.alloc(Knot { next: GcCell::new(None), array })
        };
        if collections() > collected {
            let pause = began.elapsed();
            (run.collecting, run.longest) = (run.collecting + pause, run.longest.max(pause));
        }
        rig.fill(&mut knot.array.overwrite(stream)?, seed, stream)?;
        kept.push_back(knot);
        kept.drain(..kept.len().saturating_sub(case.kept));
        (0..case.ageing).for_each(|_| _ = heap.collect_young());
    }
    stream.synchronize()?;
    run.time = start.elapsed();
    run.full_collections = heap.stats().full_collections - before.full_collections;
    run.paused = heap.stats().total_pause - before.total_pause;
    Ok(run)
}

fn measure(case: &Case) -> Result<()> {
    let rig = Rig::around(
        Runtime::builder().backend(Backend::Cuda).budget(case.budget).evict(false).build()?,
        None,
    );
    let (stream, heap) = (rig.stream(), Heap::new());
    let _attached = rig.rt.attach(&heap);
    let _live = (0..case.live_objects).fold(None, |next, _| Some(heap.alloc(Node(next))));
    let _ballast = rig.rt.zeros::<u8>(case.ballast, &stream)?;
    let round =
        || Ok((run(case, false, &rig, &heap, &stream)?, run(case, true, &rig, &heap, &stream)?));
    let (_, cold) = round()?;
    let (plain, cyclic): (Vec<_>, Vec<_>) = (0..ROUNDS).map(|_| round()).collect::<Result<_>>()?;
    let [plain_ms, cyclic_ms] = [&plain, &cyclic]
        .map(|runs| Spread::of(runs.iter().map(|run| run.time.as_secs_f64() * 1e3).collect()));
    let sum = |part: fn(&Run) -> Duration| cyclic.iter().map(part).sum::<Duration>().as_secs_f64();
    println!("{}, {} live objects, on {}", case.name, case.live_objects, rig.rt.device_name());
    println!(
        "  ms without cycles {plain_ms}, with {cyclic_ms}: {:.3} times",
        cyclic_ms.median / plain_ms.median
    );
    println!(
        "  of the time, {:.1}% in the heap's pauses and {:.1}% in allocations that collected, the \
         longest {:.1?} ({:.1?} while warming up)",
        100.0 * sum(|run| run.paused) / sum(|run| run.time),
        100.0 * sum(|run| run.collecting) / sum(|run| run.time),
        cyclic.iter().map(|run| run.longest).max().unwrap_or_default(),
        cold.longest,
    );
    println!(
        "  {} full collections in {ROUNDS} runs ({} while warming up); peak reserved {}",
        cyclic.iter().map(|run| run.full_collections).sum::<u64>(),
        cold.full_collections,
        Bytes(rig.rt.stats().peak_reserved_bytes),
    );
    Ok(())
}

fn main() -> Result<()> {
    match CASES.iter().try_for_each(measure) {
        Err(error @ gpugc::Error::Unavailable(_)) => {
            println!("This benchmark needs a GPU. {error}")
        }
        other => other?,
    }
    Ok(())
}

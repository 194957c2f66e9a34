//! The pauses that gpugc starts by itself, and its memory, while cycles die beside a huge live heap.
//!
//! A pause is timed as the thread's processor time over a few allocations, with the drops that they
//! cause. So other programs do not lengthen it, though a hypervisor can. The longest stall of an empty
//! loop that runs as long shows how much.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gpugc_collector::{Gc, GcCell, Heap, Trace};
use rustix::time::{ClockId, clock_gettime};

const LIVE: usize = 10_000_000;
const CHURNED: usize = 30_000_000;
const ALLOCATIONS_PER_TIMING: usize = 256;

#[derive(Trace)]
struct Node {
    next: GcCell<Option<Gc<Node>>>,
    globals: Option<Gc<Node>>,
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("it is not negative")
}

fn longest_stall(within: Duration) -> Duration {
    let start = thread_time();
    let (mut last, mut longest) = (start, Duration::ZERO);
    while last - start < within {
        let now = thread_time();
        longest = longest.max(now - std::mem::replace(&mut last, now));
    }
    longest
}

fn peak_resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<usize>().ok()? << 10)
}

pub fn report() {
    println!("{CHURNED} objects die in cycles. Each points to a live list of {LIVE}.\n");
    println!(
        "| cycle | kept alive | ns an object | longest pause, ms (of an empty loop) | peak memory to live bytes |"
    );
    println!("|---|---|---|---|---|");
    for (length, kept) in [(2, 0), (2, 200_000), (1000, 200_000), (100_000, 200_000)] {
        // This resets the peak.
        _ = std::fs::write("/proc/self/clear_refs", "5");
        let heap = Heap::new();
        let (mut made, mut last, mut longest) = (0, thread_time(), Duration::ZERO);
        let mut node = |next, globals| {
            made += 1;
            if made % ALLOCATIONS_PER_TIMING == 0 {
                let now = thread_time();
                longest = longest.max(now - std::mem::replace(&mut last, now));
            }
            heap.alloc(Node { next: GcCell::new(next), globals })
        };
        let globals = (0..LIVE).fold(None, |next, _| Some(node(next, None)));
        let mut cycle = || {
            let last = node(None, globals.clone());
            let first = (1..length).fold(last.clone(), |next, _| node(Some(next), globals.clone()));
            *last.next.borrow_mut() = Some(first.clone());
            first
        };
        // If the window had to grow, copying it would be timed as a pause.
        let mut window = VecDeque::with_capacity(kept / length + 1);
        window.extend((0..kept / length).map(|_| cycle()));
        let (live_bytes, start) = (heap.stats().live_bytes, Instant::now());
        for _ in 0..CHURNED / length {
            window.push_back(cycle());
            window.pop_front();
        }
        let took = start.elapsed();
        let each = took.as_nanos() / CHURNED as u128;
        let memory = peak_resident_bytes().map_or(f64::NAN, |peak| peak as f64 / live_bytes as f64);
        let [longest, floor] = [longest, longest_stall(took)].map(|it| it.as_secs_f64() * 1e3);
        println!("| {length} | {kept} | {each} | {longest:.2} ({floor:.2}) | {memory:.2} |");
    }
}

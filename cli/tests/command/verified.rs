//! Moves, evictions and reuse across streams keep every byte.

use std::fs::File;
use std::io;

use flate2::read::GzDecoder;

use crate::support::{HEADER, RECORDED, recorded, replay};

/// About 100 MiB live in blocks of very different sizes, a quarter freed on another stream.
fn generated(seed: u64) -> String {
    let mut state = seed;
    let mut below = |bound: u64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) % bound
    };
    let (mut log, mut live) = (HEADER.to_owned(), Vec::new());
    for pointer in 1..1000u64 {
        if live.len() as u64 > 100 + below(40) {
            let (pointer, size, stream) = live.swap_remove(below(live.len() as u64) as usize);
            let stream = if below(4) == 0 { below(4) } else { stream };
            log += &format!("1,00:00:00.0,free,{pointer:#x},{size},{stream:#x}\n");
        } else {
            let largest = [4, 4 << 10, 1 << 20, 5 << 20][below(4) as usize];
            let (size, stream) = (below(largest), below(4));
            log += &format!("1,00:00:00.0,allocate,{pointer:#x},{size},{stream:#x}\n");
            live.push((pointer, size, stream));
        }
    }
    log
}

fn generated_logs_pass(backend: &str) {
    for seed in 1..=3 {
        let log = generated(seed);
        let run = |flags| replay(&log, &format!("--backend {backend} --verify {flags}"));
        let moved = run("--budget 1.03x --no-evict");
        assert!(moved.number("moved_bytes") > 0 && moved.number("streams") == 4, "{moved:?}");
        assert!(run("--budget 0.3x").number("loaded_bytes") > 0);
        assert_eq!(run("--budget 1.4x --immovable").json()["verified"], true);
    }
}

#[test]
fn generated_logs_pass_on_the_simulator() {
    generated_logs_pass("sim");
}

#[test]
fn generated_logs_pass_on_the_host() {
    generated_logs_pass("host");
}

#[test]
fn a_free_on_another_stream_is_no_race_without_bytes_either() {
    for flags in ["--budget 1.03x --no-evict", "--budget 0.3x --time-moves", "--immovable"] {
        replay(generated(4), flags).json();
    }
}

/// A recorded log with every size divided, so that it peaks at about 24 MiB.
fn scaled_down(name: &str, peak: u64) -> String {
    let text = io::read_to_string(GzDecoder::new(File::open(recorded(name)).unwrap())).unwrap();
    let scale = |row: &str| {
        let [stream, size, start] = row.rsplitn(3, ',').collect::<Vec<_>>()[..] else { panic!() };
        format!("{start},{},{stream}\n", size.parse::<u64>().unwrap().div_ceil(peak / (24 << 20)))
    };
    text.lines().skip(1).map(scale).fold(HEADER.to_owned(), |log, row| log + &row)
}

#[test]
fn recorded_logs_pass_in_half_their_peak() {
    for (name, [allocations, peak, _]) in RECORDED {
        let log = scaled_down(name, peak);
        for backend in ["sim", "host"] {
            let run = replay(&log, &format!("--backend {backend} --verify --budget 0.5x"));
            assert_eq!(run.number("allocations"), allocations);
            assert!(run.number("loaded_bytes") > 0, "{name} on {backend}");
        }
    }
}

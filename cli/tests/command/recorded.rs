//! Real programs' logs fit in the budgets that the project promises.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::support::{RECORDED, Run, recorded, replay_path};

fn completes(log: &Path, factor: f64, flags: &str) -> Run {
    println!("{} at {factor}x {flags}", log.display());
    let run = replay_path(log, &format!("--budget {factor}x {flags}"));
    let budget = run.number("peak_live_bytes") as f64 * factor;
    assert!(run.number("peak_reserved_bytes") as f64 <= budget, "{run:?}");
    assert_eq!(run.number("evicted_bytes") > 0, factor < 1.0, "{run:?}");
    run
}

fn all_complete(factor: f64, flags: &str) -> impl Iterator<Item = Run> {
    RECORDED.into_iter().map(move |(name, totals)| {
        let run = completes(&recorded(name), factor, flags);
        assert_eq!(run.totals()[..3], totals);
        assert_eq!(run.err, "");
        run
    })
}

#[test]
fn compaction_alone_fits_them_in_one_percent_more() {
    all_complete(1.01, "--no-evict").for_each(drop);
}

#[test]
fn remapping_alone_fits_them_in_three_percent_more() {
    all_complete(1.03, "--immovable").for_each(|run| assert_eq!(run.number("moved_bytes"), 0));
}

#[test]
fn eviction_fits_them_in_half() {
    all_complete(0.5, "").for_each(drop);
}

/// Hard packing problems, which are not kept in the repository.
#[test]
fn extra_logs_fit_too() {
    let Some(folder) = env::var_os("GPUGC_EXTRA_LOGS").filter(|name| !name.is_empty()) else {
        return println!("skipped: GPUGC_EXTRA_LOGS is not set");
    };
    for log in logs_below(folder.as_ref()) {
        completes(&log, 1.01, "--no-evict");
        completes(&log, 1.03, "--immovable");
        completes(&log, 0.85, "");
    }
}

fn logs_below(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| logs_below(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.to_string_lossy().ends_with(".csv.gz").then(|| path.into())),
    }
}

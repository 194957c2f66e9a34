//! The command still reads a log that release 0.1.0 wrote.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::{inspect_path, replay_path};

/// The peak is a block of 4,096 bytes beside three of about 3 MiB. That block and one of 64 KiB are
/// never freed.
const TOTALS: [u64; 4] = [12, 4096 + 3 * (3 << 20) + 3, 2, 4096 + 65_536];
const WARNING: &str = "line 21: skipped an allocation that failed";

/// It is outside the package, beside the release's other records.
fn log() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../interface/log-0.1.0.csv")
}

#[test]
fn it_is_replayed() {
    for flags in ["--verify", "--verify --backend host", "--verify --budget 8MiB"] {
        let run = replay_path(&log(), flags);
        assert_eq!((run.totals(), run.number("streams")), (TOTALS, 3), "{flags}");
        assert_eq!(run.number("evicted_bytes") > 0, flags.contains("--budget"), "{flags}");
        assert!(run.err.contains(WARNING) && run.err.lines().count() == 1, "{}", run.err);
    }
}

#[test]
fn it_is_inspected() {
    let run = inspect_path(&log());
    let json = run.json();
    assert_eq!(run.totals(), TOTALS);
    assert_eq!((&json["peak_line"], &json["log_seconds"]), (&json!(17), &json!(0.001144)));
    let unfreed = json["unfreed"].as_array().unwrap().iter();
    let unfreed: Vec<_> = unfreed.map(|group| [&group["bytes"], &group["stream"]]).collect();
    assert_eq!(json!(unfreed), json!([[65_536, "0x5"], [4096, "0x3"]]));
    assert!(run.err.contains(WARNING) && run.err.lines().count() == 1, "{}", run.err);
}

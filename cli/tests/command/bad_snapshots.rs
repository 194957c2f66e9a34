//! A file that is not a whole snapshot is refused, with what it is or what is wrong.

use std::fs;

use serde_json::json;

use crate::support::{CLEAN, CLEAN_TOTALS, gzip, inspect, pickle, saved_snapshot};

const DUMP: &str = "_dump_snapshot";

#[test]
fn other_files_are_named() {
    let old_checkpoint =
        b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.";
    let rmm = "[ 4711][10:15:02:123456][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n";
    let one_line = format!("{{\"traceEvents\": [{}]}}", "{\"ph\": \"X\"},".repeat(10_000));
    let files: [(&[u8], _, _); 13] = [
        (&gzip("\n {\n \"schemaVersion\": 1,\n"), "a Chrome trace", DUMP),
        (one_line.as_bytes(), "a Chrome trace", DUMP),
        (b"PK\x03\x04\0\0model/data.pklFB", "torch.save", DUMP),
        (old_checkpoint, "torch.save", DUMP),
        (b"\x80\x02cos\nsystem\nX\x04\0\0\0true\x85R.", "a pickle of Python objects", DUMP),
        (&pickle(&json!({"loss": [1]})), "not a memory snapshot", DUMP),
        (&pickle(&json!([1, 2])), "not a memory snapshot", DUMP),
        (b"(dp0\nVsegments\n", "protocol 0 or 1", "save it again"),
        (b"{\"segments\": []}", "a memory snapshot as JSON", "pickle.dump"),
        (rmm.as_bytes(), "RMM's debug log", "logging=True"),
        (b"[ 4711][10:15:02:123456][error ] maximum pool size", "RMM's debug log", "logging=True"),
        (b"\n<!DOCTYPE html>\n<script>import 'MemoryViz.js'", "_memory_viz", "give the pickle"),
        (b"NVIDIA Tegra Profiler Report 2025\n\0\x01", "an Nsight report", DUMP),
    ];
    for (bytes, what, remedy) in files {
        let run = inspect(bytes);
        run.assert_stops(2, what);
        run.assert_stops(2, remedy);
    }
    // A title does not make a log something else.
    assert_eq!(inspect(format!("{rmm}{CLEAN}")).totals(), CLEAN_TOTALS);
}

#[test]
fn a_snapshot_that_is_cut_short_or_corrupt_is_refused() {
    let plain = fs::read(saved_snapshot("gpugc-0.1.0.pickle")).unwrap();
    let mut gzipped = fs::read(saved_snapshot("train.pickle.gz")).unwrap();
    for cut in [&plain[..2], &plain[..500], &plain[..plain.len() - 1], &gzipped[..5000]] {
        inspect(cut).assert_stops(2, "the pickle is cut short");
    }
    let checksum = gzipped.len() - 8;
    gzipped[checksum] ^= 1;
    inspect(gzipped).assert_stops(2, "cannot be read");
}

#[test]
fn no_damaged_byte_causes_a_crash() {
    let whole = fs::read(saved_snapshot("gpugc-0.1.0.pickle")).unwrap();
    for at in (2..whole.len()).step_by(11) {
        let mut damaged = whole.clone();
        damaged[at] = b"\0\xff(e.uh]"[at % 8];
        let run = inspect(damaged);
        assert!(matches!(run.status, Some(0 | 2)), "{run:?}");
    }
}

#[test]
fn a_small_file_cannot_ask_for_much() {
    // Each level is a pair of the level before.
    let doubling = |levels: u8| {
        let pairs = (0..levels).flat_map(|level| [b'h', level, 0x86, b'q', level + 1]);
        b"]q\0".iter().copied().chain(pairs).collect::<Vec<_>>()
    };
    let under = |key: &str, value: &[u8]| {
        [b"\x80\x04}\x8c", &[key.len() as u8][..], key.as_bytes(), value, b"s."].concat()
    };
    let sparse_memo: Vec<_> =
        (10..32).flat_map(|bit| [&b"r"[..], &(1u32 << bit).to_le_bytes()].concat()).collect();
    let deep = [&b")"[..], &[0x85; 200_000]].concat();
    for (bytes, cause) in [
        (under("other", &doubling(30)), "repeats shared values past the limit"),
        (under("frames", &doubling(30)), "a stack has more than the limit of 1000000 values"),
        (under("other", &[b'N'; 2_000_000]), "it has no segments"),
        (under("other", &deep), "nested deeper than the limit of 32"),
        (under("other", &sparse_memo), "damaged at byte 10"),
        (under("other", b"\x8e\xff\xff\xff\xff\xff\xff\xff\xff"), "the limit of 2 GiB"),
    ] {
        inspect(bytes).assert_stops(2, cause);
    }
}

//! PyTorch's memory snapshots, as PyTorch and gpugc write them.

use std::fs::{self, File};

use gpugc::{Backend, Runtime};
use serde_json::{Value, json};

use crate::support::{
    Run, file, gpugc, inspect, inspect_path, pickle, replay_path, saved_snapshot,
};

const TORCH: &str = "/env/lib/python3.12/site-packages/torch/nn/modules/linear.py";
const LIBRARY: &str = "/env/lib/python3.12/site-packages/timm/vit.py";

fn frames(lines: &[(&str, u64)]) -> Value {
    let frame = |&(filename, line)| json!({"filename": filename, "line": line, "name": "f"});
    lines.iter().map(frame).collect()
}

/// An entry whose stack is one line of `a.py`.
fn entry(action: &str, addr: u64, size: u64, line: u64) -> Value {
    let frames = frames(&[("a.py", line)]);
    json!({"action": action, "addr": addr, "size": size, "stream": 0, "frames": frames})
}

/// Blocks of 512 bytes from address 512 on, each with its state, requested size and line.
fn segment(device: u64, blocks: &[(&str, u64, u64)]) -> Value {
    let block = |&(state, size, line): &(&str, u64, u64)| {
        let frames = frames(&[("a.py", line)]);
        json!({"size": 512, "requested_size": size, "state": state, "frames": frames})
    };
    let blocks: Vec<_> = blocks.iter().map(block).collect();
    json!({"device": device, "address": 512, "total_size": 512 * blocks.len(), "blocks": blocks})
}

fn snapshot(segments: &[Value], trace: &[Value]) -> Vec<u8> {
    pickle(&json!({"segments": segments, "device_traces": [trace]}))
}

/// Each holder's line, or what stands for it, and its bytes.
fn held(holders: &Value) -> Value {
    let name = |holder: &Value| if holder["line"].is_null() { "function" } else { "line" };
    holders.as_array().unwrap().iter().map(|it| json!([it[name(it)], it["bytes"]])).collect()
}

/// The peaks and the ends are those found by undoing each history from its segments, in Python.
#[test]
fn real_snapshots_are_inspected_and_replayed() {
    for (name, totals) in [
        ("train.pickle.gz", [198, 153_116_680, 21, 80_752_640]),
        ("train-ring.pickle.gz", [89, 160_462_856, 31, 88_098_816]),
        ("train-no-history.pickle.gz", [10, 72_357_888, 10, 72_357_888]),
    ] {
        let path = saved_snapshot(name);
        let run =
            Run::of(gpugc().args(["inspect", "--json", "-"]).stdin(File::open(&path).unwrap()));
        assert_eq!(run.totals(), totals, "{name}");
        assert_eq!(run.err.lines().count(), usize::from(name.contains("no-history")), "{run:?}");
        for (key, total) in [("peak_by_source", totals[1]), ("unfreed_by_source", totals[3])] {
            let holders = run.json()[key].as_array().unwrap().clone();
            assert_eq!(holders.iter().map(|it| it["bytes"].as_u64().unwrap()).sum::<u64>(), total);
        }
        assert_eq!(replay_path(&path, "--budget 128MiB").totals(), totals, "{name}");
    }
}

#[test]
fn the_text_and_the_page_name_the_users_lines() {
    let (path, page) = (saved_snapshot("train.pickle.gz"), file(""));
    let run = Run::of(gpugc().arg("inspect").arg(&path).arg("--html").arg(page.path()));
    for text in [
        "146.02 MiB at event 312, after 0.011 s",
        "1, the last for 4.00 TiB at /home/user/train.py:13 (<module>)",
        "69.01 MiB     10  (allocated before the history)",
        "30.01 MiB     17  /home/user/train.py:7 (train)",
        "24.00 MiB      3  PowBackward0",
    ] {
        assert!(run.out.contains(text), "no {text:?} in {}", run.out);
    }
    assert!(fs::read_to_string(page.path()).unwrap().contains("train.py:7 (train)<td>17"));
    replay_path(&path, "--budget 32MiB --no-evict").assert_stops(1, ", event 2: out of device");
}

#[test]
fn gpugcs_own_snapshots_open() {
    let released = inspect_path(&saved_snapshot("gpugc-0.1.0.pickle")).json();
    let expected = json!([
        {"file": "src/main.rs", "line": 5, "function": "weights", "allocations": 1, "bytes": 3 << 20},
        {"file": "src/main.rs", "line": 8, "function": "array", "allocations": 2, "bytes": 8192},
    ]);
    assert_eq!(released["unfreed_by_source"], expected);

    let rt = Runtime::builder().environment(false).backend(Backend::Sim).build().unwrap();
    let (_array, line) = (rt.alloc::<u8>(4096, &rt.stream().unwrap()).unwrap(), line!());
    let mut written = Vec::new();
    rt.snapshot().write_pytorch(&mut written).unwrap();
    assert_eq!(held(&inspect(written).json()["peak_by_source"]), json!([[line, 4096]]));
}

#[test]
fn blocks_from_before_the_history_count_from_its_start() {
    let end = [("active_allocated", 100, 1), ("active_allocated", 7, 3), ("inactive", 99, 9)];
    let trace = [
        entry("segment_map", 512, 1 << 20, 9),
        entry("alloc", 1536, 40, 2),
        entry("free_completed", 1024, 300, 9),
        entry("free_requested", 1536, 40, 9),
        entry("alloc", 1024, 7, 3),
        entry("free_completed", 1536, 40, 9),
        json!({"action": "oom", "size": 5000, "device_free": 1}),
        entry("snapshot", 0, 107, 9),
    ];
    let run = inspect(snapshot(&[segment(0, &end)], &trace));
    let json = run.json();
    assert_eq!((run.totals(), run.err.as_str()), ([4, 440, 2, 107], ""));
    let peak = json!([["(allocated before the history)", 300], [1, 100], [2, 40]]);
    assert_eq!(held(&json["peak_by_source"]), peak);
    assert_eq!(held(&json["unfreed_by_source"]), json!([[1, 100], [3, 7]]));
    assert_eq!(json["snapshot"]["last_failure"]["size"], 5000);
    assert_eq!(json["log_seconds"], Value::Null);
}

#[test]
fn a_block_that_awaits_another_stream_is_live_but_not_leaked() {
    let trace = [
        entry("alloc", 512, 10, 1),
        entry("free_requested", 512, 10, 1),
        entry("alloc", 1024, 5, 2),
    ];
    let end = segment(0, &[("active_pending_free", 10, 1), ("active_allocated", 5, 2)]);
    for segments in [&[end][..], &[]] {
        let run = inspect(snapshot(segments, &trace));
        assert_eq!((run.totals(), run.err.as_str()), ([2, 15, 1, 5], ""));
    }
}

#[test]
fn the_segments_make_up_for_a_history_with_gaps() {
    let trace = [
        entry("alloc", 512, 10, 1),
        entry("alloc", 512, 20, 2),
        entry("alloc", 1024, 1, 3),
        entry("free_completed", 1024, 1, 3),
        json!({"action": "alloc", "addr": 1536, "size": 2}),
    ];
    let end = [("inactive", 0, 0), ("active_allocated", 4, 4), ("active_allocated", 2, 5)];
    let run = inspect(snapshot(&[segment(0, &end)], &trace));
    assert_eq!(held(&run.json()["unfreed_by_source"]), json!([[4, 4], [5, 2]]));
    assert!(run.err.contains("the history lacks 3 allocations or frees"), "{}", run.err);
}

#[test]
fn old_layouts_are_read() {
    let history = json!([{"addr": 0, "real_size": 30, "frames": frames(&[("a.py", 6)])}]);
    let segments = json!([{"address": 0, "total_size": 2048, "blocks": [
        {"size": 512, "state": "active_allocated", "history": history},
        {"size": 512, "state": "inactive", "history": history},
        {"size": 1024, "state": "active_allocated"},
    ]}]);
    for dump in [json!({"segments": segments}), segments] {
        let json = inspect(pickle(&dump)).json();
        assert_eq!(held(&json["peak_by_source"]), json!([["(no Python stack)", 1024], [6, 30]]));
    }
}

#[test]
fn one_device_is_read_at_a_time() {
    let segments = [segment(0, &[("active_allocated", 50, 1)])];
    let busy = [entry("alloc", 512, 70, 1), entry("free_completed", 512, 70, 1)];
    let dump = file(pickle(&json!({"segments": segments, "device_traces": [[], [], busy]})));
    let run = inspect_path(dump.path());
    assert_eq!((run.totals(), &run.json()["snapshot"]["device"]), ([1, 70, 0, 0], &json!(2)));
    assert!(run.err.contains("device 0 peaks at 50 B, device 2 peaks at 70 B"), "{}", run.err);
    assert_eq!(replay_path(dump.path(), "--snapshot-device 0").totals(), [1, 50, 1, 50]);
    replay_path(dump.path(), "--snapshot-device 1").assert_stops(2, "device 1 is not in");
}

#[test]
fn the_users_innermost_line_is_chosen() {
    let stacks: [&[_]; 4] = [
        &[("Alloc.cpp", 1), (TORCH, 2), (LIBRARY, 3), (LIBRARY, 4), ("a.py", 5), ("a.py", 6)],
        &[(TORCH, 2), ("a.py", 5), (LIBRARY, 7)],
        &[(TORCH, 2), (LIBRARY, 8), ("/usr/lib/python3.12/threading.py", 9)],
        &[("??", 0), (TORCH, 2), (TORCH, 10)],
    ];
    let trace: Vec<_> = (stacks.iter().zip([40, 30, 20, 10]))
        .map(|(it, size)| json!({"action": "alloc", "addr": size, "size": size, "frames": frames(it)}))
        .collect();
    let holders = &inspect(snapshot(&[], &trace)).json()["peak_by_source"];
    assert_eq!(held(holders), json!([[5, 70], [8, 20], [2, 10]]));
    assert_eq!(held(&holders[0]["library_lines"]), json!([[3, 40]]));
}

#[test]
fn names_stay_text() {
    let name = "<script>\x1b[2J\n\u{7f}\u{202e}\u{e0001}é.py";
    let frames = json!([{"filename": name, "line": 1, "name": name}]);
    let trace = ["alloc", "oom"].map(|it| json!({"action": it, "size": 1, "frames": frames}));
    let (dump, page) = (file(snapshot(&[], &trace)), file(""));
    let text = Run::of(gpugc().arg("inspect").arg(dump.path()).arg("--html").arg(page.path())).out;
    assert!(text.contains(r"<script>\u{1b}[2J\n\u{7f}\u{202e}\u{e0001}é.py:1"), "{text}");
    let html = fs::read_to_string(page.path()).unwrap();
    assert!(html.contains("&lt;script&gt;") && !html.contains("<script>"));
    let (inspected, replayed) = (inspect_path(dump.path()), replay_path(dump.path(), ""));
    assert_eq!(inspected.json()["peak_by_source"][0]["file"], name);
    assert_eq!(replayed.json()["snapshot"]["last_failure"]["file"], name);
    for output in [text, html, inspected.out, replayed.out] {
        assert!(!output.contains(['\x1b', '\u{7f}', '\u{202e}']), "{output}");
    }
}

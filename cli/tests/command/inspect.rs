//! What `gpugc inspect` finds in a log.

use serde_json::{Value, json};

use crate::support::{
    CLEAN, CLEAN_TOTALS, HEADER, RECORDED, Run, file, gpugc, inspect, inspect_path, recorded,
    replay,
};

fn column(json: &Value, table: &str, key: &str) -> Vec<u64> {
    json[table].as_array().unwrap().iter().map(|row| row[key].as_u64().unwrap()).collect()
}

fn text(log: &str) -> String {
    let run = Run::of(gpugc().arg("inspect").arg(file(log).path()));
    assert_eq!(run.status, Some(0), "{}", run.err);
    run.out
}

/// Every table accounts for the whole log.
fn assert_adds_up(run: &Run) {
    let (json, [allocations, peak, unfreed, unfreed_bytes]) = (run.json(), run.totals());
    let sum = |table, key| column(&json, table, key).iter().sum::<u64>();
    assert_eq!([sum("growth", "allocations"), sum("sizes", "allocations")], [allocations; 2]);
    assert_eq!([sum("unfreed", "allocations"), sum("unfreed", "bytes")], [unfreed, unfreed_bytes]);
    assert_eq!(column(&json, "growth", "max_live_bytes").iter().max(), Some(&peak));
    let ends = column(&json, "growth", "end_live_bytes");
    assert!(ends.last() == Some(&unfreed_bytes) && ends.len() <= 20, "{ends:?}");
}

#[test]
fn gives_the_figures_of_the_recorded_logs() {
    for (name, totals) in RECORDED {
        let run = inspect_path(&recorded(name));
        assert_eq!((&run.totals()[..3], run.err.as_str()), (&totals[..], ""), "{name}");
        assert_adds_up(&run);
    }
}

#[test]
fn places_the_peak_and_sorts_the_sizes() {
    let run = inspect(CLEAN);
    let json = run.json();
    assert_eq!(run.totals(), CLEAN_TOTALS);
    assert_eq!((&json["peak_line"], &json["peak_seconds"]), (&json!(6), &json!(0.300282)));
    assert_eq!(column(&json, "sizes", "min_size"), [512, 1024, 65536, 1 << 27]);
    assert_eq!(column(&json, "growth", "first_line"), [2, 4, 5, 6, 7]);
    assert_eq!(json["growth"][4]["start_seconds"], 1.5);
    assert!(text(CLEAN).contains("147.30 MiB at line 6, after 0.300 s"));
}

#[test]
fn groups_what_is_never_freed_by_size_and_stream() {
    let run = inspect(
        "Action,Pointer,Size,Stream\nallocate,1,300,0\nallocate,2,200,a\nallocate,3,200,b\n\
         allocate,4,900,a\nfree,4,900,b\nallocate,4,200,a\nallocate,5,0,0\n",
    );
    let json = run.json();
    assert_eq!(column(&json, "unfreed", "bytes"), [400, 300, 200, 0]);
    let largest = json!({
        "size": 200, "stream": "0xa", "allocations": 2, "bytes": 400, "first_line": 3, "last_line": 7
    });
    assert_eq!(json["unfreed"][0], largest);
    assert_adds_up(&run);
}

#[test]
fn tables_stay_short_whatever_the_times() {
    type Clock = fn(u64) -> String;
    let clocks: [(Clock, bool); 4] = [
        (|row| format!("00:00:{:02}.{:02}", row / 100, (row % 100) ^ 3), true),
        (|_| "00:00:01".into(), false),
        (|row| if row < 900 { format!("00:00:01.{row:03}") } else { "noon".into() }, false),
        (|row| format!("00:00:01.{:04}", 2000 - row), false),
    ];
    for (clock, timed) in clocks {
        let row = |row| format!("1,{},allocate,{row:#x},{row},0x0\n", clock(row));
        let log = HEADER.to_owned() + &(1..=1000).map(row).collect::<String>();
        let run = inspect(&log);
        assert_adds_up(&run);
        assert_eq!(run.json()["peak_seconds"].is_number(), timed);
        assert_eq!(run.json()["growth"][9]["start_seconds"].is_number(), timed);
        let text = text(&log);
        assert!(text.contains("and 980 more") && text.lines().count() < 70, "{text}");
        assert_eq!(text.contains("no usable times"), !timed);
    }
}

#[test]
fn copes_with_no_rows_and_with_the_largest_sizes() {
    assert!(inspect(HEADER).json()["peak_line"].is_null());
    assert_eq!(text(HEADER).lines().count(), 3);
    let pair = format!("allocate,1,{}\nfree,1,0\n", i64::MAX);
    assert!(text(&format!("Action,Pointer,Size\n{}", pair.repeat(3))).contains("Sizes"));
}

#[test]
fn refuses_what_replay_refuses() {
    let log = format!("{CLEAN}1,00:00:03.0,allocate,0x7f9b00020000,8,0x0\n");
    for run in [inspect(&log), replay(&log, "")] {
        run.assert_stops(2, "line 8: 0x7f9b00020000 is allocated again");
    }
}

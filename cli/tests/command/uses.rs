//! Logs of uses: what their launches load, and the least that they could.

use std::fs;
use std::ops::Range;

use serde_json::json;

use crate::support::{
    CLEAN, Run, file, gpugc, inspect, inspect_path, recorded, replay, replay_path,
};

const MIB: u64 = 1 << 20;
const ARRAY: u64 = 4 * MIB;

/// Each word is a row: an action's first letter (`o` for overwrite) and a pointer, or `!` for a
/// launch of 1,500 ns. `@` adds a stream. Arrays have 4 MiB, and the first word is line 2.
fn log(words: &str) -> String {
    let row = |word: &str| {
        let (word, stream) = word.split_once('@').unwrap_or((word, "0"));
        let (letter, pointer) = word.split_at(1);
        let actions = ["allocate", "free", "read", "write", "overwrite"];
        match actions.iter().find(|action| action.starts_with(letter)) {
            Some(action) => format!("{action},0x{pointer},{ARRAY},{stream}\n"),
            None => format!("launch,0x0,1500,{stream}\n"),
        }
    };
    "Action,Pointer,Size,Stream\n".to_owned() + &words.split(' ').map(row).collect::<String>()
}

/// Writes three arrays, and reads them in the same order.
const LOOP: &str = "a1 o1 ! a2 o2 ! a3 o3 ! r1 ! r2 ! r3 !";
const ROOM_FOR_TWO: &str = "--budget 8MiB --eviction lru";

fn loads(run: &Run) -> [u64; 2] {
    ["loaded_bytes", "least_loaded_bytes"].map(|key| run.number(key))
}

#[test]
fn a_loop_loads_the_same_with_or_without_verifying() {
    for flags in ["", "--verify", "--backend host", "--backend host --verify", "--time-moves"] {
        let run = replay(log(LOOP), &format!("{ROOM_FOR_TWO} {flags}"));
        assert_eq!(loads(&run), [3 * ARRAY, ARRAY], "{flags}");
        let json = run.json();
        assert_eq!((&json["launches"], &json["launch_seconds"]), (&json!(6), &json!(9e-6)));
        assert_eq!(json["recomputed_seconds"], 0.0);
        assert_eq!((json.get("run_seconds"), run.err.as_str()), (None, ""));
    }
}

#[test]
fn recomputing_runs_launches_again_in_place_of_loads() {
    for flags in ["", "--verify", "--backend host --verify"] {
        let run = replay(log(LOOP), &format!("{ROOM_FOR_TWO} --recompute {flags}"));
        let bytes = ["loaded_bytes", "written_back_bytes", "recomputed_bytes"];
        assert_eq!(bytes.map(|key| run.number(key)), [0, 0, 3 * ARRAY], "{flags}");
        assert_eq!(run.json()["recomputed_seconds"], 4.5e-6);
    }
}

#[test]
fn recomputing_follows_freed_inputs_and_updates_in_place() {
    let fill = "a4 o4 ! a5 o5 ! a6 o6 ! a7 o7 ! a8 o8 ! a9 o9 ! r4 r5 r6 r7 r8 r9 !";
    let log = log(&format!("a1 o1 ! a2 r1 o2 ! f1 w2 ! {fill} r2 !"));
    let run = replay(log, "--budget 24MiB --eviction lru --recompute --verify");
    assert_eq!((run.number("loaded_bytes"), run.err.as_str()), (0, ""));
    assert_eq!(run.json()["recomputed_seconds"], 4.5e-6);
}

#[test]
fn only_a_log_of_uses_has_the_keys_for_launches() {
    let keys = |run: Run| Vec::from_iter(run.json().as_object().unwrap().keys().cloned());
    let added = |mut with: Vec<String>, without: Vec<String>| {
        with.retain(|key| !without.contains(key));
        with.sort();
        with.join(" ")
    };
    assert_eq!(
        added(keys(replay(log(LOOP), "")), keys(replay(CLEAN, "--passes 2 --eviction lru"))),
        "launch_seconds launches least_loaded_bytes prefetched_bytes recomputed_bytes \
         recomputed_seconds written_back_bytes"
    );
    assert_eq!(
        added(keys(inspect(log(LOOP))), keys(inspect(CLEAN))),
        "budgets largest_launch_bytes largest_launch_line launch_seconds launches"
    );
}

#[test]
fn an_allocation_or_a_free_takes_no_guard() {
    // The first array is still blank when it is evicted, and the second is freed while it is away.
    let run = replay(log("a1 a2 o2 ! a3 o3 ! r1 ! f2@7"), &format!("{ROOM_FOR_TWO} --verify"));
    assert_eq!((loads(&run), run.number("evicted_bytes")), ([0, 0], 2 * ARRAY));
}

#[test]
fn the_uses_of_one_array_are_merged() {
    for (uses, loaded) in
        [("o1 o1", 0), ("r1 r1", ARRAY), ("r1 o1", ARRAY), ("o1 r1", ARRAY), ("w1 o1 r1 w1", ARRAY)]
    {
        let log = log(&format!("a1 o1 ! a2 a3 o2 o3 ! {uses} ! ! r1 !"));
        let run = replay(log, &format!("{ROOM_FOR_TWO} --verify"));
        assert_eq!((loads(&run), run.number("launches")), ([loaded; 2], 5), "{uses}");
    }
}

#[test]
fn a_launch_takes_the_uses_of_its_own_stream() {
    let log = log("a1 a2 a3 o1@a o2@b o3@a !@b !@a r2@a r1@b !@a w3@b !@b");
    let json = inspect(&log).json();
    assert_eq!([&json["largest_launch_bytes"], &json["largest_launch_line"]], [2 * ARRAY, 9]);
    let run = replay(&log, &format!("{ROOM_FOR_TWO} --verify"));
    assert_eq!((run.number("streams"), run.number("least_loaded_bytes")), (3, 2 * ARRAY));
    assert_eq!(run.err, "");
}

#[test]
fn a_wide_launch_and_an_empty_array_are_played() {
    let rows = |action| (1..=200).map(move |at| format!("{action},{at},{}\n", at - 1));
    let launch = |action| rows(action).collect::<String>() + "launch,,7\n";
    let log = [
        "Action,Pointer,Size\n".into(),
        rows("allocate").collect(),
        launch("write"),
        launch("READ"),
    ];
    let run = replay(log.concat(), "--verify");
    assert_eq!((run.number("launches"), run.err.as_str()), (2, ""));
    assert_eq!(inspect(log.concat()).number("largest_launch_bytes"), 199 * 100);
}

#[test]
fn figures_are_those_of_the_last_pass() {
    let run = replay(log(LOOP), &format!("{ROOM_FOR_TWO} --passes 3 --verify"));
    assert_eq!((loads(&run), run.number("launches")), ([3 * ARRAY, ARRAY], 6));
    assert_eq!(run.number("evicted_bytes"), 4 * ARRAY);
    // With no eviction, a second pass fits only if the first one's arrays have been freed.
    replay(log(LOOP), "--budget 1x --no-evict --passes 2").json();
    replay(log(LOOP), "--passes 0").assert_stops(2, "--passes");

    // Only the page counts the allocations of every pass.
    let allocations = |passes| {
        let (log, page) = (file(log(LOOP)), file(""));
        replay_path(log.path(), &format!("--passes {passes} --html {}", page.path().display()))
            .json();
        fs::read_to_string(page).unwrap().contains("<dt>Allocations</dt><dd>9</dd>")
    };
    assert!(allocations(3) && !allocations(1));
}

#[test]
fn the_text_and_the_page_show_the_least_possible() {
    let (log, page) = (file(log(LOOP)), file(""));
    let mut command = gpugc();
    command.args(["replay", "--backend", "sim"]).args(ROOM_FOR_TWO.split(' '));
    let text = Run::of(command.arg(log.path()).arg("--html").arg(page.path())).out;
    assert!(text.contains("brought back     12.00 MiB\nleast possible   4.00 MiB\n"), "{text}");
    assert!(text.contains("launches         6, recorded as 0.009 ms\n"), "{text}");
    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("<dt>Brought back</dt><dd>12.00 MiB</dd>"));
    assert!(page.contains("<dt>Least possible</dt><dd>4.00 MiB</dd></div>\n</dl>"));
}

#[test]
fn inspect_gives_the_bound_at_three_budgets() {
    let (log, page) = (file(log("a1 a2 a3 a4 o1 o2 o3 ! o4 ! r1 r2 r3 !")), file(""));
    assert_eq!(
        inspect_path(log.path()).json()["budgets"],
        json!([
            {"share": 0.9, "budget_bytes": 15_099_494, "least_loaded_bytes": 1_677_722},
            {"share": 0.75, "budget_bytes": 12 * MIB, "least_loaded_bytes": ARRAY},
            {"share": 0.5, "budget_bytes": 8 * MIB, "least_loaded_bytes": null},
        ])
    );
    let run = Run::of(gpugc().arg("inspect").arg(log.path()).arg("--html").arg(page.path()));
    for text in ["largest launch   12.00 MiB at line 9", "8.00 MiB  a launch does not fit"] {
        assert!(run.out.contains(text) && run.err.is_empty(), "{run:?}");
    }
    replay_path(log.path(), "--budget 0.5x").assert_stops(1, "line 9: out of device memory");
}

#[test]
fn a_use_that_cannot_be_played_is_skipped() {
    for (words, warning) in [
        (
            "a1 r2 r1 ! f1 r1 !",
            "line 3: skipped the use of a block that is not live in the log (and 1",
        ),
        ("a1 r0 r1 !", "line 3: skipped a row with a null pointer"),
        // The new array has the freed one's pointer, and is not used in its place.
        (
            "a1 a2 r1 r2 f2 a2 !",
            "line 5: skipped the use of a block that is freed before its launch",
        ),
        (
            "a1 a2 r2@5 r1 ! w1 r2",
            "line 4: skipped a use that has no launch after it on its stream (and 2",
        ),
    ] {
        let run = replay(log(words), "--verify");
        assert!(run.status == Some(0) && run.err.contains(warning), "{run:?}");
        assert_eq!(inspect(log(words)).number("largest_launch_bytes"), ARRAY, "{words}");
    }
}

#[test]
fn a_doubtful_use_or_launch_is_refused() {
    for (row, cause) in [
        ("launch,0,-5,0", "the launch's time \"-5\" is negative"),
        ("launch,0,1.5,0", "the launch's time \"1.5\" is not a whole number of nanoseconds"),
        ("launch,0,,0", "the launch's time \"\" is not a whole number of nanoseconds"),
        ("launch,0,60000000001,0", "the launch's time \"60000000001\" is over the limit of 60"),
        ("launch,0,99999999999999999999,0", "the launch's time \"99999999999999999999\" is over"),
        ("read,0x1,64,0", "0x1 is used with size 64, but line 2 allocated it with size 4194304"),
        ("read;0x1;0;0", "the row has 1 of 4 cells"),
    ] {
        let log = log("a1 o1 !") + row + "\nlaunch,0,1,0\n";
        replay(log, "").assert_stops(2, &format!("line 5: {cause}"));
    }
    let log = log("a1") + &"read,1,,0\n".repeat(1_000_001);
    inspect(log).assert_stops(2, "line 1000003: more uses await a launch");
}

#[test]
fn a_log_may_be_cut_anywhere() {
    let log =
        "Action,Pointer,Size\nallocate,1,64\nwrite,1,64\nlaunch,0,25\nread,1,64\nlaunch,0,25\n";
    for end in log.find("read").unwrap()..log.len() {
        let run = replay(&log[..end], "");
        assert_eq!(run.number("launches"), 1, "{run:?}");
        assert_eq!(run.err.is_empty(), log[end..].starts_with("read"), "{run:?}");
    }
}

#[test]
fn a_title_may_have_the_word_of_a_use() {
    let run = replay(format!("Launch of 20260102\n{CLEAN}Read at 0x10\n"), "");
    assert!(run.err.contains("line 1: skipped a title or comment (and 1 more"), "{run:?}");
    assert_eq!(run.number("allocations"), 4);
}

#[test]
fn a_flag_that_can_do_nothing_says_so() {
    let run = replay(CLEAN, "--announce");
    assert_eq!(run.err, "warning: --announce has no effect: the log has no launch rows\n");
    assert_eq!(run.number("allocations"), 4);
    for flag in ["--immovable", "--no-evict"] {
        let run = replay(log(LOOP), &format!("{flag} --announce --eviction lru --verify"));
        assert_eq!(run.err.matches(&format!("has no effect: with {flag}")).count(), 2);
        assert_eq!(loads(&run), [0, 0]);
        let run = replay(log(LOOP), &format!("{flag} --budget 8MiB"));
        run.assert_stops(1, "line 8: out of device memory");
    }
    replay(CLEAN, "--eviction fifo").assert_stops(2, "fifo");
}

/// The bounds are those of a separate implementation.
#[test]
fn recorded_programs_run_in_half_their_peak() {
    for (name, launches, least) in [
        ("conjugate-gradient", 2_067, 88_034_768_832),
        ("llama-decode", 12_785, 55_909_726_848),
        ("gpt-train", 20_250, 45_815_122_768),
        ("resnet-train", 8_480, 23_452_466_232),
        ("model-server", 8_530, 18_860_319_680),
        ("tiled-cholesky", 812, 11_072_962_560),
    ] {
        for flags in ["", "--announce --passes 2"] {
            let run =
                replay_path(&recorded(&format!("uses/{name}")), &format!("--budget 0.5x {flags}"));
            assert_eq!(
                [run.number("launches"), run.number("least_loaded_bytes")],
                [launches, least]
            );
            assert!(run.number("loaded_bytes") >= least && run.err.is_empty(), "{run:?}");
        }
    }
}

fn loaded_by(name: &str, flags: &str) -> (f64, Run) {
    let run = replay_path(&recorded(&format!("uses/{name}")), flags);
    (run.number("loaded_bytes") as f64 / run.number("least_loaded_bytes") as f64, run)
}

#[test]
fn loops_and_training_load_little_more_than_the_least() {
    for name in ["conjugate-gradient", "llama-decode", "gpt-train", "resnet-train"] {
        let (excess, run) = loaded_by(name, "--budget 0.5x");
        assert!(excess <= 1.25, "{name} loads {excess} times the least");
        assert!(run.number("prefetched_bytes") > run.number("loaded_bytes") / 4, "{name}");
        assert!(run.number("moved_bytes") < run.number("loaded_bytes"), "{name}");
    }
}

#[test]
fn a_loop_slightly_over_its_budget_loads_a_fraction_of_what_lru_does() {
    for name in ["conjugate-gradient", "llama-decode"] {
        let [predictive, lru] =
            ["", "--eviction lru"].map(|flag| loaded_by(name, &format!("--budget 0.9x {flag}")).0);
        assert!(predictive <= lru / 4.0, "{name}: {predictive} and {lru} times the least");
    }
}

#[test]
fn announcing_brings_irregular_programs_near_the_least() {
    for name in ["model-server", "tiled-cholesky"] {
        let [silent, announced] =
            ["", "--announce"].map(|flag| loaded_by(name, &format!("--budget 0.5x {flag}")).0);
        assert!(announced <= 1.3 && silent > 2.0, "{name}: {announced} and {silent}");
    }
}

#[test]
fn training_recomputes_most_of_what_it_would_load() {
    for name in ["gpt-train", "resnet-train"] {
        let (share, run) = loaded_by(name, "--budget 0.5x --recompute");
        let seconds = |key| run.json()[key].as_f64().unwrap();
        assert!(share < 0.05, "{name} loads {share} times the least without recipes");
        assert!(seconds("recomputed_seconds") < seconds("launch_seconds") / 4.0, "{name}");
    }
}

#[test]
fn arrays_in_constant_use_are_not_dropped_again_and_again_to_save_a_spill() {
    let words = |word: fn(u32) -> String, arrays: Range<u32>| arrays.map(word).collect::<String>();
    let (busy, idle) = (1..17, 17..33);
    let read = |array| format!("r{array} ! ");
    // Those that no launch has written have no recipe.
    let start = words(|it| format!("a{it} o{it} ! "), busy.clone())
        + &words(|it| format!("a{it} "), idle.clone());
    let pass = words(read, idle) + &words(read, busy).repeat(20);
    let run = replay(log((start + &pass.repeat(10)).trim_end()), "--budget 0.9x --recompute");
    let drops = run.number("recomputed_bytes") / ARRAY;
    assert!((1..100).contains(&drops), "{drops} drops");
}

#[test]
fn recipes_that_cannot_help_do_not_change_the_victims() {
    let [without, with] = ["", "--recompute"].map(|flag| {
        let flags = format!("--budget 0.5x --passes 2 {flag}");
        let run = replay_path(&recorded("uses/model-server"), &flags);
        ["evicted_bytes", "loaded_bytes", "moved_bytes"].map(|key| run.number(key))
    });
    assert_eq!(with, without);
}

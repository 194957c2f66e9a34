//! Flags, the environment, output and exit statuses.

use std::io::{self, Write};

use crate::support::{CLEAN, CLEAN_TOTALS, HEADER, Run, file, gpugc, gzip, replay};

fn with_environment(settings: &[(&str, &str)], flags: &[&str]) -> Run {
    let log = file(CLEAN);
    Run::of(gpugc().envs(settings.iter().copied()).arg("replay").arg(log.path()).args(flags))
}

#[test]
fn without_a_gpu_the_default_is_the_simulator() {
    let run = with_environment(&[], &[]);
    assert!(run.status == Some(0) && run.err.contains("using the simulator"), "{run:?}");
    assert!(run.out.contains("sim (") && run.out.contains("147.30 MiB"), "{}", run.out);
    with_environment(&[], &["--backend", "cuda"]).assert_stops(2, "CUDA is not available");
}

#[test]
fn flags_beat_the_environment() {
    let settings = [("GPUGC_BACKEND", "host"), ("GPUGC_BUDGET", "1GiB")];
    let run = with_environment(&settings, &["--json"]);
    assert!(run.json()["backend"] == "host" && run.number("budget_bytes") == 1 << 30);
    let run = with_environment(&settings, &["--json", "--backend=sim", "--budget=2GiB"]);
    assert!(run.json()["backend"] == "sim" && run.number("budget_bytes") == 2 << 30);
    with_environment(&[("GPUGC_BUDGET", "lots")], &[]).assert_stops(2, "GPUGC_BUDGET");
    with_environment(&[("GPUGC_BUDGET", "lots")], &["--json", "--budget=2x"]).json();
}

#[test]
fn a_bad_budget_is_bad_input() {
    for budget in ["0x", "-1x", "nanx", "infx", "x", "1,01x", "1.01", "lots"] {
        replay(CLEAN, &format!("--budget {budget}")).assert_stops(2, "such as 1.01x");
    }
    replay(CLEAN, "--budget 1KiB").assert_stops(2, "less than one page");
}

#[test]
fn a_relative_budget_is_at_least_a_page() {
    let run = replay(format!("{HEADER}1,0:0:1,allocate,0x10,100,0\n"), "--budget 1.01x");
    assert_eq!(run.number("budget_bytes"), 2 << 20);
    assert!(run.err.contains("using one page"), "{}", run.err);
}

#[test]
fn running_out_names_the_line() {
    let row = |pointer| format!("1,0:0:1,allocate,{pointer},4194304,0\n");
    let log = HEADER.to_owned() + &[1, 2, 3].map(row).concat();
    for flag in ["--no-evict", "--immovable"] {
        replay(&log, &format!("--budget 8MiB {flag}")).assert_stops(1, "line 4: out of device");
    }
    assert_eq!(replay(&log, "--budget 8MiB").number("evicted_bytes"), 4 << 20);
}

#[test]
fn the_simulator_holds_a_log_larger_than_any_gpu() {
    let run = replay(format!("{HEADER}1,0:0:1,allocate,0x10,{},0\n", 500u64 << 30), "--no-evict");
    assert_eq!(run.number("peak_reserved_bytes"), 500 << 30);
}

#[test]
fn only_calls_that_move_are_timed() {
    let rows = "allocate,1,2097152\nallocate,2,2097152\nallocate,3,2097152\n\
                free,1,2097152\nfree,3,2097152\nallocate,4,4194304\n";
    let rows: String = rows.lines().zip(0..).map(|(row, at)| format!("0:0:{at},{row}\n")).collect();
    let log = format!("Time,Action,Pointer,Size\n{rows}");
    let tight = replay(&log, "--budget 1x --time-moves").json();
    let seconds = tight["move_seconds"].as_f64().unwrap();
    assert_eq!(tight["moved_bytes"], 2 << 20);
    assert!(seconds > 0.0 && (tight["move_share"].as_f64().unwrap() * 5.0 - seconds).abs() < 1e-9);
    assert_eq!(replay(&log, "--time-moves").json()["move_seconds"], 0.0);
    assert!(replay(&log, "--budget 1x").json().get("move_seconds").is_none());
}

#[test]
fn a_pipe_can_have_a_relative_budget() {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(&gzip(CLEAN)).unwrap();
    drop(writer);
    let run = Run::of(gpugc().args(["replay", "-", "--json", "--budget=2x"]).stdin(reader));
    assert_eq!((run.totals(), run.number("budget_bytes")), (CLEAN_TOTALS, CLEAN_TOTALS[1] * 2));
}

#[test]
fn closed_output_is_no_error() {
    let (log, (reader, writer)) = (file(CLEAN), io::pipe().unwrap());
    drop(reader);
    let mut command = gpugc();
    command.arg("replay").arg(log.path()).stdout(writer.try_clone().unwrap()).stderr(writer);
    assert_eq!(command.status().unwrap().code(), Some(0));
}

#[test]
fn devices_says_what_can_be_used_and_why_not() {
    let run = Run::of(gpugc().arg("devices").env("GPUGC_BACKEND", "host"));
    let rows: Vec<Vec<_>> = run.out.lines().map(|row| row.split_whitespace().collect()).collect();
    let states: Vec<_> = rows.iter().map(|words| [words[0], words[1]]).collect();
    assert_eq!(states, [["cuda", "unavailable"], ["host", "available"], ["sim", "available"]]);
    assert!(run.status == Some(0) && rows.iter().all(|words| words.len() > 3), "{run:?}");
}

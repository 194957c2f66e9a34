//! `--html`, on both commands.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::tempdir;

use crate::support::{CLEAN, CLEAN_TOTALS, Run, file, gpugc};

const COMMANDS: [&str; 2] = ["replay", "inspect"];

fn command(name: &str, log: &Path, page: &Path) -> Command {
    let mut command = gpugc();
    command.env("GPUGC_BACKEND", "sim").args([name, "--json", "--html"]).arg(page).arg(log);
    command
}

/// The page replaces a longer file.
fn draw(name: &str, log: &str, flags: &[&str]) -> (Run, String) {
    let page = file("stale ".repeat(100_000));
    let run = Run::of(command(name, file(log).path(), page.path()).args(flags));
    let html = fs::read_to_string(page.path()).unwrap();
    assert!(!html.contains("stale stale"), "{run:?}");
    (run, html)
}

#[test]
fn the_page_names_arrays_by_size_and_stream() {
    for name in COMMANDS {
        let (run, html) = draw(name, &CLEAN.replace(",0x0\n", ",0xbeef\n"), &[]);
        assert_eq!((run.totals(), run.err.as_str()), (CLEAN_TOTALS, ""));
        assert!(html.contains("147.24 MiB on stream 0xbeef"), "{html}");
        assert!(html.contains("on the simulator with no budget") && !html.contains("usable times"));
    }
}

#[test]
fn rows_stand_in_for_missing_times() {
    for log in ["Action,Pointer,Size\nallocate,1,512\nfree,1,512\n", "Action,Pointer,Size\n"] {
        assert!(draw("inspect", log, &[]).1.contains("no usable times"));
    }
}

#[test]
fn running_out_of_memory_still_gives_a_page() {
    let log = "Action,Pointer,Size\nallocate,1,4194304\nallocate,2,9000000000000000\n";
    let (replayed, html) = draw("replay", log, &["--budget", "8MiB", "--no-evict"]);
    replayed.assert_stops(1, "line 3");
    assert!(html.contains("until it failed") && html.contains("4.00 MiB on stream 0x0"), "{html}");
    let (inspected, html) = draw("inspect", log, &[]);
    assert_eq!(inspected.number("allocations"), 2);
    assert!(inspected.err.contains("the page ends early") && html.contains("until it failed"));
}

#[test]
fn a_file_name_stays_text() {
    let folder = tempdir().unwrap();
    let log = folder.path().join("<").join("title><script>alert(1)<").join("script>\x1b&amp;.csv");
    let page = folder.path().join("page.html");
    fs::create_dir_all(log.parent().unwrap()).unwrap();
    fs::write(&log, CLEAN).unwrap();
    for name in COMMANDS {
        Run::of(&mut command(name, &log, &page)).json();
        let html = fs::read_to_string(&page).unwrap();
        assert!(html.contains("&lt;script&gt;alert(1)") && html.contains("&amp;amp;.csv"));
        assert!(!html.contains("<script>alert") && !html.contains('\x1b'));
    }
}

#[test]
fn an_unwritable_file_is_refused_before_the_log_is_read() {
    let (folder, log) = (tempdir().unwrap(), file("no log"));
    for name in COMMANDS {
        for page in [folder.path(), &folder.path().join("missing/page.html"), Path::new("-")] {
            Run::of(&mut command(name, log.path(), page)).assert_stops(2, "--html");
        }
    }
}

#[test]
fn the_log_is_never_overwritten() {
    let folder = tempdir().unwrap();
    let [log, soft, hard] = ["log", "soft", "hard"].map(|name| folder.path().join(name));
    fs::write(&log, CLEAN).unwrap();
    symlink(&log, &soft).unwrap();
    fs::hard_link(&log, &hard).unwrap();
    for name in COMMANDS {
        for page in [&log, &soft, &hard] {
            Run::of(&mut command(name, &log, page)).assert_stops(2, "is the log");
        }
        for input in [File::open(&log).unwrap().into(), Stdio::piped()] {
            Run::of(command(name, Path::new("-"), &log).stdin(input)).assert_stops(2, "the log;");
        }
    }
    assert_eq!(fs::read_to_string(log).unwrap(), CLEAN);
}

#[test]
fn a_bad_log_leaves_the_file_as_it_was() {
    let (folder, log, old) = (tempdir().unwrap(), file("no log"), file("old"));
    let new = folder.path().join("page.html");
    for name in COMMANDS {
        for page in [old.path(), &new] {
            Run::of(&mut command(name, log.path(), page)).assert_stops(2, "no header");
        }
        assert!(!new.exists() && fs::read(old.path()).unwrap() == b"old");
    }
}

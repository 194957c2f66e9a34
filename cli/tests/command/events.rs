//! `RUST_LOG` shows the runtime's decisions.

use std::io;

use crate::support::{CLEAN, CLEAN_TOTALS, Run, file, gpugc};

fn replay_with(filter: &str) -> Run {
    let log = file(CLEAN);
    let flags = ["replay", "--json", "--backend", "sim"];
    let run = Run::of(gpugc().env("RUST_LOG", filter).args(flags).arg(log.path()));
    assert_eq!(run.totals(), CLEAN_TOTALS);
    run
}

#[test]
fn they_go_to_standard_error_only_when_asked_for() {
    let err = replay_with("gpugc=trace").err;
    assert!(err.contains("malloc/new") && !err.contains('\x1b'), "{err}");
    assert_eq!(replay_with("").err, "");
    assert_eq!(replay_with("other=trace").err, "");
}

#[test]
fn a_bad_filter_is_a_warning() {
    assert!(replay_with("gpugc=loud").err.starts_with("warning: RUST_LOG is ignored"));
}

#[test]
fn a_closed_pipe_does_not_stop_the_replay() {
    let (log, (_, closed)) = (file(CLEAN), io::pipe().unwrap());
    let mut command = gpugc();
    command.env("RUST_LOG", "trace").args(["replay", "--json"]).arg(log.path()).stderr(closed);
    assert_eq!(Run::of(&mut command).totals(), CLEAN_TOTALS);
}

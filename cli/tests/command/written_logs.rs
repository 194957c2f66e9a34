//! The command reads the logs that the library writes.

use std::fs;

use gpugc::{Backend, Runtime};
use tempfile::tempdir;

use crate::support::{CLEAN, CLEAN_TOTALS, Run, file, gpugc, inspect_path, replay_path};

#[test]
fn a_log_with_several_streams_reads_back() {
    let folder = tempdir().unwrap();
    let log = folder.path().join("log.csv");
    {
        let builder = Runtime::builder().environment(false).backend(Backend::Host);
        let rt = builder.budget(64 << 20).log_file(&log).build().unwrap();
        let streams = [(); 3].map(|()| rt.stream().unwrap());
        let kept = rt.alloc::<f32>(1000, &streams[0]).unwrap();
        for round in 1..=10 {
            let arrays = streams.each_ref().map(|on| rt.alloc::<u8>(round * 1001, on).unwrap());
            drop(arrays[0].overwrite(&streams[1]).unwrap());
        }
        drop(kept);
    }
    let (inspected, replayed) = (inspect_path(&log), replay_path(&log, "--verify"));
    for run in [&inspected, &replayed] {
        assert_eq!((run.totals(), run.err.as_str()), ([31, 4000 + 3 * 10_010, 0, 0], ""));
        assert!(run.json()["log_seconds"].is_number());
    }
    assert_eq!(replayed.number("streams"), 3);
}

#[test]
fn the_variable_that_names_a_log_does_not_make_the_command_write_it() {
    let (log, page) = (file(CLEAN), file(""));
    for name in ["replay", "inspect"] {
        let mut command = gpugc();
        command.env("GPUGC_LOG_FILE", log.path()).args([name, "--json", "--html"]);
        assert_eq!(Run::of(command.arg(page.path()).arg(log.path())).totals(), CLEAN_TOTALS);
    }
    assert_eq!(Run::of(gpugc().env("GPUGC_LOG_FILE", log.path()).arg("devices")).status, Some(0));
    assert_eq!(fs::read_to_string(log.path()).unwrap(), CLEAN);
}

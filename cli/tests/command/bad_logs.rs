//! A log that cannot be read for certain is refused with its file, line and cause.

use std::fs;

use crate::support::{CLEAN, HEADER, file, gzip, replay, replay_path};

#[test]
fn a_doubtful_row_is_named() {
    let (before, after) = CLEAN.split_at(CLEAN.find("\n2,").unwrap() + 1);
    for (row, cause) in [
        ("1,0:0:1,allocate,0xa0,1.54E+08,0x0", "the size \"1.54E+08\" is in scientific notation"),
        ("1,0:0:1,allocate,1.40E+14,64,0x0", "the pointer \"1.40E+14\" is in scientific notation"),
        ("1,0:0:1,allocate,0xa0,-64,0x0", "the size \"-64\" is not a whole number"),
        ("1,0:0:1,allocate,0xa0,,0x0", "the size \"\" is not a whole number"),
        (
            "1,0:0:1,allocate,0xa0,18446744073709551616,0x0",
            "the size \"18446744073709551616\" is too",
        ),
        ("1,0:0:1,allocate,0xa0,1,024,0x0", "the row has 7 cells, and the header 6"),
        ("1,0:0:1,allocate,0xa0,64", "the row has 5 of 6 cells"),
        ("1;0:0:1;allocate;0xa0;64;0x0", "the row has 1 of 6 cells"),
        ("1,0:0:1,allocate,0xzz,64,0x0", "the pointer \"0xzz\" is not a hexadecimal"),
        ("1,0:0:1,allocate,0xa0,64,main", "the stream \"main\" is not a hexadecimal"),
        ("1,0:0:1,reallocate,0xa0,64,0x0", "the action \"reallocate\" is not"),
        ("1,0:0:1,allocate,0xa0,64,0x0,\"note", "a quote opens here"),
        (
            "1,0:0:1,allocate,0x7f9b00010000,8,0",
            "0x7f9b00010000 is allocated again while still live from line 3",
        ),
        ("1,0:0:1,free,0x7f9b00010000,8,0", "0x7f9b00010000 is freed with size 8, but line 3"),
        (&"x".repeat(70_000), "the line is longer than the limit of 65536 bytes"),
    ] {
        let log = file(format!("{before}{row}\n{after}"));
        let message = format!("{}, line 4: {cause}", log.path().display());
        replay_path(log.path(), "").assert_stops(2, &message);
    }
}

#[test]
fn a_file_that_is_no_log_is_refused() {
    for (log, cause) in [
        ("", "the file is empty"),
        (&CLEAN[HEADER.len()..], "line 1: this row has no header"),
        (&CLEAN.replace("Size", "Length"), "line 1: the header has no Size column"),
        (&CLEAN.replace("Thread", "size"), "line 1: the header has two Size columns"),
        (&"some prose\n".repeat(5000), "line 1000: found no header"),
        ("PK\x03\x04 and so on", "a zip archive"),
    ] {
        replay(log, "").assert_stops(2, cause);
    }
    let folder = tempfile::tempdir().unwrap();
    replay_path(folder.path(), "").assert_stops(2, "directory");
    replay_path(&folder.path().join("missing.csv"), "").assert_stops(2, "missing.csv: No such");
}

#[test]
fn a_wrong_checksum_is_refused() {
    let mut log = gzip(CLEAN);
    let checksum = log.len() - 8;
    log[checksum] ^= 1;
    replay(log, "").assert_stops(2, "cannot be read");
}

#[test]
fn no_damaged_byte_causes_a_crash() {
    for at in (0..CLEAN.len()).step_by(3) {
        let mut log = CLEAN.as_bytes().to_vec();
        log[at] = b"\0\xff\",\n9.:e"[at / 3 % 9];
        let run = replay(log, "");
        assert!(matches!(run.status, Some(0 | 2)), "{run:?}");
    }
}

#[test]
fn sizes_that_no_device_has_fail_cleanly() {
    let row = |pointer| format!("1,0:0:1,allocate,{pointer},{},0\n", i64::MAX);
    for flags in ["", "--budget 1.01x", "--budget 1e30x --backend host", "--verify"] {
        replay(HEADER.to_owned() + &row(1), flags).assert_stops(1, "line 2: out of device memory");
    }
    replay(HEADER.to_owned() + &[1, 2, 3].map(row).concat(), "")
        .assert_stops(2, "line 4: the live");
}

#[test]
fn too_many_live_blocks_are_refused() {
    let rows: String = (1..=750_001).map(|pointer| format!("allocate,{pointer},1\n")).collect();
    replay("Action,Pointer,Size\n".to_owned() + &rows, "")
        .assert_stops(2, "line 750002: more blocks are live than the limit of 750000");
}

#[test]
fn text_cannot_control_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("\x1b[2J\n\u{202e}.csv");
    fs::write(&path, format!("{HEADER}1,0:0:1,\x1b]0;hi\x07\u{9b},0x10,1,0\n")).unwrap();
    let run = replay_path(&path, "");
    run.assert_stops(2, r#"\u{1b}[2J\n\u{202e}.csv, line 2: the action "\u{1b}]0;hi\u{7}\u{9b}""#);
    let run = replay_path(&path, "\x1b[2J\u{202e}");
    assert!(run.status == Some(2) && !run.err.contains(['\x1b', '\u{202e}']), "{run:?}");
}

//! A log gives the same result however it was saved.

use crate::support::{CLEAN, CLEAN_TOTALS, HEADER, file, gzip, replay, replay_path};

fn rows(change: impl Fn(Vec<&str>) -> String) -> String {
    CLEAN.lines().map(|line| change(line.split(',').collect()) + "\n").collect()
}

fn size_last() -> String {
    rows(|cells| [5, 3, 2, 1, 4].map(|column| cells[column]).join(","))
}

/// The clean log with more text as its fourth line.
fn with(line: &str) -> String {
    let mut lines: Vec<_> = CLEAN.lines().collect();
    lines.insert(3, line);
    lines.join("\n") + "\n"
}

#[track_caller]
fn assert_reads_clean(log: impl AsRef<[u8]>, warning: &str) {
    let shown = String::from_utf8_lossy(log.as_ref()).into_owned();
    let run = replay(log, "");
    assert_eq!(run.status, Some(0), "{shown}\n{}", run.err);
    assert_eq!((run.totals(), run.number("streams")), (CLEAN_TOTALS, 2), "{shown}");
    assert_eq!(run.json()["log_seconds"], 1.5, "{shown}");
    assert_eq!(run.err.lines().count(), usize::from(!warning.is_empty()), "{shown}\n{}", run.err);
    assert!(run.err.contains(warning), "{}", run.err);
}

#[test]
fn other_spellings_need_no_warning() {
    for log in [
        CLEAN.into(),
        CLEAN.trim_end().into(),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n,,,,,\n  \n"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.replace(',', ";").replace('.', ","),
        CLEAN.replace("0x", ""),
        CLEAN.replace(",0x0", ",(nil)"),
        CLEAN.replace("154389504", "\"154,389,504\""),
        CLEAN.replace("\n2,", "\n#N/A,"),
        CLEAN.replacen("0x7f9a", "0X00007F9A", 1),
        CLEAN.to_uppercase(),
        CLEAN.to_lowercase(),
        format!("\u{feff}{CLEAN}"),
        format!("sep=;\n{}", CLEAN.replace(',', ";")),
        format!("{CLEAN}\0\0\0"),
        rows(|cells| format!("\"{}\"", cells.join("\",\""))),
        rows(|cells| format!("\"{}\"", cells.join("\", \""))),
        rows(|cells| format!("x,{},\"a, \"\"b\"\"\",", cells.join(","))),
        CLEAN.replace("Stream\n", "Stream,Note\n").replace("aa10\n", "aa10,\"two\n\nlines\"\n"),
        size_last(),
    ] {
        assert_reads_clean(log, "");
    }
}

#[test]
fn encodings_and_compression_are_told_from_the_content() {
    let marked = format!("\u{feff}{CLEAN}");
    for text in [CLEAN, &marked] {
        let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_reads_clean(gzip(&little), "");
        assert_reads_clean(&little[..little.len() - 1], "");
        assert_reads_clean(text.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>(), "");
    }
    assert_reads_clean(gzip(gzip(CLEAN)), "");
    assert_reads_clean([gzip(&CLEAN[..100]), gzip(""), gzip(&CLEAN[100..])].concat(), "");
}

#[test]
fn a_skipped_row_gets_a_warning_with_its_line() {
    for (line, warning) in [
        ("1,00:00:01.1,allocate failure,(nil),99999999999,0x0", "an allocation that failed"),
        ("1,00:00:01.1,allocate,(nil),0,0x0", "a row with a null pointer"),
        ("1,00:00:01.1,free,(nil),0,0x0", "a row with a null pointer"),
        ("1,00:00:01.1,free,0xabc00,256,0x77", "the free of a block that is not live"),
        ("# 1,00:00:01.1,allocate,0xabc00,256,0x0", "a title or comment"),
        ("Total,,,,154390016,", "a title or comment"),
        ("\u{feff}Thread,Time,Action,Pointer,Size,Stream", "a repeated header"),
    ] {
        assert_reads_clean(with(line), &format!("line 4: skipped {warning}"));
    }
    assert_reads_clean(format!("\"Run 7, action shots\n\n{CLEAN}"), "line 1: skipped a title");
}

#[test]
fn a_repeated_header_may_change_the_layout() {
    let reordered = size_last().replace(',', ";");
    let second = reordered.lines().take(1).chain(reordered.lines().skip(4));
    let log: Vec<_> = CLEAN.lines().take(4).chain(second).collect();
    assert_reads_clean(log.join("\n") + "\n", "line 5: skipped a repeated header");
}

#[test]
fn many_warnings_make_one_line() {
    let log = with(&"1,00:00:01.1,free,0xabc00,256,0x0\n".repeat(5000));
    assert_reads_clean(log, "(and 4999 more like it)");
}

#[test]
fn the_last_line_may_be_cut_anywhere() {
    let quoted = rows(|cells| format!("\"{}\"", cells.join("\",\"")));
    for (log, last) in [
        (CLEAN, "1,00:00:02.600000,allocate,0x7f9c00000000,4096,0x"),
        (&size_last(), "0x0,0x7f9c00000000,allocate,00:00:02.500000,4096"),
        (&size_last(), "0x0,0x7f9b00020000,free,00:00:02.500000,6553"),
        (&quoted, r#""1","00:00:02.6","allocate","0x7f9c00000000","4096","0x0"#),
    ] {
        // A stream of `0` is whole, and so is the row.
        for cut in (2..=last.len()).filter(|&cut| !last[..cut].ends_with("4096,0")) {
            let run = replay(format!("{log}{}", &last[..cut]), "");
            assert_eq!(run.totals(), CLEAN_TOTALS, "{}", &last[..cut]);
            assert!(run.err.contains("line 8: skipped the last line"), "{}", run.err);
        }
    }
    assert_reads_clean(
        format!("{CLEAN}1,00:00:02.6,allocate,0x7f\n\n"),
        "line 8: skipped the last",
    );
}

#[test]
fn a_gzip_file_that_is_cut_short_gives_its_whole_rows() {
    let row = |index: u64| format!("1,00:00:00.0,allocate,{:#x},1000,0x10\n", (index + 1) * 7919);
    let whole = gzip((0..5000).map(row).fold(HEADER.to_owned(), |log, row| log + &row));
    for cut in [whole.len() / 3, whole.len() / 2, whole.len() - 20, whole.len() - 1] {
        let run = replay(&whole[..cut], "");
        let [allocations, peak, ..] = run.totals();
        assert!(allocations > 1000 && peak == allocations * 1000 && run.number("streams") == 1);
        assert!(run.err.contains("the compressed file is cut short"), "{}", run.err);
    }
}

#[test]
fn empty_blocks_count_and_may_share_a_pointer() {
    let row = |(action, size)| format!("1,00:00:00.0,{action},0x10,{size},0x0\n");
    let rows = [("allocate", 0), ("allocate", 64), ("allocate", 0), ("free", 0), ("free", 64)];
    let log = file(HEADER.to_owned() + &rows.map(row).concat());
    for flags in ["", "--verify --immovable --budget 1x"] {
        assert_eq!(replay_path(log.path(), flags).totals(), [3, 64, 1, 0]);
    }
}

#[test]
fn time_and_stream_are_optional() {
    let run = replay(rows(|cells| cells[2..5].join(",")), "--time-moves");
    assert_eq!((run.totals(), run.number("streams")), (CLEAN_TOTALS, 1));
    assert!(run.json()["log_seconds"].is_null() && run.json()["move_share"].is_null());
    let run = replay(CLEAN.replace("00:00:01.1", "noon"), "");
    assert!(run.json()["log_seconds"].is_null() && run.err.contains("line 4: the time is not"));
}

#[test]
fn very_many_streams_share() {
    let row = |stream: u64| format!("1,00:00:00.0,allocate,{stream:#x},256,{:#x}\n", stream << 8);
    let run = replay((1..=70_000).map(row).fold(HEADER.to_owned(), |log, row| log + &row), "");
    assert_eq!((run.number("allocations"), run.number("streams")), (70_000, 256));
    assert!(run.err.contains("share"));
}

#[test]
fn a_header_alone_is_an_empty_log() {
    let run = replay(HEADER, "--budget 1.01x --verify");
    assert_eq!(run.totals(), [0; 4]);
    assert!(run.err.contains("no allocations"));
}

#[test]
fn a_free_may_be_called_deallocate() {
    assert_reads_clean(CLEAN.replace("free", "deallocate"), "");
}

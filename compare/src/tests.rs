//! What can go wrong without a GPU.

use std::fs;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use clap::Parser;

use crate::logs::Log;
use crate::peers::Contender::{self, Gpugc, MallocAsync, RmmArena, RmmPool, Torch};
use crate::player::{Allocator, Limit, Player};
use crate::race::Race;
use crate::results::{Baseline, Cell, Results, Row, Target, Unit};
use crate::script::{Op, Script};
use crate::worker::Worker;
use crate::workloads::{self, Measure, Workload};
use crate::{Options, Result, chart, run, table};

fn workload<'a>(key: &str, logs: &'a [Log]) -> Workload<'a> {
    workloads::all(logs).into_iter().find(|workload| workload.row.key == key).unwrap()
}

#[test]
fn every_script_can_be_played_round_and_round() {
    let logs = Log::recorded();
    for workload in workloads::all(&logs).iter().filter(|one| one.measure == Measure::Pairs) {
        let (script, key) = ((workload.script)().unwrap(), &workload.row.key);
        let mut filled = vec![false; script.slots()];
        let mut play = |ops: &[Op]| {
            for op in ops {
                assert_ne!(filled[op.slot], op.bytes > 0, "{key}: {op:?}");
                filled[op.slot] = op.bytes > 0;
            }
            filled.clone()
        };
        assert!(play(&script.setup) == play(&script.body), "{key}");
        for lap in script.body.chunks(script.lap) {
            assert_eq!(2 * lap.iter().filter(|op| op.bytes > 0).count(), script.lap, "{key}");
        }
        assert!(Script::decode(&script.encode()).unwrap() == script, "{key}");
    }
}

#[test]
fn a_log_keeps_its_allocations_and_its_peak() {
    let script = Log::recorded()[0].script().unwrap();
    assert_eq!((script.body.len(), script.peak_bytes()), (2 * 25_871, 14_609_727_464));
}

#[test]
fn a_bad_log_is_refused_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    for (text, cause) in [
        ("", "no column Action"),
        ("Action,Pointer,Size\nfree,0x1,8\n", "allocates nothing"),
        ("Action,Pointer,Size\nallocate,0x1\n", "line 2 is too short"),
        ("Action,Pointer,Size\nallocate,0x1,-8\n", "line 2 has a bad size"),
        ("Action,Pointer,Size\nallocate,0x1,8\nallocate,0x1,8\n", "line 3 allocates a live"),
    ] {
        let path = folder.path().join("bad.csv");
        fs::write(&path, text).unwrap();
        let error = Log::open(&path).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_log_is_read_as_the_command_reads_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.csv");
    let text = "My run\r\nsize;action;pointer\r\n\"8\";allocate;0x1\r\n0;allocate;0x2\r\n\
                99;allocate failure;(nil)\r\n0;free;0x2\r\n16;allocate;0x3\r\n8;free;0x01\r\n";
    fs::write(&path, text).unwrap();
    let ops = [Op::allocate(0, 8), Op::allocate(1, 16), Op::free(0), Op::free(1)];
    assert_eq!(Log::open(&path).unwrap().script().unwrap().body, ops);
}

/// Its blocks count where they are dropped: on their own thread, or on another.
struct Counting;
struct Counted(ThreadId, Arc<[AtomicUsize; 2]>);

static COUNTS: Mutex<Vec<Arc<[AtomicUsize; 2]>>> = Mutex::new(Vec::new());

impl Drop for Counted {
    fn drop(&mut self) {
        self.1[usize::from(self.0 != thread::current().id())].fetch_add(1, Relaxed);
    }
}

impl Allocator for Counting {
    type Stream = Arc<[AtomicUsize; 2]>;
    type Block = Counted;

    fn open(_: Option<usize>) -> Result<Self> {
        Ok(Self)
    }

    fn stream(&self) -> Result<Self::Stream> {
        let counts = Self::Stream::default();
        COUNTS.lock().unwrap().push(counts.clone());
        Ok(counts)
    }

    fn allocate(&self, _: usize, stream: &Self::Stream) -> Result<Counted> {
        Ok(Counted(thread::current().id(), stream.clone()))
    }
}

#[test]
fn each_block_is_dropped_on_the_thread_that_its_row_names() {
    for (key, expected) in [("threads", vec![[10_000, 0]; 8]), ("handoff", vec![[0, 2560]])] {
        let mut player = Player::<Counting>::open(None, (workload(key, &[]).script)().unwrap());
        player.as_mut().unwrap().time_pairs(Limit { laps: 10, time: Duration::MAX }).unwrap();
        let counts = std::mem::take(&mut *COUNTS.lock().unwrap());
        let counts = counts.iter().map(|counts| counts.each_ref().map(|count| count.load(Relaxed)));
        assert_eq!(counts.collect::<Vec<_>>(), expected, "{key}");
    }
}

fn row(key: &str, unit: Unit, cells: &[(Contender, &[f64])]) -> Row {
    let mut row = Row::new(key, key, unit).with_target(Target::Faster(4.0));
    row.cells.extend(cells.iter().map(|&(one, samples)| (one, Cell::Samples(samples.into()))));
    row
}

fn sample_results() -> Results {
    let time = |key, cells| row(key, Unit::Nanoseconds, cells);
    let rows = vec![
        time(
            "random/1000",
            &[(Gpugc, &[90.0, 100.0, 130.0]), (Torch, &[700.0]), (RmmPool, &[300.0])],
        ),
        time("random/100000", &[(Gpugc, &[250.0]), (Torch, &[1400.0])]),
        row(
            "a<b",
            Unit::MillionPairsASecond,
            &[(Gpugc, &[50.0]), (Torch, &[0.5]), (RmmPool, &[2.0])],
        ),
        Row {
            baseline: Some(Baseline { name: "bare".into(), samples: vec![100.0, 200.0, 100.0] }),
            ..time("launch", &[(Gpugc, &[104.0, 204.0, 150.0])]).with_target(Target::AtMost(1.05))
        },
    ];
    let mut results = Results { rows, ..Results::default() };
    results.add_growth_row();
    serde_json::from_str(&serde_json::to_string(&results).unwrap()).unwrap()
}

#[test]
fn ratios_are_to_the_fastest_peer_or_the_baseline() {
    let table = table::markdown(&sample_results());
    for line in [
        "| 100 ±10% | 700 | 300 | **3.00×** as fast as RMM pool |",
        "| 250 | 1,400 |  | **5.60×** as fast as PyTorch |",
        "| 2.50 | 2.00 |  |  |",
        "| 50.0 | 0.50 | 2.00 | **25.0×** as fast as RMM pool |",
        "| **1.040×** the time of bare (100 ±25%) |",
    ] {
        assert!(table.contains(line), "{line} is not in\n{table}");
    }
}

#[test]
fn the_chart_gives_a_rate_as_a_time() {
    let svg = chart::svg(&sample_results()).unwrap();
    for words in [">a&lt;b<", ">20.0 ns, gpugc<", ">500 ns, RMM pool<", ">25.0×<"] {
        assert!(svg.contains(words), "{words} is not in\n{svg}");
    }
    assert!(chart::svg(&Results::default()).is_err());
}

#[test]
fn a_missing_peer_is_named_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    let empty = folder.path().to_str().unwrap();
    let options = Options::parse_from(["", "--nvcc=false", "--python=no-python", "--rmm", empty]);
    let mut results = Results::default();
    let peers = [Torch, MallocAsync, RmmArena];
    assert!(run::start_workers(&peers, &options.tools, folder.path(), &mut results).is_empty());
    let table = table::markdown(&results);
    for note in ["PyTorch: cannot run no-python", "cudaMallocAsync: false failed", "no librmm"] {
        assert!(table.contains(note), "{note} is not in\n{table}");
    }
}

/// Runs a row on shell scripts that stand in for allocators, on a device that holds two at a time.
fn race(key: &str, programs: &[(Contender, &str)]) -> Row {
    let (folder, logs) = (tempfile::tempdir().unwrap(), Log::recorded());
    let worker = |&(contender, answer): &(_, &str)| {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("while read verb number rest; do {answer}; done")]);
        Worker::new(contender, command, folder.path())
    };
    let mut workers: Vec<_> = programs.iter().map(worker).collect();
    let race =
        Race { folder: folder.path(), device_bytes: 8 << 30, rounds: 2, turn: Duration::ZERO };
    race.run(workload(key, &logs), &mut workers).unwrap()
}

#[test]
fn a_peer_that_fails_is_named_and_the_rest_go_on() {
    let programs = [
        (Gpugc, "echo =ok 10"),
        (Torch, "echo it broke >&2; exit 3"),
        (MallocAsync, "echo =full"),
        (RmmPool, "echo chatter; echo =ok 50"),
    ];
    let row = race("pair", &programs);
    assert_eq!(
        row.cells[&Gpugc],
        Cell::Samples(vec![10.0; 6]),
        "two rounds in each of three heats"
    );
    assert_eq!(row.lead(), Some((RmmPool, 5.0)));
    let table = table::markdown(&Results { rows: vec![row], ..Results::default() });
    for note in ["Failed: PyTorch", "exit status: 3. it broke", "out of memory"] {
        assert!(table.contains(note), "{note} is not in\n{table}");
    }
}

#[test]
fn the_smallest_budget_is_the_first_that_fits() {
    // 1.06 times the log's peak.
    let picky = "[ $verb = budget ] && [ $number -lt 3351113327 ] && echo =full || echo =ok 0";
    let never = "[ $verb = pairs ] && echo =full || echo =ok 0";
    let row = race("budget/image-pipeline", &[(Torch, picky), (RmmPool, never)]);
    assert_eq!(row.median(Torch), Some(1.075));
    assert_eq!(row.cells[&RmmPool], Cell::Remark("over 2".into()));
}

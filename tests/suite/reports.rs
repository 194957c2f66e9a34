//! "Where did my GPU memory go?": four planted causes, leaks, logs and snapshots.

use std::any::Any;
use std::fs;

use gpugc::inspect::{BlockState, CauseKind};
use gpugc::{Array, Backend, Error, GcCell, Heap, Report, Runtime, Trace};

use crate::process::{again, role, succeed};
use crate::support::{MIB, Rig, mib, tie};

cases! {
    a_forgotten_global_is_named,
    a_dead_cycle_is_named_and_left_alone,
    a_full_nursery_is_named,
    many_small_roots_are_one_cause_and_a_pin_is_not_theirs,
    the_timeline_sees_an_array_that_only_a_guard_brought,
    a_held_block_is_logged_as_freed_when_it_goes_and_logs_are_not_shared,
    the_report_accounts_for_every_byte,
    the_error_has_the_short_form_and_holds_no_array,
    a_leak_check_lists_what_outlived_the_closure,
    a_snapshot_tiles_the_reserved_memory,
    the_log_has_a_row_for_each_birth_and_death,
}
cases! { [sim, cuda] a_librarys_own_allocation_is_named }
cases! { [cuda] pytorch_reads_a_snapshot }

/// Every planted cause stands beside some innocent live memory.
fn with_bystander(backend: Backend) -> (Rig, gpugc::Stream, Array<u32>) {
    let rig = Rig::with_budget(backend, 64 * MIB);
    let stream = rig.stream();
    let bystander = rig.filled(mib(2), 0, &stream).unwrap();
    (rig, stream, bystander)
}

#[track_caller]
fn assert_blames(report: &Report, kind: CauseKind, bytes: usize, words: &str) {
    assert_eq!((report.causes[0].kind, report.causes[0].bytes), (kind, bytes), "{report}");
    assert!(report.to_string().contains(words), "{report}");
}

fn a_forgotten_global_is_named(backend: Backend) {
    #[derive(Trace)]
    struct Globals {
        history: GcCell<Vec<Array<u32>>>,
    }
    let ((rig, stream, _bystander), heap) = (with_bystander(backend), Heap::new());
    let (_attached, globals) =
        (rig.rt.attach(&heap), heap.alloc(Globals { history: GcCell::default() }));
    for _ in 0..5 {
        let array = rig.rt.zeros(mib(4), &stream).unwrap();
        globals.history.borrow_mut().push(array);
    }
    let report = rig.rt.report();
    assert_blames(&report, CauseKind::Root, 20 * MIB, "Globals");
    assert!(
        report.roots[0].path.contains("history") && report.largest[0].source.starts_with(file!())
    );
}

fn a_dead_cycle_is_named_and_left_alone(backend: Backend) {
    let ((rig, stream, _bystander), heap) = (with_bystander(backend), Heap::new());
    let _attached = rig.rt.attach(&heap);
    tie(&heap, rig.filled(mib(10), 1, &stream).unwrap());
    assert_blames(&rig.rt.report(), CauseKind::DeadCycles, 10 * MIB, "dead cycles");
    assert_eq!(rig.rt.perform_gc().unwrap().collected_bytes, 10 * MIB);
    assert_blames(&rig.rt.report(), CauseKind::Handles, 2 * MIB, "held by the program's handles");
}

fn a_full_nursery_is_named(backend: Backend) {
    let (rig, stream, _bystander) = with_bystander(backend);
    drop([(); 5].map(|()| rig.filled(mib(8), 1, &stream).unwrap()));
    assert_blames(&rig.rt.report(), CauseKind::Nursery, 40 * MIB, "no leak");
}

fn many_small_roots_are_one_cause_and_a_pin_is_not_theirs(backend: Backend) {
    let ((rig, stream, _bystander), heap) = (with_bystander(backend), Heap::new());
    let _attached = rig.rt.attach(&heap);
    let roots: Vec<_> =
        (0..31).map(|_| heap.alloc(rig.filled(mib(1), 1, &stream).unwrap())).collect();
    let _pin = roots[0].pin(&stream).unwrap();
    drop(rig.filled(mib(8), 1, &stream).unwrap());
    assert_blames(&rig.rt.report(), CauseKind::Root, 30 * MIB, "30 roots");
    assert_blames(
        &heap.without_collection(|| rig.rt.report()),
        CauseKind::Handles,
        33 * MIB,
        "cannot be read",
    );
}

fn the_timeline_sees_an_array_that_only_a_guard_brought(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.timeline(true));
    let stream = rig.stream();
    let array = rig.rt.array(vec![0u32; mib(3)]).unwrap();
    array.set_label("uploaded");
    drop((array.read(&stream).unwrap(), array));
    let page = rig.rt.timeline().unwrap().to_html("");
    assert!(page.contains("3.00 MiB") && page.contains("uploaded"));
    drop(stream);
    rig.finish();
}

fn a_held_block_is_logged_as_freed_when_it_goes_and_logs_are_not_shared(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    let rigs =
        [(); 2].map(|()| Rig::new(backend, |builder| builder.log_file(folder.path().join("log"))));
    let rows = || {
        ["log", "log.1"]
            .map(|name| fs::read_to_string(folder.path().join(name)).unwrap().lines().count())
    };
    let stream = rigs[0].stream();
    let array = rigs[0].filled(64, 1, &stream).unwrap();
    let pin = array.pin(&stream).unwrap();
    array.unsafe_free();
    assert_eq!(rows(), [2, 1]);
    drop(pin);
    assert_eq!(rows(), [3, 1]);
}

/// Takes 32 MiB behind the runtime's back, for as long as the result lives.
fn library_allocation(rig: &Rig) -> Box<dyn Any> {
    let builder = Runtime::builder().environment(false).backend(rig.rt.backend());
    let other = rig
        .simulator
        .iter()
        .fold(builder, |b, simulator| b.simulator(simulator))
        .page_size(2 * MIB)
        .build()
        .unwrap();
    Box::new(other.alloc::<u32>(mib(32), &other.stream().unwrap()).unwrap())
}

fn a_librarys_own_allocation_is_named(backend: Backend) {
    let (rig, _stream, _bystander) = with_bystander(backend);
    let mut taken = vec![library_allocation(&rig)];
    // On a GPU the library's streams and kernels take a little too.
    let about = |bytes: usize| (32 * MIB..40 * MIB).contains(&bytes);
    let report = rig.rt.report();
    assert!(about(report.causes[0].bytes), "{report}");
    assert_blames(
        &report,
        CauseKind::Foreign,
        report.foreign_growth.unwrap() as usize,
        "by a library",
    );
    let leaks = rig.rt.check_leaks(4, || taken.push(library_allocation(&rig))).unwrap();
    assert!(
        about(leaks.foreign_growth_per_round.unwrap() as usize) && leaks.arrays.is_empty(),
        "{leaks}"
    );
    assert!(
        !leaks.is_empty()
            && rig.rt.check_leaks(4, || drop(library_allocation(&rig))).unwrap().is_empty()
    );
}

fn the_report_accounts_for_every_byte(backend: Backend) {
    let (rig, stream, bystander) = with_bystander(backend);
    let (weights, line) = (rig.rt.zeros::<u32>(mib(8), &stream).unwrap(), line!());
    weights.slice(..1).unwrap().set_label("weights\n\u{1b}[2J");
    let (_pin, _guard) = (weights.pin(&stream).unwrap(), bystander.read(&stream).unwrap());
    let evicted = rig.filled(mib(16), 1, &stream).unwrap();
    assert!(evicted.evict().unwrap());
    let _plan = rig
        .rt
        .resource_kind::<u8, ()>("plan", 2)
        .unwrap()
        .create(1000, || Ok::<_, Error>(0))
        .unwrap();

    let report = rig.rt.report();
    assert_eq!(
        (report.pinned_bytes, report.guarded_bytes, report.off_device_bytes),
        (8 * MIB, 2 * MIB, 16 * MIB)
    );
    assert_eq!(
        report.largest.iter().map(|array| array.bytes / MIB).collect::<Vec<_>>(),
        [8, 2, 16]
    );
    let text = report.to_string();
    let described = format!("8.00 MiB \"weights\\n\\u{{1b}}[2J\" from {}:{line}, pinned", file!());
    assert!(text.contains(&described) && text.contains("1 of \"plan\", charged 1000 B"), "{text}");
    let json = serde_json::to_value(&report).unwrap();
    assert_eq!(json["largest"][0]["label"], "weights\n\u{1b}[2J");
    assert_eq!(
        (&json["stats"]["live_bytes"], &json["resources"][0]["count"]),
        (&(10 * MIB).into(), &1.into())
    );
}

fn the_error_has_the_short_form_and_holds_no_array(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(8 * MIB).evict(false));
    let stream = rig.stream();
    let hog = rig.rt.zeros::<u32>(mib(6), &stream).unwrap();
    hog.set_label("hog");
    let idle = rig.rt.alloc::<u32>(mib(4), &stream).unwrap_err();
    let pin = hog.pin(&stream).unwrap();
    let pinned = rig.rt.alloc::<u32>(mib(4), &stream).unwrap_err();
    drop((hog, pin));
    // The next array has the same header, and must not inherit the label.
    let _next = rig.rt.alloc::<u32>(mib(6), &stream).unwrap();
    assert_eq!((rig.rt.stats().live_bytes, &rig.rt.report().largest[0].label), (6 * MIB, &None));
    for (error, advice) in [(idle, "Try turning eviction on"), (pinned, "Try dropping pins")] {
        let message = error.to_string();
        assert!(
            message.contains("6.00 MiB \"hog\" from tests/") && message.contains(advice),
            "{message}"
        );
    }
}

fn a_leak_check_lists_what_outlived_the_closure(backend: Backend) {
    let ((rig, stream, bystander), heap) = (with_bystander(backend), Heap::new());
    let (_attached, kind) =
        (rig.rt.attach(&heap), rig.rt.resource_kind::<u8, ()>("plan", 9).unwrap());
    let plan = || Ok::<_, Error>(0);
    let tidy =
        || drop((tie(&heap, rig.filled(64, 1, &stream).unwrap()), kind.cached((), 10, plan)));
    assert_eq!(rig.rt.check_leaks(3, tidy).unwrap().to_string(), "Nothing leaked\n");

    // The first leaked array takes the place that the bystander gives up.
    let (mut bystander, mut kept) = (Some(bystander), Vec::new());
    let leaky = || {
        bystander = None;
        kept.push((rig.rt.zeros::<u32>(mib(2), &stream).unwrap(), kind.create(10, plan).unwrap()));
    };
    let leaks = rig.rt.check_leaks(2, leaky).unwrap();
    assert!(leaks.arrays.len() == 2 && leaks.arrays[0].source.starts_with(file!()), "{leaks}");
    assert_eq!((leaks.resources[0].count, leaks.resources[0].bytes), (2, 20));
    assert!(matches!(rig.rt.check_leaks(0, || ()), Err(Error::BadSetting { .. })));
}

fn a_snapshot_tiles_the_reserved_memory(backend: Backend) {
    let (rig, stream, bystander) = with_bystander(backend);
    let [purged, pinned, dead, guarded] =
        [4, 2, 1, 2].map(|size| rig.filled(mib(size), 1, &stream).unwrap());
    let held = (pinned.pin(&stream).unwrap(), guarded.read(&stream).unwrap());
    drop(purged);
    rig.rt.purge_nursery().unwrap();
    drop(dead);
    let segments = rig.rt.snapshot().segments;
    let map = |at: usize| {
        segments[at].blocks.iter().map(|block| (block.state, block.bytes / MIB)).collect::<Vec<_>>()
    };
    use BlockState::{Free, Guarded, Idle, Nursery, Pinned};
    assert_eq!(
        (map(0), map(1)),
        (vec![(Idle, 2)], vec![(Pinned, 2), (Nursery, 1), (Guarded, 2), (Free, 1)])
    );
    assert_eq!(
        (segments.len(), segments[1].bytes, segments[1].address),
        (2, 6 * MIB, held.0.address())
    );
    drop(bystander);
}

/// Needs `python3` with PyTorch, which a machine with a GPU is likely to have.
fn pytorch_reads_a_snapshot(backend: Backend) {
    let (rig, stream, bystander) = with_bystander(backend);
    bystander.set_label("naïve 'label'");
    drop(rig.filled(mib(6), 1, &stream).unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    rig.rt.snapshot().write_pytorch(&file).unwrap();
    let mut stats = std::process::Command::new("python3");
    let output =
        stats.args(["-m", "torch.cuda._memory_viz", "stats"]).arg(file.path()).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let summed =
        text.contains("total_reserved: 8.0MiB") && text.contains("total_allocated: 2.0MiB");
    assert!(summed, "{text}{}", String::from_utf8_lossy(&output.stderr));
}

fn the_log_has_a_row_for_each_birth_and_death(backend: Backend) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let rig = Rig::new(backend, |it| it.budget(2 * MIB).spill_limit(2 * MIB).log_file(file.path()));
    let stream = rig.stream();
    let (host, never_used) =
        (rig.rt.array(vec![1u8; 512]).unwrap(), rig.rt.array(vec![0u8]).unwrap());
    let evicted = rig.rt.zeros::<u8>(2 * MIB - 3, &stream).unwrap();
    drop((host.read(&stream).unwrap(), never_used));
    drop(evicted.read(&stream).unwrap());
    assert!(rig.rt.alloc::<u8>(3 * MIB, &stream).is_err());
    host.unsafe_free();
    drop((host, evicted));
    let log = fs::read_to_string(file.path()).unwrap();
    let columns =
        |row: &str| [2, 4].map(|column| row.split(',').nth(column).unwrap().to_owned()).join(" ");
    let expected = [
        "Action Size",
        "allocate 2097149",
        "allocate 512",
        "allocate failure 3145728",
        "free 512",
        "free 2097149",
    ];
    assert_eq!(log.lines().map(columns).collect::<Vec<_>>(), expected);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_gives_one_warning_and_a_bad_path_an_error() {
    let allocate = |rt: Runtime| {
        let stream = rt.stream().unwrap();
        (0..10).for_each(|_| drop(rt.zeros::<u8>(64, &stream).unwrap()));
        rt.stats().cleanup_errors
    };
    let build = || Runtime::builder().backend(Backend::Host).build();
    match role().as_deref() {
        Some("full") => return assert_eq!(allocate(build().unwrap()), 1),
        Some("missing") => {
            return assert!(matches!(build(), Err(Error::BadSetting { name: "log_file", .. })));
        }
        Some(_) => return assert_eq!([(); 2].map(|()| allocate(build().unwrap())), [0, 0]),
        None => {}
    }
    let output = again("full").env("GPUGC_LOG_FILE", "/dev/full").output().unwrap();
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.success() && warnings.lines().count() == 1 && warnings.contains("No space"),
        "{warnings}"
    );
    let folder = tempfile::tempdir().unwrap();
    succeed(again("missing").env("GPUGC_LOG_FILE", folder.path().join("no/log.csv")));
    succeed(again("two").env("GPUGC_LOG_FILE", folder.path().join("log.csv")));
    let rows = ["log.csv", "log.1.csv"]
        .map(|name| fs::read_to_string(folder.path().join(name)).unwrap().lines().count());
    assert_eq!(rows, [21, 21]);
}

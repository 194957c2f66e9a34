//! Other languages' collectors.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use gpugc::{Array, Attached, Backend, Depth, Error, Heap};

use crate::support::{MIB, Rig, mib, tie};

cases! {
    a_hook_is_told_the_bytes_wanted_and_how_hard_to_try,
    a_hook_that_panics_re_enters_or_frees_nothing_does_no_harm,
    a_hook_that_attaches_itself_again_runs_once_a_collection,
    other_threads_reach_a_hook_at_its_safe_points_and_a_shared_one_at_once,
    a_polled_collector_hears_of_pressure_early_and_after_a_failure,
    one_safe_point_answers_for_every_collector_that_can_run,
    safe_points_notice_a_request_through_a_heaps_own_remote,
}

type Garbage = Rc<RefCell<Vec<Array<u32>>>>;

fn tight(backend: Backend) -> Rig {
    Rig::new(backend, |builder| {
        builder.budget(8 * MIB).evict(false).patience(Duration::from_secs(3600))
    })
}

fn a_hook_is_told_the_bytes_wanted_and_how_hard_to_try(backend: Backend) {
    let (rig, heap) = (tight(backend), Heap::new());
    let (stream, _heap_attached) = (rig.stream(), rig.rt.attach(&heap));
    // What the hook frees is a cycle, which the heap must then collect in the same round.
    let held = Rc::new(Cell::new(Some(tie(&heap, rig.filled(mib(6), 1, &stream).unwrap()))));
    let heard = Rc::new(RefCell::new(Vec::new()));
    let attached = rig.rt.attach_hook({
        let heard = heard.clone();
        move |pressure| {
            heard.borrow_mut().push((pressure.bytes, pressure.depth));
            drop((pressure.depth == Depth::Full).then(|| held.take()));
        }
    });
    rig.check(&rig.filled(mib(4), 2, &stream).unwrap(), 2, &stream);
    rig.rt.perform_gc().unwrap();
    drop(attached);
    rig.rt.perform_gc().unwrap();
    heard.borrow_mut().dedup();
    assert!(heard.take().ends_with(&[(4 * MIB, Depth::Full), (usize::MAX, Depth::Full)]));
    assert_eq!(Rc::strong_count(&heard), 1);
}

fn a_hook_that_panics_re_enters_or_frees_nothing_does_no_harm(backend: Backend) {
    let rig = tight(backend);
    let (stream, garbage) = (rig.stream(), Garbage::default());
    let itself = Rc::new(Cell::new(None::<Attached>));
    let (rt, same_stream, same_garbage, same_self) =
        (rig.rt.clone(), stream.clone(), garbage.clone(), itself.clone());
    itself.set(Some(rig.rt.attach_hook(move |_| drop(same_self.take()))));
    let harmless = (
        rig.rt.attach_hook(|_| std::panic::resume_unwind(Box::new("in a hook"))),
        rig.rt.attach_shared_hook(|_| std::panic::resume_unwind(Box::new("in a shared hook"))),
        rig.rt.attach_hook(|_| ()),
    );
    let useful = rig.rt.attach_hook(move |_| {
        drop((rt.alloc::<u32>(mib(8), &same_stream), rt.perform_gc(), rt.attach_hook(|_| ())));
        same_garbage.take();
    });
    for seed in 0..10 {
        let array = rig.filled(mib(6), seed, &stream).unwrap();
        rig.check(&array, seed, &stream);
        garbage.borrow_mut().push(array);
    }
    assert!(itself.take().is_none() && rig.rt.stats().cleanup_errors >= 18);
    drop(useful);
    assert!(matches!(rig.rt.alloc::<u32>(mib(6), &stream), Err(Error::OutOfMemory(_))));
    drop(harmless);
}

fn a_hook_that_attaches_itself_again_runs_once_a_collection(backend: Backend) {
    type Armed = Rc<(Cell<Option<Attached>>, Cell<usize>)>;
    fn arm(rt: &gpugc::Runtime, armed: &Armed) {
        let (same_rt, same) = (rt.clone(), armed.clone());
        armed.0.set(Some(rt.attach_hook(move |_| {
            same.1.set(same.1.get() + 1);
            arm(&same_rt, &same);
        })));
    }
    let (rig, armed) = (tight(backend), Armed::default());
    arm(&rig.rt, &armed);
    (0..3).for_each(|_| drop(rig.rt.perform_gc()));
    assert_eq!((armed.0.take().is_some(), armed.1.get()), (true, 3));
}

fn other_threads_reach_a_hook_at_its_safe_points_and_a_shared_one_at_once(backend: Backend) {
    let rig = tight(backend);
    let stream = rig.stream();
    let ask_from_elsewhere = |safe_point: &dyn Fn()| {
        thread::scope(|scope| {
            let asker =
                scope.spawn(|| rig.check(&rig.filled(mib(8), 2, &stream).unwrap(), 2, &stream));
            while !asker.is_finished() {
                thread::sleep(Duration::from_millis(5));
                safe_point();
            }
        });
    };
    let garbage = || Some(rig.filled(mib(8), 1, &stream).unwrap());

    let held = Cell::new(garbage());
    let attached = rig.rt.attach_hook(move |_| drop(held.take()));
    ask_from_elsewhere(&|| rig.rt.safepoint());
    drop(attached);

    let (held, polled) = (Cell::new(garbage()), rig.rt.attach_polled());
    ask_from_elsewhere(&|| _ = polled.poll(|_| drop(held.take())));
    drop(polled);

    let held = Arc::new(Mutex::new(garbage()));
    let _attached = rig.rt.attach_shared_hook(move |_| drop(held.lock().unwrap().take()));
    ask_from_elsewhere(&|| ());
}

fn a_polled_collector_hears_of_pressure_early_and_after_a_failure(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(32 * MIB).evict(false));
    let (stream, polled, mut garbage) = (rig.stream(), rig.rt.attach_polled(), Vec::new());
    assert!(!polled.poll(|_| unreachable!()));
    for seed in 0..600 {
        garbage.push(rig.filled(mib(1), seed, &stream).unwrap());
        polled.poll(|_| garbage.clear());
    }
    assert!(rig.rt.stats().peak_reserved_bytes <= 12 * MIB, "{:?}", rig.rt.stats());
    garbage.push(rig.filled(mib(20), 0, &stream).unwrap());
    assert!(matches!(rig.rt.alloc::<u32>(mib(30), &stream), Err(Error::OutOfMemory(_))));
    assert!(polled.poll(|pressure| {
        assert_eq!((pressure.bytes, pressure.depth), (30 * MIB, Depth::Full));
        garbage.clear();
    }));
    rig.rt.alloc::<u32>(mib(30), &stream).unwrap();
}

fn one_safe_point_answers_for_every_collector_that_can_run(backend: Backend) {
    let (rig, calls) = (tight(backend), Rc::new(Cell::new(0)));
    let heaps: Vec<_> = (0..500).map(|_| Heap::new()).collect();
    let attach = |heap| {
        let (rt, calls) = (rig.rt.clone(), calls.clone());
        let hook = move |_| {
            calls.set(calls.get() + 1);
            rt.safepoint();
        };
        (rig.rt.attach(heap), rig.rt.attach_hook(hook))
    };
    let mut attached: Vec<_> = heaps.iter().map(attach).collect();
    let full_collections = || heaps.iter().map(|heap| heap.stats().full_collections).sum::<u64>();
    thread::scope(|scope| scope.spawn(|| rig.rt.perform_gc()).join()).unwrap().unwrap();
    attached.pop();
    heaps[250].without_collection(|| rig.rt.safepoint());
    assert_eq!((calls.get(), full_collections()), (499, 498));
    for _ in 0..2 {
        rig.rt.safepoint();
        assert_eq!((calls.get(), full_collections()), (499, 499));
    }
}

fn safe_points_notice_a_request_through_a_heaps_own_remote(backend: Backend) {
    let rig = tight(backend);
    for (count, safe_points) in [(1, 1), (16, 1), (160, 10)] {
        let heaps: Vec<_> = (0..count).map(|_| Heap::new()).collect();
        let _attached: Vec<_> = heaps.iter().map(|heap| rig.rt.attach(heap)).collect();
        let asked: Vec<_> = heaps.iter().map(|heap| heap.remote().request(Depth::Full)).collect();
        let answered = || {
            heaps.iter().zip(&asked).filter(|(heap, asked)| heap.remote().answered(asked)).count()
        };
        // Each looks at only a few heaps, however many there are.
        for done in 1..=safe_points {
            rig.rt.safepoint();
            assert_eq!(answered(), done * count / safe_points);
        }
    }
}

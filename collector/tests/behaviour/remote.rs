use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use gpugc_collector::{Depth, Gc, Heap};

use crate::support::*;

#[test]
fn a_safe_point_collects_only_on_request() {
    let heap = Heap::new();
    let remote = heap.remote();
    heap.safepoint();
    let young = remote.request(Depth::Young);
    heap.safepoint();
    heap.safepoint();
    let full = remote.request(Depth::Full);
    assert!(remote.answered(&young) && !remote.answered(&full));
    heap.alloc(());
    heap.alloc(());
    assert!(remote.answered(&full));
    let stats = heap.stats();
    assert_eq!((stats.young_collections, stats.full_collections), (1, 1));
}

#[test]
fn any_collection_that_is_deep_enough_answers() {
    let heap = Heap::new();
    let remote = heap.remote();
    let full = remote.request(Depth::Full);
    heap.collect_young();
    let young = remote.request(Depth::Young);
    assert!(!remote.answered(&full) && !remote.answered(&young));
    heap.collect();
    assert!(remote.answered(&full) && remote.answered(&young));
}

#[test]
fn a_request_waits_out_a_scope_without_collection() {
    let heap = Heap::new();
    let remote = heap.remote();
    let request = heap.without_collection(|| {
        let request = remote.request(Depth::Young);
        heap.safepoint();
        heap.collect();
        request
    });
    assert!(!remote.answered(&request));
    heap.safepoint();
    assert!(remote.answered(&request));
}

#[test]
fn a_collection_answers_after_its_drops_and_only_what_came_before() {
    let heap = Heap::new();
    let (remote, inner, (keep, late)) = (heap.remote(), heap.remote(), shared());
    let cycle = ring(&heap, 1);
    let early = remote.request(Depth::Full);
    cycle.on_drop(move |_| {
        assert!(!inner.answered(&early));
        keep.set(Some(inner.request(Depth::Full)));
    });
    drop(cycle);
    heap.safepoint();
    let late = late.get().unwrap();
    assert!(remote.answered(&early) && !remote.answered(&late));
    heap.safepoint();
    assert!(remote.answered(&late));
}

#[test]
fn a_heap_that_is_gone_has_answered_everything() {
    let heap = Heap::new();
    let (remote, _survivor) = (heap.remote(), node(&heap));
    drop(heap);
    assert!(remote.answered(&remote.request(Depth::Full)));
}

#[test]
fn racing_requests_are_never_lost() {
    let heap = Heap::new();
    let dropped = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&dropped);
    let garbage = Gc::downgrade(&ring(&heap, 2));
    (garbage.upgrade().unwrap()).on_drop(move |_| flag.store(true, Ordering::Relaxed));

    let askers = [Depth::Young, Depth::Full, Depth::Young].map(|depth| {
        let (remote, dropped) = (heap.remote(), Arc::clone(&dropped));
        thread::spawn(move || {
            for _ in 0..200 {
                let request = remote.request(depth);
                while !remote.answered(&request) {
                    thread::yield_now();
                }
                assert!(dropped.load(Ordering::Relaxed));
            }
        })
    });
    while !askers.iter().all(|asker| asker.is_finished()) {
        heap.safepoint();
        thread::yield_now();
    }
    askers.into_iter().for_each(|asker| asker.join().unwrap());
}

//! Library handles, and memory that libraries take.

use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use gpugc::sim::{Simulator, Usage};
use gpugc::{
    Backend, Error, Gc, GcCell, Heap, Resource, ResourceKind, Runtime, Stream, Ticket, Trace,
};

use crate::support::{MIB, Rig, mib, tie};

cases! {
    reaching_the_limit_collects_and_fails_only_if_all_are_in_use,
    charges_share_the_budget_with_arrays,
    a_resource_is_destroyed_after_its_work_from_any_thread_or_on_request,
    the_cache_drops_its_least_recently_used_unused_entry,
    a_resource_may_own_handles_and_panic_in_its_drop,
    retry_gives_back_more_at_each_try,
    what_an_unused_resource_owns_is_reclaimed_before_an_error,
    a_lower_budget_displaces_a_cached_charge,
    threads_share_a_limit_without_a_spurious_error,
    a_cache_that_fills_the_budget_gives_way_one_entry_at_a_time,
    an_inconsistent_key_only_misses,
    a_key_may_call_back_in,
    a_key_that_panics_loses_no_resource,
    a_key_that_caches_another_as_it_drops_does_not_hang,
    a_key_that_blocks_does_not_hold_up_other_threads,
    threads_that_share_a_key_always_hit,
    a_key_goes_when_its_resource_is_destroyed_or_replaced,
}
cases! { [sim, cuda] a_guard_and_a_capture_exclude_each_other }

/// Counts its drops, and checks at each that its work has finished.
#[derive(Default)]
struct Handle {
    work: Option<Ticket>,
    dropped: Arc<AtomicUsize>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        assert!(self.work.as_ref().is_none_or(|work| work.is_done().unwrap()));
        self.dropped.fetch_add(1, Relaxed);
    }
}

fn handle() -> Result<Handle, Error> {
    Ok(Handle::default())
}

#[derive(Trace)]
struct Cycle(GcCell<Option<Gc<Cycle>>>, Resource<Handle>);

fn forget_in_a_cycle(heap: &Heap, resource: Resource<Handle>) {
    let cycle = heap.alloc(Cycle(GcCell::new(None), resource));
    *cycle.0.borrow_mut() = Some(cycle.clone());
}

fn work_with(rig: &Rig, resource: &Resource<Handle>, stream: &Stream) {
    let mut guard = resource.guard(stream).unwrap();
    drop(rig.filled(64, 1, stream).unwrap());
    guard.work = Some(stream.ticket().unwrap());
}

fn reaching_the_limit_collects_and_fails_only_if_all_are_in_use(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB).slow(200);
    let (stream, heap) = (rig.stream(), Heap::new());
    let _attached = rig.rt.attach(&heap);
    let kind: ResourceKind<Handle> = rig.rt.resource_kind("handle", 4).unwrap();
    for _ in 0..100 {
        let resource = kind
            .create(0, || (kind.count() <= 4).then(Handle::default).ok_or(Error::Freed))
            .unwrap();
        work_with(&rig, &resource, &stream);
        forget_in_a_cycle(&heap, resource);
    }
    assert!(matches!(kind.create(MIB, || Err(Error::Conflict)), Err(Error::Conflict)));
    let in_use = [(); 4].map(|()| kind.create(0, handle).unwrap());
    let error = kind.create(0, handle).unwrap_err();
    assert_eq!(error.to_string(), "all 4 resources of the kind \"handle\" are in use");
    assert_eq!((kind.count(), rig.rt.stats().resource_bytes), (4, 0));
    assert!(matches!(rig.rt.resource_kind::<Handle, ()>("none", 0), Err(Error::BadSetting { .. })));
    drop((in_use, kind, stream));
    rig.finish();
}

fn charges_share_the_budget_with_arrays(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB).slow(200);
    let (stream, heap) = (rig.stream(), Heap::new());
    let _attached = rig.rt.attach(&heap);
    let kind: ResourceKind<Handle> = rig.rt.resource_kind("handle", usize::MAX).unwrap();
    let array = rig.filled(mib(2), 1, &stream).unwrap();
    for _ in 0..50 {
        let resource = kind.create(2 * MIB, handle).unwrap();
        work_with(&rig, &resource, &stream);
        forget_in_a_cycle(&heap, resource);
        assert!(rig.rt.stats().resource_bytes + rig.rt.stats().reserved_bytes <= 8 * MIB);
    }
    let large = kind.create(8 * MIB, handle).unwrap();
    assert_eq!((array.is_resident(), kind.count()), (false, 1));
    let Err(Error::OutOfMemory(report)) = array.read(&stream) else { panic!() };
    assert_eq!(report.resources, 8 * MIB);
    assert!(matches!(kind.create(1, handle), Err(Error::OutOfMemory(_))));
    assert!(matches!(kind.create(usize::MAX, handle), Err(Error::OutOfMemory(_))));
    assert!(rig.rt.set_budget(4 * MIB).is_err());
    forget_in_a_cycle(&heap, large);
    drop(array.read(&stream).unwrap());
    // An array that needs the whole budget also empties the cache.
    kind.cached((), 2 * MIB, handle).unwrap();
    drop(rig.filled(mib(8), 2, &stream).unwrap());
    rig.check(&array, 1, &stream);
    assert_eq!((kind.count(), rig.rt.stats().cleanup_errors), (0, 0));
}

fn a_resource_is_destroyed_after_its_work_from_any_thread_or_on_request(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB).slow(20_000);
    let (first, second, dropped) = (rig.stream(), rig.stream(), Arc::new(AtomicUsize::new(0)));
    let kind: ResourceKind<Handle> = rig.rt.resource_kind("handle", 4).unwrap();
    let counted = || {
        kind.create(MIB, || Ok::<_, Error>(Handle { work: None, dropped: dropped.clone() }))
            .unwrap()
    };

    let resource = counted();
    work_with(&rig, &resource, &first);
    // The second stream's guard follows the first's, so it alone stands for both.
    let guard = resource.guard(&second).unwrap();
    assert!(matches!(resource.guard(&first), Err(Error::Conflict)));
    assert!(matches!(resource.destroy(), Err(Error::Conflict)));
    drop(guard);
    resource.clone().destroy().and(resource.destroy()).unwrap();
    assert!(matches!(resource.guard(&first), Err(Error::Destroyed)));
    assert_eq!((dropped.load(Relaxed), kind.count(), rig.rt.stats().resource_bytes), (1, 0, 0));

    let (resource, waits) = (counted(), rig.rt.stats().host_waits);
    work_with(&rig, &resource, &first);
    thread::spawn(move || drop(resource)).join().unwrap();
    assert_eq!(rig.rt.stats().host_waits, waits);
    rig.rt.perform_gc().unwrap();
    assert_eq!((dropped.load(Relaxed), rig.rt.stats().cleanup_errors), (2, 0));

    let [before, after] = [counted(), counted()];
    [&before, &after].into_iter().for_each(|resource| work_with(&rig, resource, &first));
    drop((before, kind, rig));
    assert_eq!(dropped.load(Relaxed), 3);
    drop(after);
    assert_eq!(dropped.load(Relaxed), 4);
}

fn the_cache_drops_its_least_recently_used_unused_entry(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (kind, made) =
        (rig.rt.resource_kind::<Handle, char>("handle", 3).unwrap(), Mutex::new(String::new()));
    let get =
        |key| kind.cached(key, 0, || handle().inspect(|_| made.lock().unwrap().push(key))).unwrap();
    let in_use = get('a');
    "bcbdba".chars().for_each(|key| drop(get(key)));
    assert_eq!(*made.lock().unwrap(), "abcd");
    in_use.destroy().unwrap();
    "acb".chars().for_each(|key| drop(get(key)));
    assert_eq!((made.lock().unwrap().as_str(), kind.count()), ("abcdac", 3));
    rig.rt.perform_gc().unwrap();
    assert_eq!(kind.count(), 0);
}

fn a_resource_may_own_handles_and_panic_in_its_drop(backend: Backend) {
    struct Owner(
        #[allow(dead_code, reason = "only held")] (Stream, gpugc::Array<u32>, Resource<Handle>),
    );
    impl Drop for Owner {
        fn drop(&mut self) {
            resume_unwind(Box::new("in a resource"));
        }
    }
    let rig = Rig::with_budget(backend, 8 * MIB).slow(1000);
    let (stream, simulator) = (rig.stream(), rig.simulator.clone());
    let inner: ResourceKind<Handle> = rig.rt.resource_kind("inner", 2).unwrap();
    let outer: ResourceKind<Owner> = rig.rt.resource_kind("outer", 1).unwrap();
    for seed in 0..3 {
        let make = || {
            Ok::<_, Error>(Owner((
                stream.clone(),
                rig.filled(64, seed, &stream)?,
                inner.create(0, handle)?,
            )))
        };
        drop(outer.create(MIB, make).unwrap().guard(&stream).unwrap());
    }
    assert!(rig.rt.stats().cleanup_errors >= 2);
    drop((stream, inner, outer, rig));
    assert!(simulator.is_none_or(|simulator| simulator.usage(0) == Usage::default()));
}

fn what_an_unused_resource_owns_is_reclaimed_before_an_error(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let (stream, inner) = (rig.stream(), rig.rt.resource_kind::<Handle, ()>("inner", 1).unwrap());
    let outer = rig.rt.resource_kind("outer", 1).unwrap();
    let make = || {
        Ok::<_, Error>((rig.filled(mib(4), 1, &stream)?.pin(&stream)?, inner.create(0, handle)?))
    };
    outer.cached((), 0, make).unwrap();
    rig.check(&rig.filled(mib(4), 2, &stream).unwrap(), 2, &stream);
    outer.cached((), 0, make).unwrap();
    let last = inner.create(0, handle).unwrap();
    std::mem::forget(last.guard(&stream).unwrap());
    drop(last);
    assert_eq!((outer.count(), inner.count()), (0, 1));
}

fn a_lower_budget_displaces_a_cached_charge(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, kind) = (rig.stream(), rig.rt.resource_kind("handle", 1).unwrap());
    let _pin = rig.filled(64, 1, &stream).unwrap().pin(&stream).unwrap();
    kind.cached((), 1000, handle).unwrap();
    rig.rt.set_budget(2 * MIB).unwrap();
    assert_eq!(kind.count(), 0);
}

fn threads_share_a_limit_without_a_spurious_error(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.patience(Duration::from_secs(3600))).slow(300);
    let kind: ResourceKind<Handle> = rig.rt.resource_kind("handle", 2).unwrap();
    let stream = rig.stream();
    thread::scope(|scope| {
        let maker = scope.spawn(|| {
            (0..300).for_each(|_| work_with(&rig, &kind.create(0, handle).unwrap(), &stream));
        });
        while !maker.is_finished() {
            rig.rt.perform_gc().unwrap();
        }
    });
    assert_eq!(rig.rt.stats().cleanup_errors, 0);
}

fn a_cache_that_fills_the_budget_gives_way_one_entry_at_a_time(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, kind) = (rig.stream(), rig.rt.resource_kind("handle", 100).unwrap());
    let array = rig.filled(mib(2), 1, &stream).unwrap();
    (0..20).for_each(|key| drop(kind.cached(key, MIB, handle).unwrap()));
    assert_eq!((kind.count(), array.is_resident()), (6, true));
}

fn a_guard_and_a_capture_exclude_each_other(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (stream, kind) = (rig.stream(), rig.rt.resource_kind::<Handle, ()>("handle", 1).unwrap());
    let resource = kind.create(0, handle).unwrap();
    let guard = resource.guard(&stream).unwrap();
    assert!(matches!(stream.capture(|| Ok(())), Err(Error::Capture(_))));
    drop(guard);
    assert!(matches!(stream.capture(|| resource.guard(&stream).map(drop)), Err(Error::Capture(_))));
    stream.capture(|| Ok::<_, Error>(())).unwrap();
}

fn retry_gives_back_more_at_each_try(backend: Backend) {
    let rig = Rig::with_budget(backend, 16 * MIB).slow(1000);
    let (stream, heap) = (rig.stream(), Heap::new());
    let [pinned, idle, garbage, dead] =
        [1, 2, 3, 4].map(|seed| rig.filled(mib(4), seed, &stream).unwrap());
    let (_pin, _attached) = (pinned.pin(&stream).unwrap(), rig.rt.attach(&heap));
    drop((tie(&heap, garbage), dead));
    assert_eq!(
        rig.rt.retry(|| Err::<(), _>("bad argument"), |&error| error == "full"),
        Err("bad argument")
    );
    let mut seen = Vec::new();
    let call = || {
        seen.push(rig.rt.stats().reserved_bytes / MIB);
        Err::<(), _>("full")
    };
    assert_eq!(rig.rt.retry(call, |&error| error == "full"), Err("full"));
    assert_eq!(seen, [16, 12, 8, 8, 8, 4]);
    rig.check(&idle, 2, &stream);
}

#[test]
fn retry_lets_another_allocator_have_what_the_runtime_held() {
    let simulator = Simulator::builder().memory(32 * MIB).build().unwrap();
    let rig = |evict| {
        Rig::around(
            Runtime::builder()
                .environment(false)
                .simulator(&simulator)
                .evict(evict)
                .build()
                .unwrap(),
            None,
        )
    };
    let (ours, library) = (rig(false), rig(false));
    let (stream, theirs) = (ours.stream(), library.stream());
    let arrays: Vec<_> =
        (0..32).map(|seed| (seed, ours.filled(mib(1), seed, &stream).unwrap())).collect();
    let kept: Vec<_> = arrays.into_iter().step_by(4).collect();
    let take = |size| {
        ours.rt.retry(
            || library.filled(mib(size), 1, &theirs),
            |error| matches!(error, Error::OutOfMemory(_)),
        )
    };
    library.check(&take(24).unwrap(), 1, &theirs);
    assert!(take(26).is_err());
    kept.iter().for_each(|(seed, array)| ours.check(array, *seed, &stream));
}

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Hash,
    Eq,
    Drop,
}

type Script = Arc<dyn Fn(Method) + Send + Sync>;
type Scripted = ResourceKind<Handle, Key>;

/// Runs a script in each of its methods. All keys have one hash, so every lookup compares.
struct Key(usize, Script);

impl Key {
    fn plain(number: usize) -> Self {
        Self(number, Arc::new(|_| ()))
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, _: &mut H) {
        self.1(Method::Hash);
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.1(Method::Eq);
        self.0 == other.0
    }
}

impl Eq for Key {}

impl Drop for Key {
    fn drop(&mut self) {
        self.1(Method::Drop);
    }
}

fn never_made() -> Result<Handle, Error> {
    panic!("the cache missed")
}

fn an_inconsistent_key_only_misses(backend: Backend) {
    /// It is unequal to itself, and its hash changes by the step at each call.
    struct Fickle(Arc<AtomicUsize>, usize);
    impl Hash for Fickle {
        fn hash<H: Hasher>(&self, state: &mut H) {
            state.write_usize(self.0.fetch_add(self.1, Relaxed));
        }
    }
    impl PartialEq for Fickle {
        fn eq(&self, _: &Self) -> bool {
            false
        }
    }
    impl Eq for Fickle {}

    let (rig, state) = (Rig::with_budget(backend, 8 * MIB), Arc::new(AtomicUsize::new(0)));
    for (step, limit, kept) in [(0, 2, 1), (0, usize::MAX, 1), (1, 5, 5)] {
        let kind = rig.rt.resource_kind("handle", limit).unwrap();
        (0..100).for_each(|_| drop(kind.cached(Fickle(state.clone(), step), 0, handle).unwrap()));
        assert_eq!((kind.count(), Arc::strong_count(&state)), (kept, 1 + kept));
        rig.rt.perform_gc().unwrap();
        assert_eq!((kind.count(), Arc::strong_count(&state)), (0, 1));
    }
}

fn a_key_may_call_back_in(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    for method in [Method::Hash, Method::Eq, Method::Drop] {
        let kind: Scripted = rig.rt.resource_kind("handle", 4).unwrap();
        let (rt, same_kind, calls) = (rig.rt.clone(), kind.clone(), Arc::new(AtomicUsize::new(0)));
        let counter = calls.clone();
        let script: Script = Arc::new(move |called| {
            if called == method {
                counter.fetch_add(1, Relaxed);
                same_kind.cached(Key::plain(0), 0, handle).unwrap();
                rt.perform_gc().unwrap();
            }
        });
        let held = kind.cached(Key::plain(1), 0, handle).unwrap();
        for number in 2..10 {
            kind.cached(Key(number, script.clone()), 0, handle).unwrap();
            kind.cached(Key(1, script.clone()), 0, never_made).unwrap();
        }
        drop(held);
        rig.rt.perform_gc().unwrap();
        assert!(calls.load(Relaxed) >= 16);
        assert_eq!((kind.count(), rig.rt.stats().cleanup_errors), (0, 0));
    }
}

fn a_key_that_panics_loses_no_resource(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let kind: Scripted = rig.rt.resource_kind("handle", 2).unwrap();
    let panicking = |number, methods: &'static [Method]| {
        let script =
            |called| methods.contains(&called).then(|| resume_unwind(Box::new("in a key")));
        Key(number, Arc::new(move |called| _ = script(called)))
    };
    kind.cached(Key::plain(0), 0, handle).unwrap();
    for methods in [&[Method::Hash][..], &[Method::Eq], &[Method::Eq, Method::Drop]] {
        let lookup = || kind.cached(panicking(0, methods), 0, handle);
        assert!(catch_unwind(AssertUnwindSafe(lookup)).is_err());
        kind.cached(Key::plain(0), 0, never_made).unwrap();
    }
    // These drop at a hit, at the limit, in a collection, and with the kind.
    (0..4).for_each(|n| drop(kind.cached(panicking(n, &[Method::Drop]), 0, handle).unwrap()));
    rig.rt.perform_gc().unwrap();
    assert_eq!(kind.count(), 0);
    (0..2).for_each(|n| drop(kind.cached(panicking(n, &[Method::Drop]), MIB, handle).unwrap()));
    drop(kind);
    assert_eq!((rig.rt.stats().resource_bytes, rig.rt.stats().cleanup_errors), (0, 7));
}

fn a_key_that_caches_another_as_it_drops_does_not_hang(backend: Backend) {
    fn cache_one(kind: &Scripted, left: &Arc<AtomicUsize>) {
        let Ok(number) = left.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1)) else { return };
        let (same_kind, left) = (kind.clone(), left.clone());
        let script = move |called| (called == Method::Drop).then(|| cache_one(&same_kind, &left));
        kind.cached(Key(number, Arc::new(move |called| _ = script(called))), MIB, handle).unwrap();
    }
    let (rig, left) = (Rig::with_budget(backend, 8 * MIB), Arc::new(AtomicUsize::new(10_000)));
    let kind: Scripted = rig.rt.resource_kind("handle", 2).unwrap();
    (0..2).for_each(|_| cache_one(&kind, &left));
    rig.rt.perform_gc().unwrap();
    assert!(matches!(kind.create(0, handle), Err(Error::ResourceLimit { .. })));
    let other = rig.rt.resource_kind::<Handle, ()>("other", 1).unwrap();
    assert!(matches!(other.create(8 * MIB, handle), Err(Error::OutOfMemory(_))));
    assert!((9_900..9_998).contains(&left.swap(0, Relaxed)));
    rig.rt.perform_gc().unwrap();
    assert_eq!((kind.count(), rig.rt.stats().cleanup_errors), (0, 0));
}

fn a_key_that_blocks_does_not_hold_up_other_threads(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let kind: Scripted = rig.rt.resource_kind("handle", 2).unwrap();
    kind.cached(Key::plain(0), 0, handle).unwrap();
    let (rt, same_kind, first) = (rig.rt.clone(), kind.clone(), std::sync::Once::new());
    let script = move |called| {
        let elsewhere = || {
            same_kind.cached(Key::plain(0), 0, handle).unwrap();
            assert_eq!(same_kind.count(), 2, "the key was not in use");
            rt.perform_gc().unwrap();
        };
        if called == Method::Eq {
            first.call_once(|| thread::scope(|scope| drop(scope.spawn(elsewhere))));
        }
    };
    kind.cached(Key(0, Arc::new(script)), 0, handle).unwrap();
    assert_eq!(kind.count(), 1);
    rig.rt.perform_gc().unwrap();
    assert_eq!(kind.count(), 0);
}

fn threads_that_share_a_key_always_hit(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let kind: Scripted = rig.rt.resource_kind("handle", 1).unwrap();
    let key = || Key(0, Arc::new(|_| thread::yield_now()));
    kind.cached(key(), 0, handle).unwrap();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..100).for_each(|_| drop(kind.cached(key(), 0, never_made).unwrap())));
        }
    });
    rig.rt.perform_gc().unwrap();
    assert_eq!(kind.count(), 0);
}

fn a_key_goes_when_its_resource_is_destroyed_or_replaced(backend: Backend) {
    let (rig, script) = (Rig::with_budget(backend, 8 * MIB), Arc::new(|_| ()) as Script);
    let kind: Scripted = rig.rt.resource_kind("handle", 2).unwrap();
    let key = |number| Key(number, script.clone());
    (0..10).for_each(|number| kind.cached(key(number), 0, handle).unwrap().destroy().unwrap());
    assert_eq!(Arc::strong_count(&script), 1);
    kind.cached(key(0), 0, || kind.cached(key(0), 0, handle).and_then(|_| handle())).unwrap();
    assert_eq!((kind.count(), Arc::strong_count(&script)), (1, 2));
}

//! Very many resources: long chains of them, and costs that must not grow with their number.
//!
//! What no counter shows is timed by the benchmark of the same name.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpugc::sim::Call;
use gpugc::{Backend, Error, Resource, ResourceKind, Stream};

use crate::support::{MIB, Rig, mib};

cases! {
    one_collection_destroys_a_whole_chain,
    a_whole_chain_is_destroyed_before_an_error,
    a_chain_is_destroyed_at_the_runtimes_end_or_after_it,
    links_may_destroy_the_next_and_call_back_in,
    a_miss_does_not_look_at_held_entries,
}

const LONG: usize = 20_000;

/// The next link, and whatever else this one owns.
struct Link {
    _next: Option<Resource<Link>>,
    _owned: Box<dyn Send>,
}

type Links = ResourceKind<Link, usize>;

/// What keeps a link from being destroyed as soon as the one before it is.
#[derive(Clone, Copy)]
struct Delays {
    work: bool,
    cache: bool,
}

const DELAYS: [Delays; 4] = [
    Delays { work: false, cache: false },
    Delays { work: true, cache: false },
    Delays { work: false, cache: true },
    Delays { work: true, cache: true },
];

fn paused(backend: Backend) -> Rig {
    let rig = Rig::with_budget(backend, 8 * MIB);
    rig.simulator.iter().for_each(|simulator| simulator.pause(true));
    rig
}

fn kinds(rig: &Rig) -> [Links; 3] {
    [(); 3].map(|()| rig.rt.resource_kind("link", usize::MAX).unwrap())
}

fn alive(kinds: &[Links]) -> usize {
    kinds.iter().map(Links::count).sum()
}

/// Returns the head of a chain whose last link owns `tail`. The kinds take turns.
fn chain(
    kinds: &[Links],
    len: usize,
    delays: Delays,
    tail: impl Send + 'static,
    stream: &Stream,
) -> Resource<Link> {
    let (mut head, mut tail) = (None, Box::new(tail) as Box<dyn Send>);
    for (key, kind) in kinds.iter().cycle().take(len).enumerate() {
        let link = Link { _next: head.take(), _owned: std::mem::replace(&mut tail, Box::new(())) };
        let make = || Ok::<_, Error>(link);
        let link = if delays.cache { kind.cached(key, 0, make) } else { kind.create(0, make) };
        let link = head.insert(link.unwrap());
        if delays.work {
            drop(link.guard(stream).unwrap());
        }
    }
    head.unwrap()
}

#[test]
fn a_chain_of_a_million_drops_at_once() {
    let rig = paused(Backend::Host);
    let kinds = kinds(&rig);
    drop(chain(&kinds, 1_000_000, DELAYS[0], (), &rig.stream()));
    assert_eq!(alive(&kinds), 0);
}

#[test]
fn a_chain_drops_as_its_thread_exits() {
    thread_local! {
        static HEAD: std::cell::Cell<Option<Resource<Link>>> = const { std::cell::Cell::new(None) };
    }
    let rig = paused(Backend::Host);
    let kinds = kinds(&rig);
    let head = chain(&kinds, LONG, DELAYS[0], (), &rig.stream());
    std::thread::spawn(|| HEAD.set(Some(head))).join().unwrap();
    assert_eq!(alive(&kinds), 0);
}

fn one_collection_destroys_a_whole_chain(backend: Backend) {
    let rig = paused(backend);
    let (kinds, stream) = (kinds(&rig), rig.stream());
    for delays in DELAYS {
        drop(chain(&kinds, LONG, delays, (), &stream));
        let is_delayed = delays.cache || delays.work && backend != Backend::Host;
        assert_eq!(alive(&kinds), if is_delayed { LONG } else { 0 });
        rig.rt.perform_gc().unwrap();
        assert_eq!(alive(&kinds), 0);
    }
    drop((kinds, stream));
    rig.finish();
}

#[test]
fn one_collection_destroys_a_chain_whose_links_each_need_a_wait() {
    let rig = paused(Backend::Sim);
    let (kinds, mut head) = (kinds(&rig), None);
    let streams: Vec<_> = (0..100).map(|_| rig.stream()).collect();
    for stream in &streams {
        stream.simulate().run(|_, _| ()).unwrap();
        head = Some(chain(&kinds, 1, DELAYS[1], head, stream));
    }
    drop(head);
    let waits = rig.rt.stats().host_waits;
    rig.rt.perform_gc().unwrap();
    assert_eq!(alive(&kinds), 0);
    assert!(rig.rt.stats().host_waits - waits >= 100);
}

fn a_whole_chain_is_destroyed_before_an_error(backend: Backend) {
    let rig = paused(backend);
    let (kinds, stream) = (kinds(&rig), rig.stream());
    let scarce: ResourceKind<()> = rig.rt.resource_kind("scarce", 1).unwrap();
    let take = |bytes| scarce.create(bytes, || Ok::<_, Error>(())).unwrap();
    let pin_all = || rig.filled(mib(8), 1, &stream).unwrap().pin(&stream).unwrap();
    for delays in DELAYS {
        drop(chain(&kinds, LONG / 4, delays, pin_all(), &stream));
        drop(chain(&kinds, LONG / 4, delays, (), &stream));
        drop(pin_all());
        drop(chain(&kinds, LONG / 4, delays, pin_all(), &stream));
        drop(chain(&kinds, LONG / 4, delays, take(8 * MIB), &stream));
        drop(take(0));
        assert_eq!(alive(&kinds), 0);
    }
}

fn a_chain_is_destroyed_at_the_runtimes_end_or_after_it(backend: Backend) {
    for (delays, outlives) in DELAYS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (rig, tail) = (paused(backend), Arc::new(()));
        let head = chain(&kinds(&rig), LONG, delays, tail.clone(), &rig.stream());
        let head = outlives.then_some(head);
        drop(rig);
        assert_eq!(Arc::strong_count(&tail), 1 + usize::from(outlives));
        drop(head);
        assert_eq!(Arc::strong_count(&tail), 1);
    }
}

fn links_may_destroy_the_next_and_call_back_in(backend: Backend) {
    struct Busy(Option<Resource<Busy>>, ResourceKind<()>);
    impl Drop for Busy {
        fn drop(&mut self) {
            let borrow_the_only_one = || drop(self.1.create(0, || Ok::<_, Error>(())).unwrap());
            borrow_the_only_one();
            self.0.iter().for_each(|next| next.destroy().unwrap());
            borrow_the_only_one();
        }
    }
    let rig = paused(backend);
    let links: ResourceKind<Busy> = rig.rt.resource_kind("link", LONG).unwrap();
    let scarce = rig.rt.resource_kind("scarce", 1).unwrap();
    let link = |next, _| links.create(0, || Ok::<_, Error>(Busy(next, scarce.clone()))).map(Some);
    drop((0..LONG).try_fold(None, link).unwrap());
    assert_eq!((links.count(), scarce.count(), rig.rt.stats().cleanup_errors), (0, 0, 0));
}

fn a_miss_does_not_look_at_held_entries(backend: Backend) {
    /// Counts the calls of its `Hash` and `Eq`.
    struct Counted(usize, Arc<AtomicUsize>);
    impl Hash for Counted {
        fn hash<H: Hasher>(&self, state: &mut H) {
            self.1.fetch_add(1, Relaxed);
            state.write_usize(self.0);
        }
    }
    impl PartialEq for Counted {
        fn eq(&self, other: &Self) -> bool {
            self.1.fetch_add(1, Relaxed);
            self.0 == other.0
        }
    }
    impl Eq for Counted {}

    const LIMIT: usize = 1000;
    let (rig, calls) = (paused(backend), Arc::new(AtomicUsize::new(0)));
    let plans = rig.rt.resource_kind("plan", LIMIT).unwrap();
    let plan = |key| plans.cached(Counted(key, calls.clone()), 0, || Ok::<_, Error>(())).unwrap();
    let held: Vec<_> = (1..LIMIT).map(plan).collect();
    (LIMIT..=2 * LIMIT).for_each(|key| drop(plan(key)));
    assert_eq!((plans.count(), calls.load(Relaxed)), (LIMIT, 2 * LIMIT));
    // The search has passed over these, which must not hide them once they are unused.
    drop(held);
    rig.rt.perform_gc().unwrap();
    assert_eq!(plans.count(), 0);
}

#[test]
fn making_a_resource_polls_few_busy_streams_and_in_turn_all() {
    const STREAMS: usize = 200;
    let rig = paused(Backend::Sim);
    let (simulator, kinds) = (rig.simulator.clone().unwrap(), kinds(&rig));
    let streams: Vec<_> = (0..STREAMS).map(|_| rig.stream()).collect();
    for stream in &streams {
        stream.simulate().run(|_, _| ()).unwrap();
        (0..5).for_each(|_| drop(chain(&kinds, 1, DELAYS[1], (), stream)));
    }
    assert_eq!(alive(&kinds), 5 * STREAMS);
    assert!(simulator.calls(Call::IsComplete) <= 16 * 5 * STREAMS as u64);
    for finished in [0, STREAMS / 2, STREAMS - 1] {
        let before = alive(&kinds);
        streams[finished].synchronize().unwrap();
        (0..STREAMS.div_ceil(16)).for_each(|_| drop(chain(&kinds, 1, DELAYS[0], (), &streams[0])));
        assert_eq!(alive(&kinds), before - 5);
    }
}

#[test]
fn a_kind_at_its_limit_waits_only_for_its_own_oldest() {
    let rig = paused(Backend::Sim);
    let (others, plans) = (kinds(&rig), [rig.rt.resource_kind("plan", 2).unwrap()]);
    let (streams, tails) = ([(); 3].map(|()| rig.stream()), [(); 3].map(Arc::new));
    // The streams are in another order than the deaths.
    for (index, kinds) in [(0, &others[..]), (2, &plans[..]), (1, &plans[..])] {
        streams[index].simulate().run(|_, _| ()).unwrap();
        drop(chain(kinds, 1, DELAYS[1], tails[index].clone(), &streams[index]));
    }
    drop(chain(&plans, 1, DELAYS[0], (), &streams[0]));
    assert_eq!(tails.each_ref().map(Arc::strong_count), [2, 2, 1]);
}

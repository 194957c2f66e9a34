//! Who keeps an array alive, and how much each root retains.

use gpugc::{Array, Backend, Gc, Heap, Trace};

use crate::support::{MIB, Rig, mib, tie};

cases! {
    [host]
    the_shortest_path_is_named_and_a_long_one_elided,
    holders_outside_the_heaps_are_counted,
    a_dead_cycle_is_named_and_not_freed,
    a_root_retains_only_what_nothing_else_holds,
    arrays_of_two_runtimes_in_one_heap_are_told_apart,
}

#[derive(Trace)]
struct Link {
    next: Option<Gc<Link>>,
    arrays: Vec<Array<u32>>,
}

fn link(heap: &Heap, next: Option<Gc<Link>>, arrays: &[&Array<u32>]) -> Gc<Link> {
    heap.alloc(Link { next, arrays: arrays.iter().copied().cloned().collect() })
}

fn the_shortest_path_is_named_and_a_long_one_elided(backend: Backend) {
    let (rt, heap) = (Rig::with_budget(backend, 8 * MIB).rt, Heap::new());
    let _attached = rt.attach(&heap);
    let array = rt.array(vec![1]).unwrap();
    let end = link(&heap, None, &[&array]);
    let _head = (1..100_000).fold(end, |next, _| link(&heap, Some(next), &[]));
    let path = rt.why(&array).path.unwrap();
    assert!(path.contains("Link.next -> (99988 more) -> Link.next") && path.len() < 200, "{path}");

    let _near = heap.alloc(Some(link(&heap, None, &[&array.slice(..0).unwrap()])));
    let expected = "held by a root: Option<Gc<Link>> -> Link.arrays -> array";
    assert_eq!(rt.why(&array).to_string(), expected);
}

fn holders_outside_the_heaps_are_counted(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (rt, stream, heap) = (&rig.rt, rig.stream(), Heap::new());
    let _attached_twice = (rt.attach(&heap), rt.attach(&heap));
    let array = rt.zeros::<u32>(4, &stream).unwrap();
    assert_eq!(rt.why(&array).to_string(), "held only by this handle");

    let root = link(&heap, None, &[&array]);
    assert_eq!(rt.why(&array).outside_handles, 0);
    assert_eq!(rt.why(&root.arrays[0]).outside_handles, 1);
    let unread = heap.without_collection(|| rt.why(&array));
    assert_eq!((unread.unread_heaps, unread.outside_handles, unread.path), (1, 1, None));

    let guard = array.read(&stream).unwrap();
    assert_eq!(rt.why(&array).guards, 1);
    drop(guard);
    let _pin = array.pin(&stream).unwrap();
    assert!(rt.why(&array).to_string().ends_with("held by 1 pin"));
}

fn a_dead_cycle_is_named_and_not_freed(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (rt, stream, heap) = (&rig.rt, rig.stream(), Heap::new());
    let _attached = rt.attach(&heap);
    let array = rt.zeros(mib(1), &stream).unwrap();
    tie(&heap, array.clone());
    let why = rt.why(&array);
    assert!(why.dead_cycle && why.path.is_none(), "{why}");
    assert_eq!(rt.report().garbage_bytes, 0);
    drop(array);
    assert_eq!(rt.report().garbage_bytes, MIB);
    assert_eq!(heap.collect().freed_objects, 1);
}

fn a_root_retains_only_what_nothing_else_holds(backend: Backend) {
    let rig = Rig::with_budget(backend, 32 * MIB);
    let (rt, stream, heap) = (&rig.rt, rig.stream(), Heap::new());
    let _attached = rt.attach(&heap);
    let new = |size| rt.zeros::<u32>(mib(size), &stream).unwrap();
    let (on_stack, on_host) = (new(1), rt.array(vec![0; mib(1)]).unwrap());
    let shared = link(&heap, Some(link(&heap, None, &[&new(4)])), &[]);
    let _small = link(&heap, Some(shared.clone()), &[&new(1), &on_stack, &on_host]);
    let _large = heap.alloc((new(1), link(&heap, Some(shared), &[&new(2)])));
    drop(on_host);
    let roots = rt.report().roots;
    let roots = Vec::from_iter(roots.iter().map(|r| (r.retained_bytes, r.arrays, &*r.path)));
    let large = "(Array<u32>, Gc<Link>) -> Link.arrays -> array";
    assert_eq!(roots, [(3 * MIB, 2, large), (MIB, 1, "Link.arrays -> array")]);
}

fn arrays_of_two_runtimes_in_one_heap_are_told_apart(backend: Backend) {
    let [first, second] = [(); 2].map(|()| Rig::with_budget(backend, 8 * MIB).rt);
    let heap = Heap::new();
    let _attached = (first.attach(&heap), second.attach(&heap));
    let _root = link(&heap, None, &[&first.array(vec![1]).unwrap()]);
    assert_eq!(second.why(&second.array(vec![1_u32]).unwrap()).path, None);
}

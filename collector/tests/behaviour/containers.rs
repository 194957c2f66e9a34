use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap, HashSet, LinkedList, VecDeque};

use gpugc_collector::{ByAddress, Gc, GcCell, Heap, Trace};

#[derive(Default, Trace)]
pub(crate) struct Holder(GcCell<Option<Box<dyn Trace>>>);

/// Checks that the value from `wrap` reports its handle once: twice would free a live object, and
/// never would leak the cycle.
#[track_caller]
pub(crate) fn traces_once<T: Trace + 'static>(wrap: impl FnOnce(Gc<Holder>) -> T) {
    let heap = Heap::new();
    let holder = heap.alloc(Holder::default());
    holder.0.replace(Some(Box::new(wrap(holder.clone()))));
    assert_eq!(heap.collect().freed_objects, 0);
    drop(holder);
    assert_eq!(heap.collect_young().freed_objects, 1);
}

/// A key for ordered containers. With one element they have no reason to compare it.
#[derive(Trace)]
struct Unordered(Gc<Holder>);

impl Ord for Unordered {
    fn cmp(&self, _: &Self) -> std::cmp::Ordering {
        unreachable!("tracing must not compare")
    }
}

impl PartialOrd for Unordered {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Unordered {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Unordered {}

#[test]
fn wrappers_trace_their_contents() {
    traces_once(Some);
    traces_once(Ok::<_, ()>);
    traces_once(Err::<(), _>);
    traces_once(Box::new);
    traces_once(Reverse);
    traces_once(Cell::new);
    traces_once(RefCell::new);
    traces_once(OnceCell::from);
    traces_once(|gc| (1, String::new(), gc));
    traces_once(|gc| gc.clone()..gc);
    traces_once(|gc| gc.clone()..=gc);
    traces_once(|gc| Cow::<[_]>::Owned(vec![gc]));
}

#[test]
fn collections_trace_their_elements() {
    traces_once(|gc| [gc.clone(), gc]);
    traces_once(|gc| vec![gc]);
    traces_once(|gc| Box::<[_]>::from([gc]));
    traces_once(|gc| VecDeque::from([gc]));
    traces_once(|gc| LinkedList::from([gc]));
    traces_once(|gc| BinaryHeap::from([Unordered(gc)]));
    traces_once(|gc| BTreeSet::from([Unordered(gc)]));
    traces_once(|gc| BTreeMap::from([(Unordered(gc.clone()), gc)]));
    traces_once(|gc| HashSet::from([ByAddress(gc)]));
    traces_once(|gc| HashMap::from([(ByAddress(gc.clone()), gc)]));
}

#[test]
fn plain_data_does_not_use_up_a_young_collections_allowance() {
    traces_once(|gc| (vec![0.0; 8 << 10], vec![gc]));
}

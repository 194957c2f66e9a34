use std::cell::{Cell, OnceCell};
use std::mem;
use std::rc::Rc;

use gpugc_collector::{Gc, Heap, Trace, WeakMap};

use crate::support::*;

#[test]
fn it_is_a_map_by_identity() {
    let heap = Heap::new();
    let (map, a, b) = (WeakMap::new(), heap.alloc(0), heap.alloc(0));
    assert_eq!(map.insert(&a, 1), None);
    assert_eq!(map.insert(&a, 2), Some(1));
    assert_eq!((map.get(&a), map.get(&b)), (Some(2), None));
    assert_eq!((map.remove(&a), map.remove(&a)), (Some(2), None));
    map.insert(&b, 3);
    assert!(map.contains_key(&b) && map.len() == 1);
    map.clear();
    assert_eq!((map.len(), live(&heap)), (0, 2));
}

#[test]
fn a_value_goes_with_its_key_in_every_map() {
    let heap = Heap::new();
    let (maps, key, value) = ([WeakMap::new(), WeakMap::new()], node(&heap), Rc::new(()));
    for map in &maps {
        map.insert(&key, Rc::clone(&value));
    }
    drop(key);
    assert_eq!((Rc::strong_count(&value), live(&heap)), (1, 0));
}

#[test]
fn a_value_does_not_keep_its_own_key() {
    let heap = Heap::new();
    let (map, key, value) = (WeakMap::new(), node(&heap), node(&heap));
    value.link(&key);
    map.insert(&key, value);
    heap.collect_young();
    assert!(Gc::ptr_eq(&map.get(&key).unwrap().first(), &key));
    heap.collect_young();
    drop(key);
    heap.collect_young();
    assert_eq!((map.len(), live(&heap)), (0, 0));
}

#[test]
fn a_live_key_does_not_keep_a_dead_map() {
    #[derive(Trace)]
    struct Cache(WeakMap<Node, Gc<Cache>>);

    let heap = Heap::new();
    let (cache, key) = (heap.alloc(Cache(WeakMap::new())), node(&heap));
    cache.0.insert(&key, cache.clone());
    drop(cache);
    heap.collect();
    assert_eq!(live(&heap), 1);
}

#[test]
fn a_long_chain_of_entries_lives_and_dies_with_its_first_key() {
    on_small_stack(|| {
        let heap = Heap::new();
        let (map, last) = (WeakMap::new(), node(&heap));
        let first = (0..50_000).fold(last.clone(), |next, _| {
            let key = node(&heap);
            map.insert(&key, next);
            key
        });
        map.insert(&last, first.clone());
        drop(last);
        assert_eq!(heap.collect().freed_objects, 0);
        drop(first);
        heap.collect();
        assert_eq!((map.len(), live(&heap)), (0, 0));
    });
}

#[test]
fn a_dead_key_has_no_entry() {
    let heap = Heap::new();
    let (map, cycle) = (Rc::new(WeakMap::new()), ring(&heap, 2));
    for member in [cycle.first(), cycle] {
        map.insert(&member, node(&heap));
        let map = Rc::clone(&map);
        member.on_drop(move |me| {
            let key = me.first();
            assert!(map.get(&key).is_none() && map.remove(&key).is_none());
            assert!(map.insert(&key, key.clone()).is_none() && !map.contains_key(&key));
        });
    }
    assert_eq!((heap.collect().panics, map.len(), live(&heap)), (0, 0, 0));
}

#[test]
fn a_clone_of_a_value_may_clear_the_map_and_collect() {
    #[derive(Trace)]
    struct Meddler(Gc<Node>, #[trace(skip)] Rc<dyn Fn()>);

    impl Clone for Meddler {
        fn clone(&self) -> Self {
            let lent: &Node = &self.0;
            self.1();
            Self(lent.first(), Rc::clone(&self.1))
        }
    }

    let heap = Heap::new();
    let (map, key) = (Rc::new(WeakMap::new()), node(&heap));
    let (inner_map, inner_heap) = (Rc::clone(&map), heap.clone());
    let meddle = move || {
        inner_map.clear();
        assert_eq!(inner_heap.collect().freed_objects, 0);
    };
    map.insert(&key, Meddler(ring(&heap, 2), Rc::new(meddle)));
    assert!(map.get(&key).is_some() && map.is_empty());
}

#[test]
fn a_map_in_garbage_has_lost_its_entries() {
    type Map = WeakMap<Node, u8>;

    #[derive(Trace)]
    struct Owner {
        map: Map,
        me: OnceCell<Gc<Owner>>,
        #[trace(skip)]
        keys: [Gc<Node>; 3],
        #[trace(skip)]
        heir: Rc<Cell<Map>>,
    }

    impl Drop for Owner {
        fn drop(&mut self) {
            let [read, removed, replaced] = &self.keys;
            assert_eq!((self.map.get(read), self.map.contains_key(read)), (None, false));
            assert_eq!((self.map.remove(removed), self.map.insert(replaced, 2)), (None, None));
            self.heir.set(mem::take(&mut self.map));
        }
    }

    let heap = Heap::new();
    let (keys, (heir, inherited)) = ([(); 3].map(|()| node(&heap)), shared());
    let owner =
        heap.alloc(Owner { map: Map::new(), me: OnceCell::new(), keys: keys.clone(), heir });
    owner.me.get_or_init(|| owner.clone());
    for key in &keys {
        owner.map.insert(key, 1);
    }
    drop(owner);
    assert_eq!(heap.collect().panics, 0);

    let map = inherited.take();
    assert_eq!((keys.each_ref().map(|key| map.get(key)), map.len()), ([None, None, Some(2)], 1));
    drop(keys);
    assert_eq!((map.len(), live(&heap)), (0, 0));
}

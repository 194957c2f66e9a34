//! Objects that are not a plain sized value.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpugc_collector::{ByAddress, Closure, Gc, GcCell, Heap, Trace, Weak, unsize};

use crate::support::*;

#[test]
fn strings_of_every_length_keep_their_text() {
    let heap = Heap::new();
    let texts: Vec<_> = (0..300).map(|length| "é".repeat(length) + "x").collect();
    let objects: Vec<Gc<str>> = texts.iter().map(|text| heap.alloc_str(text)).collect();
    heap.collect();
    assert!(texts.iter().zip(&objects).all(|(a, b)| **a == **b));
    assert_eq!(&*heap.alloc_str(""), "");
}

#[test]
fn slices_of_every_length_are_traced_and_dropped() {
    #[derive(Trace)]
    struct Element(GcCell<Option<Gc<[Element]>>>, Gc<u8>);

    let heap = Heap::new();
    for length in 0..40 {
        let slice = heap.alloc_slice((0..length).map(|i| Element(None.into(), heap.alloc(i))));
        if let Some(last) = slice.last() {
            last.0.replace(Some(slice.clone()));
        }
        heap.collect();
        assert!(slice.iter().map(|element| *element.1).eq(0..length));
        drop(slice);
        heap.collect();
        assert_eq!(live(&heap), 0);
    }
    assert_eq!(*heap.alloc_slice([1_u8, 2, 3]), [1, 2, 3]);
    assert_eq!(heap.alloc_slice([(); 1000]).len(), 1000);
}

#[test]
fn values_are_aligned() {
    #[derive(Trace)]
    #[repr(align(4096))]
    struct Aligned(u8);

    let heap = Heap::new();
    let (one, wide) = (heap.alloc(Aligned(1)), heap.alloc(2_u128));
    let (many, none) = (heap.alloc_slice([Aligned(3)]), heap.alloc_slice::<Aligned>([]));
    heap.collect();
    assert!(Gc::as_ptr(&one).is_aligned() && Gc::as_ptr(&wide).is_aligned());
    assert!(many.as_ptr().is_aligned() && none.as_ptr().is_aligned());
    assert_eq!((one.0, *wide, many[0].0), (1, 2, 3));
}

#[test]
fn a_cycle_through_a_trait_object_is_collected() {
    trait Shape {
        fn adopt(&self, other: Gc<dyn Shape>);
    }

    #[derive(Default, Trace)]
    struct Group(GcCell<Vec<Gc<dyn Shape>>>);

    impl Shape for Group {
        fn adopt(&self, other: Gc<dyn Shape>) {
            self.0.borrow_mut().push(other);
        }
    }

    let heap = Heap::new();
    let group = heap.alloc(Group::default());
    let shape = unsize!(group.clone() => dyn Shape);
    Gc::downgrade(&shape).upgrade().unwrap().adopt(shape.clone());
    assert!(Gc::ptr_eq(&group, &shape));
    drop((group, shape));
    assert_eq!(heap.collect().freed_objects, 1);
    assert_eq!(*unsize!(heap.alloc([1, 2]) => [i32]), [1, 2]);
}

#[test]
fn a_closure_that_captures_itself_is_collected() {
    #[derive(Trace)]
    struct Scope(GcCell<Option<Closure<u64, u64>>>);

    let heap = Heap::new();
    let scope = heap.alloc(Scope(GcCell::new(None)));
    let factorial = heap.alloc_closure(scope.clone(), |scope, &n: &u64| match n {
        0 => 1,
        _ => n * scope.0.borrow().as_ref().unwrap().call(&(n - 1)),
    });
    scope.0.replace(Some(factorial.clone()));
    drop(scope);
    heap.collect();
    assert_eq!(factorial.call(&5), 120);
    drop(factorial);
    assert_eq!(heap.collect().freed_objects, 2);
}

#[test]
fn an_object_under_construction_is_out_of_reach() {
    #[derive(Trace)]
    struct Parent(Gc<Weak<Parent>>);

    let heap = Heap::new();
    let parent = heap.alloc_cyclic(|me| {
        let child = heap.alloc(me.clone());
        heap.collect();
        assert!(me.upgrade().is_none());
        Parent(child)
    });
    assert!(Gc::ptr_eq(&parent.0.upgrade().unwrap(), &parent));
    drop(parent);

    let mut escaped = Weak::<String>::new();
    let failure = catch_unwind(AssertUnwindSafe(|| {
        heap.alloc_cyclic(|me| {
            escaped = me.clone();
            panic!("no value")
        })
    }));
    assert!(failure.is_err() && escaped.upgrade().is_none());
    assert_eq!((live(&heap), heap.stats().live_bytes), (0, 0));
}

#[test]
fn even_empty_objects_have_an_identity() {
    let heap = Heap::new();
    let (a, b) = (heap.alloc(()), heap.alloc(()));
    assert!(a == b && !Gc::ptr_eq(&a, &b));
    assert!(!Gc::downgrade(&a).ptr_eq(&Gc::downgrade(&b)));
    assert_eq!(ByAddress(a.clone()), ByAddress(a.clone()));
    assert_ne!(ByAddress(a), ByAddress(b));
    assert_eq!(size_of::<Option<Gc<u8>>>(), size_of::<usize>());
}

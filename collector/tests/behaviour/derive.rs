#![forbid(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Deref;

use gpugc_collector::{self as renamed, Gc, Heap, Trace};

use crate::containers::{Holder, traces_once};
use crate::support::*;

struct Opaque;

#[test]
fn structs_and_enums_trace_every_field() {
    #[derive(Trace)]
    struct Unit;

    #[derive(Trace)]
    enum Never {}

    #[derive(Trace)]
    enum Value {
        Nothing,
        Tuple(Unit, #[trace(skip)] Opaque, Gc<Holder>),
        Named { tracer: Option<Never>, r#type: Gc<Holder> },
    }

    traces_once(|gc| (Value::Nothing, Value::Tuple(Unit, Opaque, gc)));
    traces_once(|r#type| Value::Named { tracer: None, r#type });
}

#[test]
fn only_parameters_of_traced_fields_are_bounded() {
    #[derive(Trace)]
    struct Generic<T, Skipped, Marker, I: Iterator, const N: usize = 1>
    where
        T: Clone,
    {
        values: [T; N],
        next: Option<Box<Self>>,
        item: Option<I::Item>,
        marker: PhantomData<(Marker, I)>,
        #[trace(skip)]
        _skipped: Skipped,
    }

    traces_once(|gc| Generic::<_, _, Opaque, std::iter::Empty<_>> {
        values: [gc.clone()],
        next: None,
        item: Some(gc),
        marker: PhantomData,
        _skipped: Opaque,
    });
}

#[test]
fn a_skipped_handle_is_a_root() {
    #[derive(Trace)]
    struct Hidden(#[trace(skip)] Gc<Node>, Gc<Node>);

    let heap = Heap::new();
    let hidden = heap.alloc(Hidden(ring(&heap, 2), node(&heap)));
    assert_eq!(heap.collect().freed_objects, 0);
    hidden.0.first();
}

#[test]
fn no_user_method_stands_in_for_the_trait() {
    #[derive(Trace)]
    struct Sly(Gc<Holder>);

    impl Sly {
        #[allow(dead_code)]
        fn trace(&self, _: &mut renamed::Tracer) {
            unreachable!()
        }
    }

    impl Deref for Sly {
        type Target = Gc<Holder>;

        fn deref(&self) -> &Gc<Holder> {
            unreachable!()
        }
    }

    #[derive(Trace)]
    #[trace(crate = renamed)]
    struct Outer(Sly);

    traces_once(|gc| Outer(Sly(gc)));
}

#[test]
fn a_forged_crate_does_not_get_the_tracer() {
    mod forged {
        pub(super) use gpugc_collector::Trace;

        // In an expression the default is ignored, so `Tracer::field` would mean `<_>::field`.
        pub(super) type Tracer<T = gpugc_collector::Tracer> = T;
    }

    #[allow(dead_code)]
    trait Intercept {
        fn field<T>(&mut self, _: &str, _: &T) {}
    }

    impl Intercept for renamed::Tracer {}

    #[derive(Trace)]
    #[trace(crate = forged)]
    struct Wrapper(Gc<Holder>);

    traces_once(Wrapper);
}

#[test]
fn the_runtimes_derive_does_the_same() {
    #[derive(gpugc_derive::RuntimeTrace)]
    struct Wrapper<T>(T);

    traces_once(Wrapper);
}

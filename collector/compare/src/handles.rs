//! The collectors whose handles work like `Rc`. One macro gives them all the same code.

/// Needs `Gc`, `Cell`, `Context`, `alloc`, `collect`, and the types `Tree` and `Ring` in scope.
macro_rules! collector {
    () => {
        use crate::workload::{Collector, Token};
        use std::hint::black_box;

        struct Handles(Context, Option<Gc<Tree>>);

        pub fn new() -> impl Collector {
            Handles(Context::default(), None)
        }

        fn build<const CLONE: bool>(context: &Context, depth: u32) -> Gc<Tree> {
            let child = || {
                let child = build::<CLONE>(context, depth - 1);
                if CLONE { black_box(&child).clone() } else { child }
            };
            let tree = Tree {
                left: (depth > 0).then(child),
                right: (depth > 0).then(child),
                _token: Token::new(),
            };
            alloc(context, tree)
        }

        fn count<const CLONE: bool>(tree: &Gc<Tree>) -> usize {
            let child = |child: &Option<Gc<Tree>>| match child {
                Some(child) if CLONE => count::<CLONE>(&black_box(child.clone())),
                Some(child) => count::<CLONE>(child),
                None => 0,
            };
            1 + child(&tree.left) + child(&tree.right)
        }

        impl Collector for Handles {
            fn keep_tree(&mut self, depth: u32) {
                self.1 = Some(build::<false>(&self.0, depth));
            }

            fn count_tree<const CLONE: bool>(&mut self, depth: u32) -> usize {
                count::<CLONE>(&black_box(build::<CLONE>(&self.0, depth)))
            }

            fn dead_cycles(&mut self, count: usize) {
                let ring = |next| {
                    let (next, _token) = (Cell::new(next), Token::new());
                    alloc(&self.0, Ring { next, _token })
                };
                for _ in 0..count {
                    let first = ring(None);
                    let second = ring(Some(first.clone()));
                    *first.next.borrow_mut() = Some(second);
                }
            }

            fn touch_tree(&mut self) {
                drop(black_box(self.1.clone()));
            }

            fn collect(&mut self, recent_only: bool) {
                collect(&self.0, recent_only);
            }
        }
    };
}

pub mod gpugc {
    use gpugc_collector::{Gc, GcCell as Cell, Heap as Context, Trace};

    #[derive(Trace)]
    struct Tree {
        left: Option<Gc<Tree>>,
        right: Option<Gc<Tree>>,
        #[trace(skip)]
        _token: Token,
    }

    #[derive(Trace)]
    struct Ring {
        next: Cell<Option<Gc<Ring>>>,
        #[trace(skip)]
        _token: Token,
    }

    fn alloc<T: Trace + 'static>(heap: &Context, value: T) -> Gc<T> {
        heap.alloc(value)
    }

    fn collect(heap: &Context, recent_only: bool) {
        match recent_only {
            true => heap.collect_young(),
            false => heap.collect(),
        };
    }

    collector!();
}

pub mod boa {
    use boa_gc::{Finalize, Gc, GcRefCell as Cell, Trace};

    type Context = ();

    #[derive(Trace, Finalize)]
    struct Tree {
        left: Option<Gc<Tree>>,
        right: Option<Gc<Tree>>,
        #[unsafe_ignore_trace]
        _token: Token,
    }

    #[derive(Trace, Finalize)]
    struct Ring {
        next: Cell<Option<Gc<Ring>>>,
        #[unsafe_ignore_trace]
        _token: Token,
    }

    fn alloc<T: Trace>(_: &Context, value: T) -> Gc<T> {
        Gc::new(value)
    }

    fn collect(_: &Context, _: bool) {
        boa_gc::force_collect();
    }

    collector!();
}

pub mod dump {
    use dumpster::unsync::{self, Gc};
    use dumpster::{Trace, TraceWith, Visitor};
    use std::cell::RefCell as Cell;

    type Context = ();

    #[derive(Trace)]
    struct Tree {
        left: Option<Gc<Tree>>,
        right: Option<Gc<Tree>>,
        _token: Token,
    }

    #[derive(Trace)]
    struct Ring {
        next: Cell<Option<Gc<Ring>>>,
        _token: Token,
    }

    // SAFETY: a token holds no handle.
    unsafe impl<V: Visitor> TraceWith<V> for Token {
        fn accept(&self, _: &mut V) -> Result<(), ()> {
            Ok(())
        }
    }

    fn alloc<T: Trace>(_: &Context, value: T) -> Gc<T> {
        Gc::new(value)
    }

    fn collect(_: &Context, _: bool) {
        unsync::collect();
    }

    /// Collects while the garbage is still in cache.
    pub fn eager() -> impl Collector {
        unsync::set_collect_condition(|info| info.n_gcs_dropped_since_last_collect() > 2_000);
        new()
    }

    collector!();
}

pub mod cc {
    use rust_cc::{Cc as Gc, Finalize, Trace};
    use std::cell::RefCell as Cell;
    use std::num::NonZeroUsize;

    type Context = ();

    #[derive(Trace, Finalize)]
    struct Tree {
        left: Option<Gc<Tree>>,
        right: Option<Gc<Tree>>,
        #[rust_cc(ignore)]
        _token: Token,
    }

    #[derive(Trace, Finalize)]
    struct Ring {
        next: Cell<Option<Gc<Ring>>>,
        #[rust_cc(ignore)]
        _token: Token,
    }

    fn alloc<T: Trace>(_: &Context, value: T) -> Gc<T> {
        Gc::new(value)
    }

    fn collect(_: &Context, _: bool) {
        rust_cc::collect_cycles();
    }

    /// Collects while the garbage is still in cache.
    pub fn eager() -> impl Collector {
        let threshold = NonZeroUsize::new(2_000);
        rust_cc::config::config(|config| config.set_buffered_objects_threshold(threshold))
            .expect("no collection is running");
        new()
    }

    collector!();
}

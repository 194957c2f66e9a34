//! The heaps that a runtime may collect.
//!
//! A heap can be collected only on its own thread, so each thread lists its own, and the runtime
//! keeps a way to ask each of the others.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpugc_collector::{Depth, Heap, Remote, Request, WeakHeap};

use crate::backend::Process;
use crate::sync::{AtomicBool, Mutex, thread_local};
use crate::thread::{self, ThreadId};

/// A runtime's or an attachment's identity.
type Key = u64;

fn new_key() -> Key {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

struct Here {
    runtime: Key,
    attachment: Key,
    heap: WeakHeap,
}

thread_local! {
    static HERE: RefCell<Vec<Here>> = const { RefCell::new(Vec::new()) };
}

struct Anywhere {
    attachment: Key,
    thread: ThreadId,
    thread_name: Arc<str>,
    remote: Remote,
}

pub(crate) struct Heaps {
    runtime: Key,
    any: AtomicBool,
    all: Mutex<Vec<Anywhere>>,
    process: Process,
}

impl Heaps {
    pub(super) fn new() -> Self {
        let (any, all) = (AtomicBool::new(false), Mutex::default());
        Self { runtime: new_key(), any, all, process: Process::current() }
    }

    #[inline]
    pub(super) fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    pub(crate) fn attach(self: &Arc<Self>, heap: &Heap) -> Attached {
        let (runtime, attachment) = (self.runtime, new_key());
        let here = Here { runtime, attachment, heap: heap.downgrade() };
        // A thread that is exiting has no list, and so nothing is attached.
        if self.process.is_current() && HERE.try_with(|list| list.borrow_mut().push(here)).is_ok() {
            let current = std::thread::current();
            let thread_name =
                current.name().map_or_else(|| format!("{:?}", current.id()).into(), Arc::from);
            let mut all = self.all.lock();
            all.push(Anywhere {
                attachment,
                thread: thread::id(),
                thread_name,
                remote: heap.remote(),
            });
            self.any.store(true, Relaxed);
        }
        Attached { heaps: Arc::clone(self), attachment, on_its_thread: PhantomData }
    }

    /// Visits this thread's heaps. The list is not borrowed meanwhile, since a collection runs
    /// drops that may attach or detach.
    pub(super) fn for_each_here(&self, mut visit: impl FnMut(&Heap)) {
        let mut after = None;
        while let Ok(Some((attachment, heap))) = HERE.try_with(|list| {
            let is_next =
                |here: &&Here| here.runtime == self.runtime && Some(here.attachment) > after;
            list.borrow().iter().find(is_next).map(|here| (here.attachment, here.heap.upgrade()))
        }) {
            after = Some(attachment);
            heap.iter().for_each(&mut visit);
        }
    }

    /// Asks the other threads to collect at their next safe points.
    pub(super) fn ask_others(&self, depth: Depth) -> Asked {
        let all = self.all.lock();
        let ask = |other: &Anywhere| {
            (Arc::clone(&other.thread_name), other.remote.clone(), other.remote.request(depth))
        };
        Asked(all.iter().filter(|heap| heap.thread != thread::id()).map(ask).collect())
    }
}

#[derive(Default)]
pub(super) struct Asked(Vec<(Arc<str>, Remote, Request)>);

impl Asked {
    /// The names of the threads that have not answered.
    pub(super) fn silent(&self) -> Vec<String> {
        let silent = self.0.iter().filter(|(_, remote, request)| !remote.answered(request));
        silent.map(|(name, ..)| name.to_string()).collect()
    }
}

/// Keeps a heap attached to a runtime. Made by [`Runtime::attach`](crate::Runtime::attach).
#[must_use = "the heap is detached when this drops"]
pub struct Attached {
    heaps: Arc<Heaps>,
    attachment: Key,
    on_its_thread: PhantomData<*const ()>,
}

impl Drop for Attached {
    fn drop(&mut self) {
        _ = HERE
            .try_with(|list| list.borrow_mut().retain(|here| here.attachment != self.attachment));
        if self.heaps.process.is_current() {
            let mut all = self.heaps.all.lock();
            all.retain(|heap| heap.attachment != self.attachment);
            self.heaps.any.store(!all.is_empty(), Relaxed);
        }
    }
}

impl fmt::Debug for Attached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attached").finish_non_exhaustive()
    }
}

//! The heaps and foreign collectors that a runtime may call on.
//!
//! A heap or a plain hook can run only on its own thread, so each thread lists its own, and the
//! runtime keeps a way to ask each of the others.

mod hooks;
mod pacing;

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpugc_collector::{Depth, Heap, Remote, Request, WeakHeap};

use self::hooks::{PendingRequest, run_hook};
pub use self::hooks::{Polled, Pressure};
pub(crate) use self::pacing::Pacer;
use crate::backend::{Driver, Process};
use crate::shim::{AtomicBool, thread_local};
use crate::sync::{Mutex, Rank};
use crate::thread::{self, ThreadId};

/// A runtime's or an attachment's identity.
type Key = u64;

fn new_key() -> Key {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

fn thread_name() -> Arc<str> {
    let current = std::thread::current();
    current.name().map_or_else(|| format!("{:?}", current.id()).into(), Arc::from)
}

#[derive(Clone)]
enum LocalCollector {
    Heap(WeakHeap),
    Hook(Rc<dyn Fn(Pressure)>, Arc<PendingRequest>),
}

struct LocalEntry {
    runtime: Key,
    attachment: Key,
    collector: LocalCollector,
}

thread_local! {
    static LOCAL: RefCell<Vec<LocalEntry>> = const { RefCell::new(Vec::new()) };
}

/// How any thread reaches a collector.
enum Contact {
    Heap(Remote),
    Hook(Arc<PendingRequest>),
    Polled(Arc<PendingRequest>),
    Shared(Arc<dyn Fn(Pressure) + Send + Sync>),
}

struct Entry {
    attachment: Key,
    thread: ThreadId,
    thread_name: Arc<str>,
    contact: Contact,
}

pub(crate) struct Collectors {
    runtime: Key,
    any: AtomicBool,
    all: Mutex<Vec<Entry>>,
    process: Process,
}

impl Collectors {
    pub(crate) fn new() -> Self {
        let (any, all) = (AtomicBool::new(false), Mutex::with_default(Rank::Collectors));
        Self { runtime: new_key(), any, all, process: Process::current() }
    }

    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    /// Whether some collector cannot be run from this thread, but only asked.
    fn any_deferred(&self) -> bool {
        self.all.lock().iter().any(|other| match other.contact {
            Contact::Heap(_) | Contact::Hook(_) => other.thread != thread::id(),
            Contact::Polled(_) => true,
            Contact::Shared(_) => false,
        })
    }

    pub(crate) fn attach_heap(self: &Arc<Self>, heap: &Heap) -> Attached {
        self.attach(Some(LocalCollector::Heap(heap.downgrade())), Contact::Heap(heap.remote()))
    }

    pub(crate) fn attach_hook(self: &Arc<Self>, hook: Rc<dyn Fn(Pressure)>) -> Attached {
        let pending = Arc::new(PendingRequest::new());
        self.attach(Some(LocalCollector::Hook(hook, Arc::clone(&pending))), Contact::Hook(pending))
    }

    pub(crate) fn attach_shared(
        self: &Arc<Self>,
        hook: Arc<dyn Fn(Pressure) + Send + Sync>,
    ) -> SharedHook {
        SharedHook { _listed: self.list(new_key(), Contact::Shared(hook)) }
    }

    pub(crate) fn attach_polled(self: &Arc<Self>) -> Polled {
        let pending = Arc::new(PendingRequest::new());
        Polled { _attached: self.attach(None, Contact::Polled(Arc::clone(&pending))), pending }
    }

    fn attach(self: &Arc<Self>, local: Option<LocalCollector>, contact: Contact) -> Attached {
        let (runtime, attachment) = (self.runtime, new_key());
        let here = local.map(|collector| LocalEntry { runtime, attachment, collector });
        // A thread that is exiting has no list, and so nothing is attached.
        let listed = match LOCAL.try_with(|list| list.borrow_mut().extend(here)) {
            Ok(()) => self.list(attachment, contact),
            Err(_) => Listed { collectors: Arc::clone(self), attachment },
        };
        Attached { listed, on_its_thread: PhantomData }
    }

    fn list(self: &Arc<Self>, attachment: Key, contact: Contact) -> Listed {
        if self.process.is_current() {
            // Nobody waits for a shared hook's thread, which may be too far into exiting to name.
            let thread_name =
                if matches!(contact, Contact::Shared(_)) { "".into() } else { thread_name() };
            let mut all = self.all.lock();
            all.push(Entry { attachment, thread: thread::id(), thread_name, contact });
            self.any.store(true, Relaxed);
        }
        Listed { collectors: Arc::clone(self), attachment }
    }

    /// Visits those attached before the call. The list, which is in key order, is not borrowed
    /// during a visit, since a collector may attach or detach.
    fn for_each_here(&self, mut visit: impl FnMut(LocalCollector)) {
        let (mut after, mut last) = (None, None);
        while let Ok(Some((attachment, collector))) = LOCAL.try_with(|list| {
            let list = list.borrow();
            let last = *last.get_or_insert(list.last()?.attachment);
            let rest = &list[list.partition_point(|here| Some(here.attachment) <= after)..];
            let next = rest.iter().find(|here| here.runtime == self.runtime)?;
            (next.attachment <= last).then(|| (next.attachment, next.collector.clone()))
        }) {
            after = Some(attachment);
            visit(collector);
        }
    }

    pub(crate) fn heaps_here(&self) -> Vec<Heap> {
        let mut heaps = Vec::new();
        self.for_each_here(|collector| {
            if let LocalCollector::Heap(heap) = collector {
                heaps.extend(heap.upgrade());
            }
        });
        heaps
    }

    /// Runs the collections that other threads have asked of this one.
    pub(crate) fn answer(&self, driver: &Driver) {
        self.for_each_here(|collector| match collector {
            LocalCollector::Heap(heap) => heap.upgrade().iter().for_each(Heap::safepoint),
            LocalCollector::Hook(hook, pending) => {
                pending.answer(|pressure| run_hook(hook, pressure, driver));
            }
        });
    }

    /// Runs every collector that this thread can, and asks the others. Returns the objects that
    /// this thread's heaps freed, and what was asked of other threads.
    pub(crate) fn collect(&self, pressure: Pressure, driver: &Driver) -> (usize, Asked) {
        let (mut asked, mut shared) = (Vec::new(), Vec::new());
        for Entry { thread, thread_name, contact, .. } in self.all.lock().iter() {
            let elsewhere = *thread != thread::id();
            let awaited = match contact {
                Contact::Heap(remote) if elsewhere => {
                    Awaited::Heap(remote.clone(), remote.request(pressure.depth))
                }
                Contact::Hook(pending) | Contact::Polled(pending) if elsewhere => {
                    Awaited::Foreign(Arc::clone(pending), pending.post(pressure))
                }
                // This thread cannot poll until the allocation is over, so there is no use waiting.
                Contact::Polled(pending) => {
                    pending.post(pressure);
                    continue;
                }
                Contact::Shared(hook) => {
                    shared.push(Arc::clone(hook));
                    continue;
                }
                Contact::Heap(_) | Contact::Hook(_) => continue,
            };
            asked.push((Arc::clone(thread_name), awaited));
        }
        // Foreign collectors go first, since what they free may be all that holds a heap's garbage.
        for hook in shared {
            run_hook(hook, pressure, driver);
        }
        self.for_each_here(|collector| {
            if let LocalCollector::Hook(hook, _) = collector {
                run_hook(hook, pressure, driver);
            }
        });
        let mut objects = 0;
        self.for_each_here(|collector| {
            if let LocalCollector::Heap(heap) = collector
                && let Some(heap) = heap.upgrade()
            {
                let full = pressure.depth == Depth::Full;
                objects += if full { heap.collect() } else { heap.collect_young() }.freed_objects;
            }
        });
        (objects, Asked(asked))
    }
}

enum Awaited {
    Heap(Remote, Request),
    Foreign(Arc<PendingRequest>, u64),
}

#[derive(Default)]
pub(crate) struct Asked(Vec<(Arc<str>, Awaited)>);

impl Asked {
    /// The names of the threads that have not answered.
    pub(crate) fn silent(&self) -> Vec<String> {
        let silent = self.0.iter().filter(|(_, awaited)| match awaited {
            Awaited::Heap(remote, request) => !remote.answered(request),
            Awaited::Foreign(pending, number) => !pending.has_answered(*number),
        });
        silent.map(|(name, _)| name.to_string()).collect()
    }
}

/// Keeps a heap or a hook attached to a runtime. Made by
/// [`Runtime::attach`](crate::Runtime::attach) and its like.
#[must_use = "it is detached when this drops"]
pub struct Attached {
    listed: Listed,
    on_its_thread: PhantomData<*const ()>,
}

/// Keeps a hook that any thread can run attached to a runtime. Made by
/// [`Runtime::attach_shared_hook`](crate::Runtime::attach_shared_hook).
#[must_use = "it is detached when this drops"]
pub struct SharedHook {
    _listed: Listed,
}

/// A collector's place in the runtime's list.
struct Listed {
    collectors: Arc<Collectors>,
    attachment: Key,
}

impl Drop for Attached {
    /// A hook's own drop is user code, so it runs once the list is free.
    fn drop(&mut self) {
        let _here = LOCAL.try_with(|list| {
            let mut list = list.borrow_mut();
            let position =
                list.iter().position(|here| here.attachment == self.listed.attachment)?;
            Some(list.remove(position))
        });
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        if !self.collectors.process.is_current() {
            return;
        }
        let mut all = self.collectors.all.lock();
        let position = all.iter().position(|other| other.attachment == self.attachment);
        let removed = position.map(|position| all.remove(position));
        self.collectors.any.store(!all.is_empty(), Relaxed);
        drop(all);
        if let Some(Contact::Hook(pending) | Contact::Polled(pending)) =
            removed.map(|gone| gone.contact)
        {
            pending.close();
        }
    }
}

impl fmt::Debug for Attached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attached").finish_non_exhaustive()
    }
}

impl fmt::Debug for SharedHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedHook").finish_non_exhaustive()
    }
}

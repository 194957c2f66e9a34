//! Wakes the tasks that await tickets.
//!
//! A callback on a stream would hold up the stream's later work. So one thread polls the events, for
//! as long as any task is waiting, and no executor has to do anything special.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;
use std::{mem, thread};

use parking_lot::Mutex;

use super::DeviceState;
use crate::backend::exit::ExitDelay;
use crate::error::{Error, Result};
use crate::order::{Poller, Stamp};
use crate::tuning::{LONGEST_NAP, SHORTEST_NAP, TICKET_NAP_SHARE};

/// One task's wait, which ends if this is dropped.
pub(crate) struct Awaited {
    stamp: Stamp,
    since: Instant,
    /// `None` once the task has been woken.
    waker: Mutex<Option<Waker>>,
}

#[derive(Default)]
pub(super) struct Wakers {
    new: Vec<Weak<Awaited>>,
    poller: Option<thread::Thread>,
}

impl DeviceState {
    /// Has `waker` woken once the work is done. `awaited` is the result of an earlier call, if any.
    pub(crate) fn wake_after(
        self: &Arc<Self>,
        stamp: Stamp,
        waker: &Waker,
        awaited: Option<Arc<Awaited>>,
    ) -> Result<Arc<Awaited>> {
        let mut waker = Some(waker.clone());
        if let Some(awaited) = awaited {
            let mut waiting = awaited.waker.lock();
            if waiting.is_some() {
                mem::swap(&mut *waiting, &mut waker);
                drop(waiting);
                return Ok(awaited);
            }
        }
        let awaited = Arc::new(Awaited { stamp, since: Instant::now(), waker: Mutex::new(waker) });
        let mut wakers = self.wakers.lock();
        match &wakers.poller {
            Some(poller) => poller.unpark(),
            None => {
                ExitDelay::install();
                let (memory, thread) = (Arc::downgrade(self), thread::Builder::new());
                let started = thread.name("gpugc-tickets".into()).spawn(move || poll(&memory));
                let started = started.map_err(|error| Error::io("starting a thread", error))?;
                wakers.poller = Some(started.thread().clone());
            }
        }
        wakers.new.push(Arc::downgrade(&awaited));
        Ok(awaited)
    }
}

/// Each waiting ticket keeps the runtime alive, so this need not.
fn poll(memory: &Weak<DeviceState>) {
    let mut waiting = Vec::new();
    while let Some((delay, memory)) = ExitDelay::new().zip(memory.upgrade()) {
        let mut wakers = memory.wakers.lock();
        waiting.append(&mut wakers.new);
        if waiting.is_empty() {
            wakers.poller = None;
            return;
        }
        drop(wakers);
        let (mut poller, mut nap) = (Poller::new(&memory.order, None), LONGEST_NAP);
        let (done, pending): (Vec<_>, Vec<_>) =
            waiting.iter().filter_map(Weak::upgrade).partition(|it: &Arc<Awaited>| {
                // After a fault the task gets the error.
                !memory.driver().is_usable() || poller.is_past(it.stamp)
            });
        pending.iter().for_each(|it| nap = nap.min(it.since.elapsed() / TICKET_NAP_SHARE));
        waiting = pending.iter().map(Arc::downgrade).collect();
        drop((memory, delay));
        // Waking a task, and dropping its waker, are user code.
        crate::log::emit(move || drop(pending));
        for awaited in done {
            let waker = awaited.waker.lock().take();
            crate::log::emit(move || waker.into_iter().for_each(Waker::wake));
        }
        thread::park_timeout(nap.max(SHORTEST_NAP));
    }
}

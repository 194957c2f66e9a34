//! Page-locks slabs of one size in the background.
//!
//! Its owner orders slabs and later collects them. The thread starts with the first order, and
//! knows only the device, so it takes none of the runtime's locks and keeps no runtime alive. It
//! reports nothing either: a refusal or an error is collected like a slab.
//!
//! On the simulator, whose calls must come in a repeatable order, an order is filled at once.

use std::mem;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex};

use super::exit::ExitDelay;
use super::{Address, Driver, Process};
use crate::error::Result;
use crate::log::DeferredLogs;

/// What became of one order. `None` if it was refused or cancelled.
pub(crate) type Delivery = Result<Option<Address>>;

pub(crate) struct PageLocker {
    shared: Arc<Shared>,
    process: Process,
}

struct Shared {
    slab_len: usize,
    orders: Mutex<Orders>,
    changed: Condvar,
}

#[derive(Default)]
struct Orders {
    waiting: usize,
    in_progress: bool,
    delivered: Vec<Delivery>,
    thread: Option<JoinHandle<()>>,
    stopped: bool,
}

impl Orders {
    fn cancel_waiting(&mut self) {
        let waiting = mem::take(&mut self.waiting);
        self.delivered.extend((0..waiting).map(|_| Ok(None)));
    }
}

impl PageLocker {
    pub(crate) fn new(slab_len: usize) -> Self {
        let shared = Shared { slab_len, orders: Mutex::default(), changed: Condvar::new() };
        Self { shared: Arc::new(shared), process: Process::current() }
    }

    /// Orders slabs, each of which gets exactly one delivery.
    pub(crate) fn order(&self, slabs: usize, driver: &Driver) {
        let shared = &self.shared;
        if driver.info().repeatable {
            for _ in 0..slabs {
                let delivery = shared.fill_order(driver);
                shared.orders.lock().delivered.push(delivery);
            }
            return;
        }
        let mut orders = shared.orders.lock();
        orders.waiting += slabs;
        if orders.thread.is_none() {
            ExitDelay::install();
            let (shared, driver) = (Arc::clone(shared), driver.for_another_thread());
            let thread = thread::Builder::new().name("gpugc-page-lock".into());
            match thread.spawn(move || shared.serve(&driver)) {
                Ok(thread) => orders.thread = Some(thread),
                Err(_) => orders.cancel_waiting(),
            }
        }
        shared.changed.notify_all();
    }

    /// The deliveries since the last call.
    pub(crate) fn collect(&self) -> Vec<Delivery> {
        mem::take(&mut self.shared.orders.lock().delivered)
    }

    /// Waits until there is a delivery to collect, or none is to come.
    pub(crate) fn wait(&self) {
        self.shared.changed.wait_while(&mut self.shared.orders.lock(), |orders| {
            orders.delivered.is_empty() && (orders.in_progress || orders.waiting > 0)
        });
    }

    /// Cancels the orders that have not been begun, and waits for the one that has.
    pub(crate) fn cancel(&self) {
        let mut orders = self.shared.orders.lock();
        orders.cancel_waiting();
        self.shared.changed.notify_all();
        while orders.in_progress {
            self.shared.changed.wait(&mut orders);
            orders.cancel_waiting();
        }
    }

    /// Ends the thread for good.
    pub(crate) fn stop(&self) {
        let mut orders = self.shared.orders.lock();
        orders.cancel_waiting();
        orders.stopped = true;
        let thread = orders.thread.take();
        drop(orders);
        self.shared.changed.notify_all();
        if let Some(thread) = thread {
            _ = thread.join();
        }
    }
}

impl Drop for PageLocker {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.stop();
        }
    }
}

impl Shared {
    fn fill_order(&self, driver: &Driver) -> Delivery {
        driver.call(|device| device.allocate_page_locked(self.slab_len))
    }

    fn serve(&self, driver: &Driver) {
        // A subscriber may call back in, and wait for a lock whose holder is waiting for a slab.
        let _logs = DeferredLogs::new();
        loop {
            let mut orders = self.orders.lock();
            self.changed.wait_while(&mut orders, |orders| orders.waiting == 0 && !orders.stopped);
            if orders.stopped {
                return;
            }
            orders.waiting -= 1;
            orders.in_progress = true;
            drop(orders);
            let delivery = ExitDelay::new().map_or(Ok(None), |_delay| self.fill_order(driver));
            let mut orders = self.orders.lock();
            if !matches!(delivery, Ok(Some(_))) {
                orders.cancel_waiting();
            }
            orders.delivered.push(delivery);
            orders.in_progress = false;
            self.changed.notify_all();
        }
    }
}

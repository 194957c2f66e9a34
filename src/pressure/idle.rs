//! A thread that gives back dead blocks and unused host memory while the runtime allocates nothing.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::reclaim::purge;
use crate::error::{Error, Result};
use crate::memory::DeviceState;

pub(crate) struct IdleTrim(Option<(Sender<()>, JoinHandle<()>)>);

impl IdleTrim {
    pub(crate) fn start(memory: &Arc<DeviceState>, period: Duration) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let memory = Arc::clone(memory);
        let watch = move || {
            let allocations = || {
                let taken = memory.pool().taken;
                taken + memory.nurseries.totals().hits + memory.host_usage().takes
            };
            let mut last = allocations();
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout)
                && memory.driver().check().is_ok()
            {
                let now = allocations();
                if std::mem::replace(&mut last, now) == now {
                    memory.driver().in_cleanup(purge(&memory).and_then(|_| memory.trim_host()));
                }
            }
        };
        let spawned = thread::Builder::new().name("gpugc-idle-trim".into()).spawn(watch);
        let thread = spawned.map_err(|error| Error::bad_setting("idle_trim", error))?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for IdleTrim {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // A purge can drop a stream's owner, which may hold the runtime's last handle.
            if thread.thread().id() != thread::current().id() {
                _ = thread.join();
            }
        }
    }
}

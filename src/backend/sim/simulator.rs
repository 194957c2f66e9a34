//! The simulator's handle, and the state that its clones share behind one lock.

use std::fmt;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::call::{Fate, Script};
use super::gpu::Gpu;
use super::peers::Loan;
use super::{Call, Checked, SimulatorBuilder, Stop};
use crate::backend::fork::Process;
use crate::error::{Error, Result};

/// Simulated devices that run work late, in a seeded order, and report every misuse.
///
/// A race, a use of memory that is gone, a dead handle, a wrong context or a call that is forbidden
/// during capture is a *violation*. The device then answers with [`Error::Fault`], as after a real
/// fault, and its queued work never runs. What it handed out can still be given back.
///
/// On one thread, the same seed and the same calls give the same run. Clones share the devices.
/// A kernel runs inside some later call, so it must not call the simulator or a runtime on it.
///
/// ```
/// use gpugc::sim::{Call, Simulator};
///
/// let sim = Simulator::builder().seed(7).memory(1 << 30).build()?;
/// sim.refuse_nth(Call::Map, 3);
/// let stream = sim.stream(0)?;
/// assert_eq!(sim.usage(0).streams, 1);
/// drop(stream);
/// assert_eq!(sim.usage(0), Default::default());
/// assert_eq!(sim.violation(), None);
/// # Ok::<(), gpugc::Error>(())
/// ```
#[derive(Clone)]
pub struct Simulator(Arc<Shared>);

struct Shared {
    settings: SimulatorBuilder,
    process: Process,
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) gpus: Vec<Gpu>,
    pub(super) script: Script,
    pub(super) paused: bool,
    pub(super) loans: Vec<Loan>,
    violation: Option<String>,
}

/// What a simulated device has handed out and not got back. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Mapped pages and slabs.
    pub device_bytes: usize,
    /// Reserved addresses, whether mapped or not.
    pub reserved_address_bytes: usize,
    /// Page-locked host memory.
    pub pinned_bytes: usize,
    /// Created streams, with those of [`Simulator::stream`].
    pub streams: usize,
    /// Events.
    pub events: usize,
    /// Captured graphs.
    pub graphs: usize,
    /// Ordinary host memory that a runtime uses in place of page-locked memory.
    pub pageable_bytes: usize,
}

impl Simulator {
    /// One backed device of 80 GiB, with virtual memory in pages of 2 MiB.
    pub fn new(seed: u64) -> Self {
        Self::with(Self::builder().seed(seed))
    }

    /// Starts from the settings of [`new`](Self::new).
    pub fn builder() -> SimulatorBuilder {
        SimulatorBuilder::default()
    }

    pub(super) fn with(settings: SimulatorBuilder) -> Self {
        let gpus = (0..settings.devices).map(|ordinal| Gpu::new(&settings, ordinal)).collect();
        let (script, loans) = Default::default();
        let state = State { gpus, script, paused: false, loans, violation: None };
        Self(Arc::new(Shared { settings, process: Process::current(), state: Mutex::new(state) }))
    }

    /// Makes the `n`th next call of a kind, on any device, fail with [`Error::Driver`] and have no
    /// effect. 1 is the very next call, and 0 none. Any number of failures can be pending.
    pub fn fail_nth(&self, kind: Call, n: u64) {
        self.lock().script.plan(kind, n, Fate::Fail);
    }

    /// Makes the `n`th next call of a kind answer that there is no memory to be had. Only calls
    /// that obtain memory count, so [`Call::Any`] means any of those.
    pub fn refuse_nth(&self, kind: Call, n: u64) {
        self.lock().script.plan(kind, n, Fate::Refuse);
    }

    /// Cancels the failures and refusals that are still pending.
    pub fn clear_failures(&self) {
        self.lock().script.clear();
    }

    /// How many calls of a kind runtimes have made, on all devices, whether or not they succeeded.
    pub fn calls(&self, kind: Call) -> u64 {
        self.lock().script.count(kind)
    }

    /// Lets another process hold `bytes` of a device, or all that is free if that is less.
    /// It does nothing if there is no such device.
    pub fn set_foreign_memory(&self, device: usize, bytes: usize) {
        if let Some(gpu) = self.lock().gpus.get_mut(device) {
            gpu.memory.set_foreign(bytes);
        }
    }

    /// What a device has handed out, which is nothing if there is no such device.
    pub fn usage(&self, device: usize) -> Usage {
        let state = self.lock();
        state.gpus.get(device).map(|gpu| gpu.streams.count(gpu.memory.usage)).unwrap_or_default()
    }

    /// The first violation on any device. A kernel's panic is a fault, but not a violation.
    pub fn violation(&self) -> Option<String> {
        self.lock().violation.clone()
    }

    /// While paused, queries make no progress: work stays in flight until it is synchronised, or
    /// until it is the oldest of more than 4,096 pieces on its device.
    pub fn pause(&self, paused: bool) {
        self.lock().paused = paused;
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    pub(super) fn settings(&self) -> &SimulatorBuilder {
        &self.0.settings
    }

    /// In a forked child, the lock may be held by a thread that no longer exists.
    pub(super) fn forked(&self) -> bool {
        !self.0.process.is_current()
    }

    /// A number for a device's context that no other live one has, and that is not zero.
    pub(super) fn context(&self, ordinal: usize) -> Result<usize> {
        let count = self.settings().devices;
        if ordinal >= count {
            let cause = format!("there is no device {ordinal} among the {count} simulated");
            return Err(Error::bad_setting("device", cause));
        }
        const { assert!(size_of::<Shared>() >= super::builder::MAX_DEVICES) };
        Ok(Arc::as_ptr(&self.0).addr() + ordinal)
    }
}

impl fmt::Debug for Simulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Simulator").field(self.settings()).finish()
    }
}

impl State {
    /// Carries out a call, and turns a violation or a kernel's panic into the device's fault.
    pub(super) fn perform<T>(
        &mut self,
        ordinal: usize,
        call: Call,
        body: impl FnOnce(&mut Gpu) -> Checked<T>,
    ) -> Result<T> {
        let gpu = &mut self.gpus[ordinal];
        if let Some(fault) = gpu.fault().filter(|_| !call.survives_fault()) {
            return Err(Error::Fault(fault.clone()));
        }
        let outcome = body(gpu).and_then(|value| gpu.tidy().map(|()| value));
        self.end_loans();
        let cause = match outcome {
            Ok(value) => return Ok(value),
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Panic(cause)) => cause,
            Err(Stop::Violation(cause)) => {
                let cause = format!("{} on simulated device {ordinal}: {cause}", call.name());
                self.violation.get_or_insert_with(|| cause.clone());
                cause
            }
        };
        Err(Error::Fault(self.gpus[ordinal].halt(cause)))
    }
}

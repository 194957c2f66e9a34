//! The settings of a simulator.

use super::Simulator;
use crate::backend::os;
use crate::error::{Error, Result};

/// Each device's made-up addresses and handles carry its ordinal in their high bits.
pub(super) const MAX_DEVICES: usize = 64;

/// Describes the devices of a [`Simulator`], which are all alike.
#[derive(Clone, Debug)]
#[must_use]
pub struct SimulatorBuilder {
    pub(super) seed: u64,
    pub(super) devices: usize,
    pub(super) memory: usize,
    pub(super) granularity: usize,
    pub(super) virtual_memory: bool,
    pub(super) backed: bool,
    pub(super) integrated: bool,
}

impl Default for SimulatorBuilder {
    fn default() -> Self {
        Self {
            seed: 0,
            devices: 1,
            memory: 80 << 30,
            granularity: 2 << 20,
            virtual_memory: true,
            backed: true,
            integrated: false,
        }
    }
}

impl SimulatorBuilder {
    /// Decides when queued work runs, and in which order. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The number of devices, from 1 (the default) to 64.
    pub fn devices(self, devices: usize) -> Self {
        Self { devices, ..self }
    }

    /// The bytes of memory on each device; 80 GiB by default. The host pays only for those touched.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: bytes, ..self }
    }

    /// The smallest page; 2 MiB by default. It is a power of two, and at least the host's page
    /// size, or 256 if the devices are not [`backed`](Self::backed).
    pub fn granularity(self, bytes: usize) -> Self {
        Self { granularity: bytes, ..self }
    }

    /// Whether the devices can map pages into reserved addresses, as they do by default.
    /// If not, they hand out only plain slabs.
    pub fn virtual_memory(self, virtual_memory: bool) -> Self {
        Self { virtual_memory, ..self }
    }

    /// Whether device memory holds bytes, as it does by default. If not, it costs the host nothing,
    /// copies carry nothing and kernels are not run. Every check is still made.
    pub fn backed(self, backed: bool) -> Self {
        Self { backed, ..self }
    }

    /// Whether the devices share the host's memory, as a Jetson's does; by default they do not.
    /// Such a device reports all that the page cache holds as used, which here is all that is free.
    pub fn integrated(self, integrated: bool) -> Self {
        Self { integrated, ..self }
    }

    /// Makes the simulator.
    ///
    /// # Errors
    ///
    /// [`Error::BadSetting`] if a setting is out of its range.
    pub fn build(self) -> Result<Simulator> {
        let Self { devices, granularity, .. } = self;
        if !(1..=MAX_DEVICES).contains(&devices) {
            let cause = format!("{devices} is not from 1 to {MAX_DEVICES}");
            return Err(Error::bad_setting("devices", cause));
        }
        if self.memory == 0 {
            return Err(Error::bad_setting("memory", "a device needs at least one byte"));
        }
        let least = if self.backed { os::page_size() } else { 256 };
        if !granularity.is_power_of_two() || granularity < least {
            let cause = format!("{granularity} is not a power of two of at least {least}");
            return Err(Error::bad_setting("granularity", cause));
        }
        Ok(Simulator::with(self))
    }
}

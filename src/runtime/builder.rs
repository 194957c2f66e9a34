//! A runtime's settings.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaContext;

use super::Runtime;
use crate::backend::cuda::CudaDevice;
use crate::backend::host::HostDevice;
use crate::backend::sim::Simulator;
use crate::backend::{Device, DeviceInfo, Driver, os};
use crate::error::{Error, Result};
use crate::memory::DeviceState;
use crate::pressure::{Eviction, IdleTrim, Ladder, ResourceOwner, Settings};
use crate::size::Bytes;
use crate::space::Limits;
use crate::spill::{Disk, Spills};
use crate::trace::AllocationLog;
use crate::tuning::{
    DEFAULT_PATIENCE, DISK_SLACK_SHARE, LARGEST_BAND, LARGEST_DEFAULT_PAGE, LARGEST_LOADED_WHOLE,
    PAGES_PER_BUDGET,
};

const LARGEST_PAGE: usize = 1 << 30;

/// A device, its kind, and why that is not CUDA if `Auto` fell back.
type Opened = (Box<dyn Device>, Backend, Option<Arc<str>>);

/// Where arrays live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// [`Cuda`](Self::Cuda) if there is a driver and a device, else [`Host`](Self::Host).
    #[default]
    Auto,
    /// An NVIDIA GPU.
    Cuda,
    /// Host memory. Work runs at once, and guards give slices.
    Host,
    /// A [`Simulator`], which checks every access.
    Sim,
}

const NAMES: [(Backend, &str); 4] = [
    (Backend::Auto, "auto"),
    (Backend::Cuda, "cuda"),
    (Backend::Host, "host"),
    (Backend::Sim, "sim"),
];

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES.iter().find(|(backend, _)| backend == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_backend(text).map_err(|cause| Error::bad_setting("backend", cause))
    }
}

pub(super) fn parse_backend(text: &str) -> Result<Backend, String> {
    let named = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
    named
        .map(|&(backend, _)| backend)
        .ok_or_else(|| format!("{text:?} is not auto, cuda, host or sim"))
}

/// Settings for a [`Runtime`]. Made by [`Runtime::builder`].
///
/// `GPUGC_BACKEND`, `GPUGC_BUDGET`, `GPUGC_EVICTION`, `GPUGC_STRESS`, `GPUGC_LOG_FILE` and
/// `GPUGC_LOG_USES` in the environment override the settings of those names.
///
/// ```
/// let rt = gpugc::Runtime::builder().budget(2 << 30).evict(false).build()?;
/// assert_eq!(rt.stats().reserved_bytes, 0);
/// # Ok::<(), gpugc::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    backend: Backend,
    device: usize,
    context: Option<Arc<CudaContext>>,
    simulator: Option<Simulator>,
    budget: Option<usize>,
    headroom: Option<usize>,
    nursery_limit: Option<usize>,
    spill_limit: Option<usize>,
    disk: Option<(PathBuf, usize)>,
    page_size: Option<usize>,
    patience: Option<Duration>,
    largest_loaded_whole: Option<usize>,
    idle_trim: Option<Duration>,
    log_file: Option<PathBuf>,
    log_uses: bool,
    timeline: bool,
    eviction: Eviction,
    no_eviction: bool,
    no_virtual_memory: bool,
    no_environment: bool,
    stress: bool,
}

impl Builder {
    /// Where arrays live. The default is [`Backend::Auto`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// Which device of the CUDA driver or the simulator. The default is the first. On a machine
    /// with a GPU, one that does not exist is an error, even under [`Backend::Auto`].
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: ordinal, ..self }
    }

    /// Uses the caller's CUDA context, and so its device.
    pub fn context(self, context: Arc<CudaContext>) -> Self {
        Self { backend: Backend::Cuda, context: Some(context), ..self }
    }

    /// Uses the caller's simulator, through which a test can inject faults and look for leaks.
    pub fn simulator(self, simulator: &Simulator) -> Self {
        Self { backend: Backend::Sim, simulator: Some(simulator.clone()), ..self }
    }

    /// The bytes of device memory that the runtime may hold, used in whole pages. The default is
    /// what the device can give, and half the machine's memory on the host back end.
    pub fn budget(self, bytes: usize) -> Self {
        Self { budget: Some(bytes), ..self }
    }

    /// Whether idle arrays go to the host when memory runs short, or are dropped if a
    /// [recipe](Runtime::compute) can make them again. The default is yes.
    pub fn evict(self, evict: bool) -> Self {
        Self { no_eviction: !evict, ..self }
    }

    /// The bytes of device memory to leave free for libraries and other processes. The default is
    /// 128 MiB on CUDA, where the driver needs some itself, and otherwise none.
    pub fn headroom(self, bytes: usize) -> Self {
        Self { headroom: Some(bytes), ..self }
    }

    /// The bytes of dead blocks that each stream's nursery may keep. By default only the budget
    /// limits them, since nurseries are drained before reserved memory grows.
    pub fn nursery_limit(self, bytes: usize) -> Self {
        Self { nursery_limit: Some(bytes), ..self }
    }

    /// How the arrays to evict are chosen. The default is [`Eviction::Predictive`].
    pub fn eviction(self, eviction: Eviction) -> Self {
        Self { eviction, ..self }
    }

    /// The bytes of host memory that evicted arrays may take. The default is half the memory of the
    /// machine or of the process's tightest control group, and a quarter on the host back end.
    /// Bringing an array back can exceed it by about one array, and the inputs that are retained
    /// for dropped arrays do not count. The memory is page-locked, that excess too, unless the
    /// driver page-locks no more.
    pub fn spill_limit(self, bytes: usize) -> Self {
        Self { spill_limit: Some(bytes), ..self }
    }

    /// Lets the oldest spills go on to a disk once the [spill limit](Self::spill_limit) is reached, up
    /// to `limit` bytes. They go in one file in `folder` that has no name, so it never outlives the
    /// process. A spill passes through the host's memory, and so can exceed that limit for a while,
    /// by one array and up to 64 MiB.
    pub fn disk(self, folder: impl Into<PathBuf>, limit: usize) -> Self {
        Self { disk: Some((folder.into(), limit)), ..self }
    }

    /// The size of the pages that are mapped: a power of two up to 1 GiB, raised to the device's
    /// smallest (2 MiB on CUDA). The default is about 1/512 of the budget, up to 32 MiB. Small
    /// pages waste less around pinned arrays, and take longer to map.
    pub fn page_size(self, bytes: usize) -> Self {
        Self { page_size: Some(bytes), ..self }
    }

    /// Whether to use the device's virtual memory, if it has any, rather than plain slabs. The
    /// default is yes: with slabs, an allocation can fail though the free bytes would suffice.
    pub fn virtual_memory(self, use_it: bool) -> Self {
        Self { no_virtual_memory: !use_it, ..self }
    }

    /// How long an allocation waits for other threads to end guards or collect their heaps before
    /// it fails, and how long a copy waits for their conflicting guards. The default is two seconds.
    /// A stream can have [its own](crate::Stream::with_patience).
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    /// For this crate's model tests: one follows whole arrays, and the other small windows.
    #[doc(hidden)]
    pub fn largest_loaded_whole(self, bytes: usize) -> Self {
        Self { largest_loaded_whole: Some(bytes), ..self }
    }

    /// Starts a thread that purges the nursery, and gives back unused host memory, after each such
    /// period without an allocation.
    pub fn idle_trim(self, period: Duration) -> Self {
        Self { idle_trim: Some(period), ..self }
    }

    /// Collects attached heaps at every allocation of an array or an object, to expose mistakes in
    /// an embedder. It also runs each [recipe](Runtime::compute) again and compares the bytes. Very
    /// slow.
    pub fn stress(self, stress: bool) -> Self {
        Self { stress, ..self }
    }

    /// Writes every allocation and free to a file in RMM's format, which `gpugc replay` reads. If
    /// writing fails, as on a full disk, one warning goes to standard error and the log stops.
    pub fn log_file(self, path: impl Into<PathBuf>) -> Self {
        Self { log_file: Some(path.into()), ..self }
    }

    /// Makes the [log](Self::log_file) also say which arrays each kernel uses and how long it runs, so
    /// that `gpugc replay` can tell how the program would run in less memory. It slows each guard
    /// by a few microseconds.
    pub fn log_uses(self, log_them: bool) -> Self {
        Self { log_uses: log_them, ..self }
    }

    /// Keeps a [`Timeline`](crate::Timeline), for [`Runtime::timeline`]. It slows each allocation
    /// by about a microsecond, and by more while the number of live arrays grows.
    pub fn timeline(self, keep_one: bool) -> Self {
        Self { timeline: keep_one, ..self }
    }

    /// Whether the environment overrides these settings. The default is yes.
    pub fn environment(self, read_it: bool) -> Self {
        Self { no_environment: !read_it, ..self }
    }

    /// Opens the device. It takes no device memory for arrays yet.
    pub fn build(self) -> Result<Runtime> {
        let settings = if self.no_environment { self } else { self.apply_environment()? };
        if settings.idle_trim.is_some_and(|period| period.is_zero()) {
            return Err(Error::bad_setting("idle_trim", "the period is zero"));
        }
        let (device, backend, fallback) = settings.open()?;
        let info = device.info();
        tracing::info!(%backend, device = info.name, "runtime/open");
        let limits = settings.limits(info)?;
        let spill_limit = settings.spill_limit.unwrap_or_else(|| match info {
            // Spills would take the same memory, so they get only what the budget leaves.
            DeviceInfo { integrated: true, .. } => {
                info.default_budget.saturating_sub(limits.budget)
            }
            DeviceInfo { backed: false, .. } => usize::MAX,
            DeviceInfo { addressable: true, .. } => os::memory_limit() / 4,
            _ => os::memory_limit() / 2,
        });
        let disk = settings.disk.as_ref().map(|(folder, limit)| Disk::create(folder, *limit));
        let slack = (limits.budget / DISK_SLACK_SHARE).min(LARGEST_BAND);
        let spills = Spills::new(spill_limit, disk.transpose()?, slack);
        let patience = settings.patience.unwrap_or(DEFAULT_PATIENCE);
        let nursery_limit = settings.nursery_limit.unwrap_or(usize::MAX);
        let log = settings.log_file.as_deref();
        let log = log.map(|path| AllocationLog::create(path, settings.log_uses)).transpose()?;
        let memory = DeviceState::new(
            Driver::new(device),
            limits,
            nursery_limit,
            spills,
            (patience, settings.largest_loaded_whole.unwrap_or(LARGEST_LOADED_WHOLE)),
            log,
            settings.timeline,
        )?;
        let foreign_at_start = memory.foreign_bytes();
        let idle_trim =
            settings.idle_trim.map(|period| IdleTrim::start(&memory, period)).transpose()?;
        let pressure = Settings {
            evict: !settings.no_eviction,
            eviction: settings.eviction,
            stress: settings.stress,
            patience,
        };
        let ladder = Arc::new(Ladder::new(memory, pressure, idle_trim));
        ladder.register();
        ladder.memory.allocator.get_or_init(|| Arc::<Ladder>::downgrade(&ladder));
        Ok(Runtime {
            resource_owner: Arc::new(ResourceOwner(Arc::clone(&ladder))),
            ladder,
            backend,
            fallback,
            foreign_at_start,
        })
    }

    fn open(&self) -> Result<Opened> {
        let cuda = || match &self.context {
            Some(context) => CudaDevice::adopt(Arc::clone(context)),
            None => CudaDevice::open(self.device),
        };
        Ok(match self.backend {
            Backend::Host => (Box::new(HostDevice::new()), Backend::Host, None),
            Backend::Sim => {
                let simulator = self.simulator.clone().unwrap_or_else(|| Simulator::new(0));
                (Box::new(simulator.open(self.device)?), Backend::Sim, None)
            }
            Backend::Auto | Backend::Cuda => match cuda() {
                // Where there is a GPU, asking for one that is not there is a mistake to report.
                Err(Error::Unavailable(cause))
                    if self.backend == Backend::Auto
                        && crate::backend::cuda::device_count().unwrap_or(0) == 0 =>
                {
                    (Box::new(HostDevice::new()), Backend::Host, Some(cause))
                }
                opened => (Box::new(opened?), Backend::Cuda, None),
            },
        })
    }

    fn limits(&self, info: &DeviceInfo) -> Result<Limits> {
        let budget = self.budget.unwrap_or(info.default_budget);
        let page = match self.page_size {
            None => 1 << (budget / PAGES_PER_BUDGET).clamp(1, LARGEST_DEFAULT_PAGE).ilog2(),
            Some(page) if page.is_power_of_two() && page <= LARGEST_PAGE => page,
            Some(page) => {
                let cause =
                    format!("{} is not a power of two up to {}", Bytes(page), Bytes(LARGEST_PAGE));
                return Err(Error::bad_setting("page_size", cause));
            }
        };
        let limits = Limits {
            budget,
            headroom: self.headroom.unwrap_or(info.default_headroom),
            page: page.max(info.granularity),
            virtual_memory: info.virtual_memory && !self.no_virtual_memory,
        };
        limits.with_budget(budget)
    }
}

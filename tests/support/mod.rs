//! A runtime with the same few kernels on every back end.

#![allow(dead_code, reason = "each test and benchmark uses a part")]

use std::sync::Arc;

use gpugc::bytemuck::{cast_slice, cast_slice_mut};
use gpugc::cudarc::driver::{CudaModule, LaunchConfig};
use gpugc::cudarc::nvrtc::Ptx;
use gpugc::sim::{Simulator, Usage};
use gpugc::{
    Array, Backend, Builder, Gc, GcCell, Heap, Pin, ReadGuard, Result, Runtime, Stream, Trace,
    WriteGuard,
};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;

/// The words in this many MiB.
pub(crate) const fn mib(count: usize) -> usize {
    count * MIB / 4
}

/// What `fill` writes.
pub(crate) fn pattern(len: usize, seed: u32) -> Vec<u32> {
    let mut words = vec![0; len];
    fill(&mut words, seed);
    words
}

pub(crate) fn fill(to: &mut [u32], seed: u32) {
    for (i, word) in to.iter_mut().enumerate() {
        *word = seed.wrapping_add((i as u32).wrapping_mul(0x9E37_79B1));
    }
}

pub(crate) fn mix(to: &mut [u32], from: &[u32]) {
    for (word, other) in to.iter_mut().zip(from) {
        *word = word.wrapping_mul(31).wrapping_add(*other);
    }
}

pub(crate) fn step(to: &mut [u32]) {
    to.iter_mut().for_each(|word| *word = word.wrapping_mul(3).wrapping_add(1));
}

/// As `assert_eq!`, without printing megabytes.
#[track_caller]
pub(crate) fn assert_words(actual: &[u32], expected: &[u32]) {
    assert_eq!(actual.len(), expected.len());
    if actual != expected {
        let at = actual.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("word {at} of {} is {:#x}, not {:#x}", actual.len(), actual[at], expected[at]);
    }
}

/// An array in a cycle, which only tracing can free.
#[derive(Trace)]
pub(crate) struct Knot {
    pub(crate) next: GcCell<Option<Gc<Knot>>>,
    pub(crate) array: Array<u32>,
}

pub(crate) fn tie(heap: &Heap, array: Array<u32>) -> Gc<Knot> {
    let knot = heap.alloc(Knot { next: GcCell::new(None), array });
    *knot.next.borrow_mut() = Some(knot.clone());
    knot
}

#[derive(Clone)]
pub(crate) struct Rig {
    pub(crate) rt: Runtime,
    pub(crate) simulator: Option<Simulator>,
    /// How long each kernel dawdles on a GPU.
    pub(crate) micros: u32,
    module: Option<Arc<CudaModule>>,
}

impl Rig {
    /// Pages are 2 MiB on every back end, as on a GPU, unless `settings` says otherwise.
    pub(crate) fn new(backend: Backend, settings: impl FnOnce(Builder) -> Builder) -> Self {
        let builder = Runtime::builder().environment(false).backend(backend).page_size(2 * MIB);
        let simulator = (backend == Backend::Sim).then(|| Simulator::new(7));
        let builder = simulator.iter().fold(builder, Builder::simulator);
        Self::around(settings(builder).build().unwrap(), simulator)
    }

    pub(crate) fn with_budget(backend: Backend, budget: usize) -> Self {
        Self::new(backend, |builder| builder.budget(budget))
    }

    pub(crate) fn around(rt: Runtime, simulator: Option<Simulator>) -> Self {
        let ptx = || Ptx::from_src(include_str!("kernels.ptx"));
        let module = rt.cuda().ok().map(|context| context.load_module(ptx()).unwrap());
        let rig = Self { rt, simulator, micros: 0, module };
        // The driver loads a kernel at its first use, which takes memory and may wait.
        for name in ["fill", "mix", "step", "fault"] {
            rig.module.iter().for_each(|module| drop(module.load_function(name).unwrap()));
        }
        rig
    }

    pub(crate) fn slow(self, micros: u32) -> Self {
        Self { micros, ..self }
    }

    pub(crate) fn stream(&self) -> Stream {
        self.rt.stream().unwrap()
    }

    /// A caller's own stream, adopted. The host back end has none, and gives an ordinary stream.
    pub(crate) fn adopted(&self, kind: Adopted) -> Result<Stream> {
        if kind == Adopted::Raw {
            return self.adopted_raw(());
        }
        if let Some(simulator) = &self.simulator {
            return self.rt.adopt_sim_stream(&match kind {
                Adopted::Legacy => simulator.legacy_stream(0),
                Adopted::PerThread => simulator.per_thread_stream(0),
                _ => simulator.stream(0),
            }?);
        }
        let Ok(context) = self.rt.cuda() else { return self.rt.stream() };
        self.rt.adopt_stream(&match kind {
            Adopted::Legacy => context.default_stream(),
            Adopted::PerThread => context.per_thread_stream(),
            _ => context.new_stream().unwrap(),
        })
    }

    /// A new stream, adopted by its handle. It is destroyed when `companion` is dropped.
    pub(crate) fn adopted_raw(&self, companion: impl Send + Sync + 'static) -> Result<Stream> {
        let simulated = self.simulator.as_ref().map(|simulator| simulator.stream(0)).transpose()?;
        let real = self.rt.cuda().ok().map(|context| context.new_stream().unwrap());
        let raw = match (&simulated, &real) {
            (Some(stream), _) => stream.handle(),
            (_, Some(stream)) => stream.cu_stream().cast(),
            _ => std::ptr::without_provenance_mut(0x100),
        };
        // SAFETY: the owner is the stream itself.
        unsafe { self.rt.adopt_raw_stream(raw, (simulated, real, companion)) }
    }

    /// A new array that holds `pattern(len, seed)` once its kernel has run.
    pub(crate) fn filled(&self, len: usize, seed: u32, stream: &Stream) -> Result<Array<u32>> {
        let array = self.rt.alloc(len, stream)?;
        self.fill(&mut array.overwrite(stream)?, seed, stream)?;
        Ok(array)
    }

    #[track_caller]
    pub(crate) fn check(&self, array: &Array<u32>, seed: u32, stream: &Stream) {
        assert_words(&array.to_vec(stream).unwrap(), &pattern(array.len(), seed));
    }

    pub(crate) fn fill(&self, to: &mut WriteGuard<u32>, seed: u32, stream: &Stream) -> Result<()> {
        let len = to.len() as u64;
        match self.rt.backend() {
            Backend::Host => to.host().map(|to| fill(to, seed)),
            Backend::Sim => {
                stream.simulate().output(to).run(move |_, to| fill(cast_slice_mut(to[0]), seed))
            }
            _ => {
                let kernel = self.kernel("fill");
                // SAFETY: the arguments are the kernel's, and it writes `len` words.
                unsafe {
                    stream
                        .launch(&kernel)
                        .arg(to)
                        .arg(&len)
                        .arg(&seed)
                        .arg(&self.micros)
                        .run(self.grid(len))
                }
            }
        }
    }

    /// The two have the same length.
    pub(crate) fn mix(
        &self,
        to: &mut WriteGuard<u32>,
        from: &ReadGuard<u32>,
        stream: &Stream,
    ) -> Result<()> {
        assert_eq!(to.len(), from.len());
        let len = to.len() as u64;
        match self.rt.backend() {
            Backend::Host => to.host().and_then(|to| from.host().map(|from| mix(to, from))),
            Backend::Sim => (stream.simulate().input(from).output(to))
                .run(|from, to| mix(cast_slice_mut(to[0]), cast_slice(from[0]))),
            _ => {
                let kernel = self.kernel("mix");
                // SAFETY: the arguments are the kernel's, and it touches `len` words of each.
                unsafe {
                    stream
                        .launch(&kernel)
                        .arg(to)
                        .arg(from)
                        .arg(&len)
                        .arg(&self.micros)
                        .run(self.grid(len))
                }
            }
        }
    }

    /// The two have the same length.
    pub(crate) fn copy(
        &self,
        to: &mut WriteGuard<u32>,
        from: &ReadGuard<u32>,
        stream: &Stream,
    ) -> Result<()> {
        match self.rt.backend() {
            _ if to.is_empty() => Ok(()),
            Backend::Host => to.copy_from(from.host()?),
            Backend::Sim => (stream.simulate().input(from).output(to))
                .run(|from, to| to[0].copy_from_slice(from[0])),
            _ => Ok(stream.cuda()?.memcpy_dtod(&from.cuda()?, &mut to.cuda()?)?),
        }
    }

    pub(crate) fn step(&self, to: &mut WriteGuard<u32>, stream: &Stream) -> Result<()> {
        // SAFETY: the guard is this stream's, and borrowed mutably.
        unsafe { self.step_at(to.address(), to.len(), stream) }
    }

    /// # Safety
    ///
    /// The pin names the stream and covers `len` words, and no other thread is using them.
    pub(crate) unsafe fn step_pinned(&self, pin: &Pin, len: usize, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for the pin.
        unsafe { self.step_at(pin.address(), len, stream) }
    }

    /// # Safety
    ///
    /// The words are held in place for this stream, and no slice of them is in use.
    unsafe fn step_at(&self, address: u64, len: usize, stream: &Stream) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the words, and the arguments are the kernel's.
        unsafe {
            match self.rt.backend() {
                Backend::Host => {
                    let first = std::ptr::with_exposed_provenance_mut(address as usize);
                    step(std::slice::from_raw_parts_mut(first, len));
                    Ok(())
                }
                Backend::Sim => stream
                    .simulate()
                    .raw_output(address, len * 4)
                    .run(|_, to| step(cast_slice_mut(to[0]))),
                _ => {
                    let (kernel, len) = (self.kernel("step"), len as u64);
                    stream
                        .launch(&kernel)
                        .arg(&address)
                        .arg(&len)
                        .arg(&self.micros)
                        .run(self.grid(len))
                }
            }
        }
    }

    /// Queues a kernel that faults the device.
    pub(crate) fn fault(&self, stream: &Stream) -> Result<()> {
        match self.rt.backend() {
            Backend::Sim => {
                stream.simulate().run(|_, _| std::panic::resume_unwind(Box::new("trap")))
            }
            // SAFETY: the kernel takes no arguments and touches no memory.
            _ => unsafe { stream.launch(&self.kernel("fault")).run(self.grid(1)) },
        }
    }

    pub(crate) fn kernel(&self, name: &str) -> gpugc::cudarc::driver::CudaFunction {
        self.module.as_ref().unwrap().load_function(name).unwrap()
    }

    /// A slow kernel gets few blocks, so that those of other streams run beside it.
    pub(crate) fn grid(&self, len: u64) -> LaunchConfig {
        let blocks = len.div_ceil(256).clamp(1, if self.micros > 0 { 32 } else { 4096 }) as u32;
        LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 }
    }

    /// Device memory in use by anyone, where the back end can tell.
    pub(crate) fn device_bytes(&self) -> usize {
        match (&self.simulator, self.rt.cuda()) {
            (Some(simulator), _) => simulator.usage(0).device_bytes,
            (_, Ok(context)) => context.mem_get_info().map(|(free, total)| total - free).unwrap(),
            _ => self.rt.stats().reserved_bytes,
        }
    }

    /// Checks that everything comes back. Every array and stream must have been dropped.
    #[track_caller]
    pub(crate) fn finish(self) {
        self.rt.perform_gc().unwrap();
        let stats = self.rt.stats();
        assert_eq!(
            (
                stats.reserved_bytes,
                stats.pinned_host_bytes + stats.pageable_host_bytes,
                stats.cleanup_errors
            ),
            (0, 0, 0)
        );
        let simulator = self.simulator.clone();
        drop(self);
        if let Some(simulator) = simulator {
            assert_eq!((simulator.violation(), simulator.usage(0)), (None, Usage::default()));
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Adopted {
    New,
    Raw,
    Legacy,
    PerThread,
}

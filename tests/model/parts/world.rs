//! One case: two runtimes, their arrays, and the verdict on each call.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use gpugc::sim::{Call, Simulator};
use gpugc::{Array, Backend, Error, Eviction, Result, Runtime, Stream};

use super::op::{ENDLESS_DISK, Kind, Op, Settings, Source};
use super::uses::Held;
use crate::contents::{CELLS_PER_PAGE, Cell};
use crate::faults::Faults;
use crate::model::{ALIGNMENT, Access, Effect, Model, Span};
use crate::op::Part;
use crate::support::{KIB, Rig, pattern};
use crate::world::{pick, push, remove, scramble};

const MOST_ARRAYS: usize = 7;
/// How long a kernel dawdles on a GPU.
const MICROS: [u32; 4] = [0, 0, 30, 300];

/// What a run did.
#[derive(Debug, Default)]
pub(super) struct Totals {
    pub(super) operations: u64,
    pub(super) guards_on_windows: u64,
    pub(super) guards_on_arrays_over_the_budget: u64,
    pub(super) copies_over_the_budget: u64,
    pub(super) copies_between_runtimes: u64,
    pub(super) rectangles: u64,
    pub(super) grown_over_half_the_budget: u64,
    pub(super) recomputed_bytes: u64,
    pub(super) audits_with_disk: u64,
    pub(super) calls_under_the_promise: u64,
    pub(super) conflicts: u64,
    pub(super) out_of_memory: u64,
    pub(super) injected_errors: u64,
}

impl Totals {
    pub(super) fn assert_not_vacuous(&self, backend: Backend) {
        let counts = [
            self.guards_on_windows,
            self.guards_on_arrays_over_the_budget,
            self.copies_over_the_budget,
            self.copies_between_runtimes,
            self.rectangles,
            self.grown_over_half_the_budget,
            self.recomputed_bytes,
            self.audits_with_disk,
            self.calls_under_the_promise,
            self.conflicts,
            self.out_of_memory,
            self.injected_errors + u64::from(backend != Backend::Sim),
        ];
        assert!(!counts.contains(&0), "the run missed a path: {self:#?}");
    }
}

#[derive(Clone)]
pub(super) struct View {
    pub(super) array: Array<u32>,
    pub(super) span: Span,
    /// Which runtime it belongs to.
    pub(super) side: usize,
}

pub(super) struct Side {
    pub(super) rig: Rig,
    pub(super) streams: [Stream; 2],
    /// In pages.
    pub(super) budget: usize,
}

pub(super) struct World<'t> {
    /// They borrow the streams of `sides`, and so are declared first.
    pub(super) guards: Vec<Held>,
    pub(super) arrays: Vec<View>,
    pub(super) sides: Box<[Side]>,
    pub(super) model: Model,
    /// The stores that recipes have read.
    pub(super) inputs: Vec<usize>,
    /// The stores that may have shrunk in place, for lack of room, and kept their old storage.
    pub(super) oversized: Vec<usize>,
    pub(super) faults: Faults,
    settings: Settings,
    pub(super) op: Op,
    now: usize,
    pub(super) totals: &'t mut Totals,
}

/// What a call is about to do.
pub(super) struct Plan<'a> {
    pub(super) accesses: &'a [Access],
    /// The bytes that it needs on the device at once.
    pub(super) needs: usize,
    /// It needs its arrays in one piece, so any write guard on them may be a conflict.
    pub(super) needs_whole: bool,
}

impl Settings {
    fn build(&self, backend: Backend) -> (Box<[Side]>, usize) {
        let smallest =
            |backend| Runtime::builder().environment(false).backend(backend).page_size(4 * KIB);
        let probe = if backend == Backend::Sim { Backend::Host } else { backend };
        let page = smallest(probe).build().unwrap().stats().page_bytes;
        let simulator = (backend == Backend::Sim).then(|| {
            let builder = Simulator::builder().seed(self.seed).granularity(page).devices(2);
            builder.memory(256 * page).build().unwrap()
        });
        let side = |number: usize| {
            let mut builder = (smallest(backend).patience(Duration::ZERO))
                .budget(self.budget * page)
                .largest_loaded_whole(page / 4)
                .eviction(if self.lru { Eviction::Lru } else { Eviction::Predictive })
                .virtual_memory(!self.slabs)
                .spill_limit(self.limits.map_or(1 << 40, |(pages, _)| pages * page));
            if let Some((_, Some(pages))) = self.limits {
                builder = builder.disk(std::env::temp_dir(), pages * page);
            }
            if let Some(simulator) = &simulator {
                builder =
                    builder.simulator(simulator).device(number * usize::from(self.two_devices));
            }
            let rig = Rig::around(builder.build().unwrap(), simulator.clone());
            Side { streams: [rig.stream(), rig.stream()], rig, budget: self.budget }
        };
        ([0, 1].map(side).into(), page)
    }
}

impl World<'_> {
    pub(super) fn play(backend: Backend, settings: Settings, ops: &[Op], totals: &mut Totals) {
        let Some(&op) = ops.first() else { return };
        let (sides, page) = settings.build(backend);
        let (model, faults) = (Model::new(page), Faults::new(sides[0].rig.simulator.clone(), page));
        let (guards, arrays, inputs, oversized) = Default::default();
        let mut world = World {
            guards,
            arrays,
            sides,
            model,
            inputs,
            oversized,
            faults,
            settings,
            op,
            now: 0,
            totals,
        };
        for &op in ops {
            (world.op, world.now) = (op, world.now + 1);
            let micros = MICROS[world.seed() as usize % MICROS.len()];
            world.sides.iter_mut().for_each(|side| side.rig.micros = micros);
            let applied = world.dispatch().is_some();
            world.totals.operations += u64::from(applied);
            world.audit();
            world.faults.retire(0);
        }
        world.finish();
    }

    fn dispatch(&mut self) -> Option<()> {
        let Op { kind, parts: [first, second], numbers: [number, ..], .. } = self.op;
        let side = usize::from(number % 4 == 3);
        match kind {
            Kind::New(source) => self.new_array(source, side),
            Kind::Drop => remove(&mut self.arrays, number).map(drop),
            Kind::View => self.view(first).map(|view| self.keep(view)),
            Kind::Free => self.free(&self.view(first)?, number % 2 == 0),
            Kind::Resize => self.resize(pick(&self.arrays, first.0)?),
            Kind::Kernel(mode) => self.kernel(&self.view(first)?, mode),
            Kind::Open(mode) => self.hold(&self.view(first)?, mode),
            Kind::UseGuard => self.use_guard(number),
            Kind::Close => remove(&mut self.guards, number).map(drop),
            Kind::Mix => self.mix(self.pair(first, second)?),
            Kind::Stencil => self.stencil(self.pair(first, second)?),
            Kind::Pinned => self.pinned(&self.view(first)?),
            Kind::Captured => self.captured(&self.view(first)?),
            Kind::Compute => self.compute(&self.view(first)?),
            Kind::Check => self.check(&self.view(first)?),
            Kind::CopyFrom => self.copy_from(&self.view(first)?),
            Kind::Zero => self.zero(&self.view(first)?),
            Kind::Copy => self.copy(self.pair(first, second)?),
            Kind::Upload => self.upload(&self.view(first)?, side),
            Kind::Download => self.download(&self.view(first)?, side),
            Kind::RectangleFrom => self.rectangle_from(&self.view(first)?),
            Kind::RectangleTo => self.rectangle_to(&self.view(first)?),
            Kind::RectangleBetween => self.rectangle_between(self.view(first)?, self.view(second)?),
            Kind::Evict => self.hint(self.view(first)?.array.evict()),
            Kind::Prefetch => {
                let view = self.view(first)?;
                self.hint(view.array.prefetch(self.stream(view.side)))
            }
            Kind::Reclaim if number < 128 => self.hint(self.sides[side].rig.rt.perform_gc()),
            Kind::Reclaim => self.hint(self.sides[side].rig.rt.release_all()),
            Kind::SetBudget => {
                let (pages, rt) = (4 + usize::from(number) % 11, &self.sides[side].rig.rt);
                let result = rt.set_budget(pages * self.model.page);
                self.sides[side].budget = rt.stats().budget_bytes / self.model.page;
                self.hint(result.or_else(|error| match error {
                    Error::BadSetting { .. } if !self.is_promised(side) => Ok(()),
                    error => Err(error),
                }))
            }
            Kind::Fail(_) | Kind::Refuse if !self.settings.faults => None,
            Kind::Fail(Call::Any) => {
                self.faults.inject(Call::Any, 1 + u64::from(number % 64), false)
            }
            Kind::Fail(call) => self.faults.inject(call, 1 + u64::from(number % 8), false),
            Kind::Refuse => self.faults.inject(Call::Any, 1 + u64::from(number % 4), true),
        }
    }

    pub(super) fn seed(&self) -> u32 {
        scramble(self.settings.seed, self.now) as u32
    }

    pub(super) fn stream(&self, side: usize) -> &'static Stream {
        let stream = &self.sides[side].streams[usize::from(self.op.on % 2)];
        // SAFETY: the sides are boxed, and outlive every operation and every guard.
        unsafe { &*std::ptr::from_ref(stream) }
    }

    pub(super) fn keep(&mut self, view: View) {
        push(&mut self.arrays, view, MOST_ARRAYS);
    }

    fn view(&self, Part(array, fractions): Part) -> Option<View> {
        let whole = &self.arrays[pick(&self.arrays, array)?];
        let Some((start, end)) = fractions else { return Some(whole.clone()) };
        let [start, end] = [start, end].map(|at| whole.span.len * usize::from(at) / 255);
        Some(self.slice(whole, start, end - start))
    }

    pub(super) fn slice(&self, view: &View, start: usize, len: usize) -> View {
        let words = self.model.cell_words;
        let array = view.array.slice(start * words..(start + len) * words).unwrap();
        View { array, span: Span { start: view.span.start + start, len, ..view.span }, ..*view }
    }

    /// Two views of the same length. One that is long enough already is left whole.
    fn pair(&self, first: Part, second: Part) -> Option<[View; 2]> {
        let views = [self.view(first)?, self.view(second)?];
        let len = views[0].span.len.min(views[1].span.len);
        Some(views.map(|view| if view.span.len == len { view } else { self.slice(&view, 0, len) }))
    }

    /// From nothing to twice the largest budget.
    pub(super) fn length(&self) -> usize {
        let [_, scale, high, low] = self.op.numbers.map(usize::from);
        (high * 256 + low) % ([1, 4, 8, 8, 12, 28][scale % 6] * CELLS_PER_PAGE)
    }

    fn new_array(&mut self, source: Source, side: usize) -> Option<()> {
        let (span, seed) = (self.model.add(self.length()), self.seed());
        let (rt, words) = (&self.sides[side].rig.rt, span.len * self.model.cell_words);
        let (made, effect) = match source {
            Source::Blank => (rt.alloc(words, self.stream(side)), Effect::Set(Cell::UNSPECIFIED)),
            Source::Zeros => (rt.zeros(words, self.stream(side)), Effect::Set(Cell::ZERO)),
            Source::Shared => {
                (rt.shared_array(Arc::<[u32]>::from(pattern(words, seed))), Effect::Fill(seed))
            }
            Source::File => {
                let (mut file, offset) = (tempfile::tempfile().unwrap(), seed as usize % 7);
                file.write_all(&[0; 7][..offset]).unwrap();
                file.write_all(gpugc::bytemuck::cast_slice(&pattern(words, seed))).unwrap();
                (rt.file_array(file, offset as u64, words), Effect::Fill(seed))
            }
        };
        let needs = self.model.block_bytes(span.store).min(self.budget(side));
        if let Some(array) =
            self.judge(made, side, Plan { accesses: &[], needs, needs_whole: false })
        {
            self.model.apply(span, effect);
            self.model.stores[span.store].original = matches!(effect, Effect::Fill(_));
            self.keep(View { array, span, side });
        }
        Some(())
    }

    /// `original` is true only while it is certain, so any other array is discarded.
    fn free(&mut self, view: &View, keep_original: bool) -> Option<()> {
        let store = &mut self.model.stores[view.span.store];
        if keep_original && store.original {
            view.array.unsafe_free();
        } else {
            view.array.discard();
            (store.freed, store.original) = (true, false);
        }
        Some(())
    }

    pub(super) fn budget(&self, side: usize) -> usize {
        self.sides[side].budget * self.model.page
    }

    /// What a window for these cells may take, or else their small array.
    pub(super) fn room_for(&self, span: Span) -> usize {
        (self.model.bytes(span.len) + 2 * ALIGNMENT).max(self.model.page / 4)
    }

    /// The most storage that an array may have, with any that is spare.
    pub(super) fn storage(&self, store: usize) -> usize {
        if self.oversized.contains(&store) { 1 << 40 } else { 2 * self.model.block_bytes(store) }
    }

    /// Notes a write that may have begun, whether or not its call succeeds.
    pub(super) fn touch(&mut self, span: Span) {
        self.model.stores[span.store].original = false;
    }

    pub(super) fn is_promised(&self, side: usize) -> bool {
        let has_room = self.settings.limits.is_none_or(|(_, disk)| disk == Some(ENDLESS_DISK));
        has_room && !self.settings.slabs && self.guards.iter().all(|held| held.side != side)
    }

    fn has_pageable_memory(&self) -> bool {
        self.sides.iter().any(|side| side.rig.rt.stats().pageable_host_bytes > 0)
    }

    /// For a call that only moves data, and may decline to.
    fn hint<T>(&mut self, result: Result<T>) -> Option<()> {
        match result {
            Ok(_) | Err(Error::OutOfMemory(_) | Error::OutOfHostMemory { .. } | Error::Freed) => {}
            Err(Error::Conflict) if self.guards.iter().any(|held| held.access.writes) => {}
            Err(error) => assert!(self.faults.failed(), "{error}"),
        }
        Some(())
    }

    /// Panics unless the result is one that the plan allows.
    #[track_caller]
    pub(super) fn judge<T>(&mut self, result: Result<T>, side: usize, plan: Plan) -> Option<T> {
        let Plan { accesses, needs, needs_whole } = plan;
        let open = || self.guards.iter().map(|held| &held.access);
        let is_freed = accesses.iter().any(|it| self.model.stores[it.span.store].freed);
        let conflicts = accesses.iter().enumerate().any(|(position, &access)| {
            open().chain(&accesses[..position]).any(|other| other.conflicts_with(access))
        });
        let is_written = |store| open().any(|it| it.writes && it.span.store == store);
        let may_conflict = needs_whole && accesses.iter().any(|it| is_written(it.span.store));
        // A write keeps the old value for a dropped array, which takes the whole array.
        let inputs = accesses.iter().filter(|it| it.writes && self.inputs.contains(&it.span.store));
        let whole: usize = inputs.map(|it| self.storage(it.span.store)).sum();
        let is_promised = self.is_promised(side) && needs + whole <= self.budget(side);
        self.totals.calls_under_the_promise += u64::from(is_promised);
        match result {
            Ok(value) => {
                assert!(!is_freed && !conflicts, "the call succeeded");
                return Some(value);
            }
            Err(Error::Freed) if is_freed => {}
            Err(Error::Conflict) if conflicts || may_conflict => self.totals.conflicts += 1,
            Err(Error::Driver { .. }) if self.faults.failed() => self.totals.injected_errors += 1,
            Err(Error::OutOfMemory(_) | Error::OutOfHostMemory { .. })
                if !is_promised || self.faults.refused() || self.faults.failed() =>
            {
                self.totals.out_of_memory += 1;
            }
            // A recipe that no longer fits on the device needs page-locked memory to run on.
            Err(Error::OutOfMemory(_)) if !self.inputs.is_empty() && self.has_pageable_memory() => {
                self.totals.injected_errors += 1;
            }
            Err(error) => panic!("{error}"),
        }
        None
    }

    fn audit(&mut self) {
        if let Some(violation) = self.sides[0].rig.simulator.as_ref().and_then(Simulator::violation)
        {
            panic!("{violation}");
        }
        // Reading the counters tidies the runtime's books, so they are often left alone.
        for side in (0..2).filter(|_| self.now.is_multiple_of(8)) {
            let stats = self.sides[side].rig.rt.stats();
            assert!(stats.reserved_bytes <= self.budget(side), "{stats:?}");
            let disk = self.settings.limits.and_then(|(_, disk)| disk).unwrap_or(0);
            assert!(stats.disk_bytes <= disk * self.model.page, "{stats:?}");
            assert!(stats.cleanup_errors == 0 || self.faults.ever_fired(), "{stats:?}");
            self.totals.audits_with_disk += u64::from(stats.disk_bytes > 0);
        }
    }

    /// Checks all contents, then drops everything and looks for leaks.
    fn finish(mut self) {
        self.faults.clear();
        self.guards.clear();
        for view in self.arrays.clone() {
            self.check(&view);
        }
        self.arrays.clear();
        for Side { rig, .. } in &self.sides {
            rig.rt.perform_gc().unwrap();
            let stats = rig.rt.stats();
            let on_host =
                stats.pinned_host_bytes + stats.pageable_host_bytes + stats.host_data_bytes;
            assert_eq!((stats.reserved_bytes, on_host, stats.disk_bytes), (0, 0, 0), "{stats:?}");
            self.totals.recomputed_bytes += stats.recomputed_bytes as u64;
        }
        self.sides = Box::default();
        self.faults.assert_all_returned();
    }
}

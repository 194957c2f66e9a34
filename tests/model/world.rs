//! One case: the runtime's objects, each beside its meaning in the model.
//!
//! An operation is a method that returns `None` if it does not apply, as when there is no pin to
//! drop. Each list has a limit, at which a new member pushes an old one out.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::slice::Iter;

use gpugc::{Backend, Runtime, Stream, WeakArray};

use crate::faults::Faults;
use crate::foreign::Garbage;
use crate::graphs::{Captured, Recording};
use crate::guards::Held;
use crate::handles::View;
use crate::knots::Knots;
use crate::ledger::Ledger;
use crate::model::{Access, Model, Span};
use crate::op::Op;
use crate::pins::Pinned;
use crate::resources::{Handle, Kind, kinds};
use crate::run::Totals;
use crate::settings::Settings;
use crate::support::{Adopted, Rig};
use crate::transfers::Buffer;
use crate::verdict::{Forecast, Refusal};

const MOST_STREAMS: usize = 4;
/// How long a kernel dawdles on a GPU.
const MICROS: [u32; 8] = [0, 0, 0, 10, 30, 100, 300, 1000];

pub(crate) struct Queue {
    pub(crate) stream: Stream,
    pub(crate) id: usize,
    pub(crate) adopted: bool,
}

pub(crate) struct World<'t> {
    pub(crate) arrays: Vec<View>,
    pub(crate) weak: Vec<(WeakArray<u32>, Span)>,
    pub(crate) guards: Vec<Held>,
    pub(crate) pins: Vec<Pinned>,
    pub(crate) graphs: Vec<Captured>,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) knots: Knots,
    pub(crate) resources: Vec<Handle>,
    pub(crate) kinds: Vec<Kind>,
    pub(crate) ledger: Ledger,
    pub(crate) streams: Vec<Rc<Queue>>,
    pub(crate) recording: Option<Recording>,
    pub(crate) failed_in_capture: bool,
    /// Another runtime on the same simulated device.
    pub(crate) neighbour: Option<(Runtime, Stream)>,
    pub(crate) rig: Rig,
    pub(crate) faults: Faults,
    pub(crate) model: Model,
    pub(crate) settings: Settings,
    /// In pages.
    pub(crate) budget: usize,
    /// The peak of reserved bytes at the last audit.
    pub(crate) peak: usize,
    /// Counts operations from 1.
    pub(crate) now: usize,
    pub(crate) totals: &'t mut Totals,
}

pub(crate) fn pick<T>(list: &[T], choice: u8) -> Option<usize> {
    usize::from(choice).checked_rem(list.len())
}

pub(crate) fn remove<T>(list: &mut Vec<T>, choice: u8) -> Option<T> {
    pick(list, choice).map(|index| list.remove(index))
}

pub(crate) fn push<T>(list: &mut Vec<T>, member: T, limit: usize) {
    if list.len() == limit {
        list.remove(0);
    }
    list.push(member);
}

impl World<'_> {
    pub(crate) fn play(backend: Backend, settings: Settings, ops: &[Op], totals: &mut Totals) {
        let (rig, page) = settings.build(backend);
        let first = |id| Rc::new(Queue { stream: rig.stream(), id, adopted: false });
        let mut world = World {
            arrays: Vec::new(),
            weak: Vec::new(),
            guards: Vec::new(),
            pins: Vec::new(),
            graphs: Vec::new(),
            buffers: Vec::new(),
            knots: Knots::new(&rig.rt),
            resources: Vec::new(),
            kinds: kinds(&rig.rt),
            ledger: Ledger::default(),
            streams: vec![first(0), first(usize::MAX)],
            recording: None,
            failed_in_capture: false,
            neighbour: None,
            faults: Faults::new(rig.simulator.clone(), page),
            rig,
            model: Model::new(page),
            settings,
            budget: settings.budget,
            peak: 0,
            now: 0,
            totals,
        };
        let mut ops = ops.iter();
        while world.step(&mut ops) {}
        world.finish();
    }

    /// Carries out the next operation. Returns whether there was one.
    pub(crate) fn step(&mut self, ops: &mut Iter<Op>) -> bool {
        let Some(&op) = ops.next() else { return false };
        self.now += 1;
        self.rig.micros = MICROS[self.seed() as usize % MICROS.len()];
        let beside =
            |world: &Self| world.neighbour.as_ref().map(|(rt, _)| rt.stats().reserved_bytes);
        let before = beside(self);
        let applied = self.dispatch(op, ops).is_some();
        self.totals.taken_from_the_neighbour += u64::from(beside(self) < before);
        self.totals.operations += u64::from(applied);
        self.observe();
        if self.now.is_multiple_of(self.settings.audit_period) && !self.is_abandoning() {
            self.audit();
        }
        self.faults.retire(self.graphs.len());
        true
    }

    fn dispatch(&mut self, op: Op, rest: &mut Iter<Op>) -> Option<()> {
        match op {
            Op::New { source, cells, on } => self.new_array(source, cells, &self.queue(on)),
            Op::Drop(array) => remove(&mut self.arrays, array).map(drop),
            Op::DropElsewhere(array) => {
                let views = [(); 2].map(|()| remove(&mut self.arrays, array));
                std::thread::spawn(move || drop(views)).join().ok()
            }
            Op::View(part) => self.view(part).map(|view| self.keep(view)),
            Op::Cast(part) => self.cast(part),
            Op::Downgrade(array) => self.downgrade(array),
            Op::Upgrade { weak, keep } => self.upgrade(weak, keep),
            Op::IsUnique(array) => self.is_unique(array),
            Op::Free { array, discard } => self.free(array, discard),
            Op::Kernel { part, mode, on } => self.kernel(part, mode, &self.queue(on)),
            Op::Mix { to, from, on } => self.mix(to, from, &self.queue(on)),
            Op::Together { overwrite, read, write, on } => {
                self.together([overwrite, read, write], &self.queue(on))
            }
            Op::Open { part, mode, on } => self.hold(part, mode, &self.queue(on)),
            Op::UseGuard { guard, with } => self.use_guard(guard, with),
            Op::CheckGuard(guard) => self.check_guard(guard),
            Op::Close(guard) => remove(&mut self.guards, guard).map(drop),
            Op::Compute { recipe, evict, on } => self.compute(recipe, evict, &self.queue(on)),
            Op::Check { part, on } => {
                self.view(part).map(|view| self.check(&view, &self.queue(on)))
            }
            Op::CopyFrom { part, on } => self.copy_from(part, &self.queue(on)),
            Op::Zero { part, on } => self.zero(part, &self.queue(on)),
            Op::Copy { to, from, on } => self.copy(to, from, &self.queue(on)),
            Op::Stage { part, up, buffer, on } => self.stage(part, up, buffer, &self.queue(on)),
            Op::CheckBuffer(buffer) => self.check_buffer(buffer),
            Op::DropBuffer(buffer) => remove(&mut self.buffers, buffer).map(drop),
            Op::Tie { array, rooted } => {
                remove(&mut self.arrays, array).map(|view| self.knots.tie(view, rooted))
            }
            Op::Link { from, to } => self.knots.link(from, to),
            Op::Follow(root) => self.knots.follow(root).map(|view| self.keep(view)),
            Op::Unroot(root) => self.knots.unroot(root),
            Op::Age { slice } => self.knots.age(slice),
            Op::GiveArray(array, to) => remove(&mut self.arrays, array)
                .map(|view| self.knots.foreign.give(&self.rig.rt, to, Garbage::Array(view))),
            Op::GiveResource(resource, to) => remove(&mut self.resources, resource)
                .map(|it| self.knots.foreign.give(&self.rig.rt, to, Garbage::Resource(it))),
            Op::Poll => self.knots.foreign.poll(),
            Op::Detach(collector) => self.knots.foreign.detach(collector),
            Op::NewResource(order) => self.new_resource(order),
            Op::UseResource { resource, with, on, rival } => {
                self.use_resource(resource, with, &self.queue(on), rival.map(|on| self.queue(on)))
            }
            Op::DestroyResource(resource) => self.destroy_resource(resource),
            Op::DropResource(resource) => remove(&mut self.resources, resource).map(drop),
            Op::Retry { short_by } => self.retry(short_by),
            Op::Pin { part, writes, on } => self.pin(part, writes, &self.queue(on)),
            Op::AddStream { pin, on } => self.add_stream(pin, &self.queue(on)),
            Op::Immovable { cells, keep, on } => self.immovable(cells, keep, &self.queue(on)),
            Op::RecordStream { pin, on } => self.record_stream(pin, &self.queue(on)),
            Op::RawKernel { pin, on } => self.raw_kernel(pin, on),
            Op::Unpin(pin) => remove(&mut self.pins, pin).map(drop),
            Op::Capture { operations, on } => self.capture(operations, rest, &self.queue(on)),
            Op::Launch { graph, on } => self.launch(graph, &self.queue(on)),
            Op::DropGraph(graph) => remove(&mut self.graphs, graph).map(drop),
            Op::Sweep { passes, writes, announce, on } => {
                self.sweep(passes, writes, announce, &self.queue(on))
            }
            Op::Announce { array, first, stride, count } => {
                self.announce(array, first, stride, count)
            }
            Op::Evict(array) => self.evict(array),
            Op::Prefetch { array, on } => self.prefetch(array, &self.queue(on)),
            Op::Purge => self.purge(),
            Op::PerformGc => self.reclaim(false),
            Op::ReleaseAll => self.reclaim(true),
            Op::SetBudget { pages } => self.set_budget(pages),
            Op::NewStream(kind) => self.new_stream(kind),
            Op::DropStream(_) if self.streams.len() == 1 => None,
            Op::DropStream(stream) => remove(&mut self.streams, stream).map(drop),
            Op::Synchronize(on) => self.synchronize(&self.queue(on)),
            Op::Fail { call, nth } => self.faults.inject(call, nth, false),
            Op::Refuse { call, nth } => self.faults.inject(call, nth, true),
            Op::ForeignMemory { pages } => self.faults.set_foreign_memory(pages),
            Op::Neighbour { pages } => self.neighbour(pages),
            Op::Temporaries { cells, to, on } => self.temporaries(cells, to, &self.queue(on)),
            Op::Pause(paused) => self.rig.simulator.as_ref().map(|sim| sim.pause(paused)),
        }
    }

    /// A different number for each operation, so that stale data never passes for fresh.
    pub(crate) fn seed(&self) -> u32 {
        scramble(self.settings.seed, self.now) as u32
    }

    /// A capture gets half the work, or few graphs would hold any.
    pub(crate) fn queue(&self, choice: u8) -> Rc<Queue> {
        match &self.recording {
            Some(recording) if choice < 128 => Rc::clone(&recording.queue),
            _ => Rc::clone(&self.streams[usize::from(choice) % self.streams.len()]),
        }
    }

    fn new_stream(&mut self, kind: Option<Adopted>) -> Option<()> {
        // cudarc may synchronise the context as it makes a stream, which would spoil a capture.
        if self.recording.is_some() && matches!(kind, Some(Adopted::New | Adopted::Raw)) {
            return None;
        }
        let made = kind.map_or_else(|| self.rig.rt.stream(), |kind| self.rig.adopted(kind));
        if let Some(stream) = self.judge(made, Forecast::SUCCESS) {
            let adopted = kind == Some(Adopted::Raw)
                || kind.is_some() && self.rig.rt.backend() != Backend::Host;
            push(&mut self.streams, Rc::new(Queue { stream, id: self.now, adopted }), MOST_STREAMS);
        }
        Some(())
    }

    /// Leaves dead blocks in another runtime, which the promise makes no allowance for.
    fn neighbour(&mut self, pages: usize) -> Option<()> {
        let simulator = self.rig.simulator.as_ref()?;
        // A runtime that fails to open has one try at destroying its events.
        if self.neighbour.is_none() && !self.faults.is_armed() {
            let rt = Runtime::builder().environment(false).simulator(simulator);
            let rt = rt.page_size(self.model.page).build().ok()?;
            self.neighbour = Some((rt.clone(), rt.stream().ok()?));
        }
        let (rt, stream) = self.neighbour.as_ref()?;
        // It may fail, and in trying it may make this runtime collect and evict.
        drop(rt.zeros::<u8>(pages * self.model.page, stream));
        Some(())
    }

    fn synchronize(&mut self, queue: &Queue) -> Option<()> {
        let refusal = self.is_capturing(queue).then_some(Refusal::Capture);
        self.judge(queue.stream.synchronize(), Forecast::only(refusal));
        Some(())
    }

    /// What guards, pins and graphs hold in place. An empty range holds nothing.
    pub(crate) fn claims(&self) -> impl Iterator<Item = Span> {
        let scripts = self.graphs.iter().map(|graph| &graph.script);
        let scripts = scripts.chain(self.recording.iter().map(|recording| &recording.script));
        let captured = scripts.flat_map(|script| &script.footprint);
        (self.guards.iter().map(|guard| &guard.access).chain(captured))
            .map(|access: &Access| access.span)
            .chain(self.pins.iter().map(|pin| pin.span))
            .filter(|span| span.len > 0)
    }

    pub(crate) fn is_held(&self, store: usize) -> bool {
        self.claims().any(|span| span.store == store)
    }
}

pub(crate) fn scramble(seed: u64, count: usize) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, count))
}

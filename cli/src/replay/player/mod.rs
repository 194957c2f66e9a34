//! Plays steps on a runtime.
//!
//! In a log of uses, only launches take guards: the eviction policy learns from them, so any other
//! would mislead it. An allocation makes a blank array, and a free drops it.
//!
//! Any other log does not say when its arrays are used. There an allocation also writes the array,
//! so that evicting it takes a copy, and a free first uses it on the free's stream if that is
//! another.

use std::mem;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gpugc::{Array, Pin, Runtime, Stats, Stream};

use super::Options;
use super::kernel::Kernel;
use super::launch::{Launch, Launcher};
use super::moves::MoveTimer;
use super::script::{Op, Step};
use super::verify::{Seed, Verifier};
use crate::failure::Failure;
use crate::log::{self, Access};
use crate::schedule::Schedule;

struct Block {
    array: Array<u8>,
    _pin: Option<Box<Pin>>,
    /// Those of its allocation.
    line: u64,
    stream: usize,
    /// The pattern that `--verify` wrote last.
    seed: Option<Seed>,
}

/// What it took to play the log once.
pub(super) struct Pass {
    /// In the runtime's calls for allocations and frees.
    pub(super) calls: Duration,
    pub(super) moves: Option<Duration>,
    /// From the first step until the device had finished. It is zero without launches.
    pub(super) run: Duration,
    /// The recorded time of the launches that were run again.
    pub(super) recomputed: Duration,
    before: Stats,
    after: Stats,
}

impl Pass {
    /// How much one of the runtime's totals grew.
    pub(super) fn added(&self, total: impl Fn(&Stats) -> usize) -> usize {
        total(&self.after) - total(&self.before)
    }
}

pub(super) struct Player<'a> {
    blocks: Vec<Option<Block>>,
    /// The slots of the next launch.
    uses: Vec<(usize, Access)>,
    streams: Vec<Stream>,
    /// Only a log of uses has one.
    launcher: Option<Arc<Launcher>>,
    verifier: Option<Arc<Verifier>>,
    move_timer: Option<MoveTimer>,
    rt: Runtime,
    schedule: &'a Schedule,
    log: PathBuf,
    /// What a step's `line` counts.
    unit: &'static str,
    immovable: bool,
    announce: bool,
    recompute: bool,
    finished_passes: u64,
    /// When this pass began, and the runtime's counters then.
    started: Instant,
    before: Stats,
    /// Whole batches are timed, since reading the clock costs as much as an allocation.
    playing: Duration,
    /// The part of that which went to launches, to verifying, and to timing moves.
    aside: Duration,
}

impl<'a> Player<'a> {
    pub(super) fn new(
        rt: &Runtime,
        streams: usize,
        schedule: &'a Schedule,
        options: &Options,
        unit: &'static str,
    ) -> Result<Self, Failure> {
        let has_uses = !schedule.is_empty();
        let verifier = options.verify.then(|| Verifier::new(rt).map(Arc::new)).transpose()?;
        let launcher = has_uses.then(|| Kernel::new(rt)).transpose()?.map(|kernel| {
            let (verifier, recomputed_nanoseconds) = (verifier.clone(), 0.into());
            Arc::new(Launcher { kernel, verifier, recomputed_nanoseconds })
        });
        Ok(Self {
            blocks: Vec::new(),
            uses: Vec::new(),
            streams: (0..streams).map(|_| rt.stream()).collect::<Result<_, _>>()?,
            launcher,
            verifier,
            move_timer: options.time_moves.then(|| MoveTimer::new(rt)),
            rt: rt.clone(),
            schedule,
            log: options.log.path.clone(),
            unit,
            immovable: options.immovable,
            announce: options.announce && has_uses,
            recompute: options.recompute,
            finished_passes: 0,
            started: Instant::now(),
            before: Stats::default(),
            playing: Duration::ZERO,
            aside: Duration::ZERO,
        })
    }

    pub(super) fn start_pass(&mut self) {
        (self.playing, self.aside) = (Duration::ZERO, Duration::ZERO);
        self.before = self.rt.stats();
        self.started = Instant::now();
    }

    pub(super) fn play(&mut self, steps: &[Step]) -> Result<(), Failure> {
        for step in steps {
            if let Op::Allocate { slot, .. } = step.op
                && slot >= self.blocks.len()
            {
                self.blocks.resize_with(slot + 1, || None);
            }
        }
        let started = Instant::now();
        for step in steps {
            let played = match step.op {
                Op::Allocate { slot, bytes } => self.allocate(step, slot, bytes),
                Op::Free { slot } => self.free(slot, step.stream),
                Op::Use { slot, access } => {
                    self.uses.push((slot, access));
                    Ok(())
                }
                Op::Launch { nanoseconds } => self.launch(step, nanoseconds),
            };
            played.map_err(|failure| failure.at(log::place(&self.log, self.unit, step.line)))?;
        }
        self.playing += started.elapsed();
        Ok(())
    }

    pub(super) fn array(&self, slot: usize) -> Option<&Array<u8>> {
        Some(&self.blocks.get(slot)?.as_ref()?.array)
    }

    /// Frees what the log did not, waits for the device, and gives the verdict.
    pub(super) fn finish_pass(&mut self) -> Result<Pass, Failure> {
        let calls = self.playing.saturating_sub(self.aside);
        let run = if self.has_uses() { self.wait_for_run()? } else { Duration::ZERO };
        for slot in 0..self.blocks.len() {
            if let Some(Block { line, stream, .. }) = self.blocks[slot] {
                self.free(slot, stream)
                    .map_err(|failure| failure.at(log::place(&self.log, self.unit, line)))?;
            }
        }
        self.streams.iter().try_for_each(Stream::synchronize)?;
        self.verdict()?;
        self.finished_passes += 1;
        let moves = self.move_timer.as_mut().map(|timer| mem::take(&mut timer.total));
        let (before, after) = (mem::take(&mut self.before), self.rt.stats());
        let recomputed =
            self.launcher.as_ref().map(|it| it.recomputed_nanoseconds.swap(0, Relaxed));
        let recomputed = Duration::from_nanos(recomputed.unwrap_or(0));
        match after.cleanup_errors {
            0 => Ok(Pass { calls, moves, run, recomputed, before, after }),
            count => Err(Failure::failed(format!("{count} driver calls failed in cleanup"))),
        }
    }

    fn has_uses(&self) -> bool {
        self.launcher.is_some()
    }

    fn wait_for_run(&self) -> Result<Duration, Failure> {
        self.streams.iter().try_for_each(Stream::synchronize)?;
        // Copies on the runtime's own streams are part of this pass, and must not slow the next.
        if let Ok(context) = self.rt.cuda() {
            context.synchronize()?;
        }
        Ok(self.started.elapsed())
    }

    fn verdict(&self) -> Result<(), Failure> {
        let Some(verifier) = &self.verifier else { return Ok(()) };
        let Some(damage) = verifier.damage()? else { return Ok(()) };
        let (culprit, counted) = match self.has_uses() {
            true => ("this launch is the first to find", "launches"),
            false => ("the array allocated here is the first with", "arrays"),
        };
        let message = format!(
            "verification failed: {culprit} wrong bytes ({} in all {counted})",
            damage.bytes
        );
        Err(Failure::failed(message).at(log::place(&self.log, self.unit, damage.first_line)))
    }

    fn allocate(&mut self, step: &Step, slot: usize, bytes: usize) -> Result<(), Failure> {
        let &Step { line, stream, .. } = step;
        let (immovable, has_uses) = (self.immovable, self.has_uses());
        let mut block = self.making_room(stream, |rt, on| {
            let array = rt.alloc(bytes, on)?;
            if !has_uses {
                drop(array.overwrite(on)?);
            }
            let pin = immovable.then(|| array.pin(on).map(Box::new)).transpose()?;
            Ok(Block { array, _pin: pin, line, stream, seed: None })
        })?;
        if self.announce {
            let earlier = self.finished_passes * self.schedule.launches();
            block.array.announce(self.schedule.launches_of(line).map(|index| earlier + index));
        }
        if let Some(verifier) = &self.verifier
            && !has_uses
        {
            let (seed, on) = (Seed::new(self.finished_passes, line, slot), &self.streams[stream]);
            timed(&mut self.aside, || verifier.fill(&mut block.array.overwrite(on)?, seed, on))?;
            block.seed = Some(seed);
        }
        self.blocks[slot] = Some(block);
        Ok(())
    }

    fn free(&mut self, slot: usize, stream: usize) -> Result<(), Failure> {
        let Some(block) = self.blocks[slot].take() else { return Ok(()) };
        if self.has_uses() {
            return Ok(());
        }
        if self.verifier.is_some() {
            self.making_room(stream, |_, on| block.array.read(on).map(drop))?;
        } else if stream != block.stream {
            self.making_room(stream, |_, on| block.array.overwrite(on).map(drop))?;
        }
        if let (Some(verifier), Some(seed)) = (&self.verifier, block.seed) {
            let on = &self.streams[stream];
            timed(&mut self.aside, || {
                verifier.check(&block.array.read(on)?, seed, block.line, on)
            })?;
        }
        Ok(())
    }

    fn launch(&mut self, step: &Step, nanoseconds: u64) -> Result<(), Failure> {
        let Self { blocks, uses, launcher: Some(launcher), move_timer, .. } = self else {
            return Ok(());
        };
        let (began, on) = (Instant::now(), &self.streams[step.stream]);
        let mut launch = Launch::new(step.line, nanoseconds);
        for &(slot, access) in uses.iter().filter(|_| launcher.verifier.is_some()) {
            let new = Seed::new(self.finished_passes, step.line, slot);
            launch.verify(access, live(blocks, slot).seed, new);
            if access != Access::Read {
                blocks[slot].iter_mut().for_each(|block| block.seed = Some(new));
            }
        }
        let wanted = || {
            Launch::wanted(uses.iter().map(|&(slot, access)| (&live(blocks, slot).array, access)))
        };
        match move_timer {
            None if self.recompute => launch.run_as_recipe(wanted(), launcher, &self.rt, on)?,
            None => launch.run(on.guards(wanted())?, launcher, on)?,
            Some(timer) => {
                let since = timer.start(on)?;
                let guards = on.guards(wanted())?;
                timer.stop(since, on)?;
                launch.run(guards, launcher, on)?;
            }
        }
        uses.clear();
        self.aside += began.elapsed();
        Ok(())
    }

    /// Makes calls that may have to move other arrays.
    fn making_room<T>(
        &mut self,
        stream: usize,
        calls: impl FnOnce(&Runtime, &Stream) -> gpugc::Result<T>,
    ) -> Result<T, Failure> {
        let stream = &self.streams[stream];
        let Some(timer) = &mut self.move_timer else { return Ok(calls(&self.rt, stream)?) };
        let started = timed(&mut self.aside, || timer.start(stream))?;
        let value = calls(&self.rt, stream)?;
        timed(&mut self.aside, || timer.stop(started, stream))?;
        Ok(value)
    }
}

fn live(blocks: &[Option<Block>], slot: usize) -> &Block {
    blocks[slot].as_ref().expect("the reader keeps only the uses of live blocks")
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let value = work();
    *total += started.elapsed();
    value
}

#[cfg(test)]
mod tests;

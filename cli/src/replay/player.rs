//! Plays steps on a runtime.
//!
//! An allocation makes an array and writes it, so that evicting it takes a copy. A free drops it,
//! after using it on the free's stream if that is another.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpugc::{Array, Pin, Runtime, Stream};

use super::Options;
use super::moves::MoveTimer;
use super::script::Step;
use super::verify::Verifier;
use crate::failure::Failure;
use crate::log;

struct Block {
    array: Array<u8>,
    _pin: Option<Box<Pin>>,
    /// Those of its allocation.
    line: u64,
    stream: usize,
}

pub(super) struct Timings {
    /// In the runtime's calls to allocate, guard and free.
    pub(super) calls: Duration,
    pub(super) moves: Option<Duration>,
}

pub(super) struct Player {
    blocks: Vec<Option<Block>>,
    streams: Vec<Stream>,
    verifier: Option<Verifier>,
    move_timer: Option<MoveTimer>,
    rt: Runtime,
    log: PathBuf,
    immovable: bool,
    /// Whole batches are timed, since reading the clock costs as much as an allocation.
    playing: Duration,
    /// The part of that which went to verifying, and to timing moves.
    aside: Duration,
}

impl Player {
    pub(super) fn new(rt: &Runtime, streams: usize, options: &Options) -> Result<Self, Failure> {
        Ok(Self {
            blocks: Vec::new(),
            streams: (0..streams).map(|_| rt.stream()).collect::<Result<_, _>>()?,
            verifier: options.verify.then(|| Verifier::new(rt)).transpose()?,
            move_timer: options.time_moves.then(|| MoveTimer::new(rt)),
            rt: rt.clone(),
            log: options.log.clone(),
            immovable: options.immovable,
            playing: Duration::ZERO,
            aside: Duration::ZERO,
        })
    }

    pub(super) fn play(&mut self, steps: &[Step]) -> Result<(), Failure> {
        let slots = steps.iter().map(|step| step.slot + 1).fold(self.blocks.len(), usize::max);
        self.blocks.resize_with(slots, || None);
        let started = Instant::now();
        for step in steps {
            let played = match step.bytes {
                Some(bytes) => self.allocate(step, bytes),
                None => self.free(step.slot, step.stream),
            };
            played.map_err(|failure| failure.at(log::place(&self.log, step.line)))?;
        }
        self.playing += started.elapsed();
        Ok(())
    }

    pub(super) fn array(&self, slot: usize) -> Option<&Array<u8>> {
        Some(&self.blocks.get(slot)?.as_ref()?.array)
    }

    /// Frees what the log did not, waits for the device, and gives the verdict.
    pub(super) fn finish(mut self) -> Result<Timings, Failure> {
        let calls = self.playing.saturating_sub(self.aside);
        for slot in 0..self.blocks.len() {
            if let Some(Block { line, stream, .. }) = self.blocks[slot] {
                self.free(slot, stream)
                    .map_err(|failure| failure.at(log::place(&self.log, line)))?;
            }
        }
        self.streams.iter().try_for_each(Stream::synchronize)?;
        if let Some(verifier) = &self.verifier
            && let Some(damage) = verifier.damage()?
        {
            let message = format!(
                "verification failed: the array allocated here is the first with wrong bytes \
                 ({} in all arrays)",
                damage.bytes
            );
            return Err(Failure::failed(message).at(log::place(&self.log, damage.first_line)));
        }
        match self.rt.stats().cleanup_errors {
            0 => Ok(Timings { calls, moves: self.move_timer.map(|timer| timer.total) }),
            count => Err(Failure::failed(format!("{count} driver calls failed in cleanup"))),
        }
    }

    fn allocate(&mut self, step: &Step, bytes: usize) -> Result<(), Failure> {
        let &Step { line, slot, stream, .. } = step;
        let immovable = self.immovable;
        let block = self.making_room(stream, |rt, on| {
            let array = rt.alloc(bytes, on)?;
            drop(array.overwrite(on)?);
            let pin = immovable.then(|| array.pin(on).map(Box::new)).transpose()?;
            Ok(Block { array, _pin: pin, line, stream })
        })?;
        if let Some(verifier) = &self.verifier {
            let fill = || verifier.fill(&block.array, line, &self.streams[stream]);
            timed(&mut self.aside, fill)?;
        }
        self.blocks[slot] = Some(block);
        Ok(())
    }

    fn free(&mut self, slot: usize, stream: usize) -> Result<(), Failure> {
        let Some(block) = self.blocks[slot].take() else { return Ok(()) };
        if self.verifier.is_some() {
            self.making_room(stream, |_, on| block.array.read(on).map(drop))?;
        } else if stream != block.stream {
            self.making_room(stream, |_, on| block.array.overwrite(on).map(drop))?;
        }
        if let Some(verifier) = &self.verifier {
            let check = || verifier.check(&block.array, block.line, &self.streams[stream]);
            timed(&mut self.aside, check)?;
        }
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

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let value = work();
    *total += started.elapsed();
    value
}

#[cfg(test)]
mod tests {
    use gpugc::{Backend, Error};

    use super::*;

    const BYTES: usize = (3 << 20) + 5;

    /// Lines 2 to 4 allocate, with room for two; `harm` gets their arrays; line 5 frees the first.
    fn verdicts(harm: impl Fn(&[Array<u8>], &Stream)) -> Vec<Result<(), Failure>> {
        let verdict = |backend| {
            let builder = Runtime::builder().environment(false).backend(backend);
            let rt = match builder.budget(8 << 20).build() {
                Err(Error::Unavailable(_)) => return None,
                built => built.unwrap(),
            };
            let options = Options { log: "a.csv".into(), verify: true, ..Options::default() };
            let mut player = Player::new(&rt, 2, &options).unwrap();
            let allocate =
                |slot| Step { line: slot as u64 + 2, slot, stream: 0, bytes: Some(BYTES) };
            player.play(&[0, 1, 2].map(allocate)).unwrap();
            let arrays: Vec<_> = player.blocks.iter().flatten().map(|b| b.array.clone()).collect();
            harm(&arrays, &player.streams[0]);
            drop(arrays);
            player.play(&[Step { line: 5, slot: 0, stream: 1, bytes: None }]).unwrap();
            println!("played on {backend}");
            Some(player.finish().map(drop))
        };
        [Backend::Host, Backend::Sim, Backend::Cuda].into_iter().filter_map(verdict).collect()
    }

    fn assert_fails(verdicts: Vec<Result<(), Failure>>, line: usize, detail: &str) {
        for verdict in verdicts {
            let Failure { status, message } = verdict.unwrap_err();
            assert_eq!(status, 1);
            assert!(message.starts_with(&format!("a.csv, line {line}: verification failed")));
            assert!(message.contains(detail), "{message}");
        }
    }

    #[test]
    fn untouched_arrays_pass() {
        verdicts(|_, _| ()).into_iter().for_each(Result::unwrap);
    }

    #[test]
    fn one_wrong_bit_fails_whether_or_not_the_array_is_freed() {
        for (slot, at) in [(0, 0), (0, BYTES - 1), (1, 1 << 20), (2, BYTES - 6)] {
            let flip = |arrays: &[Array<u8>], stream: &Stream| {
                let byte = arrays[slot].slice(at..=at).unwrap();
                byte.copy_from(&[byte.to_vec(stream).unwrap()[0] ^ 0x10], stream).unwrap();
            };
            assert_fails(verdicts(flip), slot + 2, "(1 in all");
        }
    }

    #[test]
    fn bytes_from_another_array_or_position_fail() {
        let swap = |arrays: &[Array<u8>], stream: &Stream| {
            arrays[1].copy_from_array(&arrays[2], stream).unwrap();
        };
        assert_fails(verdicts(swap), 3, "");
        let shift = |arrays: &[Array<u8>], stream: &Stream| {
            let [to, from] = [0..256, 256..512].map(|range| arrays[2].slice(range).unwrap());
            to.copy_from_array(&from, stream).unwrap();
        };
        assert_fails(verdicts(shift), 4, "");
    }
}

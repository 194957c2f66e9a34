//! A log's entries, kept until they are played.
//!
//! Each is a few small numbers: about six bytes a row in all.

use std::collections::HashMap;
use std::iter;

use super::tape::Tape;
use crate::failure::Failure;
use crate::log::{Access, Action, Entry, Event};

/// A program that makes a stream for each task can log millions, and no log says when one is
/// destroyed. Past this many they share, which only orders more work than the program did.
pub(super) const MOST_STREAMS: usize = 256;

/// A step's kind shares a number with its stream, and takes this many of the low bits.
const KIND_BITS: u32 = 3;
const ALLOCATE: u64 = 0;
const FREE: u64 = 1;
const READ: u64 = 2;
const WRITE: u64 = 3;
const OVERWRITE: u64 = 4;
const LAUNCH: u64 = 5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub(super) line: u64,
    pub(super) stream: usize,
    pub(super) op: Op,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Op {
    Allocate {
        slot: usize,
        bytes: usize,
    },
    Free {
        slot: usize,
    },
    /// A launch's uses come directly before it, and have its line and stream.
    Use {
        slot: usize,
        access: Access,
    },
    Launch {
        nanoseconds: u64,
    },
}

#[derive(Default)]
pub(super) struct Script {
    tape: Tape,
    last_line: u64,
    streams: HashMap<u64, usize>,
    pub(super) shares_streams: bool,
    /// The number of steps.
    pub(super) len: u64,
}

impl Script {
    pub(super) fn push(&mut self, entry: &Entry) -> Result<(), Failure> {
        match entry {
            &Entry::Block(Event { line, stream, action, slot, bytes, .. }) => match action {
                Action::Allocate => self.push_step(line, stream, ALLOCATE, &[slot as u64, bytes]),
                Action::Free => self.push_step(line, stream, FREE, &[slot as u64]),
            },
            Entry::Launch(launch) => {
                for used in &launch.uses {
                    let kind = match used.access {
                        Access::Read => READ,
                        Access::Write => WRITE,
                        Access::Overwrite => OVERWRITE,
                    };
                    self.push_step(launch.line, launch.stream, kind, &[used.slot as u64])?;
                }
                self.push_step(launch.line, launch.stream, LAUNCH, &[launch.nanoseconds])
            }
        }
    }

    fn push_step(
        &mut self,
        line: u64,
        stream: u64,
        kind: u64,
        operands: &[u64],
    ) -> Result<(), Failure> {
        let stream = self.stream(stream) as u64;
        self.tape.push(&[line - self.last_line, stream << KIND_BITS | kind])?;
        self.last_line = line;
        self.len += 1;
        self.tape.push(operands)
    }

    fn stream(&mut self, handle: u64) -> usize {
        let count = self.streams.len();
        if count < MOST_STREAMS {
            return *self.streams.entry(handle).or_insert(count);
        }
        self.streams.get(&handle).copied().unwrap_or_else(|| {
            self.shares_streams = true;
            // Handles are aligned addresses, so their low bits need mixing first.
            (handle.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize % MOST_STREAMS
        })
    }

    /// The number of streams that the steps name.
    pub(super) fn streams(&self) -> usize {
        self.streams.len()
    }

    pub(super) fn steps(&self) -> impl Iterator<Item = Step> {
        let mut tape = self.tape.numbers();
        let mut line = 0;
        iter::from_fn(move || {
            line += tape.next()?;
            let (head, operand) = (tape.next()?, tape.next()?);
            let slot = operand as usize;
            let op = match head % (1 << KIND_BITS) {
                ALLOCATE => Op::Allocate { slot, bytes: tape.next()? as usize },
                FREE => Op::Free { slot },
                READ => Op::Use { slot, access: Access::Read },
                WRITE => Op::Use { slot, access: Access::Write },
                OVERWRITE => Op::Use { slot, access: Access::Overwrite },
                _ => Op::Launch { nanoseconds: operand },
            };
            Some(Step { line, stream: (head >> KIND_BITS) as usize, op })
        })
    }
}

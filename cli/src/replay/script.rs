//! A log's events, kept until they are played.
//!
//! Each is a few small numbers: about six bytes a row in all.

use std::collections::HashMap;
use std::iter;

use super::tape::Tape;
use crate::failure::Failure;
use crate::log::{Action, Event};

/// A program that makes a stream for each task can log millions, and no log says when one is
/// destroyed. Past this many they share, which only orders more work than the program did.
pub(super) const MOST_STREAMS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub(super) line: u64,
    pub(super) slot: usize,
    pub(super) stream: usize,
    /// The size of an allocation, and `None` for a free.
    pub(super) bytes: Option<usize>,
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
    pub(super) fn push(&mut self, event: Event) -> Result<(), Failure> {
        let stream = self.stream(event.stream);
        let size = if event.action == Action::Allocate { event.bytes + 1 } else { 0 };
        self.tape.push(&[event.line - self.last_line, event.slot as u64, stream as u64, size])?;
        self.last_line = event.line;
        self.len += 1;
        Ok(())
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
        let mut number = move || tape.next().map(|number| number as usize);
        let mut line = 0;
        iter::from_fn(move || {
            line += number()? as u64;
            Some(Step { line, slot: number()?, stream: number()?, bytes: number()?.checked_sub(1) })
        })
    }
}

//! Reads a pickle into memory, and refuses one that is too large or is not plain data.
//!
//! The pickle crate runs no code, but it builds every value before any limit applies, and sizes its
//! memo by the indices that the file names. So the opcodes are first stepped over as they arrive,
//! without being interpreted, to count what they would make.

use std::io::{ErrorKind, Read};

use super::HOW_TO_RECORD;

const MOST_BYTES: u64 = 2 << 30;
/// The pickle crate takes about 130 bytes for each.
const MOST_VALUES: usize = 80_000_000;
const CHUNK: u64 = 1 << 20;

const PROTO: u8 = 0x80;
const STOP: u8 = b'.';
const MARK: u8 = b'(';
const EMPTY_LIST: u8 = b']';
/// Until PyTorch 1.6, `torch.save` began a file with a pickle of this number.
const OLD_CHECKPOINT: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";

/// A whole pickle of numbers, text and containers.
pub(super) struct Pickle {
    pub(super) bytes: Vec<u8>,
    /// Shared ones count once.
    pub(super) values: usize,
    pub(super) is_list: bool,
    pub(super) has_more_after: bool,
}

/// An opcode, with the width of the number that follows it.
enum Opcode {
    /// Makes a value from that number, or from values before it.
    Value(usize),
    /// Makes text or bytes of that length.
    Text(usize),
    /// Stores a value in the memo at that index.
    Put(usize),
    /// Makes nothing.
    Other(usize),
}

impl Opcode {
    /// `None` for those that plain data never needs. The names are in Python's `pickletools`.
    fn of(byte: u8) -> Option<Self> {
        Some(match byte {
            b'N' | 0x88 | 0x89 | b'}' | EMPTY_LIST | b')' | b't' | 0x85..=0x87 => Self::Value(0),
            0x8f | 0x91 => Self::Value(0),
            b'K' => Self::Value(1),
            b'M' => Self::Value(2),
            b'J' => Self::Value(4),
            b'G' => Self::Value(8),
            0x8a | 0x8c | b'C' => Self::Text(1),
            b'X' | b'B' => Self::Text(4),
            0x8d | 0x8e => Self::Text(8),
            0x94 => Self::Put(0),
            b'q' => Self::Put(1),
            b'r' => Self::Put(4),
            MARK | STOP | b'a' | b'e' | b's' | b'u' | 0x90 => Self::Other(0),
            PROTO | b'h' => Self::Other(1),
            b'j' => Self::Other(4),
            0x95 => Self::Other(8),
            _ => return None,
        })
    }
}

pub(in crate::log) fn is_pickle(start: &[u8]) -> bool {
    matches!(start, [PROTO, 2..=5, ..])
}

pub(super) fn read(file: Box<dyn Read>) -> Result<Pickle, String> {
    let mut input = Input { file, bytes: Vec::new(), at: 0 };
    let (mut values, mut puts, mut marks, mut is_list) = (0, 0, 0, false);
    loop {
        let (offset, byte) = (input.at, input.number(1)? as u8);
        let damaged = || format!("the pickle is damaged at byte {offset}");
        let before = values;
        match Opcode::of(byte) {
            Some(Opcode::Value(width)) => {
                input.skip(width as u64)?;
                values += 1;
            }
            Some(Opcode::Text(width)) => {
                let len = input.number(width)?;
                input.skip(len)?;
                values += 1;
            }
            Some(Opcode::Put(width)) => {
                puts += 1;
                // Picklers store each value once at most, and number them in order.
                if input.number(width)?.max(puts) > values as u64 {
                    return Err(damaged());
                }
            }
            Some(Opcode::Other(width)) => input.skip(width as u64)?,
            // GLOBAL and STACK_GLOBAL name a class or a function.
            None if matches!(byte, b'c' | 0x93) => {
                return Err(format!(
                    "this is a pickle of Python objects, such as a model or a checkpoint, and not \
                     a memory snapshot; {HOW_TO_RECORD}"
                ));
            }
            None => return Err(damaged()),
        }
        is_list |= before == 0 && byte == EMPTY_LIST;
        marks += usize::from(byte == MARK);
        if values.max(marks) > MOST_VALUES {
            return Err(too_large(&format!("{MOST_VALUES} values")));
        }
        if byte == STOP {
            if input.bytes[..input.at].ends_with(OLD_CHECKPOINT) {
                return Err(format!(
                    "this is a file from torch.save, and not a memory snapshot; {HOW_TO_RECORD}"
                ));
            }
            // Reading on is also what makes gzip compare its checksum.
            input.read_chunk()?;
            let has_more_after = input.bytes.len() > input.at;
            return Ok(Pickle { bytes: input.bytes, values, is_list, has_more_after });
        }
    }
}

fn too_large(limit: &str) -> String {
    format!("the pickle has more than the limit of {limit}; record with a smaller max_entries")
}

struct Input {
    file: Box<dyn Read>,
    bytes: Vec<u8>,
    at: usize,
}

impl Input {
    fn number(&mut self, width: usize) -> Result<u64, String> {
        self.skip(width as u64)?;
        let digits = self.bytes[self.at - width..self.at].iter();
        Ok(digits.rev().fold(0, |number, &digit| number << 8 | u64::from(digit)))
    }

    #[inline]
    fn skip(&mut self, len: u64) -> Result<(), String> {
        let end = len.saturating_add(self.at as u64);
        if end > self.bytes.len() as u64 {
            self.read_up_to(end)?;
        }
        self.at = end as usize;
        Ok(())
    }

    #[cold]
    fn read_up_to(&mut self, end: u64) -> Result<(), String> {
        if end > MOST_BYTES {
            return Err(too_large(&format!("{} GiB", MOST_BYTES >> 30)));
        }
        while end > self.bytes.len() as u64 {
            if !self.read_chunk()? {
                return Err(format!(
                    "the pickle is cut short after {} bytes, and part of one cannot be used; copy \
                     or dump it again",
                    self.bytes.len()
                ));
            }
        }
        Ok(())
    }

    /// Returns whether there was any more.
    fn read_chunk(&mut self) -> Result<bool, String> {
        let before = self.bytes.len();
        match self.file.by_ref().take(CHUNK).read_to_end(&mut self.bytes) {
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => {
                Err(format!("cannot be read: {error}"))
            }
            _ => Ok(self.bytes.len() > before),
        }
    }
}

//! Splits text into lines of bounded length, at LF, CRLF or CR.

use std::io::{BufRead, BufReader, ErrorKind, Read};

use super::Flaw;
use super::foreign::TELLING_BYTES;

pub(super) const LONGEST_LINE: usize = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Lines {
    reader: BufReader<Box<dyn Read>>,
    after_return: bool,
    /// The first bytes, for saying what a file is if it is no log.
    pub(super) start: Vec<u8>,
    /// The current line, without its line break.
    pub(super) text: Vec<u8>,
    /// Its number, from 1.
    pub(super) number: u64,
    /// Whether it had a line break, as all but the last do.
    pub(super) terminated: bool,
    /// Whether the text has ended because its compressed file is cut short.
    pub(super) truncated: bool,
}

impl Lines {
    pub(super) fn new(reader: Box<dyn Read>) -> Self {
        Self {
            reader: BufReader::with_capacity(LONGEST_LINE, reader),
            after_return: false,
            start: Vec::new(),
            text: Vec::new(),
            number: 0,
            terminated: true,
            truncated: false,
        }
    }

    /// Moves to the next line, if there is one.
    pub(super) fn advance(&mut self) -> Result<bool, Flaw> {
        let number = self.number + 1;
        self.text.clear();
        self.terminated = false;
        while !self.terminated && !self.truncated {
            let buffer = match self.reader.fill_buf() {
                Ok([]) => break,
                Ok(buffer) => buffer,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    self.truncated = true;
                    break;
                }
                Err(error) => return Err(Flaw::at(number, format!("cannot be read: {error}"))),
            };
            if std::mem::take(&mut self.after_return) && buffer[0] == b'\n' {
                self.reader.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let len = end.unwrap_or(buffer.len());
            let wanted = (TELLING_BYTES - self.start.len()).min(len + usize::from(end.is_some()));
            self.start.extend_from_slice(&buffer[..wanted]);
            if self.text.len() + len > LONGEST_LINE {
                let cause = format!("the line is longer than the limit of {LONGEST_LINE} bytes");
                return Err(Flaw::at(number, cause));
            }
            self.text.extend_from_slice(&buffer[..len]);
            self.terminated = end.is_some();
            self.after_return = buffer.get(len) == Some(&b'\r');
            self.reader.consume(len + usize::from(self.terminated));
        }
        // Files that were joined have a mark in the middle.
        while self.text.starts_with(BYTE_ORDER_MARK) {
            self.text.drain(..BYTE_ORDER_MARK.len());
        }
        // A crash can leave zeros at the end of a file, and DOS leaves Ctrl-Z.
        while self.text.pop_if(|byte| matches!(byte, 0 | 0x1a)).is_some() {}
        let found = self.terminated || !self.text.is_empty();
        self.number += u64::from(found);
        Ok(found)
    }

    /// Moves to the next line that has more than spaces, separators and quotes, if there is one.
    pub(super) fn advance_past_blanks(&mut self) -> Result<bool, Flaw> {
        while self.advance()? {
            if !self.text.iter().all(|byte| b" \t,;|\"".contains(byte)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

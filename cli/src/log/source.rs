//! Turns a file into UTF-8 text or a pickle. Its kind, compression and encoding are told from the
//! content, not the name.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use super::{Flaw, foreign, snapshot};
use crate::terminal;

const GZIP: &[u8] = b"\x1f\x8b";

pub(super) enum Source {
    /// In UTF-8.
    Text(Box<dyn Read>),
    Pickle(Box<dyn Read>),
}

/// Decodes a file, or standard input for `-`, and shows the progress of reading it.
pub(super) fn open(path: &Path) -> Result<Source, Flaw> {
    let (file, len): (Box<dyn Read>, _) = if path == Path::new("-") {
        (Box::new(io::stdin()), None)
    } else {
        let file = File::open(path).map_err(Flaw::in_file)?;
        let len = file.metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
        (Box::new(file), len)
    };
    decode(terminal::progress("reading", len).wrap_read(file))
}

/// Reading fails with [`ErrorKind::UnexpectedEof`] where a compressed file is cut short.
pub(super) fn decode(file: impl Read + 'static) -> Result<Source, Flaw> {
    let (mut start, mut bytes) = peek(file)?;
    // A download sometimes compresses a compressed file again.
    for _ in 0..2 {
        if start.starts_with(GZIP) {
            (start, bytes) = peek(MultiGzDecoder::new(bytes))?;
        }
    }
    if foreign::is_container(&start) {
        let mut start = Vec::new();
        // It is refused either way, and more of it only makes the message more exact.
        _ = bytes.take(foreign::TELLING_BYTES as u64).read_to_end(&mut start);
        return Err(Flaw::in_file(foreign::describe(&start).unwrap_or_default()));
    }
    if snapshot::is_pickle(&start) {
        return Ok(Source::Pickle(bytes));
    }
    // Without a byte-order mark, the zeros in an ASCII character give the encoding away.
    let (width, big_endian) = match start[..] {
        [0xff, 0xfe, 0, 0] | [1..=255, 0, 0, 0] => (4, false),
        [0, 0, 0xfe, 0xff] | [0, 0, 0, 1..=255] => (4, true),
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => (2, false),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => (2, true),
        _ => return Ok(Source::Text(bytes)),
    };
    Ok(Source::Text(Box::new(Wide { units: BufReader::new(bytes), width, big_endian })))
}

/// The first four bytes, and a reader that still starts with them.
fn peek(mut reader: impl Read + 'static) -> Result<(Vec<u8>, Box<dyn Read>), Flaw> {
    let mut start = Vec::new();
    let read = reader.by_ref().take(4).read_to_end(&mut start);
    read.map_err(|error| Flaw::in_file(format!("cannot be read: {error}")))?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(reader))))
}

/// UTF-16 or UTF-32 as UTF-8. Surrogate pairs are lost, but can only be in text that is ignored.
struct Wide {
    units: BufReader<Box<dyn Read>>,
    width: usize,
    big_endian: bool,
}

impl Read for Wide {
    /// `to` must have room for a character.
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let mut len = 0;
        // Only the first unit may touch the file, so that an error loses no text.
        while len + 4 <= to.len() && (len == 0 || self.units.buffer().len() >= self.width) {
            if self.units.fill_buf()?.is_empty() {
                break;
            }
            let mut unit = [0; 4];
            let unit = &mut unit[..self.width];
            match self.units.read_exact(unit) {
                // Half a character. If the gzip stream was cut, the next read says so again.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => continue,
                other => other?,
            }
            if !self.big_endian {
                unit.reverse();
            }
            let code = unit.iter().fold(0, |code, &byte| code << 8 | u32::from(byte));
            let character = char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER);
            len += character.encode_utf8(&mut to[len..]).len();
        }
        Ok(len)
    }
}

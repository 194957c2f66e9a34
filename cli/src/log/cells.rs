//! Splits a row into cells. The CSV parser is fed a line at a time, so that a stray quote cannot
//! swallow the rest of the log unseen.

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};

use super::lines::LONGEST_LINE;

pub(super) const SEPARATORS: [u8; 4] = *b",;\t|";

pub(super) struct Cells {
    parsers: [Reader; SEPARATORS.len()],
    /// The position of the separator in use.
    pub(super) dialect: usize,
    text: Vec<u8>,
    text_len: usize,
    ends: Vec<usize>,
    count: usize,
}

/// How a row stands after a line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Split {
    Whole,
    InsideQuotes,
    TooLong,
}

impl Cells {
    pub(super) fn new() -> Self {
        Self {
            parsers: SEPARATORS.map(|separator| ReaderBuilder::new().delimiter(separator).build()),
            dialect: 0,
            text: vec![0; LONGEST_LINE + 2],
            text_len: 0,
            ends: vec![0; LONGEST_LINE + 2],
            count: 0,
        }
    }

    /// Starts a row with a line that is not empty.
    pub(super) fn split(&mut self, line: &[u8]) -> Split {
        self.parsers[self.dialect].reset();
        (self.text_len, self.count) = (0, 0);
        self.extend(line)
    }

    /// Continues a row that is inside quotes.
    pub(super) fn extend(&mut self, line: &[u8]) -> Split {
        // The parser takes empty input for the end of the file.
        for input in [line, b"\n"].into_iter().filter(|input| !input.is_empty()) {
            let (text, ends) = (&mut self.text[self.text_len..], &mut self.ends[self.count..]);
            let (result, _, written, ended) =
                self.parsers[self.dialect].read_record(input, text, ends);
            self.text_len += written;
            self.count += ended;
            match result {
                ReadRecordResult::InputEmpty => {}
                ReadRecordResult::Record | ReadRecordResult::End => return Split::Whole,
                ReadRecordResult::OutputFull | ReadRecordResult::OutputEndsFull => {
                    return Split::TooLong;
                }
            }
        }
        Split::InsideQuotes
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    /// A cell without its padding. Those past the end are empty.
    pub(super) fn get(&self, column: usize) -> &[u8] {
        if column >= self.count {
            return &[];
        }
        let start = column.checked_sub(1).map_or(0, |before| self.ends[before]);
        match trim(&self.text[start..self.ends[column]]) {
            // Quotes after a space, single quotes, and the two ways to mark text in a spreadsheet.
            [b'"', inner @ .., b'"']
            | [b'\'', inner @ .., b'\'']
            | [b'=', b'"', inner @ .., b'"']
            | [b'\'', inner @ ..] => trim(inner),
            cell => cell,
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.count).map(|column| self.get(column))
    }
}

/// Removes spaces, including those that do not break.
fn trim(mut cell: &[u8]) -> &[u8] {
    loop {
        match cell.trim_ascii() {
            [0xc2, 0xa0, rest @ ..] | [rest @ .., 0xc2, 0xa0] => cell = rest,
            trimmed => return trimmed,
        }
    }
}

//! Finds the rows that have an action, among titles, comments, headers and a ragged end.
//!
//! Only the last line can have been cut short, and then only in its last cell. So a fault there is
//! a warning, and the same fault anywhere else is an error.

use std::io::Read;
use std::time::Duration;

use super::cells::{Cells, SEPARATORS, Split};
use super::clock::Clock;
use super::header::{Header, RMM_HEADER};
use super::lines::Lines;
use super::warnings::{Warning, Warnings};
use super::{Access, Action, Flaw, foreign, values};

/// A file that is no log is refused after this many lines of text.
const MOST_TITLE_LINES: usize = 1000;
/// The most of a cell that a message repeats.
const QUOTED_CHARACTERS: usize = 40;

/// What a row's Action cell says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Block(Action),
    Use(Access),
    Launch,
}

pub(super) struct Row {
    pub(super) line: u64,
    pub(super) kind: Kind,
    pub(super) pointer: u64,
    /// Bytes, or the nanoseconds of a launch.
    pub(super) size: u64,
    pub(super) stream: u64,
    /// The file ends in the size, which may have had more digits.
    pub(super) ends_in_size: bool,
}

/// Why a line gives no row.
enum Reject {
    Skip(Warning),
    /// It has too few cells.
    Short,
    Cell(usize, String),
    Row(String),
}

pub(super) struct Rows {
    lines: Lines,
    cells: Cells,
    header: Option<Header>,
    clock: Clock,
    /// A row so far was a use or a launch.
    has_uses: bool,
}

impl Rows {
    pub(super) fn new(text: Box<dyn Read>) -> Self {
        Self {
            lines: Lines::new(text),
            cells: Cells::new(),
            header: None,
            clock: Clock::default(),
            has_uses: false,
        }
    }

    pub(super) fn next(&mut self, warnings: &mut Warnings) -> Result<Option<Row>, Flaw> {
        let mut header = match self.header {
            Some(header) => header,
            None => self
                .find_header(warnings)
                .map_err(|flaw| foreign::describe(&self.lines.start).map_or(flaw, Flaw::in_file))?,
        };
        while self.lines.advance_past_blanks()? {
            let line = self.lines.number;
            let reject = match self.split()?.and_then(|()| self.parse(&header, line)) {
                Ok(row) => {
                    if header.time.is_some_and(|time| !self.clock.advance(self.cells.get(time))) {
                        warnings.add(Warning::UnreadableTime, line);
                    }
                    self.has_uses |= !matches!(row.kind, Kind::Block(_));
                    return Ok(Some(row));
                }
                Err(Reject::Skip(warning)) => {
                    warnings.add(warning, line);
                    continue;
                }
                Err(reject) => reject,
            };
            let (count, is_note) = (self.cells.len(), self.is_note(&header));
            // Logs that were joined may each have their own header, and their own order.
            if let Some(repeated) = self.parse_header()? {
                header = repeated;
                warnings.add(Warning::RepeatedHeader, line);
                continue;
            }
            let warning = match reject {
                _ if is_note => Warning::NotARow,
                Reject::Skip(warning) => warning,
                Reject::Short if !self.lines.advance_past_blanks()? => Warning::CutShort,
                Reject::Short => {
                    let cause = format!("the row has {count} of {} cells", header.width);
                    return Err(Flaw::at(line, cause).summed_up("is too short"));
                }
                Reject::Cell(column, _) if column + 1 == count && !self.lines.terminated => {
                    Warning::CutShort
                }
                Reject::Cell(column, cause) if column == header.size => {
                    return Err(Flaw::at(line, cause).summed_up("has a bad size"));
                }
                Reject::Cell(_, cause) | Reject::Row(cause) => return Err(Flaw::at(line, cause)),
            };
            warnings.add(warning, line);
        }
        Ok(None)
    }

    /// The time from the first row to the one just returned.
    pub(super) fn elapsed(&self) -> Duration {
        self.clock.elapsed()
    }

    /// Returns the log's duration in seconds.
    pub(super) fn finish(self, warnings: &mut Warnings) -> Option<f64> {
        if self.lines.truncated {
            warnings.add(Warning::TruncatedGzip, self.lines.number);
        }
        self.clock.seconds()
    }

    fn find_header(&mut self, warnings: &mut Warnings) -> Result<Header, Flaw> {
        for _ in 0..MOST_TITLE_LINES {
            if !self.lines.advance_past_blanks()? {
                break;
            }
            if let Some(header) = self.parse_header()? {
                return Ok(header);
            }
            let Lines { text, number, .. } = &self.lines;
            if self.looks_like_row(text) {
                let cause = format!("this row has no header above it, such as {RMM_HEADER}");
                return Err(Flaw::at(*number, cause));
            }
            // The header shows the separator, so Excel's hint is not needed.
            if !text.to_ascii_lowercase().starts_with(b"sep=") {
                warnings.add(Warning::NotARow, *number);
            }
        }
        Err(match self.lines.number {
            0 => Flaw::in_file("the file is empty").summed_up("has no column Action"),
            line => Flaw::at(line, format!("found no header such as {RMM_HEADER} up to here")),
        })
    }

    fn parse_header(&mut self) -> Result<Option<Header>, Flaw> {
        let found = Header::parse(&self.lines.text, &mut self.cells);
        let found = found.map_err(|cause| Flaw::at(self.lines.number, cause))?;
        self.header = found.or(self.header);
        Ok(found)
    }

    /// Splits the current line, and any more that a quoted cell takes in.
    fn split(&mut self) -> Result<Result<(), Reject>, Flaw> {
        if is_comment(&self.lines.text) {
            return Ok(Err(Reject::Skip(Warning::NotARow)));
        }
        let line = self.lines.number;
        let unclosed = || Flaw::at(line, "a quote opens here and is not closed");
        let mut split = self.cells.split(&self.lines.text);
        while split == Split::InsideQuotes {
            if !self.lines.advance()? {
                return Ok(Err(Reject::Skip(Warning::CutShort)));
            }
            // Text that belongs to the cell comes before the closing quote.
            let quoted = self.lines.text.split(|&byte| byte == b'"').next();
            if quoted.is_some_and(|text| self.looks_like_row(text)) {
                return Err(unclosed());
            }
            split = self.cells.extend(&self.lines.text);
        }
        if split == Split::TooLong { Err(unclosed()) } else { Ok(Ok(())) }
    }

    fn parse(&self, header: &Header, line: u64) -> Result<Row, Reject> {
        let (cells, lines) = (&self.cells, &self.lines);
        let bad = |name: &str, column: usize, cause: &str| {
            let text = String::from_utf8_lossy(cells.get(column));
            let mut shown: String = text.chars().take(QUOTED_CHARACTERS).collect();
            if shown.len() < text.len() {
                shown.push_str("...");
            }
            Reject::Cell(column, format!("the {name} \"{shown}\" {cause}"))
        };
        if lines.truncated {
            return Err(Reject::Skip(Warning::CutShort));
        }
        let action = values::action(cells.get(header.action));
        if action == Some(None) {
            return Err(Reject::Skip(Warning::FailedAllocation));
        }
        if cells.len() < header.needed() {
            return Err(Reject::Short);
        }
        if (header.width..cells.len()).any(|column| !cells.get(column).is_empty()) {
            let (count, width) = (cells.len(), header.width);
            return Err(Reject::Row(format!("the row has {count} cells, and the header {width}")));
        }
        let kind = action.flatten().ok_or_else(|| {
            let cause =
                "is not allocate, free or allocate failure, nor read, write, overwrite or launch";
            bad("action", header.action, cause)
        })?;
        let handle = |name, column| {
            values::handle(cells.get(column)).map_err(|cause| bad(name, column, cause))
        };
        let pointer = if kind == Kind::Launch { 0 } else { handle("pointer", header.pointer)? };
        let stream = header.stream.map_or(Ok(0), |column| handle("stream", column))?;
        let decimal_point = SEPARATORS[cells.dialect] == b',';
        let size = match (kind, cells.get(header.size)) {
            (Kind::Block(Action::Free) | Kind::Use(_), []) => 0,
            (Kind::Launch, cell) => values::nanoseconds(cell, decimal_point)
                .map_err(|cause| bad("launch's time", header.size, cause))?,
            (_, cell) => values::size(cell, decimal_point)
                .map_err(|cause| bad("size", header.size, cause))?,
        };
        let ends_in_size =
            !lines.terminated && header.size + 1 == cells.len() && !lines.text.ends_with(b"\"");
        Ok(Row { line, kind, pointer, size, stream, ends_in_size })
    }

    /// Whether the line is text, such as a title or a total, rather than a damaged row.
    fn is_note(&self, header: &Header) -> bool {
        let first = self.cells.iter().find_map(|cell| cell.first());
        let beside_first = |column| column == 0 || self.cells.get(column).is_empty();
        first.is_none_or(|byte| !byte.is_ascii_digit())
            && beside_first(header.action)
            && beside_first(header.pointer)
            && !self.is_action(self.cells.get(0))
            && !self.looks_like_row(&self.lines.text)
    }

    /// Whether a line has an action and a pointer, however they are separated.
    fn looks_like_row(&self, line: &[u8]) -> bool {
        let words = || line.split(|byte| !byte.is_ascii_alphanumeric());
        let is_pointer = |word: &[u8]| {
            (word.len() >= 8 || word.len() > 2 && word[1].eq_ignore_ascii_case(&b'x'))
                && values::handle(word).is_ok()
        };
        words().any(|word| self.is_action(word)) && words().any(is_pointer)
    }

    /// Words such as "read" are common in titles, so they count only in a log that has uses.
    fn is_action(&self, word: &[u8]) -> bool {
        match values::action(word) {
            Some(Some(Kind::Use(_) | Kind::Launch)) => self.has_uses,
            action => action.is_some(),
        }
    }
}

/// A spreadsheet's `#N/A` or `####` in the first column does not make a row a comment.
fn is_comment(line: &[u8]) -> bool {
    let Some(text) = line.trim_ascii_start().strip_prefix(b"#") else { return false };
    let Some(end) = text.iter().position(|byte| SEPARATORS.contains(byte)) else { return true };
    !matches!(text[..end], [b'#', .., b'#'] | [b'N', b'/', b'A'] | [b'A'..=b'Z', .., b'!' | b'?'])
}

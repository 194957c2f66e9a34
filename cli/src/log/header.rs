//! Recognises a header, which gives the separator and the order of the columns.

use super::cells::{Cells, SEPARATORS, Split};

pub(super) const RMM_HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";
const NAMES: [&str; 5] = ["Action", "Pointer", "Size", "Stream", "Time"];

/// The position of each column that is used.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) action: usize,
    pub(super) pointer: usize,
    pub(super) size: usize,
    pub(super) stream: Option<usize>,
    pub(super) time: Option<usize>,
    /// The number of columns, used or not.
    pub(super) width: usize,
}

impl Header {
    /// If the line is a header, leaves `cells` set to its separator. A line that names two of the
    /// three essential columns was meant as one.
    pub(super) fn parse(line: &[u8], cells: &mut Cells) -> Result<Option<Self>, String> {
        let before = cells.dialect;
        for dialect in 0..SEPARATORS.len() {
            cells.dialect = dialect;
            if cells.split(line) != Split::Whole {
                continue;
            }
            let (mut columns, mut repeated) = ([None; NAMES.len()], None);
            for (column, cell) in cells.iter().enumerate() {
                if let Some(known) = NAMES.iter().position(|name| is_named(cell, name))
                    && columns[known].replace(column).is_some()
                {
                    repeated = Some(NAMES[known]);
                }
            }
            if columns[..3].iter().flatten().count() < 2 {
                continue;
            }
            if let Some(name) = repeated {
                return Err(format!("the header has two {name} columns; remove or rename one"));
            }
            let essential = |known: usize| {
                columns[known].ok_or_else(|| format!("the header has no {} column", NAMES[known]))
            };
            let (action, pointer, size) = (essential(0)?, essential(1)?, essential(2)?);
            let [.., stream, time] = columns;
            return Ok(Some(Self { action, pointer, size, stream, time, width: cells.len() }));
        }
        cells.dialect = before;
        Ok(None)
    }

    /// The fewest cells that a row can have.
    pub(super) fn needed(&self) -> usize {
        let last = self.action.max(self.pointer).max(self.size);
        1 + last.max(self.stream.max(self.time).unwrap_or(0))
    }
}

/// Ignores letter case, punctuation, and a unit of bytes.
fn is_named(cell: &[u8], name: &str) -> bool {
    let letters = || cell.iter().filter(|b| b.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase);
    let name = || name.bytes().map(|letter| letter.to_ascii_lowercase());
    letters().eq(name()) || letters().eq(name().chain(*b"bytes"))
}

//! Errors, and how they get a place in the source.

use std::fmt;

/// The result of an operation that does not know where in the source it is.
pub(crate) type Fallible<T> = std::result::Result<T, Box<dyn std::error::Error>>;
pub(crate) type Result<T> = std::result::Result<T, Stop>;

/// Both count from 1, and a column is a character.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    pub(crate) line: usize,
    pub(crate) column: usize,
}

/// Why a program did not run to its end.
#[derive(Debug)]
pub(crate) enum Stop {
    Error(Position, String),
    /// A syntax error that more lines could put right.
    Unfinished(Position, String),
    Quit,
}

impl Position {
    pub(crate) fn error(self, message: impl fmt::Display) -> Stop {
        Stop::Error(self, message.to_string())
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(at, message) | Self::Unfinished(at, message) => {
                write!(f, "line {}, column {}: {message}", at.line, at.column)
            }
            Self::Quit => f.write_str("quit"),
        }
    }
}

pub(crate) trait Locate<T> {
    fn at(self, position: Position) -> Result<T>;
}

impl<T, E: fmt::Display> Locate<T> for std::result::Result<T, E> {
    fn at(self, position: Position) -> Result<T> {
        self.map_err(|cause| position.error(cause))
    }
}

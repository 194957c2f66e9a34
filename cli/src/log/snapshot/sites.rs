//! The places in a program that allocate, each with a number.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use super::stack::{Frame, Stack};

const BEFORE_THE_HISTORY: &str = "(allocated before the history)";
const NO_STACK: &str = "(no Python stack)";

/// A line of source. Without a file, `function` says what is known instead.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct SourceLine {
    file: Option<String>,
    line: Option<u32>,
    function: String,
}

impl SourceLine {
    fn of(frame: Frame) -> Self {
        let file = (!frame.filename.is_empty()).then(|| frame.filename.into());
        Self { file, line: frame.line(), function: frame.name.into() }
    }
}

/// The text is the snapshot's own, and is not escaped.
impl Display for SourceLine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { file, line, function } = self;
        let Some(file) = file else { return f.write_str(function) };
        // Where an environment is installed says nothing about the code.
        let file = file.rsplit_once("-packages/").map_or(file.as_str(), |(_, module)| module);
        let line = line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(f, "{file}{line} ({function})")
    }
}

#[derive(Debug)]
pub(crate) struct Site {
    pub(crate) source: SourceLine,
    /// The innermost line of a library, other than PyTorch, that `source` called.
    pub(crate) library: Option<SourceLine>,
}

#[derive(Default)]
pub(super) struct Sites<'a> {
    numbers: HashMap<(Stack<'a>, bool), usize>,
    pub(super) list: Vec<Site>,
}

impl<'a> Sites<'a> {
    pub(super) fn number(&mut self, stack: Option<&Stack<'a>>, predates_history: bool) -> usize {
        let stack = stack.copied().unwrap_or_default();
        let is_lost = predates_history && stack.chosen.is_none();
        *self.numbers.entry((stack, is_lost)).or_insert_with(|| {
            let function = if is_lost { BEFORE_THE_HISTORY } else { NO_STACK };
            let unknown = || SourceLine { file: None, line: None, function: function.into() };
            let source = stack.chosen.map_or_else(unknown, SourceLine::of);
            self.list.push(Site { source, library: stack.library.map(SourceLine::of) });
            self.list.len() - 1
        })
    }
}

//! Bounds what a pickle's shared values expand to.
//!
//! The pickle crate visits a shared value wherever it is named, so a few hundred bytes can stand
//! for more values than any machine holds. A snapshot shares only stacks and their frames, and each
//! stack is reduced to a line as soon as it ends. So stacks may repeat, which costs only time, and
//! other containers may hardly repeat at all.

use deser::de::{Layer, LayerEvent, Next};
use deser::{Atom, Error, ErrorKind, Event};
use indicatif::ProgressBar;

use super::screen::Pickle;
use crate::terminal;

/// A snapshot needs nine levels.
const MOST_DEPTH: usize = 32;
/// A frame is eight events, so this is far deeper than Python lets a stack grow.
const MOST_EVENTS_IN_A_STACK: u64 = 1_000_000;
/// PyTorch's own files have two or three for each byte, and one that shares whole stacks has more.
const MOST_EVENTS_PER_BYTE: u64 = 128;
const MOST_EVENTS: u64 = 8_000_000_000;
/// Added to the limits that depend on the size, so that no small file is near them.
const SLACK: u64 = 1_000_000;

pub(super) struct Expansion {
    events_left: u64,
    /// Of those outside stacks.
    containers_left: u64,
    depth: usize,
    /// The depth of the dictionary whose `frames` are being read, and the events so far.
    stack: Option<(usize, u64)>,
    /// Expanding takes most of the time, and only this sees how far it has come.
    progress: ProgressBar,
}

impl Expansion {
    pub(super) fn of(pickle: &Pickle) -> Self {
        Self {
            events_left: MOST_EVENTS.min(MOST_EVENTS_PER_BYTE * pickle.bytes.len() as u64 + SLACK),
            containers_left: pickle.values as u64 + SLACK,
            depth: 0,
            stack: None,
            progress: terminal::progress("unpickling", Some(pickle.bytes.len() as u64)),
        }
    }
}

impl Layer for Expansion {
    fn event<'de>(
        &mut self,
        event: LayerEvent<'_, 'de>,
        next: &mut Next<'_, 'de>,
    ) -> Result<(), Error> {
        let refuse = |cause: String| Err(Error::new(ErrorKind::LimitExceeded, cause));
        self.events_left -= 1;
        match event.event() {
            Event::MapStart(_) | Event::SeqStart(_) if self.stack.is_some() => self.depth += 1,
            Event::MapStart(_) | Event::SeqStart(_) => {
                self.depth += 1;
                self.containers_left -= 1;
                if let Some(bytes) = next.state().input_range() {
                    self.progress.set_position(bytes.start as u64);
                }
            }
            Event::MapEnd | Event::SeqEnd => self.depth -= 1,
            _ => {}
        }
        self.stack = match (self.stack, event.event()) {
            (Some((depth, events)), _) => (self.depth > depth).then_some((depth, events + 1)),
            (None, Event::Atom(Atom::Str(key))) if key.as_str() == "frames" => {
                next.state().is_map_key().then_some((self.depth, 0))
            }
            (None, _) => None,
        };
        if self.depth > MOST_DEPTH {
            return refuse(format!("the pickle is nested deeper than the limit of {MOST_DEPTH}"));
        }
        if self.stack.is_some_and(|(_, events)| events > MOST_EVENTS_IN_A_STACK) {
            return refuse(format!(
                "a stack has more than the limit of {MOST_EVENTS_IN_A_STACK} values"
            ));
        }
        if self.events_left == 0 || self.containers_left == 0 {
            return refuse("the pickle repeats shared values past the limit for its size".into());
        }
        next.emit(event)
    }
}

//! Operations that make, share and free arrays.

use std::rc::Rc;

use gpugc::{Array, Error};

use crate::contents::Cell;
use crate::model::{Effect, Span};
use crate::op::{Mode, Part, Source};
use crate::support::pattern;
use crate::verdict::Forecast;
use crate::world::{Queue, World, pick, push};

const MOST_ARRAYS: usize = 20;
const MOST_WEAK: usize = 3;

#[derive(Clone)]
pub(crate) struct View {
    pub(crate) array: Array<u32>,
    pub(crate) span: Span,
}

impl World<'_> {
    pub(crate) fn keep(&mut self, view: View) {
        push(&mut self.arrays, view, MOST_ARRAYS);
    }

    pub(crate) fn view(&self, Part(array, fractions): Part) -> Option<View> {
        let whole =
            self.held_array(array).or_else(|| self.arrays.get(pick(&self.arrays, array)?))?;
        let Some((a, b)) = fractions else { return Some(whole.clone()) };
        let [start, end] = [a.min(b), a.max(b)].map(|at| whole.span.len * usize::from(at) / 255);
        Some(self.slice(whole, start, end - start))
    }

    /// A quarter of all choices name an array that is held, so that guards, pins and graphs meet.
    fn held_array(&self, choice: u8) -> Option<&View> {
        let choice = choice.checked_sub(192)?;
        let held: Vec<_> = self.claims().collect();
        let store = held[pick(&held, choice)?].store;
        self.arrays.iter().find(|view| view.span.store == store)
    }

    pub(crate) fn slice(&self, view: &View, start: usize, len: usize) -> View {
        let words = self.model.cell_words;
        let array = view.array.slice(start * words..(start + len) * words).unwrap();
        View { array, span: Span { start: view.span.start + start, len, ..view.span } }
    }

    /// Two views, cut to the same length from opposite ends so that they may share an array.
    pub(crate) fn pair(&self, first: Part, second: Part) -> Option<(View, View)> {
        let (first, second) = (self.view(first)?, self.view(second)?);
        let len = first.span.len.min(second.span.len);
        Some((self.slice(&first, 0, len), self.slice(&second, second.span.len - len, len)))
    }

    pub(crate) fn new_array(&mut self, source: Source, len: usize, on: &Rc<Queue>) -> Option<()> {
        let (span, words, seed) = (self.model.add(len), len * self.model.cell_words, self.seed());
        let (rt, forecast) = (&self.rig.rt, self.forecast_residency(span.store));
        let (made, forecast) = match source {
            Source::Blank | Source::Filled => (rt.alloc(words, &on.stream), forecast),
            Source::Zeros => (rt.zeros(words, &on.stream), forecast),
            Source::Host => (rt.array(pattern(words, seed)), Forecast::SUCCESS),
        };
        let Some(array) = self.judge(made, forecast) else {
            if matches!(source, Source::Zeros) {
                self.abandon_capture(on);
            }
            return Some(());
        };
        // In a capture, an array may wait for the block of a dead temporary.
        let resident = len > 0 && !matches!(source, Source::Host);
        assert!(array.is_resident() == resident || resident && self.is_capturing(on));
        let view = View { array, span };
        match source {
            Source::Blank => {}
            Source::Filled => self.run_kernel(&view, Mode::Overwrite, on),
            Source::Zeros => self.queued_unseen(&view, None, Effect::Set(Cell::ZERO), on),
            Source::Host => {
                self.model.apply(span, Effect::Fill(seed));
                self.model.stores[span.store].original = true;
            }
        }
        self.keep(view);
        Some(())
    }

    /// Keeps a view that has been through bytes and back.
    pub(crate) fn cast(&mut self, part: Part) -> Option<()> {
        let View { array, span } = self.view(part)?;
        let fits = [span.start, span.len].iter().all(|&n| self.model.bytes(n).is_multiple_of(8));
        match array.cast::<u64>() {
            Ok(wide) => assert!(fits && wide.len() * 2 == array.len()),
            Err(error) => assert!(!fits && matches!(error, Error::BadElement { .. }), "{error}"),
        }
        let bytes = array.cast::<u8>().unwrap();
        assert!(bytes.shares_storage(&array));
        self.keep(View { array: bytes.cast().unwrap(), span });
        Some(())
    }

    pub(crate) fn downgrade(&mut self, array: u8) -> Option<()> {
        let View { array, span } = self.view(Part(array, None))?;
        push(&mut self.weak, (array.downgrade(), span), MOST_WEAK);
        Some(())
    }

    pub(crate) fn upgrade(&mut self, weak: u8, keep: bool) -> Option<()> {
        let (weak, span) = self.weak[pick(&self.weak, weak)?].clone();
        let upgraded = weak.upgrade();
        assert_eq!(upgraded.is_some(), self.handles(span.store) > 0, "upgrading {span:?}");
        if let Some(array) = upgraded.filter(|_| keep) {
            self.keep(View { array, span });
        }
        Some(())
    }

    pub(crate) fn is_unique(&self, array: u8) -> Option<()> {
        let View { array, span } = &self.arrays[pick(&self.arrays, array)?];
        let watched = self.weak.iter().any(|(_, weak)| weak.store == span.store);
        let unique = self.handles(span.store) == 1 && !watched && !self.is_held(span.store);
        let may_be_released = self.model.stores[span.store].shares_block;
        assert!(array.is_unique() == unique || may_be_released, "uniqueness of {span:?}");
        Some(())
    }

    pub(crate) fn handles(&self, store: usize) -> usize {
        let spans = self.arrays.iter().map(|view| view.span).chain(self.knots.spans());
        spans.filter(|span| span.store == store).count()
    }

    pub(crate) fn free(&mut self, array: u8, discard: bool) -> Option<()> {
        let View { array, span } = self.view(Part(array, None))?;
        if discard {
            array.discard()
        } else {
            array.unsafe_free()
        }
        assert!(
            array.is_resident() == self.is_held(span.store)
                || self.model.stores[span.store].shares_block
        );
        let store = &mut self.model.stores[span.store];
        store.freed |= discard || !store.original;
        store.dismissed = true;
        Some(())
    }
}

//! Operations that copy. They go in bands if they must, so the promise covers any length.

use gpugc::{Error, Rectangle, Result};

use super::world::{Plan, View, World};
use crate::contents::{Cell, assert_cells};
use crate::model::{Access, Effect, Span};
use crate::support::{fill, pattern};

impl World<'_> {
    /// A copy that runs short of memory or meets a failure may have replaced a part of its target.
    fn judge_copy<T>(&mut self, result: Result<T>, side: usize, accesses: &[Access]) -> Option<T> {
        let may_have_begun = !matches!(result, Ok(_) | Err(Error::Conflict | Error::Freed));
        for target in accesses.iter().filter(|it| it.writes).map(|it| it.span) {
            self.touch(target);
            let is_over = self.model.bytes(target.len) > self.budget(side);
            self.totals.copies_over_the_budget += u64::from(is_over && result.is_ok());
            if may_have_begun {
                self.model.apply(target, Effect::Set(Cell::UNSPECIFIED));
            }
        }
        self.judge(result, side, Plan { accesses, needs: 0, needs_whole: false })
    }

    pub(super) fn check(&mut self, view: &View) -> Option<()> {
        let read = view.array.to_vec(self.stream(view.side));
        if let Some(words) = self.judge_copy(read, view.side, &[view.span.read()]) {
            assert_cells(&words, self.model.cells(view.span), self.model.cell_words);
        }
        Some(())
    }

    fn wrote(&mut self, result: Result<()>, to: &View, effect: Effect) -> Option<()> {
        if self.judge_copy(result, to.side, &[to.span.write()]).is_some() {
            self.model.apply(to.span, effect);
        }
        Some(())
    }

    pub(super) fn copy_from(&mut self, to: &View) -> Option<()> {
        let words = pattern(to.array.len(), self.seed());
        self.wrote(to.array.copy_from(&words, self.stream(to.side)), to, Effect::Fill(self.seed()))
    }

    pub(super) fn zero(&mut self, to: &View) -> Option<()> {
        self.wrote(to.array.fill_zero(self.stream(to.side)), to, Effect::Set(Cell::ZERO))
    }

    /// A source in the other runtime may have to be recomputed there, beside that runtime's guards.
    fn is_plain_source(&self, from: &View, to: &View) -> bool {
        from.side == to.side || self.guards.iter().all(|held| held.side != from.side)
    }

    pub(super) fn copy(&mut self, [to, from]: [View; 2]) -> Option<()> {
        let copied = to.array.copy_from_array(&from.array, self.stream(to.side));
        let side = if self.is_plain_source(&from, &to) { to.side } else { from.side };
        if self.judge_copy(copied, side, &[from.span.read(), to.span.write()]).is_some() {
            self.totals.copies_between_runtimes += u64::from(to.side != from.side);
            self.model.apply(to.span, Effect::Copy(from.span));
        }
        Some(())
    }

    /// The buffer is that of the runtime `owner`, and is dropped with its transfer in flight.
    pub(super) fn upload(&mut self, to: &View, owner: usize) -> Option<()> {
        let uploaded = self.sides[owner].rig.rt.staging(to.array.len()).and_then(|mut buffer| {
            fill(buffer.host_mut()?, self.seed());
            to.array.upload(&mut buffer, self.stream(to.side)).map(drop)
        });
        self.wrote(uploaded, to, Effect::Fill(self.seed()))
    }

    pub(super) fn download(&mut self, from: &View, owner: usize) -> Option<()> {
        let read = self.sides[owner].rig.rt.staging(from.array.len()).and_then(|mut buffer| {
            from.array.download(&mut buffer, self.stream(from.side))?;
            buffer.host().map(<[u32]>::to_vec)
        });
        if let Some(words) = self.judge_copy(read, from.side, &[from.span.read()]) {
            assert_cells(&words, self.model.cells(from.span), self.model.cell_words);
        }
        Some(())
    }

    /// The tallest rectangle of the operation's width and pitches that fits: in cells, and in words.
    /// A rectangle goes band by band, so one that would meet a guard or a freed array is left out.
    fn rectangle(&self, from: Option<&View>, to: Option<&View>) -> Option<[Rectangle; 2]> {
        let [width, scale, from_gap, to_gap] = self.op.numbers.map(usize::from);
        let width = 1 + width * (1 + scale % 2 * 2) / (1 + scale / 16);
        let (from_pitch, to_pitch) = (width + from_gap % 32, width + to_gap % 32);
        let mut height = usize::MAX;
        for (view, pitch) in [(from, from_pitch), (to, to_pitch)] {
            let Some(View { span, .. }) = view else { continue };
            let is_guarded = self.guards.iter().any(|held| held.access.span.overlaps(*span));
            (!is_guarded && !self.model.stores[span.store].freed).then_some(())?;
            height = height.min(1 + span.len.checked_sub(width)? / pitch);
        }
        Some([1, self.model.cell_words].map(|unit| {
            let [width, from_pitch, to_pitch] = [width, from_pitch, to_pitch].map(|it| it * unit);
            Rectangle { width, height, from_pitch, to_pitch }
        }))
    }

    fn put_rows(&mut self, from: &[Cell], to: Span, shape: Rectangle) {
        let rows =
            self.model.cells_mut(to).chunks_mut(shape.to_pitch).zip(from.chunks(shape.from_pitch));
        for (to, from) in rows.take(shape.height) {
            to[..shape.width].copy_from_slice(&from[..shape.width]);
        }
        self.totals.rectangles += 1;
    }

    pub(super) fn rectangle_from(&mut self, to: &View) -> Option<()> {
        let [cells, words] = self.rectangle(None, Some(to))?;
        let from = pattern(words.height * words.from_pitch, self.seed());
        let copied = to.array.copy_rectangle_from(&from, words, self.stream(to.side));
        if self.judge_copy(copied, to.side, &[to.span.write()]).is_some() {
            let from = Cell::pattern(self.seed(), self.model.cell_words);
            self.put_rows(
                &Vec::from_iter(from.take(cells.height * cells.from_pitch)),
                to.span,
                cells,
            );
        }
        Some(())
    }

    pub(super) fn rectangle_to(&mut self, from: &View) -> Option<()> {
        let [cells, words] = self.rectangle(Some(from), None)?;
        let mut to = vec![0; words.height * words.to_pitch];
        let copied = from.array.copy_rectangle_to(&mut to, words, self.stream(from.side));
        if self.judge_copy(copied, from.side, &[from.span.read()]).is_some() {
            let (expected, source) = (
                self.model.add(cells.height * cells.to_pitch),
                self.model.cells(from.span).to_vec(),
            );
            self.model.apply(expected, Effect::Set(Cell::ZERO));
            self.put_rows(&source, expected, cells);
            assert_cells(&to, self.model.cells(expected), self.model.cell_words);
        }
        Some(())
    }

    pub(super) fn rectangle_between(&mut self, to: View, from: View) -> Option<()> {
        let [cells, words] = self.rectangle(Some(&from), Some(&to))?;
        let copied = to.array.copy_rectangle_from_array(&from.array, words, self.stream(to.side));
        let side = if self.is_plain_source(&from, &to) { to.side } else { from.side };
        if self.judge_copy(copied, side, &[to.span.write()]).is_some() {
            let source = self.model.cells(from.span).to_vec();
            self.put_rows(&source, to.span, cells);
        }
        Some(())
    }

    /// To the model the result is a new array, since other handles keep the old one.
    pub(super) fn resize(&mut self, index: usize) -> Option<()> {
        let (mut view, step) = (self.arrays.remove(index), usize::from(self.op.numbers[0]));
        let len = if step < 128 { view.span.len + step / 4 } else { self.length() };
        let kept = Span { len: len.min(view.span.len), ..view.span };
        let resized = view.array.resize(len * self.model.cell_words, self.stream(view.side));
        self.touch(view.span);
        let plan = Plan { accesses: &[kept.read()], needs: 0, needs_whole: false };
        if self.judge(resized, view.side, plan).is_some() {
            let is_large = self.model.bytes(kept.len) > self.budget(view.side) / 2;
            self.totals.grown_over_half_the_budget += u64::from(is_large && len > kept.len);
            view.span = self.model.add(len);
            self.inputs.extend(self.inputs.contains(&kept.store).then_some(view.span.store));
            if !self.is_promised(view.side) || self.faults.is_armed() {
                self.oversized.push(view.span.store);
            }
            self.model.apply(view.span, Effect::Set(Cell::ZERO));
            self.model.apply(Span { len: kept.len, ..view.span }, Effect::Copy(kept));
        }
        assert_eq!(view.array.len(), view.span.len * self.model.cell_words);
        self.arrays.insert(index, view);
        Some(())
    }
}

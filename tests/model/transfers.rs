//! Operations that copy: to and from slices, between arrays, and through staging buffers.

use gpugc::{Staging, Ticket};

use crate::contents::{Cell, assert_cells};
use crate::handles::View;
use crate::model::{Access, Effect};
use crate::op::Part;
use crate::support::{fill, pattern};
use crate::verdict::{Forecast, Refusal};
use crate::world::{Queue, World, pick, push, remove};

const MOST_BUFFERS: usize = 3;

pub(crate) struct Buffer {
    staging: Staging<u32>,
    cells: Vec<Cell>,
    ticket: Option<Ticket>,
}

impl World<'_> {
    fn forecast_transfer(&mut self, access: Access, queue: &Queue) -> Forecast {
        if access.span.len > 0 && self.is_capturing(queue) {
            return Forecast::only(Some(Refusal::Capture));
        }
        self.forecast(&[access], queue)
    }

    pub(crate) fn check(&mut self, view: &View, queue: &Queue) {
        let forecast = self.forecast_transfer(view.span.read(), queue);
        if let Some(words) = self.judge(view.array.to_vec(&queue.stream), forecast) {
            assert_cells(&words, self.model.cells(view.span), self.model.cell_words);
        }
    }

    pub(crate) fn copy_from(&mut self, part: Part, queue: &Queue) -> Option<()> {
        let View { array, span } = self.view(part)?;
        let forecast = self.forecast_transfer(span.write(), queue);
        let copied = array.copy_from(&pattern(array.len(), self.seed()), &queue.stream);
        if self.judge(copied, forecast).is_some() {
            self.granted(span.write(), queue);
            self.queued(span, Effect::Fill(self.seed()), queue);
        }
        Some(())
    }

    pub(crate) fn zero(&mut self, part: Part, queue: &Queue) -> Option<()> {
        let to = self.view(part)?;
        let forecast = self.forecast(&[to.span.write()], queue);
        match self.judge(to.array.fill_zero(&queue.stream), forecast) {
            Some(()) => self.queued_unseen(&to, None, Effect::Set(Cell::ZERO), queue),
            None => self.abandon_capture(queue),
        }
        Some(())
    }

    pub(crate) fn copy(&mut self, to: Part, from: Part, queue: &Queue) -> Option<()> {
        let (to, from) = self.pair(to, from)?;
        let forecast = self.forecast(&[from.span.read(), to.span.write()], queue);
        match self.judge(to.array.copy_from_array(&from.array, &queue.stream), forecast) {
            Some(()) => self.queued_unseen(&to, Some(&from), Effect::Copy(from.span), queue),
            None => self.abandon_capture(queue),
        }
        Some(())
    }

    /// Uploads or downloads, through a new buffer or one whose last transfer may still be running.
    pub(crate) fn stage(
        &mut self,
        part: Part,
        up: bool,
        old: Option<u8>,
        on: &Queue,
    ) -> Option<()> {
        let view = self.view(part)?;
        let old = old.and_then(|old| remove(&mut self.buffers, old));
        let old = old.filter(|old| old.cells.len() <= view.span.len);
        let Some(mut buffer) = old.or_else(|| self.new_buffer(view.span.len, up)) else {
            return Some(());
        };
        let View { array, span } = self.slice(&view, 0, buffer.cells.len());
        let access = Access { span, writes: up };
        let forecast = self.forecast_transfer(access, on);
        let queued = match up {
            true => array.upload(&mut buffer.staging, &on.stream),
            false => array.download(&mut buffer.staging, &on.stream),
        };
        if let Some(ticket) = self.judge(queued, forecast) {
            self.granted(access, on);
            match up {
                true => self.model.cells_mut(span).copy_from_slice(&buffer.cells),
                false => buffer.cells.copy_from_slice(self.model.cells(span)),
            }
            buffer.ticket = Some(ticket);
        }
        push(&mut self.buffers, buffer, MOST_BUFFERS);
        Some(())
    }

    fn new_buffer(&mut self, len: usize, filled: bool) -> Option<Buffer> {
        let (words, seed) = (self.model.cell_words, self.seed());
        let mut staging = self.judge(self.rig.rt.staging(len * words), Forecast::SUCCESS)?;
        let mut cells = vec![Cell::UNSPECIFIED; len];
        if filled {
            fill(self.judge(staging.host_mut(), Forecast::SUCCESS)?, seed);
            cells = Cell::pattern(seed, words).take(len).collect();
        }
        Some(Buffer { staging, cells, ticket: None })
    }

    pub(crate) fn check_buffer(&mut self, buffer: u8) -> Option<()> {
        let Buffer { staging, cells, ticket } = &self.buffers[pick(&self.buffers, buffer)?];
        let checked = (|| {
            // Without the ticket, the buffer must wait by itself.
            if let Some(ticket) = ticket.as_ref().filter(|_| self.seed() & 1 == 0) {
                ticket.is_done()?;
                ticket.wait()?;
                assert!(ticket.is_done()?);
            }
            staging.host().map(|words| assert_cells(words, cells, self.model.cell_words))
        })();
        self.judge(checked, Forecast::SUCCESS);
        Some(())
    }
}

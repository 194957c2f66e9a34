//! The plain model: what each array holds, as if all work ran at once and in program order.
//!
//! It has no streams, blocks or policy. Where the runtime is free to choose, as in what to evict
//! or where to put it, the model only notes what was seen.

use std::ops::Range;

use crate::contents::{CELLS_PER_PAGE, Cell};

/// What a block's length is a multiple of.
pub(crate) const ALIGNMENT: usize = 256;

/// What an array shares with its clones and views.
#[derive(Default)]
pub(crate) struct Store {
    pub(crate) cells: Vec<Cell>,
    /// Made from host data, and never written or pinned.
    pub(crate) original: bool,
    pub(crate) freed: bool,
    /// As of the last operation.
    pub(crate) resident: bool,
    /// The program has asked for it to leave the device.
    pub(crate) dismissed: bool,
    pub(crate) evicted: bool,
    /// Only captures hold it, and one may have given its block to a later array.
    pub(crate) shares_block: bool,
    /// Where its block was last seen, if it has been resident since.
    pub(crate) address: Option<usize>,
}

/// Some cells of a store.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) store: usize,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) fn cells(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.store == other.store
            && self.start.max(other.start) < self.cells().end.min(other.cells().end)
    }

    pub(crate) fn read(self) -> Access {
        Access { span: self, writes: false }
    }

    pub(crate) fn write(self) -> Access {
        Access { span: self, writes: true }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub(crate) span: Span,
    pub(crate) writes: bool,
}

impl Access {
    pub(crate) fn conflicts_with(self, other: Self) -> bool {
        (self.writes || other.writes) && self.span.overlaps(other.span)
    }
}

/// What a piece of work does to the span that it writes.
#[derive(Clone, Copy)]
pub(crate) enum Effect {
    Set(Cell),
    Fill(u32),
    Step,
    Mix(Span),
    Copy(Span),
}

pub(crate) struct Model {
    /// Every store that the case has had, dead or alive.
    pub(crate) stores: Vec<Store>,
    pub(crate) page: usize,
    pub(crate) cell_words: usize,
}

impl Model {
    pub(crate) fn new(page: usize) -> Self {
        Self { stores: Vec::new(), page, cell_words: page / 4 / CELLS_PER_PAGE }
    }

    pub(crate) fn add(&mut self, len: usize) -> Span {
        self.stores.push(Store { cells: vec![Cell::UNSPECIFIED; len], ..Store::default() });
        Span { store: self.stores.len() - 1, start: 0, len }
    }

    pub(crate) fn cells(&self, span: Span) -> &[Cell] {
        &self.stores[span.store].cells[span.cells()]
    }

    pub(crate) fn cells_mut(&mut self, span: Span) -> &mut [Cell] {
        &mut self.stores[span.store].cells[span.cells()]
    }

    pub(crate) fn bytes(&self, cells: usize) -> usize {
        cells * self.cell_words * 4
    }

    pub(crate) fn block_bytes(&self, store: usize) -> usize {
        self.bytes(self.stores[store].cells.len()).next_multiple_of(ALIGNMENT)
    }

    /// The addresses of a block that is held in place.
    pub(crate) fn block(&self, store: usize) -> Range<usize> {
        let address = self.stores[store].address.expect("a held block has been seen");
        address..address + self.block_bytes(store)
    }

    pub(crate) fn apply(&mut self, to: Span, effect: Effect) {
        let old = self.cells(to).iter();
        let new: Vec<_> = match effect {
            Effect::Set(cell) => vec![cell; to.len],
            Effect::Fill(seed) => Cell::pattern(seed, self.cell_words).take(to.len).collect(),
            Effect::Step => old.map(|cell| cell.stepped()).collect(),
            Effect::Mix(from) => old.zip(self.cells(from)).map(|(a, b)| a.mixed(*b)).collect(),
            Effect::Copy(from) => self.cells(from).to_vec(),
        };
        self.cells_mut(to).copy_from_slice(&new);
    }
}

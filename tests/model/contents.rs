//! Expected contents, at a cost that does not depend on the size of a page.
//!
//! Arrays and views are made of whole cells, a fixed number to the page. Every kernel turns
//! arithmetic progressions into arithmetic progressions, so two numbers describe a cell exactly.

/// Not a divisor of a page, so that lengths and offsets are seldom aligned.
pub(crate) const CELLS_PER_PAGE: usize = 60;

/// The difference between neighbouring words of the fill kernel's pattern.
const PATTERN_STRIDE: u32 = 0x9E37_79B1;

/// A cell's first word and the difference between its words, unless they are unspecified.
#[derive(Clone, Copy)]
pub(crate) struct Cell(Option<(u32, u32)>);

impl Cell {
    pub(crate) const UNSPECIFIED: Self = Self(None);
    pub(crate) const ZERO: Self = Self(Some((0, 0)));

    /// The cells of the fill kernel's pattern, each of `words` words.
    pub(crate) fn pattern(seed: u32, words: usize) -> impl Iterator<Item = Self> {
        let first =
            move |cell| seed.wrapping_add(PATTERN_STRIDE.wrapping_mul((cell * words) as u32));
        (0..).map(move |cell: usize| Self(Some((first(cell), PATTERN_STRIDE))))
    }

    pub(crate) fn stepped(self) -> Self {
        self.scaled_and_added(3, Self(Some((1, 0))))
    }

    pub(crate) fn mixed(self, other: Self) -> Self {
        self.scaled_and_added(31, other)
    }

    fn scaled_and_added(self, factor: u32, other: Self) -> Self {
        let combine = |a: u32, b| a.wrapping_mul(factor).wrapping_add(b);
        Self(self.0.zip(other.0).map(|(a, b)| (combine(a.0, b.0), combine(a.1, b.1))))
    }
}

#[track_caller]
pub(crate) fn assert_cells(actual: &[u32], expected: &[Cell], words: usize) {
    assert_eq!(actual.len(), expected.len() * words);
    for (cell, (actual, expected)) in actual.chunks(words).zip(expected).enumerate() {
        let Some((mut expected, stride)) = expected.0 else { continue };
        for (at, &word) in actual.iter().enumerate() {
            assert!(word == expected, "word {at} of cell {cell} is {word:#x}, not {expected:#x}");
            expected = expected.wrapping_add(stride);
        }
    }
}

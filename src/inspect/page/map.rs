//! The map of the address space.
//!
//! The pieces run left to right and wrap like text. A piece of several blocks is split from top to
//! bottom in proportion to their states, so that small blocks show as a share and do not vanish.

use std::fmt::{self, Formatter};

use super::text::{Counted, Text, round_size};
use super::{key, percent};
use crate::size::Bytes;
use crate::trace::{Name, Peak, Piece};

const MOST_ROWS: usize = 8;
/// A row's height, and the distance from one to the next, in pixels.
const HEIGHT: f64 = 16.0;
const PITCH: usize = 20;

/// The class and the name of each state, in the order of a piece's bytes.
const STATES: [(&str, &str); 5] = [
    ("live", "live (idle)"),
    ("guarded", "live (guarded)"),
    ("pinned", "live (pinned)"),
    ("nursery", "nursery"),
    ("free", "free"),
];

pub(super) fn draw(f: &mut Formatter<'_>, peak: &Peak) -> fmt::Result {
    writeln!(f, "<ul>")?;
    for (state, (class, name)) in STATES.into_iter().enumerate() {
        let bytes = Bytes(peak.pieces.iter().map(|piece| piece.by_state[state]).sum());
        key(f, class, format_args!("{name} {bytes}"))?;
    }
    if peak.pieces.iter().any(|piece| piece.gap) {
        key(f, "gap", "unmapped addresses left out")?;
    }
    let row_bytes = peak.mapped.div_ceil(MOST_ROWS).next_power_of_two();
    let rows = peak.mapped.div_ceil(row_bytes);
    let height = rows * PITCH;
    writeln!(f, r#"</ul><svg class="map" height="{height}" aria-label="Address space">"#)?;
    for row in 0..rows {
        let (y, offset) = ((row * PITCH) as f64 + HEIGHT / 2.0, round_size(row * row_bytes));
        writeln!(f, r#"<text class="left" x="-8" y="{y}">{offset}</text>"#)?;
    }
    let starts = || {
        peak.pieces.iter().scan(0, |end, piece| {
            *end += piece.bytes;
            Some((*end - piece.bytes, piece))
        })
    };
    for (start, piece) in starts() {
        write!(f, "<g>")?;
        tooltip(f, piece)?;
        shapes(f, piece, start, row_bytes)?;
        writeln!(f, "</g>")?;
    }
    // Last, so that no piece covers them. Edges closer than this would hide the colours.
    let wide = |piece: &Piece| piece.blocks == 1 && piece.bytes >= row_bytes / 64;
    let mut after_wide = false;
    for (start, piece) in starts() {
        if piece.gap || after_wide || wide(piece) {
            let class = if piece.gap { "gap" } else { "edge" };
            let (x, y) = (percent(start % row_bytes, row_bytes), start / row_bytes * PITCH);
            let end = y as f64 + HEIGHT;
            writeln!(
                f,
                r#"<line class="{class}" x1="{x:.2}%" x2="{x:.2}%" y1="{y}" y2="{end}"/>"#
            )?;
        }
        after_wide = wide(piece);
    }
    writeln!(f, "</svg>")
}

fn tooltip(f: &mut Formatter<'_>, piece: &Piece) -> fmt::Result {
    write!(f, "<title>")?;
    if let Some(Name::Label(name) | Name::Source(name)) = &piece.name {
        writeln!(f, "{}", Text(name))?;
    }
    write!(f, "{} at {:#x}", Counted(piece.blocks as u64, "block"), piece.address)?;
    for ((_, name), bytes) in states(piece) {
        write!(f, "\n{} {name}", Bytes(bytes))?;
    }
    write!(f, "</title>")
}

fn shapes(f: &mut Formatter<'_>, piece: &Piece, mut start: usize, row_bytes: usize) -> fmt::Result {
    let end = start + piece.bytes;
    while start < end {
        let (row, column) = (start / row_bytes, start % row_bytes);
        let bytes = (end - start).min(row_bytes - column);
        let (x, width) = (percent(column, row_bytes), percent(bytes, row_bytes));
        let mut y = (row * PITCH) as f64;
        for ((class, _), share) in states(piece) {
            let height = HEIGHT * share as f64 / piece.bytes as f64;
            write!(f, r#"<rect class="{class}" x="{x:.3}%" y="{y:.1}" "#)?;
            write!(f, r#"width="{width:.3}%" height="{height:.1}"/>"#)?;
            y += height;
        }
        start += bytes;
    }
    Ok(())
}

/// The states that a piece has any bytes in.
fn states(piece: &Piece) -> impl Iterator<Item = ((&'static str, &'static str), usize)> {
    STATES.into_iter().zip(piece.by_state).filter(|&(_, bytes)| bytes > 0)
}

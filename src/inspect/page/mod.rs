//! A timeline as one page of HTML, with its style and drawings inline.
//!
//! The drawings have a fixed height and take the page's width. Their text is placed by percentages
//! and only their shapes are stretched, so a narrow screen does not shrink the letters. Users' text
//! reaches the page only through `Text`, and the page's policy also forbids scripts and requests.

mod chart;
mod map;
mod text;

use std::fmt::{self, Display, Formatter};

use self::chart::Chart;
use self::text::{Count, Counted, Text};
use crate::size::Bytes;
use crate::trace::Timeline;
use crate::trace::{Holding, Name, Peak};

const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"#;

pub(super) struct Page<'a> {
    pub(super) timeline: &'a Timeline,
    pub(super) title: &'a str,
}

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (title, style) = (Text(self.title), include_str!("style.css"));
        writeln!(f, "{HEAD}\n<title>{title}</title>\n<style>\n{style}</style>\n</head>")?;
        writeln!(f, "<body>\n<h1>{title}</h1>")?;
        if self.timeline.samples == 0 {
            writeln!(f, "<p>No samples were recorded.</p>")?;
        } else {
            figures(f, self.timeline)?;
            write!(f, "<h2>Memory over time</h2>\n{}", Chart::new(self.timeline))?;
            at_the_peak(f, self.timeline)?;
        }
        writeln!(f, "</body>\n</html>")
    }
}

fn figures(f: &mut Formatter<'_>, timeline: &Timeline) -> fmt::Result {
    let (most, [young, full, moved, evicted]) = (timeline.total.most, timeline.total.marks);
    let figures: [(&str, &dyn Display); 8] = [
        ("Peak live", &Bytes(most.live)),
        ("Peak reserved", &Bytes(most.reserved)),
        ("Budget", &Bytes(timeline.latest.budget_bytes)),
        ("Live at the end", &Bytes(timeline.latest.live_bytes)),
        ("Allocations", &Count(timeline.latest.allocations)),
        ("Collections", &Count(young.saturating_add(full))),
        ("Moved", &Bytes(moved as usize)),
        ("Evicted", &Bytes(evicted as usize)),
    ];
    writeln!(f, "<dl>")?;
    let recomputed = Bytes(timeline.latest.recomputed_bytes);
    let recomputed = (recomputed.0 > 0).then_some(("Recomputed", &recomputed as &dyn Display));
    for (name, value) in figures.into_iter().chain(recomputed) {
        writeln!(f, "<div><dt>{name}</dt><dd>{value}</dd></div>")?;
    }
    writeln!(f, "</dl>")
}

fn at_the_peak(f: &mut Formatter<'_>, timeline: &Timeline) -> fmt::Result {
    let (peak, most) = (&timeline.peak, timeline.total.most.live);
    writeln!(f, "<h2>Address space at the peak</h2>")?;
    if peak.mapped == 0 {
        return writeln!(f, "<p>No array was on the device in any sample.</p>");
    }
    write!(f, "<p>Taken with {} live, ", Bytes(peak.live))?;
    match most.saturating_sub(peak.live) {
        0 => write!(f, "exactly at the peak.")?,
        short => write!(f, "{} ({:.2}%) below the peak.", Bytes(short), percent(short, most))?,
    }
    let blocks = Counted(peak.blocks as u64, "block");
    writeln!(f, " {} mapped, in {blocks}.</p>", Bytes(peak.mapped))?;
    map::draw(f, peak)?;
    holders(f, peak)
}

fn holders(f: &mut Formatter<'_>, peak: &Peak) -> fmt::Result {
    writeln!(f, "<h2>Largest holders at the peak</h2>\n<table>")?;
    writeln!(f, "<tr><th>Label or source line<th>Arrays<th>Size<th colspan=\"2\">Share of live")?;
    let mut row = |name: fmt::Arguments<'_>, holding: Holding| {
        let (arrays, bytes) = (Count(holding.arrays as u64), Bytes(holding.bytes));
        let share = percent(holding.bytes, peak.live).min(100.0);
        write!(f, "<tr><td>{name}<td>{arrays}<td>{bytes}<td>{share:.1}%")?;
        writeln!(f, "<td class=\"bar\"><div class=\"live\" style=\"width:{share:.1}%\"></div>")
    };
    for (name, holding) in &peak.holders {
        match name {
            Name::Label(label) => row(format_args!("{}", Text(label)), *holding)?,
            Name::Source(source) => row(format_args!("<code>{}</code>", Text(source)), *holding)?,
        }
    }
    if let (count @ 1.., holding) = peak.others {
        row(format_args!("<em>{}</em>", Counted(count as u64, "other holder")), holding)?;
    }
    writeln!(f, "</table>")
}

/// One entry of a legend, in the colour of `class`.
fn key(f: &mut Formatter<'_>, class: &str, text: impl Display) -> fmt::Result {
    writeln!(f, "<li><span class=\"{class}\"></span>{text}</li>")
}

fn percent(part: usize, whole: usize) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

//! The chart of memory over time, and the rows of marks under it.
//!
//! Each bucket is one step of three areas, drawn from the tallest to the shortest. Marks and
//! tooltips go by columns of several buckets, which are wide enough to point at.

use std::fmt::{self, Display, Formatter};

use super::text::{Count, Counted, round_size, scaled};
use super::{key, percent};
use crate::size::Bytes;
use crate::trace::Timeline;
use crate::trace::{Bucket, Levels, Series};

/// Heights, in pixels.
const PLOT: f64 = 220.0;
const AXIS: usize = 44;
const MARK_ROW: usize = 20;

const MOST_COLUMNS: usize = 256;
/// Time is given up as the axis when it resolves this many times less than order does.
const BUNCHED: usize = 32;
/// Or with fewer distinct times than this, since the last sample has no width in time.
const FEWEST_TIMES: usize = 8;

pub(super) struct Chart<'a> {
    timeline: &'a Timeline,
    series: &'a Series,
    timed: bool,
    /// The budget, if showing it does not flatten the rest.
    budget: Option<usize>,
    /// The bytes between two lines of the grid, and at the top one.
    step: usize,
    top: usize,
}

impl<'a> Chart<'a> {
    pub(super) fn new(timeline: &'a Timeline) -> Self {
        let resolved = timeline.by_time.sampled();
        let timed = resolved >= FEWEST_TIMES && resolved * BUNCHED >= timeline.by_number.sampled();
        let series = if timed { &timeline.by_time } else { &timeline.by_number };
        let reserved = timeline.total.most.reserved;
        let budget = Some(timeline.latest.budget_bytes).filter(|&b| b > 0 && b / 2 <= reserved);
        let most = reserved.max(budget.unwrap_or(0)).max(1024);
        let step = most.div_ceil(6).next_power_of_two();
        let top = most.div_ceil(step).saturating_mul(step);
        Self { timeline, series, timed, budget, step, top }
    }

    /// The axis's length, in nanoseconds or samples.
    fn span(&self) -> f64 {
        self.series.buckets.len().max(1) as f64 * self.series.bucket_width()
    }

    fn position(&self, value: f64) -> String {
        if self.timed {
            scaled(value, 1000.0, &[" ns", " µs", " ms", " s"])
        } else {
            format!("sample {}", Count(value as u64))
        }
    }

    fn y(&self, bytes: usize) -> f64 {
        PLOT * (1.0 - bytes as f64 / self.top as f64)
    }

    /// Each column as one bucket, with its left edge and width in percent, and where it starts.
    fn columns(&self) -> impl Iterator<Item = (Bucket, f64, f64, String)> {
        let count = self.series.buckets.len();
        let each = count.div_ceil(MOST_COLUMNS).max(1);
        self.series.buckets.chunks(each).enumerate().map(move |(index, buckets)| {
            let start = self.position((index * each) as f64 * self.series.bucket_width());
            let (x, width) = (percent(index * each, count), percent(buckets.len(), count));
            (Bucket::merged(buckets), x, width, start)
        })
    }

    fn area(&self, f: &mut Formatter<'_>, class: &str, of: fn(&Levels) -> usize) -> fmt::Result {
        write!(f, "<path class=\"{class}\" d=\"M0 {PLOT}")?;
        let mut x = 0;
        for run in self.series.buckets.chunk_by(|a, b| of(&a.most) == of(&b.most)) {
            x += run.len();
            write!(f, "V{:.1}H{x}", self.y(of(&run[0].most)))?;
        }
        writeln!(f, "V{PLOT}Z\"/>")
    }

    fn axes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for bytes in (0..=self.top).step_by(self.step) {
            let y = self.y(bytes);
            let label = round_size(bytes);
            writeln!(f, r#"<line class="grid" x2="100%" y1="{y:.1}" y2="{y:.1}"/>"#)?;
            writeln!(f, r#"<text class="left" x="-8" y="{y:.1}">{label}</text>"#)?;
        }
        let step = round_step(self.span() / 8.0);
        for index in (0..8).take_while(|&index| f64::from(index) * step < 0.97 * self.span()) {
            let value = f64::from(index) * step;
            let x = 100.0 * value / self.span();
            let label = if self.timed && index > 0 {
                self.position(value)
            } else {
                scaled(value, 1000.0, &["", "k", "M", "G"])
            };
            let (end, y) = (PLOT + 5.0, PLOT + 18.0);
            let class = if index % 2 == 0 { "under" } else { "under minor" };
            writeln!(
                f,
                r#"<line class="tick" x1="{x:.2}%" x2="{x:.2}%" y1="{PLOT}" y2="{end}"/>"#
            )?;
            writeln!(f, r#"<text class="{class}" x="{x:.2}%" y="{y}">{label}</text>"#)?;
        }
        let name = if self.timed { "time since the first sample" } else { "samples, in order" };
        writeln!(f, r#"<text class="under" x="50%" y="{}">{name}</text>"#, PLOT + 35.0)
    }

    fn budget_and_peak(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(y) = self.budget.map(|budget| self.y(budget)) {
            writeln!(f, r#"<line class="budget" x2="100%" y1="{y:.1}" y2="{y:.1}"/>"#)?;
        }
        let (at, live) = (self.timeline.peak_at, self.timeline.total.most.live);
        let (at, width) =
            (if self.timed { at.nanos } else { at.number }, self.series.bucket_width());
        let x = 100.0 * ((at as f64 / width).floor() + 0.5) * width / self.span();
        write!(f, r#"<circle class="peak" cx="{x:.2}%" cy="{:.1}" r="4">"#, self.y(live))?;
        let (live, at) = (Bytes(live), self.position(at as f64));
        writeln!(f, "<title>Peak: {live} live at {at}</title></circle>")
    }

    fn tooltips(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (Bucket { most, .. }, x, width, start) in self.columns() {
            let [live, nursery, reserved] = [most.live, most.nursery, most.reserved].map(Bytes);
            write!(f, r#"<rect class="column" x="{x:.2}%" width="{width:.2}%" height="{PLOT}">"#)?;
            write!(f, "<title>From {start}, at most:\n{live} live\n{nursery} nursery\n")?;
            writeln!(f, "{reserved} reserved</title></rect>")?;
        }
        Ok(())
    }

    fn marks(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rows =
            [("young", "young GC"), ("full", "full GC"), ("move", "moves"), ("evict", "evictions")];
        for (row, (class, name)) in rows.into_iter().enumerate() {
            let y = PLOT as usize + AXIS + row * MARK_ROW + MARK_ROW / 2;
            let total = describe(row, self.timeline.total.marks[row]);
            writeln!(
                f,
                r#"<text class="left" x="-8" y="{y}">{name}<title>{total}</title></text>"#
            )?;
            writeln!(f, r#"<line class="grid" x2="100%" y1="{y}" y2="{y}"/>"#)?;
            let most = self.columns().map(|(column, ..)| column.marks[row]).max().unwrap_or(0);
            for (column, x, width, start) in self.columns().filter(|(c, ..)| c.marks[row] > 0) {
                // Height shows the amount, so that a crowded row still says something.
                let half = 3.0 + 4.0 * column.marks[row] as f64 / most as f64;
                let (x, y1, y2) = (x + width / 2.0, y as f64 - half, y as f64 + half);
                write!(f, r#"<line class="mark {class}" x1="{x:.2}%" x2="{x:.2}%" "#)?;
                let what = describe(row, column.marks[row]);
                writeln!(
                    f,
                    r#"y1="{y1:.1}" y2="{y2:.1}"><title>{what} at {start}</title></line>"#
                )?;
            }
        }
        Ok(())
    }
}

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "<p>{}.", Counted(self.timeline.samples, "sample"))?;
        if !self.timed && self.timeline.samples > 1 {
            write!(
                f,
                " Their times are too few or too bunched to draw, so they are spaced evenly."
            )?;
        }
        writeln!(f, " Where samples are merged, the highest is drawn.</p>\n<ul>")?;
        key(f, "live", "live")?;
        key(f, "nursery", "nursery, on top of live")?;
        key(f, "free", "reserved")?;
        if self.budget.is_some() {
            key(f, "budget", "budget")?;
        }
        key(f, "peak", "peak of live")?;
        let (height, count) = (PLOT as usize + AXIS + 4 * MARK_ROW, self.series.buckets.len());
        writeln!(f, r#"</ul><svg class="chart" height="{height}" aria-label="Memory over time">"#)?;
        writeln!(
            f,
            r#"<svg height="{PLOT}" viewBox="0 0 {count} {PLOT}" preserveAspectRatio="none">"#
        )?;
        self.area(f, "free", |levels| levels.reserved)?;
        self.area(f, "nursery", |levels| levels.live_and_nursery)?;
        self.area(f, "live", |levels| levels.live)?;
        writeln!(f, "</svg>")?;
        self.axes(f)?;
        self.tooltips(f)?;
        self.budget_and_peak(f)?;
        self.marks(f)?;
        writeln!(f, "</svg>")
    }
}

/// An amount of one of a bucket's four marks.
fn describe(mark: usize, amount: u64) -> String {
    match mark {
        0 => Counted(amount, "young collection").to_string(),
        1 => Counted(amount, "full collection").to_string(),
        2 => format!("{} moved", Bytes(amount as usize)),
        _ => format!("{} evicted", Bytes(amount as usize)),
    }
}

/// The first of 1, 2, 5, 10, 20, 50 and so on that reaches `least`.
fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.max(1.0).log10().floor());
    [power, 2.0 * power, 5.0 * power].into_iter().find(|&s| s >= least).unwrap_or(10.0 * power)
}

//! A run's memory over time, in bounded space.
//!
//! Each sample goes into two series of buckets, one by time and one by the sample's number. The
//! second is for clocks that say little: one that stands still, or jumps, puts the whole run in a
//! few buckets of the first.
//!
//! Nobody knows a peak for the last one until it has passed, so the address space is mapped on the
//! way up. A new peak is mapped if it is 1% above the map in hand, which bounds the error and
//! happens 70 times for each doubling. A smaller rise is mapped if there is credit for it: each
//! sample earns the right to visit one block.
//!
//! An array is labelled after it is made, and so after the sample that saw it make a peak. If the
//! peak is then seen to last for two samples, it is mapped once more to get that label.

pub(super) mod peak;
pub(super) mod series;

use std::time::Duration;

use self::peak::Peak;
use self::series::{Bucket, Levels, Series};
use crate::runtime::{Runtime, Stats};

/// Block visits that need not be earned, so that the map of a short run is exact.
const FREE_VISITS: u64 = 1 << 16;

/// A record of a runtime's memory over time, which prints as a page of HTML.
///
/// It takes about a megabyte at most, however long the run: neighbouring samples are merged, and
/// their peaks are kept.
///
/// ```
/// use std::time::Instant;
///
/// use gpugc::{Backend, Runtime, Timeline};
///
/// let rt = Runtime::builder().backend(Backend::Host).build()?;
/// let (stream, start) = (rt.stream()?, Instant::now());
/// let mut timeline = Timeline::new();
/// let weights = rt.alloc::<f32>(1 << 20, &stream)?;
/// weights.set_label("weights");
/// timeline.sample(&rt, start.elapsed());
/// assert!(timeline.to_html("Training").contains("weights"));
/// # Ok::<(), gpugc::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    pub(super) by_time: Series,
    pub(super) by_number: Series,
    /// The whole run as one bucket.
    pub(super) total: Bucket,
    pub(super) samples: u64,
    pub(super) latest: Stats,
    /// When live bytes first reached their peak.
    pub(super) peak_at: Moment,
    pub(super) peak: Peak,
    origin: Duration,
    now: Moment,
    /// The blocks of all snapshots so far.
    visits: u64,
    /// Whether the map may lack the label of the array that made the peak.
    early: bool,
}

/// A sample's place in each of the two series.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moment {
    pub(super) nanos: u64,
    pub(super) number: u64,
}

impl Timeline {
    /// A timeline with no samples.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records the runtime's memory as it is now, at the time `at` on a clock of your choice.
    ///
    /// Times, collections, moves and evictions count from the first sample. A time before the
    /// latest one counts as the latest. Only what is sampled is seen, so sample after each
    /// allocation to catch the true peak.
    ///
    /// A sample costs a call of [`Runtime::stats`]. A new peak of live bytes may also cost a
    /// [`Runtime::snapshot`], and does if it is 1% above the last one that did.
    pub fn sample(&mut self, rt: &Runtime, at: Duration) {
        let stats = rt.stats();
        if self.samples == 0 {
            (self.origin, self.latest) = (at, stats.clone());
        }
        let nanos = u64::try_from(at.saturating_sub(self.origin).as_nanos()).unwrap_or(u64::MAX);
        self.now = Moment { nanos: nanos.max(self.now.nanos), number: self.samples };
        self.samples += 1;

        let live = stats.live_bytes;
        if live > self.total.most.live {
            self.peak_at = self.now;
        }
        if live >= self.total.most.live {
            self.map_if_worthwhile(rt, live);
        }

        let bucket = Bucket::sample(Levels::of(&stats), marks_between(&self.latest, &stats));
        self.by_time.add(self.now.nanos, &bucket);
        self.by_number.add(self.now.number, &bucket);
        self.total.absorb(&bucket);
        self.latest = stats;
    }

    /// One self-contained page, with no scripts: live, nursery and reserved memory over time, marks
    /// for collections, moves and evictions, a map of the address space at the peak of live bytes,
    /// and the largest holders then.
    ///
    /// If the samples' times are too few or too bunched to draw, the chart goes by their order
    /// instead. The title, labels and file names are escaped, and cut if they are very long.
    pub fn to_html(&self, title: &str) -> String {
        super::page::Page { timeline: self, title }.to_string()
    }

    fn map_if_worthwhile(&mut self, rt: &Runtime, live: usize) {
        let affordable = self.visits < self.samples.saturating_add(FREE_VISITS);
        let matters = |rise: usize| rise > self.peak.live / 100 || (rise > 0 && affordable);
        let step = live.saturating_sub(self.latest.live_bytes);
        if matters(live.saturating_sub(self.peak.live)) || (self.early && step == 0) {
            self.early = matters(step);
            self.peak = Peak::new(&rt.snapshot(), live);
            self.visits = self.visits.saturating_add(self.peak.blocks as u64);
        }
    }
}

/// The counters can fall, in a forked child or if the caller changes runtimes.
fn marks_between(before: &Stats, after: &Stats) -> [u64; 4] {
    [
        after.young_collections.saturating_sub(before.young_collections),
        after.full_collections.saturating_sub(before.full_collections),
        after.moved_bytes.saturating_sub(before.moved_bytes) as u64,
        after.evicted_bytes.saturating_sub(before.evicted_bytes) as u64,
    ]
}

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

mod peak;
mod recorder;
mod series;

use std::time::Duration;

pub(crate) use self::peak::{Holding, Name, Peak, Piece};
pub(crate) use self::recorder::TimelineRecorder;
pub(crate) use self::series::{Bucket, Levels, Series};
use crate::info::{Snapshot, Stats};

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
    pub(crate) by_time: Series,
    pub(crate) by_number: Series,
    /// The whole run as one bucket.
    pub(crate) total: Bucket,
    pub(crate) samples: u64,
    pub(crate) latest: Stats,
    /// When live bytes first reached their peak.
    pub(crate) peak_at: Moment,
    pub(crate) peak: Peak,
    origin: Duration,
    now: Moment,
    /// The blocks of all snapshots so far.
    visits: u64,
    /// Whether the map may lack the label of the array that made the peak.
    early: bool,
}

/// A sample's place in each of the two series.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moment {
    pub(crate) nanos: u64,
    pub(crate) number: u64,
}

impl Timeline {
    /// A timeline with no samples.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one sample. `snapshot` is called only for a peak that is worth mapping.
    pub(crate) fn add(&mut self, at: Duration, stats: Stats, snapshot: impl FnOnce() -> Snapshot) {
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
            self.map_if_worthwhile(snapshot, live);
        }

        let bucket = Bucket::sample(Levels::of(&stats), marks_between(&self.latest, &stats));
        self.by_time.add(self.now.nanos, &bucket);
        self.by_number.add(self.now.number, &bucket);
        self.total.absorb(&bucket);
        self.latest = stats;
    }

    fn map_if_worthwhile(&mut self, snapshot: impl FnOnce() -> Snapshot, live: usize) {
        let affordable = self.visits < self.samples.saturating_add(FREE_VISITS);
        let matters = |rise: usize| rise > self.peak.live / 100 || (rise > 0 && affordable);
        let step = live.saturating_sub(self.latest.live_bytes);
        if matters(live.saturating_sub(self.peak.live)) || (self.early && step == 0) {
            self.early = matters(step);
            self.peak = Peak::new(&snapshot(), live);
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

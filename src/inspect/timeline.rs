//! Reading and sampling timelines.

use std::time::Duration;

use crate::runtime::Runtime;
use crate::trace::Timeline;

impl Runtime {
    /// The memory's history up to now, if [`Builder::timeline`](crate::Builder::timeline) was set.
    /// It is sampled around each allocation, each upload of a whole array, and each call that gives
    /// memory back.
    pub fn timeline(&self) -> Option<Timeline> {
        let memory = self.memory();
        memory.sample();
        Some(memory.timeline.as_ref().filter(|_| !memory.driver().forked())?.timeline())
    }
}

impl Timeline {
    /// Records the runtime's memory as it is now, at the time `at` on a clock of your choice.
    ///
    /// Times, collections, moves and evictions count from the first sample. A time before the
    /// latest one counts as the latest. Only what is sampled is seen, so sample after each
    /// allocation to catch the true peak.
    ///
    /// A sample costs a call of [`Runtime::stats`]. A new peak of live bytes may also cost a
    /// [`Runtime::snapshot`], and does if it is 1% above the last one that did.
    pub fn sample(&mut self, rt: &Runtime, at: Duration) {
        self.add(at, rt.stats(), || rt.snapshot());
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
}

//! What each line of a program holds at the peak and at the end, for a snapshot.
//!
//! Copying every site's holding at each new peak would take quadratic time. Instead the peaks are
//! counted, and a site saves its holding when it first changes after one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::log::{Action, Event, Site, SourceLine};

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Holding {
    pub(super) allocations: u64,
    pub(super) bytes: u64,
}

/// The fields are the JSON keys.
#[derive(Serialize)]
pub(super) struct Holder {
    #[serde(flatten)]
    pub(super) source: SourceLine,
    #[serde(flatten)]
    pub(super) holding: Holding,
    /// The parts that libraries allocated for this line.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) library_lines: Vec<Holder>,
}

/// The fields are the JSON keys. Those that hold the most come first.
#[derive(Serialize)]
pub(super) struct BySource {
    pub(super) peak_by_source: Vec<Holder>,
    pub(super) unfreed_by_source: Vec<Holder>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    now: Holding,
    /// What it held at the peak with this number.
    saved: (u64, Holding),
}

impl Tally {
    fn at_peak(&self, peak: u64) -> Holding {
        if self.saved.0 == peak { self.saved.1 } else { self.now }
    }
}

#[derive(Default)]
pub(super) struct Holders {
    by_site: Vec<Tally>,
    site_of_slot: Vec<usize>,
    peaks: u64,
}

impl Holders {
    pub(super) fn add(&mut self, event: &Event, is_new_peak: bool) {
        let &Event { action, slot, bytes, site: Some(site), .. } = event else { return };
        if action == Action::Allocate {
            self.site_of_slot.resize(self.site_of_slot.len().max(slot + 1), 0);
            self.site_of_slot[slot] = site;
            self.by_site.resize(self.by_site.len().max(site + 1), Tally::default());
        }
        let tally = &mut self.by_site[self.site_of_slot[slot]];
        tally.saved = (self.peaks, tally.at_peak(self.peaks));
        let Holding { allocations, bytes: held } = tally.now;
        tally.now = match action {
            Action::Allocate => Holding { allocations: allocations + 1, bytes: held + bytes },
            Action::Free => Holding { allocations: allocations - 1, bytes: held - bytes },
        };
        self.peaks += u64::from(is_new_peak);
    }

    pub(super) fn by_source(&self, sites: &[Site]) -> BySource {
        let tallies = || sites.iter().zip(&self.by_site);
        BySource {
            peak_by_source: group(tallies().map(|(site, it)| (site, it.at_peak(self.peaks)))),
            unfreed_by_source: group(tallies().map(|(site, it)| (site, it.now))),
        }
    }
}

fn group<'a>(holdings: impl Iterator<Item = (&'a Site, Holding)>) -> Vec<Holder> {
    let new = |source: &SourceLine, holding| Holder {
        source: source.clone(),
        holding,
        library_lines: Vec::new(),
    };
    let mut holders = BTreeMap::new();
    for (Site { source, library }, holding) in holdings.filter(|(_, it)| it.allocations > 0) {
        let holder = holders.entry(source).or_insert_with(|| new(source, Holding::default()));
        holder.holding.allocations += holding.allocations;
        holder.holding.bytes += holding.bytes;
        holder.library_lines.extend(library.as_ref().map(|library| new(library, holding)));
    }
    let largest_first =
        |holders: &mut [Holder]| holders.sort_by_key(|it| Reverse(it.holding.bytes));
    let mut holders: Vec<_> = holders.into_values().collect();
    largest_first(&mut holders);
    holders.iter_mut().for_each(|holder| largest_first(&mut holder.library_lines));
    holders
}

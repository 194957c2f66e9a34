//! What a run measured, as it is saved in JSON.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::peers::Contender;
use crate::workloads::LIVE_BLOCKS;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Results {
    pub(crate) device: String,
    pub(crate) host: String,
    /// Why there was no GPU.
    pub(crate) no_gpu: Option<String>,
    pub(crate) versions: BTreeSet<String>,
    /// The allocators that could not be run, and why.
    pub(crate) missing: BTreeMap<Contender, String>,
    pub(crate) rows: Vec<Row>,
    pub(crate) scaling: Vec<Series>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Unit {
    Nanoseconds,
    Milliseconds,
    MillionPairsASecond,
    GigabytesASecond,
    TimesPeak,
    Times,
}

impl Unit {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Nanoseconds => "ns",
            Self::Milliseconds => "ms",
            Self::MillionPairsASecond => "million pairs/s",
            Self::GigabytesASecond => "GB/s each way",
            Self::TimesPeak => "× peak",
            Self::Times => "×",
        }
    }

    /// Converts what a worker answered, which for a rate is the nanoseconds of one pair.
    pub(crate) fn of_measured(self, measured: f64) -> f64 {
        if self == Self::MillionPairsASecond { 1e3 / measured } else { measured }
    }

    /// A number that is in proportion to the time taken.
    pub(crate) fn cost(self, value: f64) -> f64 {
        match self {
            Self::MillionPairsASecond | Self::GigabytesASecond => 1.0 / value,
            _ => value,
        }
    }
}

/// What a row should reach. The chart shows the rows that should be faster than the peers.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Target {
    /// So many times as fast as the fastest peer.
    Faster(f64),
    /// A bound on the ratio to the row's baseline, or without one on the figure itself.
    AtMost(f64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Cell {
    Samples(Vec<f64>),
    /// Why there is no figure, in a few words.
    Remark(String),
    Failed(String),
}

impl Cell {
    pub(crate) fn samples(&self) -> Option<&[f64]> {
        if let Self::Samples(samples) = self { Some(samples) } else { None }
    }

    pub(crate) fn median(&self) -> Option<f64> {
        quantile(self.samples()?, 0.5)
    }
}

pub(crate) fn quantile(samples: &[f64], share: f64) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = sorted.len().checked_sub(1)? as f64 * share;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    Some(below + (above - below) * place.fract())
}

/// The same work without gpugc's part in it. Each sample was taken beside gpugc's of that index.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Baseline {
    pub(crate) name: String,
    pub(crate) samples: Vec<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) key: String,
    pub(crate) title: String,
    pub(crate) unit: Unit,
    pub(crate) target: Option<Target>,
    pub(crate) cells: BTreeMap<Contender, Cell>,
    pub(crate) baseline: Option<Baseline>,
}

impl Row {
    pub(crate) fn new(key: &str, title: &str, unit: Unit) -> Self {
        let (key, title) = (key.into(), title.into());
        Self { key, title, unit, target: None, cells: BTreeMap::new(), baseline: None }
    }

    pub(crate) fn with_target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    pub(crate) fn median(&self, contender: Contender) -> Option<f64> {
        self.cells.get(&contender)?.median()
    }

    /// The fastest peer, and how many times as fast as it gpugc is.
    pub(crate) fn lead(&self) -> Option<(Contender, f64)> {
        let cost = |contender| Some(self.unit.cost(self.median(contender)?));
        let peers = self.cells.keys().filter(|&&peer| peer != Contender::Gpugc);
        let costs = peers.filter_map(|&peer| Some((peer, cost(peer)?)));
        let (fastest, least) = costs.min_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((fastest, least / cost(Contender::Gpugc)?))
    }

    /// gpugc's time over the baseline's: the median of the ratios of neighbouring samples.
    pub(crate) fn overhead(&self) -> Option<f64> {
        let ours = self.cells.get(&Contender::Gpugc)?.samples()?;
        let pairs = ours.iter().zip(&self.baseline.as_ref()?.samples);
        let ratios = pairs.map(|(&ours, &bare)| self.unit.cost(ours) / self.unit.cost(bare));
        quantile(&ratios.collect::<Vec<_>>(), 0.5)
    }
}

/// The cost of one of gpugc's operations at growing sizes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Series {
    /// What the sizes count.
    pub(crate) among: String,
    pub(crate) title: String,
    /// Each size, with its nanoseconds.
    pub(crate) points: Vec<(usize, Cell)>,
}

impl Results {
    /// Adds how much slower each allocator is among the most random blocks than among the fewest.
    pub(crate) fn add_growth_row(&mut self) {
        let find = |live| self.rows.iter().position(|row| row.key == format!("random/{live}"));
        let [fewest, .., most] = LIVE_BLOCKS;
        let (Some(few), Some(many)) = (find(fewest), find(most)) else { return };
        let mut row = Row::new("random/growth", "100,000 live against 1,000", Unit::Times)
            .with_target(Target::AtMost(2.0));
        row.cells.extend(self.rows[many].cells.iter().filter_map(|(&contender, cell)| {
            let growth = cell.median()? / self.rows[few].median(contender)?;
            Some((contender, Cell::Samples(vec![growth])))
        }));
        self.rows.insert(many + 1, row);
    }
}

//! Summaries of repeated measurements.

use std::fmt;

pub(crate) struct Spread {
    pub(crate) median: f64,
    least: f64,
    most: f64,
}

impl Spread {
    pub(crate) fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self {
            median: samples[samples.len() / 2],
            least: samples[0],
            most: samples[samples.len() - 1],
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { median, least, most }, digits) = (self, f.precision().unwrap_or(1));
        write!(f, "{median:.digits$} ({least:.digits$} to {most:.digits$})")
    }
}

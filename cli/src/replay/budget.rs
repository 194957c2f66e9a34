//! The value of `--budget`.

use std::str::FromStr;

use gpugc::Bytes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Budget {
    Bytes(usize),
    /// A multiple of the log's peak live bytes.
    Times(f64),
}

impl Budget {
    pub(super) fn bytes(self, peak_live_bytes: u64) -> usize {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Times(factor) => (peak_live_bytes as f64 * factor) as usize,
        }
    }
}

impl FromStr for Budget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let budget = match text.trim().strip_suffix(['x', 'X', '×']) {
            Some(factor) => (factor.trim_end().parse().ok())
                .filter(|factor: &f64| factor.is_finite() && *factor > 0.0)
                .map(Self::Times),
            None => text.parse().ok().map(|Bytes(bytes)| Self::Bytes(bytes)),
        };
        budget.ok_or("expected a size such as 2GiB, or a multiple of the log's peak such as 1.01x")
    }
}

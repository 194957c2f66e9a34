//! The log's duration, from times of day that start again at midnight.

use std::time::Duration;

use super::values::number;

const SECOND: i64 = 1_000_000_000;

#[derive(Default)]
pub(super) struct Clock {
    previous: Option<i64>,
    /// In nanoseconds.
    elapsed: i64,
    broken: bool,
}

impl Clock {
    /// Returns false for the first time that cannot be read, after which there is no duration.
    pub(super) fn advance(&mut self, cell: &[u8]) -> bool {
        let Some((now, period)) = parse(cell) else {
            return std::mem::replace(&mut self.broken, true);
        };
        // Threads log slightly out of order, so only a long step back is a new day.
        let step = now - self.previous.replace(now).unwrap_or(now);
        let step = (step + period / 2).rem_euclid(period) - period / 2;
        self.elapsed = self.elapsed.saturating_add(step);
        true
    }

    /// The time since the first row.
    pub(super) fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.elapsed.max(0) as u64)
    }

    pub(super) fn seconds(&self) -> Option<f64> {
        let known = self.previous.is_some() && !self.broken && self.elapsed >= 0;
        known.then(|| self.elapsed as f64 / SECOND as f64)
    }
}

/// A time and the period after which it repeats, in nanoseconds.
fn parse(cell: &[u8]) -> Option<(i64, i64)> {
    let cell = cell.strip_suffix(b"Z").unwrap_or(cell);
    let after_date = cell.rsplit(|byte| matches!(byte, b' ' | b'T')).next()?;
    let (clock, fraction) = match after_date.iter().position(|byte| matches!(byte, b'.' | b',')) {
        Some(mark) => (&after_date[..mark], Some(&after_date[mark + 1..])),
        None => (after_date, None),
    };
    let mut parts = clock.split(|&byte| byte == b':');
    let mut part = || parts.next().map(|digits| number(digits, 10).filter(|&value| value <= 60));
    let (seconds, period) = match (part()??, part()??, part()) {
        (hours, minutes, Some(seconds)) => ((hours * 60 + minutes) * 60 + seconds?, 24 * 3600),
        // A spreadsheet shows such a time as `mm:ss.0`.
        (minutes, seconds, None) => (fraction.and(Some(minutes * 60 + seconds))?, 3600),
    };
    // The fraction may follow a third colon.
    let fraction = fraction.or_else(|| parts.next()).unwrap_or(b"0");
    let digits = &fraction[..fraction.len().min(9)];
    let nanoseconds = number(digits, 10)? * 10u64.pow(9 - digits.len() as u32);
    Some((seconds as i64 * SECOND + nanoseconds as i64, period * SECOND))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measures_from_first_to_last() {
        for (times, seconds) in [
            (&["13:05:59.250000", "13:06:01.5"][..], Some(2.25)),
            (&["23:59:59.5", "00:00:00.5", "23:59:59.9", "0:00:01"], Some(1.5)),
            (&["01:00:00:250000", "2026-01-02 01:00:01,0"], Some(0.75)),
            (&["59:59.5", "00:01.0"], Some(1.5)),
            (&["00:00:01", "noon", "00:00:02"], None),
            (&["00:00:02", "00:00:01"], None),
            (&["17"], None),
        ] {
            let mut clock = Clock::default();
            times.iter().for_each(|time| _ = clock.advance(time.as_bytes()));
            assert_eq!(clock.seconds(), seconds, "{times:?}");
        }
    }
}

//! What the launches in a log of uses ask of a budget.

use serde::Serialize;

use crate::schedule::Schedule;

/// The budgets that are shown, as shares of the peak live bytes.
const SHARES: [f64; 3] = [0.9, 0.75, 0.5];

/// The fields are the JSON keys.
#[derive(Serialize)]
pub(super) struct Launches {
    pub(super) launches: u64,
    pub(super) launch_seconds: f64,
    pub(super) largest_launch_bytes: u64,
    pub(super) largest_launch_line: u64,
    pub(super) budgets: [Bound; SHARES.len()],
}

#[derive(Serialize)]
pub(super) struct Bound {
    pub(super) share: f64,
    pub(super) budget_bytes: u64,
    /// `None` if the largest launch does not fit.
    pub(super) least_loaded_bytes: Option<u64>,
}

impl Launches {
    /// `None` for a log without launches.
    pub(super) fn of(schedule: &Schedule, peak_live_bytes: u64) -> Option<Self> {
        let bound = |share| {
            let budget_bytes = (peak_live_bytes as f64 * share) as u64;
            Bound {
                share,
                budget_bytes,
                least_loaded_bytes: schedule.least_loaded_bytes(budget_bytes),
            }
        };
        (!schedule.is_empty()).then(|| Self {
            launches: schedule.launches(),
            launch_seconds: schedule.seconds(),
            largest_launch_bytes: schedule.largest().bytes,
            largest_launch_line: schedule.largest().line,
            budgets: SHARES.map(bound),
        })
    }
}

//! The result of a replay, for people or as JSON.

use gpugc::{Bytes, Runtime};
use serde::Serialize;

use super::Options;
use super::player::Timings;
use crate::failure::Failure;
use crate::log::Totals;
use crate::terminal;

/// The fields are the JSON keys.
#[derive(Serialize)]
pub(super) struct Report {
    backend: String,
    device: String,
    budget_bytes: usize,
    page_bytes: usize,
    #[serde(flatten)]
    totals: Totals,
    streams: usize,
    peak_reserved_bytes: usize,
    moved_bytes: usize,
    evicted_bytes: usize,
    loaded_bytes: usize,
    ns_per_pair: f64,
    verified: bool,
    #[serde(flatten)]
    moves: Option<Moves>,
}

#[derive(Serialize)]
struct Moves {
    move_seconds: f64,
    /// A fraction of the log's duration.
    move_share: Option<f64>,
}

impl Report {
    pub(super) fn new(
        options: &Options,
        totals: Totals,
        streams: usize,
        rt: &Runtime,
        timings: Timings,
    ) -> Self {
        let stats = rt.stats();
        let ns_per_pair = timings.calls.as_nanos() as f64 / totals.allocations.max(1) as f64;
        let duration = totals.log_seconds.filter(|&seconds| seconds > 0.0);
        let moves = timings.moves.map(|time| time.as_secs_f64()).map(|move_seconds| Moves {
            move_seconds,
            move_share: duration.map(|seconds| move_seconds / seconds),
        });
        Self {
            backend: rt.backend().to_string(),
            device: terminal::escape(rt.device_name()),
            budget_bytes: stats.budget_bytes,
            page_bytes: stats.page_bytes,
            totals,
            streams,
            peak_reserved_bytes: stats.peak_reserved_bytes,
            moved_bytes: stats.moved_bytes,
            evicted_bytes: stats.evicted_bytes,
            loaded_bytes: stats.loaded_bytes,
            ns_per_pair: (ns_per_pair * 10.0).round() / 10.0,
            verified: options.verify,
            moves,
        }
    }

    pub(super) fn render(&self, json: bool) -> Result<String, Failure> {
        if json {
            return serde_json::to_string_pretty(self).map_err(Failure::failed);
        }
        let Totals { allocations, unfreed_allocations, log_seconds, .. } = self.totals;
        let peak = self.totals.peak_live_bytes as usize;
        let against_peak = |bytes: usize| match peak {
            0 => Bytes(bytes).to_string(),
            _ => format!("{} ({:.3}x)", Bytes(bytes), bytes as f64 / peak as f64),
        };
        let (budget, page) = (against_peak(self.budget_bytes), Bytes(self.page_bytes));
        let streams =
            format!("{} stream{}", self.streams, if self.streams == 1 { "" } else { "s" });
        let over = log_seconds.map(|seconds| format!(", over {seconds:.3} s")).unwrap_or_default();
        let unfreed_bytes = Bytes(self.totals.unfreed_bytes as usize);
        let mut rows = vec![
            ("back end", format!("{} ({})", self.backend, self.device)),
            ("allocations", format!("{allocations} on {streams}{over}")),
            ("never freed", format!("{unfreed_allocations} ({unfreed_bytes})")),
            ("peak live", Bytes(peak).to_string()),
            ("peak reserved", against_peak(self.peak_reserved_bytes)),
            ("budget", format!("{budget}, in pages of {page}")),
            ("moved", Bytes(self.moved_bytes).to_string()),
            ("evicted", Bytes(self.evicted_bytes).to_string()),
            ("brought back", Bytes(self.loaded_bytes).to_string()),
            ("allocate + free", format!("{:.0} ns", self.ns_per_pair)),
        ];
        if let Some(Moves { move_seconds, move_share }) = self.moves {
            let share =
                move_share.map(|share| format!(", {:.3}% of the log's time", share * 100.0));
            let milliseconds = move_seconds * 1e3;
            let text = format!("at most {milliseconds:.3} ms{}", share.unwrap_or_default());
            rows.push(("time moving", text));
        }
        if self.verified {
            rows.push(("verified", "every byte was intact".into()));
        }
        Ok(rows.iter().map(|(label, value)| format!("{label:<16} {value}\n")).collect())
    }
}

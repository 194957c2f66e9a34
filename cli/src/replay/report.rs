//! The result of a replay, for people or as JSON.

use gpugc::{Backend, Bytes, Runtime};
use serde::Serialize;

use super::Options;
use super::recording::Passes;
use crate::failure::Failure;
use crate::log::Totals;
use crate::schedule::Schedule;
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
    #[serde(flatten)]
    launches: Option<Launches>,
}

/// What a log of uses adds.
#[derive(Serialize)]
struct Launches {
    launches: u64,
    launch_seconds: f64,
    /// Every launch has fitted in the budget, so there is one.
    least_loaded_bytes: Option<u64>,
    prefetched_bytes: usize,
    written_back_bytes: usize,
    /// The recorded time of the launches that were run again.
    recomputed_seconds: f64,
    recomputed_bytes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    run_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_run_seconds: Option<f64>,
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
        schedule: &Schedule,
        streams: usize,
        rt: &Runtime,
        passes: &Passes,
    ) -> Self {
        let (stats, pass) = (rt.stats(), &passes.last);
        let ns_per_pair = pass.calls.as_nanos() as f64 / totals.allocations.max(1) as f64;
        let duration = totals.log_seconds.filter(|&seconds| seconds > 0.0);
        let moves = pass.moves.map(|time| time.as_secs_f64()).map(|move_seconds| Moves {
            move_seconds,
            move_share: duration.map(|seconds| move_seconds / seconds),
        });
        // Elsewhere a launch takes no time.
        let on_gpu = rt.backend() == Backend::Cuda;
        let launches = (!schedule.is_empty()).then(|| Launches {
            launches: schedule.launches(),
            launch_seconds: schedule.seconds(),
            least_loaded_bytes: schedule.least_loaded_bytes(stats.budget_bytes as u64),
            prefetched_bytes: pass.added(|stats| stats.prefetched_bytes),
            written_back_bytes: pass.added(|stats| stats.written_back_bytes),
            recomputed_seconds: pass.recomputed.as_secs_f64(),
            recomputed_bytes: pass.added(|stats| stats.recomputed_bytes),
            run_seconds: on_gpu.then_some(pass.run.as_secs_f64()),
            first_run_seconds: (on_gpu && options.passes.is_some())
                .then_some(passes.first_run.as_secs_f64()),
        });
        Self {
            backend: rt.backend().to_string(),
            device: terminal::escape(rt.device_name()),
            budget_bytes: stats.budget_bytes,
            page_bytes: stats.page_bytes,
            totals,
            streams,
            peak_reserved_bytes: stats.peak_reserved_bytes,
            moved_bytes: pass.added(|stats| stats.moved_bytes),
            evicted_bytes: pass.added(|stats| stats.evicted_bytes),
            loaded_bytes: pass.added(|stats| stats.loaded_bytes),
            ns_per_pair: (ns_per_pair * 10.0).round() / 10.0,
            verified: options.verify,
            moves,
            launches,
        }
    }

    pub(super) fn render(&self, json: bool) -> Result<String, Failure> {
        if json {
            return terminal::json(self);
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
        ];
        rows.extend(self.launches.iter().flat_map(Launches::rows));
        rows.push(("allocate + free", format!("{:.0} ns", self.ns_per_pair)));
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

impl Launches {
    /// These follow the row of bytes brought back.
    fn rows(&self) -> impl Iterator<Item = (&'static str, String)> {
        let time = |seconds: f64| format!("{:.3} ms", seconds * 1e3);
        let launches = format!("{}, recorded as {}", self.launches, time(self.launch_seconds));
        [
            (
                "least possible",
                self.least_loaded_bytes.map(|least| Bytes(least as usize).to_string()),
            ),
            ("prefetched", Some(Bytes(self.prefetched_bytes).to_string())),
            ("written back", Some(Bytes(self.written_back_bytes).to_string())),
            (
                "recomputed",
                (self.recomputed_bytes > 0).then(|| {
                    format!(
                        "{}, in {}",
                        Bytes(self.recomputed_bytes),
                        time(self.recomputed_seconds)
                    )
                }),
            ),
            ("launches", Some(launches)),
            ("run time", self.run_seconds.map(time)),
            ("first pass", self.first_run_seconds.map(time)),
        ]
        .into_iter()
        .filter_map(|(label, value)| Some((label, value?)))
    }
}

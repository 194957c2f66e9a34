//! The whole account of a runtime's memory, and its likely causes in order of size.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use super::retainers::Root;
use crate::info::{ArrayInfo, ResourceInfo, Stats};
use crate::runtime::Runtime;
use crate::size::Bytes;

const LARGEST_LISTED: usize = 10;

/// Where a runtime's memory is. Made by [`Runtime::report`]; print it, or serialise it.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Report {
    /// The device's name.
    pub device: String,
    /// The live, nursery, free and reserved bytes, and the other counters.
    pub stats: Stats,
    /// The live bytes that guards hold, and no pin or graph.
    pub guarded_bytes: usize,
    /// The live bytes that pins and graphs hold.
    pub pinned_bytes: usize,
    /// The bytes of live arrays that are not on the device: evicted, or not yet uploaded.
    pub off_device_bytes: usize,
    /// The live bytes that only unreachable objects of this thread's heaps hold.
    pub garbage_bytes: usize,
    /// The arrays that those are.
    pub garbage_arrays: usize,
    /// This thread's heaps that were collecting or barred from it, and so could not be read.
    pub unread_heaps: usize,
    /// What the device has in use that is not the runtime's: the driver's, libraries' and other
    /// processes'. `None` on the host back end.
    pub foreign_bytes: Option<usize>,
    /// How much that has grown since the runtime was built.
    pub foreign_growth: Option<isize>,
    /// The resources, by kind.
    pub resources: Vec<ResourceInfo>,
    /// The largest arrays, those on the device first.
    pub largest: Vec<ArrayInfo>,
    /// The roots of this thread's heaps that alone retain memory, the most first.
    pub roots: Vec<Root>,
    /// What takes the memory, the most first.
    pub causes: Vec<Cause>,
    /// The host memory of the arrays that only unreachable objects of this thread's heaps hold.
    pub garbage_host_bytes: usize,
    /// The arrays that have most often been evicted and come back.
    pub most_reloaded: Vec<ArrayInfo>,
    /// The arrays that [recipes](Runtime::compute) have made again most often.
    pub most_recomputed: Vec<ArrayInfo>,
    /// The part of `off_device_bytes` that takes no memory, since recipes can make it again.
    pub dropped_bytes: usize,
    /// The live bytes of arrays that the program is done with, and that dropped arrays need.
    pub retained_bytes: usize,
    /// The contents, present and past, that recipes have made or read and that are still on record.
    /// Each takes a few hundred bytes of host memory, and what its closure owns.
    #[doc(hidden)]
    #[cfg_attr(feature = "serde", serde(skip))]
    pub recipe_values: usize,
}

/// Something that takes memory: the device's, unless the explanation says the host's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Cause {
    /// What sort of thing it is.
    pub kind: CauseKind,
    /// How much it takes.
    pub bytes: usize,
    /// What it is, and what to try.
    pub explanation: String,
}

/// The sorts of [`Cause`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum CauseKind {
    /// Arrays that one root of a heap retains, such as a forgotten global.
    Root,
    /// Other live arrays: held by handles outside this thread's heaps, by pins and graphs, or by
    /// several roots.
    Handles,
    /// Arrays in cycles that have not been collected yet.
    DeadCycles,
    /// Dead blocks kept for reuse.
    Nursery,
    /// Reserved memory that no block uses.
    Free,
    /// Growth in memory that is not the runtime's.
    Foreign,
    /// Host memory of live arrays that no one root retains, and of the pools for spills and
    /// transfers.
    Host,
    /// Arrays that the program is done with, and that dropped arrays need as inputs.
    Recipes,
}

impl Runtime {
    /// Says where the memory is, without collecting or moving anything. It visits every array and
    /// every object of this thread's heaps. Empty in a forked child.
    pub fn report(&self) -> Report {
        let memory = self.memory();
        if memory.driver().forked() {
            return Report::default();
        }
        let mut report =
            Report { device: self.device_name().into(), stats: self.stats(), ..Report::default() };
        report.largest = memory.largest_arrays(LARGEST_LISTED, |state| match state.block() {
            None => {
                report.off_device_bytes += state.capacity.saturating_sub(state.footprint().0);
                report.dropped_bytes += if state.is_dropped() { state.capacity } else { 0 };
            }
            Some(_) if state.is_pinned() => report.pinned_bytes += state.capacity,
            Some(_) if !state.borrows.is_empty() => report.guarded_bytes += state.capacity,
            Some(_) if state.is_retained() => report.retained_bytes += state.capacity,
            Some(_) => {}
        });
        if report.stats.evicted_bytes > 0 {
            report.most_reloaded = memory.most_reloaded_arrays(LARGEST_LISTED);
        }
        if report.stats.recomputed_bytes > 0 {
            report.most_recomputed = memory.most_recomputed_arrays(LARGEST_LISTED);
        }
        report.recipe_values = memory.lineage.value_count();
        let survey = super::retainers::survey(self);
        (report.garbage_bytes, report.garbage_arrays) =
            (survey.garbage_bytes, survey.garbage_arrays);
        (report.roots, report.resources) = (survey.roots, self.resources().by_kind());
        report.garbage_host_bytes = survey.garbage_host_bytes;
        report.unread_heaps = survey.unread_heaps;
        report.foreign_bytes = memory.foreign_bytes();
        report.foreign_growth = growth(self.foreign_at_start(), report.foreign_bytes);
        report.causes = causes(&report);
        report
    }
}

pub(super) fn growth(before: Option<usize>, after: Option<usize>) -> Option<isize> {
    Some(after? as isize - before? as isize)
}

fn causes(report: &Report) -> Vec<Cause> {
    let cause =
        |kind, bytes, explanation: &str| Cause { kind, bytes, explanation: explanation.into() };
    let mut causes = root_causes(&report.roots, |root| root.retained_bytes, "retained");
    let in_heaps = causes.iter().map(|cause| cause.bytes).sum::<usize>() + report.garbage_bytes;
    let on_host =
        root_causes(&report.roots, |root| root.retained_host_bytes, "host memory, retained");
    let host_in_heaps =
        on_host.iter().map(|cause| cause.bytes).sum::<usize>() + report.garbage_host_bytes;
    causes.extend(on_host);
    let Stats { host_data_bytes, spilled_bytes, pinned_host_bytes, pageable_host_bytes, .. } =
        report.stats;
    let handles = if report.unread_heaps > 0 {
        "live arrays; a heap that may hold them cannot be read while it cannot collect"
    } else {
        "live arrays held by the program's handles, by pins and graphs, or by several roots"
    };
    causes.extend([
        cause(
            CauseKind::Handles,
            report.stats.live_bytes.saturating_sub(in_heaps + report.retained_bytes),
            handles,
        ),
        cause(
            CauseKind::Recipes,
            report.retained_bytes,
            "dead inputs that dropped arrays need; pressure or `perform_gc` evicts them",
        ),
        cause(
            CauseKind::DeadCycles,
            report.garbage_bytes,
            "arrays in dead cycles; pressure or `perform_gc` frees them",
        ),
        cause(
            CauseKind::Nursery,
            report.stats.nursery_bytes,
            "the nursery, a cache of dead blocks and no leak; `purge_nursery` gives it back",
        ),
        cause(
            CauseKind::Free,
            report.stats.free_bytes,
            "free space in the runtime's pages; `perform_gc` gives it back",
        ),
        cause(
            CauseKind::Foreign,
            report.foreign_growth.unwrap_or(0).max(0) as usize,
            "taken since the start by a library or another process, not by the runtime",
        ),
        cause(
            CauseKind::DeadCycles,
            report.garbage_host_bytes,
            "host memory of arrays in dead cycles; `perform_gc` frees it",
        ),
        cause(
            CauseKind::Host,
            (host_data_bytes + spilled_bytes).saturating_sub(host_in_heaps),
            "host memory of live arrays: their original data, and their spills",
        ),
        cause(
            CauseKind::Host,
            (pinned_host_bytes + pageable_host_bytes).saturating_sub(spilled_bytes),
            "host memory for transfers and spills; `perform_gc` gives back what is unused",
        ),
    ]);
    causes.retain(|cause| cause.bytes > 0);
    causes.sort_by_key(|cause| Reverse(cause.bytes));
    causes
}

/// The roots by type and path, since a list of a thousand objects is a thousand roots and one
/// cause.
fn root_causes(roots: &[Root], bytes_of: fn(&Root) -> usize, what: &str) -> Vec<Cause> {
    let cause = |bytes, explanation| Cause { kind: CauseKind::Root, bytes, explanation };
    let mut alike = BTreeMap::<_, (usize, usize)>::new();
    for root in roots.iter().filter(|root| bytes_of(root) > 0) {
        let (count, bytes) = alike.entry((&root.type_name, &root.path)).or_default();
        (*count, *bytes) = (*count + 1, *bytes + bytes_of(root));
    }
    let of_roots = |((type_name, path), (count, bytes))| {
        let who = if count == 1 { "a root".into() } else { format!("{count} roots") };
        cause(bytes, format!("{what} only by {who} of type {type_name}, as in {path}"))
    };
    let mut causes: Vec<_> = alike.into_iter().map(of_roots).collect();
    causes.sort_by_key(|cause| Reverse(cause.bytes));
    let rest = causes.drain(LARGEST_LISTED.min(causes.len())..).map(|cause| cause.bytes).sum();
    causes.push(cause(rest, format!("{what} by roots of other types")));
    causes
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stats = &self.stats;
        writeln!(f, "{}, with a budget of {}", self.device, Bytes(stats.budget_bytes))?;
        for (name, bytes) in [
            ("reserved", stats.reserved_bytes),
            ("  live", stats.live_bytes),
            ("    guarded", self.guarded_bytes),
            ("    pinned", self.pinned_bytes),
            ("    in dead cycles", self.garbage_bytes),
            ("  nursery", stats.nursery_bytes),
            ("  free", stats.free_bytes),
            (
                "host memory",
                stats.host_data_bytes + stats.pinned_host_bytes + stats.pageable_host_bytes,
            ),
            ("  arrays' data", stats.host_data_bytes),
            ("  spills", stats.spilled_bytes),
            ("  in dead cycles", self.garbage_host_bytes),
            ("on the host only", self.off_device_bytes - self.dropped_bytes),
            ("evicted in all", stats.evicted_bytes),
            ("loaded in all", stats.loaded_bytes),
        ] {
            writeln!(f, "{name:20}{:>12}", Bytes(bytes))?;
        }
        let optional = [
            ("spills on the disk", stats.disk_bytes),
            ("dropped", self.dropped_bytes),
            ("recomputed in all", stats.recomputed_bytes),
        ];
        for (name, bytes) in optional.into_iter().filter(|&(_, bytes)| bytes > 0) {
            writeln!(f, "{name:20}{:>12}", Bytes(bytes))?;
        }
        if let (Some(bytes), Some(growth)) = (self.foreign_bytes, self.foreign_growth) {
            let (change, direction) =
                (Bytes(growth.unsigned_abs()), if growth < 0 { "less" } else { "more" });
            writeln!(
                f,
                "{:20}{:>12}, {change} {direction} than at the start",
                "not ours",
                Bytes(bytes)
            )?;
        }
        if stats.thrashing {
            let needed = Bytes(stats.working_set_bytes);
            writeln!(
                f,
                "Thrashing: arrays keep being evicted and coming back. A budget of {needed} would stop it."
            )?;
        }
        section(f, "Most often reloaded", &self.most_reloaded)?;
        section(f, "Most often recomputed", &self.most_recomputed)?;
        section(f, "Resources", &self.resources)?;
        section(f, "Largest arrays", &self.largest)?;
        section(f, "Where it went", &self.causes)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", Bytes(self.bytes), self.explanation)
    }
}

pub(super) fn section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    lines: &[impl fmt::Display],
) -> fmt::Result {
    if !lines.is_empty() {
        writeln!(f, "{title}:")?;
    }
    lines.iter().try_for_each(|line| writeln!(f, "  {line}"))
}

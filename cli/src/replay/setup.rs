//! Opens the runtime that the options describe.

use gpugc::sim::Simulator;
use gpugc::{Backend, Builder, Bytes, Error, Eviction, Result, Runtime};

use super::Options;
use super::budget::Budget;
use crate::terminal;

/// Far more than any GPU has, yet few enough pages for the simulator to keep track of.
pub(crate) const SIMULATED_BYTES: usize = 4 << 40;
/// The builder raises a page size to the device's smallest.
const SMALLEST_PAGE: usize = 1;

/// The value of `--eviction`.
#[derive(clap::ValueEnum, Clone, Copy)]
pub(super) enum Policy {
    Predictive,
    Lru,
}

pub(super) fn open(options: &Options, peak: u64) -> Result<Runtime> {
    let open = |backend| with_budget(builder(backend, options)?, options.budget, peak);
    match options.backend.unwrap_or_default() {
        // The library would fall back to the host, whose memory a GPU's log can easily fill.
        Backend::Auto => match open(Backend::Cuda) {
            Err(Error::Unavailable(cause)) => {
                terminal::say(&format!("note: using the simulator, since {cause}"));
                open(Backend::Sim)
            }
            opened => opened,
        },
        backend => open(backend),
    }
}

fn builder(backend: Backend, options: &Options) -> Result<Builder> {
    // Among other things, this keeps `GPUGC_LOG_FILE` from overwriting the log that is read.
    let plain = Runtime::builder().environment(false);
    let mut builder = plain.clone().backend(backend).evict(!options.no_evict);
    builder = builder.eviction(match options.eviction {
        Some(Policy::Predictive) | None => Eviction::Predictive,
        Some(Policy::Lru) => Eviction::Lru,
    });
    if options.immovable {
        builder = builder.page_size(SMALLEST_PAGE);
    }
    if backend != Backend::Sim {
        return Ok(builder);
    }
    let simulator = if options.verify {
        // These bytes are real, so take no more than the host back end would.
        Simulator::builder().memory(plain.backend(Backend::Host).build()?.stats().budget_bytes)
    } else {
        builder = builder.spill_limit(SIMULATED_BYTES);
        Simulator::builder().memory(SIMULATED_BYTES).backed(false)
    };
    Ok(builder.simulator(&simulator.build()?))
}

fn with_budget(builder: Builder, budget: Option<Budget>, peak: u64) -> Result<Runtime> {
    let Some(budget) = budget else { return builder.build() };
    let bytes = budget.bytes(peak);
    let rt = match (builder.clone().budget(bytes).build(), budget) {
        (Err(Error::BadSetting { name: "budget", .. }), Budget::Times(factor)) => {
            let page = builder.clone().page_size(SMALLEST_PAGE).build()?.stats().page_bytes;
            let (bytes, raised) = (Bytes(bytes), Bytes(page));
            terminal::say(&format!("note: {factor}x is only {bytes}; using one page of {raised}"));
            return builder.budget(page).build();
        }
        (built, _) => built?,
    };
    let page = rt.stats().page_bytes;
    let usable = bytes - bytes % page;
    if (usable..=bytes).contains(&(peak as usize)) && usable as u64 != peak {
        let (usable, page) = (Bytes(usable), Bytes(page));
        terminal::say(&format!(
            "note: in whole pages of {page} the budget is {usable}, which is below the log's peak"
        ));
    }
    Ok(rt)
}

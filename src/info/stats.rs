//! A runtime's counters.

/// A runtime's counters. Bytes are those of blocks, which are multiples of 256.
///
/// `live_bytes + nursery_bytes + free_bytes == reserved_bytes`, though while other threads
/// allocate, a block may be counted under the wrong one of the three.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// The device blocks of live arrays.
    pub live_bytes: usize,
    /// Dead blocks that are kept for reuse.
    pub nursery_bytes: usize,
    /// The rest of what is reserved.
    pub free_bytes: usize,
    /// The device memory that the runtime holds.
    pub reserved_bytes: usize,
    /// The most that it has held, since any [`reset_peak`](crate::Runtime::reset_peak).
    pub peak_reserved_bytes: usize,
    /// The most that it may hold.
    pub budget_bytes: usize,
    /// Charged for resources, and so not there to reserve.
    pub resource_bytes: usize,
    /// The size of its pages. Large immovable blocks may get larger ones.
    pub page_bytes: usize,
    /// The host's copies of evicted arrays, now.
    pub spilled_bytes: usize,
    /// The page-locked host memory that it holds, for spills and transfers.
    pub pinned_host_bytes: usize,
    /// Moved by compaction, in total.
    pub moved_bytes: usize,
    /// Taken off the device by eviction, with or without a copy, in total.
    pub evicted_bytes: usize,
    /// Uploaded to make arrays resident, in total.
    pub loaded_bytes: usize,
    /// Blocks handed to arrays.
    pub allocations: u64,
    /// Those of them that came from a nursery.
    pub nursery_hits: u64,
    /// Driver calls for a page, a slab or page-locked host memory.
    pub driver_allocations: u64,
    /// The times that the host has waited for the device.
    pub host_waits: u64,
    /// Young collections that the runtime has started.
    pub young_collections: u64,
    /// Full collections that the runtime has started.
    pub full_collections: u64,
    /// Errors that had no caller to go to, as in a drop. Each is also logged as `cleanup/error`.
    pub cleanup_errors: u64,
    /// The ordinary host memory that it holds for spills and transfers, where it could not
    /// page-lock.
    pub pageable_host_bytes: usize,
    /// The data given to [`Runtime::array`](crate::Runtime::array) and its shared form that arrays
    /// still hold.
    pub host_data_bytes: usize,
    /// The part of `loaded_bytes` that the runtime loaded before a guard asked for it.
    pub prefetched_bytes: usize,
    /// Copied to the host for eviction, or ahead of it, in total.
    pub written_back_bytes: usize,
    /// Whether arrays keep being evicted and coming back. It is false again after ten seconds in which
    /// none came back, or once the budget changes.
    pub thrashing: bool,
    /// While it is thrashing, a budget that would stop that. Otherwise zero.
    pub working_set_bytes: usize,
    /// Device memory given back to the driver, in total.
    pub returned_bytes: usize,
    /// Made again by [recipes](crate::Runtime::compute), missing inputs included, in total.
    pub recomputed_bytes: usize,
    /// The spills that are on the [disk](crate::Builder::disk), now.
    pub disk_bytes: usize,
}

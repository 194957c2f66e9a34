//! The conformance suite: each case runs on the host, on the simulator and on CUDA. The CUDA cases
//! are ignored unless asked for; `scripts/gpu-tests` runs them.

/// Makes `NAME::host`, `NAME::sim` and `NAME::cuda` of each `fn NAME(Backend)`, or only those of
/// the back ends that are listed first.
macro_rules! cases {
    ($($case:ident),+ $(,)?) => { cases!([host, sim, cuda] $($case),+); };
    ($backends:tt $($case:ident),+ $(,)?) => { $(cases!(@module $case $backends);)+ };
    (@module $case:ident [$($backend:ident),+]) => { mod $case { $(cases!(@$backend $case);)+ } };
    (@host $case:ident) => { #[test] fn host() { super::$case(gpugc::Backend::Host) } };
    (@sim $case:ident) => { #[test] fn sim() { super::$case(gpugc::Backend::Sim) } };
    (@cuda $case:ident) => {
        #[test]
        #[ignore = "needs a GPU"]
        fn cuda() { super::$case(gpugc::Backend::Cuda) }
    };
}

mod arrays;
mod bad_input;
mod batches;
mod capture;
mod collection;
mod compaction;
mod cudarc;
mod disk;
mod driver;
mod eviction;
mod futures;
mod growth_of_resources;
mod hooks;
mod host_arrays;
mod host_memory;
mod large_arrays;
mod large_copies;
mod large_pages;
mod layers;
mod libraries;
mod lifetimes;
mod log_of_uses;
mod logging;
mod mappings;
mod ordering;
mod page_locking;
mod peers;
mod placement;
mod prediction;
mod process;
mod promise;
mod raw_streams;
mod readme;
mod recipes;
mod rectangles;
mod reports;
mod resize;
mod resources;
mod retainers;
mod reuse;
#[path = "../support/mod.rs"]
mod support;
mod threads;
mod timeline;
mod waiting;
mod windows_in_the_way;

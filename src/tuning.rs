//! Every constant that trades speed against memory, with its reason. None affects a result.

use std::time::Duration;

// Pages and fitting

/// Mapping costs about the same for any size of page, so larger ones are faster. With this many
/// to the budget, a partly used page wastes at most 0.2% of it.
pub(crate) const PAGES_PER_BUDGET: usize = 512;

/// Larger pages map little faster, and waste more around each pinned array.
pub(crate) const LARGEST_DEFAULT_PAGE: usize = 32 << 20;

/// An immovable block of at least this many pages is mapped in one piece. Giving that back for other
/// sizes waits for the device, which a smaller block's gain would not repay.
pub(crate) const DEDICATED_PAGES: usize = 128;

/// But not if shared pages would reuse free ones for over one part in this many of the block.
pub(crate) const REUSED_SHARE: usize = 8;

/// A large shared page is at most one part in this many of the budget, which is what one long-lived
/// block in it can waste.
pub(crate) const LARGE_PAGES_PER_BUDGET: usize = 4096;

/// Only the first part in this many of the budget has large shared pages, which bounds their waste.
pub(crate) const LARGE_PAGE_SHARE: usize = 4;

/// Addresses reserved for each byte of the budget. They are cheap, and spare ones let pages be
/// mapped around blocks that cannot move.
pub(crate) const ADDRESSES_PER_BYTE: usize = 8;

/// Without virtual memory, small blocks share slabs of up to this size. One live block keeps its
/// whole slab from being given back.
pub(crate) const LARGEST_DEVICE_SLAB: usize = 64 << 20;

/// How many spans of a request's own size class are tried before the larger classes, whose spans
/// all fit.
pub(crate) const NEAR_FITS: usize = 8;

/// How many fitting spans a search looks at, which keeps its time constant.
pub(crate) const FIT_CANDIDATES: usize = 16;

/// With more holes than this, new pages go in one of this many that fit best, not the best of all.
pub(crate) const HOLE_CANDIDATES: usize = 32;

/// Immovable blocks up to this size get a region of their own, since among large blocks they would
/// break up the free space for good.
pub(crate) const LARGEST_SMALL_IMMOVABLE: usize = 1 << 20;

/// With room for fewer pages than this, an immovable block takes any free span rather than a new
/// page in its own region.
pub(crate) const FEW_PAGES: usize = 16;

/// About as many spans as fit in a core's cache beside their arrays' headers. Past this, freeing
/// prefetches them.
pub(crate) const CACHED_SPANS: usize = 1 << 13;

/// Only batches up to this size are prefetched, since more would push the first out again.
pub(crate) const MOST_PREFETCHED: usize = 32;

/// The default budget of a GPU that shares the host's memory, in quarters of that memory. The rest
/// is for the program and the system, since the kernel kills a process that takes it all.
pub(crate) const INTEGRATED_QUARTERS: usize = 3;

// The nursery and dead blocks

/// Bounds the time that draining one nursery takes.
pub(crate) const MOST_NURSERY_BLOCKS: usize = 4096;

/// A nursery that has too many blocks gives up this many, which share the cost of one lock.
pub(crate) const SHED_WHEN_FULL: usize = 4;

/// A nursery sheds at a miss once it holds over a page and one part in this many of what is
/// reserved. More would hide the free spans' true sizes, and memory would grow.
pub(crate) const NURSERY_SHARE: usize = 32;

/// Spare headers let a nursery miss skip the host's allocator. These are for one stream, from arrays
/// that died with no block.
pub(crate) const MOST_SPARES_IN_A_NURSERY: usize = 64;

/// The spare headers that all streams share, which come to a few MiB.
pub(crate) const MOST_SPARES_IN_THE_POOL: usize = 1 << 14;

/// Bounds the time that the owner thread takes to empty a remote-free list.
pub(crate) const MOST_REMOTE_FREES: usize = 1024;

/// A nursery remembers about this many sizes that it has no block of, since most sizes come back.
pub(crate) const IDLE_SIZES: usize = 2048;

/// A miss first merges this many dead blocks, which keeps it short, and then twice as many each
/// time, which keeps the searches few.
pub(crate) const FIRST_DRAINED: usize = 16;

/// Every slow allocation polls the pending blocks, so past this many the oldest is merged.
pub(crate) const MOST_PENDING: usize = 256;

/// Polling a stream costs a driver call. Once this many are found to be using their dead blocks,
/// the rest are assumed to be.
pub(crate) const MOST_BUSY_STREAMS: usize = 16;

/// Once other streams are still using this many dead bytes, a request waits for them on the device
/// rather than grow. A lower nursery limit lowers it.
pub(crate) const MOST_BUSY_BYTES: usize = 1 << 30;

// Streams

/// The events that each stream keeps. An older stamp waits for the oldest, which costs only
/// overlap.
pub(crate) const EVENTS_KEPT: usize = 256;

/// Past this many closed streams, a new stream reuses an id even if it must wait for that id's
/// work.
pub(crate) const BUSY_IDS_KEPT: usize = 32;

/// Most programs have no more streams than this, so theirs are found in a plain array.
pub(crate) const INLINE_STREAMS: usize = 32;

/// CUDA's per-thread stream keeps its state for this many threads, since threads come and go
/// unannounced. One that comes back gets a new state.
pub(crate) const THREADS_KEPT: usize = 128;

/// How often a driver call is tried if it cannot be left for later: ending a capture, or the last
/// wait before the runtime's memory is released or leaked.
pub(crate) const LAST_TRIES: usize = 3;

// Collection

/// The fewest bytes allocated between paced collections, unless a quarter of the budget is less.
/// It bounds the garbage that a program without a budget piles up.
pub(crate) const SMALLEST_COLLECTION_STEP: usize = 256 << 20;

/// How often in each step a thread checks whether to ask the collectors that answer later.
pub(crate) const CHECKS_PER_STEP: usize = 8;

/// Collections aim to take under one part in this many of the time.
pub(crate) const COLLECTION_TIME_SHARE: u32 = 25;

/// A collection this short costs less than the pages or the spill that it may save.
pub(crate) const NEGLIGIBLE_PAUSE: Duration = Duration::from_micros(250);

/// The step doubles after this many slow collections in a row, so that one outlier changes nothing.
pub(crate) const SLOW_COLLECTIONS_PER_DOUBLING: u32 = 4;

/// Bounds the garbage that slow collections can leave waiting.
pub(crate) const MOST_STEP_DOUBLINGS: u32 = 4;

/// While a foreign collector finds nothing, requests go without it for at most one part in this
/// many of the budget. That bounds the garbage that is spilled when it begins to find some again.
pub(crate) const SKIPPED_SHARE: usize = 8;

/// Large requests may skip it this many times in a row, though that is more than the share above.
pub(crate) const FEWEST_SKIPS: usize = 15;

/// How long other threads get to collect before their garbage is moved or spilled as if it were
/// live.
pub(crate) const COLLECTION_GRACE: Duration = Duration::from_millis(2);

/// How often that wait checks for answers.
pub(crate) const GRACE_NAPS: u32 = 20;

/// Once resources take one part in this many of the budget, a new one displaces cached resources
/// rather than arrays.
pub(crate) const RESOURCE_CACHE_SHARE: usize = 8;

/// The drops of resources that own resources nest this deep, and deeper ones are queued. It is more
/// than libraries nest their handles, and takes little of a small stack.
pub(crate) const DEEPEST_NESTED_DROP: usize = 32;

/// How long a cache lookup waits for a key that another thread is comparing, before it counts that
/// key as different. Only an `Eq` that blocks takes this long.
pub(crate) const KEY_PATIENCE: Duration = Duration::from_secs(1);

/// A request through a heap's own `Remote` does not tell the runtime, so each safe point looks at
/// this many of the thread's collectors, in turn. Few threads have more.
pub(crate) const COLLECTORS_POLLED: usize = 16;

// Compaction and eviction

/// Choosing what to slide visits every free span. So for each this many spans, a slide makes room
/// for one more request, which keeps the choosing cheaper than the moving.
pub(crate) const SPANS_PER_REQUEST: usize = 512;

/// Evicting a byte and bringing it back delays kernels about as much as moving this many. The link is
/// far slower than that, but its copies overlap kernels and moves seldom can.
pub(crate) const MOVES_PER_EVICTION: usize = 8;

/// An evacuation considers this many of the longest free spans, so that its cost does not grow with
/// their number.
pub(crate) const EVACUATION_SPANS: usize = 32;

/// Each block that an evacuation moves takes a call, and a slide does better among many small ones.
pub(crate) const MOST_EVACUATED_BLOCKS: usize = 64;

/// How often one request may evict more in place of a long slide, before it accepts any slide.
pub(crate) const CHEAP_ROUNDS: u32 = 3;

/// Evicting just enough would make compaction gather every free byte, moving nearly all the rest.
/// So unless the request fits at once, up to one part in this many of the budget more is evicted.
pub(crate) const EVICTION_SURPLUS_SHARE: usize = 64;

/// Only requests of one part in this many of the memory are checked for feasibility before
/// evicting, since a small wasted eviction is cheap.
pub(crate) const LARGE_REQUEST_SHARE: usize = 8;

/// Once a reload has passed over this many arrays that do not fit under the spill limit, it lets
/// one exceed the limit, rather than search all arrays for one that fits.
pub(crate) const MOST_PASSED_OVER: usize = 64;

/// How often the other runtimes on the device are asked for memory, twice as much each time.
pub(crate) const OTHER_RUNTIME_ROUNDS: u32 = 12;

/// A library does not say how much it needs, so this much is evicted first, and then twice as much
/// each time.
pub(crate) const FIRST_LIBRARY_EVICTION: usize = 64 << 20;

/// How far a slow allocation advances every thread's recency counter. It exceeds one thread's usual
/// uses between two slow allocations, so that threads' counters stay comparable.
pub(crate) const RECENCY_STEP: u64 = 1 << 16;

// Prediction and prefetching

/// How many launches each context covers, the longest first. A long one tells apart a network's
/// layers, and a short one is learned sooner and survives small changes.
pub(crate) const CONTEXT_LENGTHS: [usize; 3] = [64, 8, 1];

/// Once there are this many contexts, which take about 13 MiB, they are all forgotten. A program
/// that never repeats would otherwise add more for ever.
pub(crate) const MOST_CONTEXTS: usize = 400_000;

/// An array that is used again within fewer launches than this is seldom worth evicting.
pub(crate) const SHORTEST_LEARNED_GAP: u64 = 8;

/// Gaps that differ by at most one part in this many are steady enough to copy ahead on.
pub(crate) const STEADY_GAP_SHARE: u64 = 8;

/// After this many launches with no shortage, guards go back to their fast path. It is longer than
/// one pass of any usual loop.
pub(crate) const QUIET_LAUNCHES: u64 = 1 << 16;

/// A victim's bytes count in full up to the shortage or one part in this many of the memory,
/// whichever is more.
pub(crate) const USEFUL_VICTIM_SHARE: usize = 16;

/// The cost of a victim that was written back in the expectation of its eviction, where a clean one
/// costs 1. Evicting the same arrays in each pass is what makes prefetching safe.
pub(crate) const PLANNED_VICTIM_COST: f64 = 0.5;

/// A prefetch evicts an idle array in place of a planned victim once it is worth this many times as
/// much. Less would upset the plan for arrays that are only a little late.
pub(crate) const ABANDONED_WORTH: f64 = 2.0;

/// A dirty victim is copied both ways, but the way down is seldom the busier.
pub(crate) const DIRTY_VICTIM_COST: f64 = 1.25;

/// The cost of a victim whose recomputation takes as long as a spill.
pub(crate) const RECOMPUTED_VICTIM_COST: f64 = 1.0;

/// Victims that can be recomputed are told apart by their cost, down to a spill's halved one time
/// fewer than this.
pub(crate) const RECOMPUTED_COST_CLASSES: u8 = 6;

/// The cost of an array's first drop is halved up to this many more times, if it is cheap already.
/// Otherwise an optimiser's state would go before the activations, for being idle longer, and it
/// all comes back at once with few kernels to hide the copies. Later drops count in full, so that an
/// array in constant use is not dropped again and again to save one spill.
pub(crate) const FIRST_DROP_HALVINGS: u8 = 2;

/// A victim that is shorter than the wanted block costs this much more, since blocks must then move.
pub(crate) const SHORT_VICTIM_COST: f64 = 1.5;

/// The latest arrays to be used, up to one part in this many of the memory, are evicted last. The
/// next load can then run while their kernels do.
pub(crate) const RECENT_SHARE: usize = 16;

/// Prefetched arrays may take one part in this many of the memory before they are due.
pub(crate) const PREFETCH_SHARE: usize = 8;

/// As that, for prefetches that have to evict. Each pass of a loop loads about this much more.
pub(crate) const EVICTING_PREFETCH_SHARE: usize = 32;

/// The next this many evicted arrays are each checked for being due. The rest count as one.
pub(crate) const PREFETCH_LOOKAHEAD: usize = 16;

/// A typical kernel touches about this many bytes in the time that the link carries one. One that is
/// bound by memory touches twice as many, and one that is bound by arithmetic far fewer.
pub(crate) const KERNEL_TO_LINK_SPEED: f64 = 32.0;

/// Under eviction a stream gets an event each time that its kernels have touched this much. An event
/// delays the stream by a microsecond or two, which is about 1% of those kernels' time.
pub(crate) const BYTES_BETWEEN_EVENTS: usize = 256 << 20;

/// The host's work for evicting and loading an array takes about as long as copying this much.
pub(crate) const COPY_OVERHEAD: usize = 32 << 10;

/// The link carries at least this much in the time that a launch takes.
pub(crate) const LINK_BYTES_PER_LAUNCH: f64 = 200e3;

/// Averages over launches cover about this many.
pub(crate) const PACE_LAUNCHES: u64 = 256;

/// A prefetch that found no room is tried again within this many launches.
pub(crate) const LONGEST_PREFETCH_PAUSE: u64 = 16;

/// An announced schedule may skip this many launches at once without being doubted.
pub(crate) const LONGEST_TRUSTED_JUMP: u64 = 16;

/// Uses that are announced for later than this many launches count as equally far, so that times
/// cannot overflow.
pub(crate) const LONGEST_FORECAST: u64 = 1 << 40;

/// Bounds an announcement, whose iterator may be endless.
pub(crate) const MOST_ANNOUNCED_STEPS: usize = 1 << 16;

/// The budget that would stop thrashing is known to about one part in this many.
pub(crate) const RELOAD_INTERVALS_PER_BUDGET: usize = 64;

/// Thrashing is judged by the latest evictions, which come to eight times the budget.
pub(crate) const RELOAD_INTERVALS_KEPT: usize = 8 * RELOAD_INTERVALS_PER_BUDGET;

/// A program has stopped thrashing once no array has come back for this long.
pub(crate) const THRASHING_MEMORY: Duration = Duration::from_secs(10);

// Recipes

/// A dirty array is dropped if recomputing takes less time than this many copies of it. A spill
/// takes two, but those can overlap kernels and a recomputation cannot.
pub(crate) const SPILL_COST: f64 = 1.0;

/// The same for an array that is on the host already.
pub(crate) const LOAD_COST: f64 = 0.5;

/// Bounds the time that a quote takes, the length of a recomputation, and the dead values that one
/// array keeps on record.
pub(crate) const MOST_RECOMPUTED_STEPS: u32 = 64;

/// A recipe counts as one step for each this many of its arrays.
pub(crate) const OPERANDS_PER_STEP: usize = 8;

/// An array is spilled if a step would need over one part in this many of the budget, since guards
/// and pins may have taken the rest by then.
pub(crate) const RECOMPUTED_STEP_SHARE: usize = 2;

/// The host's work for one step, which is added to a measured or guessed cost.
pub(crate) const RECOMPUTED_STEP_OVERHEAD: Duration = Duration::from_micros(5);

/// This many dead values are kept on record however few arrays there are.
pub(crate) const DEAD_VALUES_KEPT: usize = 1024;

/// Recomputations nest only if a closure, or a drop that it causes, uses an array that its first run did
/// not. This many take little of a small stack.
pub(crate) const DEEPEST_NESTED_RECOMPUTATION: usize = 16;

/// In bytes a second, until a spill has been timed. It is that of PCIe 5.
pub(crate) const ASSUMED_LINK_SPEED: f64 = 50e9;

/// How many spills are timed. The link's speed does not change.
pub(crate) const LINK_SAMPLES: usize = 16;

/// A shorter copy does not reach the link's full speed.
pub(crate) const SMALLEST_TIMED_COPY: usize = 1 << 20;

/// A recipe on fewer bytes takes about as long as timing it would, and is seldom worth a drop.
pub(crate) const SMALLEST_TIMED_RECIPE: usize = 64 << 10;

/// How many of a kind's latest times are kept.
pub(crate) const KIND_SAMPLES: usize = 4;

/// A kind is steady while its latest times are within this factor of each other.
pub(crate) const STEADY_KIND_SPREAD: f32 = 2.0;

/// One run in this many of a steady kind is timed, in case it changes.
pub(crate) const TIMED_SHARE: usize = 32;

/// Once there are this many kinds they are all forgotten, since sizes that never repeat would add
/// more for ever.
pub(crate) const MOST_KINDS: usize = 1 << 14;

// Host memory

/// The link carries this much in about the time that the call for a copy takes, so shorter spills
/// and loads go in batches.
pub(crate) const LARGEST_BATCHED_COPY: usize = 64 << 10;

/// One launch of the kernel that copies a batch takes this many.
pub(crate) const MOST_BATCHED_COPIES: usize = 200;

/// Slices are copied in chunks that are large enough for the link's full speed, and small enough
/// that one travels while the next is filled.
pub(crate) const COPY_CHUNK: usize = 8 << 20;

/// A slice of at least this size goes in chunks twice as large. Its threads then meet half as often,
/// which saves up to a third of the time. A smaller one would not repay the larger buffers.
pub(crate) const SMALLEST_IN_DOUBLE_CHUNKS: usize = 512 << 20;

/// A copy gets one thread for each this many bytes. With half as many bytes, a helper costs about
/// as much to start and end as it saves.
pub(crate) const BYTES_PER_THREAD: usize = 4 << 20;

/// More threads than this make neither a copy nor page-locking faster.
pub(crate) const LARGEST_TEAM: usize = 12;

/// Threads share a chunk in parts of this size, so that they finish at nearly the same time.
pub(crate) const COPY_PART: usize = 128 << 10;

/// A helper polls this long for the next chunk before it sleeps. That spans the driver calls between
/// two chunks, and waking it would take much of a chunk's time.
pub(crate) const HELPER_POLLING: Duration = Duration::from_micros(200);

/// A new `Vec` of this size is a mapping of its own in glibc, whose pages are all still to be
/// faulted in, so it is worth asking for huge ones.
pub(crate) const SMALLEST_PREFAULTED: usize = 32 << 20;

/// While spills grow, one part in this many of their growth is page-locked ahead of need.
pub(crate) const AHEAD_SHARE: usize = 2;

/// But no more than this, since it may never be used.
pub(crate) const MOST_BYTES_AHEAD: usize = 1 << 30;

/// Page-locking is slow, so a host pool starts with this much and doubles.
pub(crate) const SMALLEST_HOST_SLAB: usize = 1 << 20;

/// It doubles up to this, since one live block keeps its whole slab from being given back.
pub(crate) const LARGEST_HOST_SLAB: usize = 64 << 20;

/// A larger slab serves only blocks of at least one part in this many of it, since a small block
/// would keep it from being given back.
pub(crate) const HOST_SLAB_SHARE: usize = 4;

/// Once the host is this many bytes ahead of the device, it waits rather than page-lock more.
pub(crate) const IN_FLIGHT_BYTES: usize = 64 << 20;

/// For large buffers the limit is this many of them, so that a pipeline of frames still overlaps.
pub(crate) const IN_FLIGHT_BUFFERS: usize = 8;

/// But no more than this, or than one buffer, so that the pool stays near what is in use.
pub(crate) const MOST_IN_FLIGHT_BYTES: usize = 256 << 20;

/// How many of the oldest returned blocks each request polls, which keeps its time constant.
pub(crate) const HOST_BLOCKS_POLLED: usize = 64;

// Large arrays

/// An array of up to this size is always loaded whole, since a part would take as long.
pub(crate) const LARGEST_LOADED_WHOLE: usize = 64 << 10;

/// A copy that cannot have all its bytes on the device goes in bands of one part in this many of the
/// budget, so that some bands can leave while others arrive.
pub(crate) const BAND_SHARE: usize = 4;

/// A longer band would be no faster.
pub(crate) const LARGEST_BAND: usize = 64 << 20;

/// Bounds the search for a replica. A window that slides in small steps would otherwise leave
/// thousands over each byte.
pub(crate) const MOST_OVERLAPPING_REPLICAS: usize = 16;

/// A spill leaves out a superseded range only if that is over one part in this many of its array,
/// which bounds the number of its pieces.
pub(crate) const SMALLEST_GAP_SHARE: usize = 1024;

/// An array that grows gets one part in this many more storage than it needs. That counts as in use
/// while it is guarded, so it is less than a `Vec` takes.
pub(crate) const GROWTH_SHARE: usize = 8;

/// With a disk, one shortage may spill one part in this many of the budget past the host's limit
/// before it stops to demote, and at most [`LARGEST_BAND`].
pub(crate) const DISK_SLACK_SHARE: usize = 8;

// Waiting

/// An awaited ticket is polled again after one part in this many of the time that it has waited.
pub(crate) const TICKET_NAP_SHARE: u32 = 16;

/// A call through windows lets go of its ranges this often to wait for memory. Other threads may take
/// that memory each time, so it then waits with them locked.
pub(crate) const TRIES_WITHOUT_WAITING: usize = 16;

/// A thread that is waiting for a guard looks for requests to collect this often.
pub(crate) const WAITERS_NAP: Duration = Duration::from_millis(10);

/// A call gives up after this many conflicts in a row that were over by the time it looked.
pub(crate) const MOST_VANISHED_CONFLICTS: usize = 1000;

/// Longer than any kernel launch or ordinary collection, and short enough to notice a deadlock.
pub(crate) const DEFAULT_PATIENCE: Duration = Duration::from_secs(2);

/// Only guards of one part in this many of the budget queue for admission, since it would take
/// very many threads to fill the budget with smaller ones.
pub(crate) const LARGE_GUARD_SHARE: usize = 64;

/// Long enough to make room and queue a kernel, and short enough that a stuck thread is not
/// noticed.
pub(crate) const ADMISSION_LEASE: Duration = Duration::from_millis(50);

/// These add up to a second, in which the runtime can page-lock two GiB.
pub(crate) const MOST_LEASE_EXTENSIONS: u32 = 20;

/// Nothing signals the end of a guard, since that would slow the fast path, so waiters poll. They
/// start at this interval, which is about a kernel launch or two.
pub(crate) const SHORTEST_NAP: Duration = Duration::from_micros(20);

/// The longest interval, which bounds the delay after a long wait.
pub(crate) const LONGEST_NAP: Duration = Duration::from_millis(2);

/// The interval for polling other threads that are collecting or destroying resources.
pub(crate) const COLLECTOR_NAP: Duration = Duration::from_micros(200);

/// How many rounds in a row a clean-up spends on resources that were made since it began. It is
/// bounded because drops and other threads may keep adding more.
pub(crate) const MOST_CLEANUP_ROUNDS: usize = 8;

/// The log of uses waits for the times of at most this many launches, which is more than the driver
/// queues. Later ones are not timed.
pub(crate) const MOST_TIMED_LAUNCHES: usize = 1 << 14;

//! The operations.
//!
//! An operation names things by a number that is taken modulo how many exist, so it still means
//! something when shrinking removes those before it.

use gpugc::sim::Call;

use crate::support::Adopted;

/// An array, or the part of it between two fractions of 255.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part(pub(crate) u8, pub(crate) Option<(u8, u8)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    Write,
    Overwrite,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Blank,
    Zeros,
    Filled,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collector {
    Hook,
    Shared,
    Polled,
}

/// A request for a resource, from the cache if it has a key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    pub(crate) kind: usize,
    pub(crate) key: Option<u8>,
    /// Its charge, in a case that has charges.
    pub(crate) cells: usize,
    /// The library fails to make it.
    pub(crate) fails: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Recipe {
    Generate {
        cells: usize,
    },
    Combine {
        first: Part,
        second: Part,
    },
    /// `x = f(x)`, with this many links that die.
    Chain {
        from: Part,
        links: usize,
    },
    Update {
        to: Part,
        from: Part,
    },
}

/// `on` names a stream.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    New {
        source: Source,
        cells: usize,
        on: u8,
    },
    Drop(u8),
    /// Two arrays, on another thread.
    DropElsewhere(u8),
    View(Part),
    Cast(Part),
    Downgrade(u8),
    Upgrade {
        weak: u8,
        keep: bool,
    },
    IsUnique(u8),
    Free {
        array: u8,
        discard: bool,
    },

    Kernel {
        part: Part,
        mode: Mode,
        on: u8,
    },
    Mix {
        to: Part,
        from: Part,
        on: u8,
    },
    Together {
        overwrite: Part,
        read: Part,
        write: Part,
        on: u8,
    },
    Open {
        part: Part,
        mode: Mode,
        on: u8,
    },
    UseGuard {
        guard: u8,
        with: Part,
    },
    CheckGuard(u8),
    Close(u8),
    Compute {
        recipe: Recipe,
        /// Whether the latest array is then evicted, so that its inputs are needed.
        evict: bool,
        on: u8,
    },

    Check {
        part: Part,
        on: u8,
    },
    CopyFrom {
        part: Part,
        on: u8,
    },
    Zero {
        part: Part,
        on: u8,
    },
    Copy {
        to: Part,
        from: Part,
        on: u8,
    },
    Stage {
        part: Part,
        up: bool,
        buffer: Option<u8>,
        on: u8,
    },
    CheckBuffer(u8),
    DropBuffer(u8),

    Tie {
        array: u8,
        rooted: bool,
    },
    Link {
        from: u8,
        to: Option<u8>,
    },
    Follow(u8),
    Unroot(u8),
    /// Makes the objects old, and then does a slice or searches around the suspects.
    Age {
        slice: bool,
    },

    GiveArray(u8, Collector),
    GiveResource(u8, Collector),
    Poll,
    Detach(Collector),

    NewResource(Order),
    UseResource {
        resource: u8,
        with: Part,
        on: u8,
        rival: Option<u8>,
    },
    DestroyResource(u8),
    DropResource(u8),
    Retry {
        short_by: Option<usize>,
    },

    Pin {
        part: Part,
        writes: bool,
        on: u8,
    },
    Immovable {
        cells: usize,
        /// Whether the array outlives its pin.
        keep: bool,
        on: u8,
    },
    RecordStream {
        pin: u8,
        on: u8,
    },
    AddStream {
        pin: u8,
        on: u8,
    },
    RawKernel {
        pin: u8,
        on: u8,
    },
    Unpin(u8),

    /// Captures on a stream during the next few operations.
    Capture {
        operations: usize,
        on: u8,
    },
    Launch {
        graph: u8,
        on: u8,
    },
    DropGraph(u8),

    /// Uses every array in turn, so that the policy has something to predict.
    Sweep {
        passes: usize,
        writes: u8,
        announce: bool,
        on: u8,
    },
    /// Announces uses that have nothing to do with what follows.
    Announce {
        array: u8,
        first: u64,
        stride: u64,
        count: usize,
    },
    Evict(u8),
    Prefetch {
        array: u8,
        on: u8,
    },
    Purge,
    PerformGc,
    ReleaseAll,
    SetBudget {
        pages: usize,
    },

    NewStream(Option<Adopted>),
    DropStream(u8),
    Synchronize(u8),

    Fail {
        call: Call,
        nth: u64,
    },
    Refuse {
        call: Call,
        nth: u64,
    },
    ForeignMemory {
        pages: usize,
    },
    /// Another runtime on the device allocates, and drops at once.
    Neighbour {
        pages: usize,
    },
    Temporaries {
        cells: usize,
        to: Part,
        on: u8,
    },
    Pause(bool),
}

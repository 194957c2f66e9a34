//! Everything that can go wrong, each with its cause.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};

use crate::info::ArrayInfo;
use crate::size::Bytes;

/// The result of a gpugc call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A failed call leaves every array intact and, unless the error is
/// [`Fault`](Error::Fault) or [`Forked`](Error::Forked), the runtime usable.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request does not fit beside the arrays that are in use.
    #[error("{0}")]
    OutOfMemory(Box<OutOfMemory>),

    /// No host memory could be had for a transfer or a spill.
    #[error("out of host memory: {} more were needed, and {cause}", Bytes(*.requested))]
    #[non_exhaustive]
    OutOfHostMemory {
        /// The bytes that were needed.
        requested: usize,
        /// What refused them.
        cause: &'static str,
    },

    /// The array's contents were given up by `unsafe_free` or `discard`.
    #[error("the array was freed by unsafe_free or discard")]
    Freed,

    /// The resource was destroyed on request.
    #[error("the resource was destroyed")]
    Destroyed,

    /// As many resources of a kind are in use as its limit allows.
    #[error("all {limit} resources of the kind {kind:?} are in use")]
    #[non_exhaustive]
    ResourceLimit {
        /// The kind's name.
        kind: Arc<str>,
        /// Its limit.
        limit: usize,
    },

    /// The size in bytes does not fit in an `isize`.
    #[error("{len} elements of {element_size} bytes overflow the address space")]
    #[non_exhaustive]
    SizeOverflow {
        /// The number of elements asked for.
        len: usize,
        /// The size of one.
        element_size: usize,
    },

    /// A view's range is reversed or reaches past the end.
    #[error("the range {start}..{end} is out of bounds for an array of {len} elements")]
    #[non_exhaustive]
    OutOfBounds {
        /// The range's first index.
        start: usize,
        /// The index after its last.
        end: usize,
        /// The array's length.
        len: usize,
    },

    /// The two sides of a copy differ in length.
    #[error("cannot copy {from} elements into {to}")]
    #[non_exhaustive]
    LengthMismatch {
        /// The source's length.
        from: usize,
        /// The destination's length.
        to: usize,
    },

    /// The bytes cannot be seen as elements of that type.
    #[error("cannot use these bytes as `{element}`: {cause}")]
    #[non_exhaustive]
    BadElement {
        /// The element type's name.
        element: &'static str,
        /// What does not fit.
        cause: &'static str,
    },

    /// A stream, array or buffer belongs to another runtime or CUDA context.
    #[error("the {0} belongs to another runtime or context")]
    Foreign(&'static str),

    /// A launch was given a guard that was taken on another stream.
    #[error("a guard was taken on another stream than the one it is launched on")]
    WrongStream,

    /// Two guards overlap, and one of them writes. The variant carries nothing, so the message
    /// names what the latest conflict on the thread that prints it was about.
    #[error("an open guard overlaps this range, and one of the two writes{}", latest_conflict())]
    Conflict,

    /// The call does not agree with the stream's graph capture.
    #[error("graph capture: {0}")]
    Capture(&'static str),

    /// A setting of the builder or the environment cannot be used.
    #[error("bad setting {name}: {cause}")]
    #[non_exhaustive]
    BadSetting {
        /// The setting's name.
        name: &'static str,
        /// What is wrong with its value.
        cause: Arc<str>,
    },

    /// CUDA was asked for, and there is no driver or no such device.
    #[error("CUDA is not available: {0}")]
    Unavailable(Arc<str>),

    /// This back end cannot do that.
    #[error("not on this back end: {0}")]
    Unsupported(&'static str),

    /// A driver call failed; later calls may succeed.
    #[error("{call} failed: {cause}")]
    #[non_exhaustive]
    Driver {
        /// The call's name.
        call: &'static str,
        /// The driver's account of it.
        cause: Arc<str>,
    },

    /// The device faulted. Every later call on this runtime returns the same error.
    #[error("the device faulted: {0}")]
    Fault(Arc<str>),

    /// The runtime was built before a `fork`, and this is the child.
    #[error("the runtime was built in the parent of this forked process")]
    Forked,

    /// The closure of a [recipe](crate::Runtime::compute) failed, panicked or, under stress, gave
    /// other bytes than before. A dropped array stays dropped, and its next guard tries again.
    #[error("a recipe failed: {cause}")]
    #[non_exhaustive]
    Recipe {
        /// What went wrong.
        cause: Arc<str>,
    },

    /// An array's file or the disk tier could not be read or written. Later calls may succeed. An
    /// allocation that a failed write leaves short gives [`OutOfMemory`](Self::OutOfMemory), with the cause.
    #[error("{action} failed: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: Arc<str>,
        /// Why that failed.
        cause: Arc<str>,
    },
}

/// The text that a panic was started with.
pub(crate) fn panic_message(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message").to_owned();
    // Even dropping what it panicked with may panic.
    catch_unwind(AssertUnwindSafe(|| drop(payload))).unwrap_or_else(std::mem::forget);
    text
}

/// Its address tells it from any closure's error.
static DROPPED: LazyLock<Arc<str>> = LazyLock::new(|| "the array is dropped".into());

std::thread_local! {
    static LATEST_CONFLICT: RefCell<String> = const { RefCell::new(String::new()) };
}

fn latest_conflict() -> String {
    let subject = LATEST_CONFLICT.try_with(|latest| latest.borrow().clone()).unwrap_or_default();
    if subject.is_empty() {
        subject
    } else {
        format!(" (this thread's latest conflict was on {subject})")
    }
}

impl Error {
    /// For a recipe's closure to return another library's error: `.map_err(Error::recipe)`.
    pub fn recipe(cause: impl fmt::Display) -> Self {
        Self::Recipe { cause: cause.to_string().into() }
    }

    /// Tells the caller of a borrow to recompute the array first. The program never sees it.
    #[cold]
    pub(crate) fn dropped() -> Self {
        Self::Recipe { cause: Arc::clone(&DROPPED) }
    }

    pub(crate) fn is_dropped(&self) -> bool {
        matches!(self, Self::Recipe { cause } if Arc::ptr_eq(cause, &DROPPED))
    }

    /// [`Error::Conflict`], with a note of what it is about.
    #[cold]
    pub(crate) fn conflict(subject: impl fmt::Display) -> Self {
        _ = LATEST_CONFLICT.try_with(|latest| latest.replace(subject.to_string()));
        Self::Conflict
    }

    pub(crate) fn io(action: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::Io { action: action.to_string().into(), cause: cause.to_string().into() }
    }

    pub(crate) fn bad_setting(name: &'static str, cause: impl fmt::Display) -> Self {
        let cause = cause.to_string().into();
        Self::BadSetting { name, cause }
    }
}

/// What was asked for, what holds the rest, and what each remedy gave. All figures are bytes.
/// It keeps no array alive.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size of the request.
    pub requested: usize,
    /// The runtime's budget.
    pub budget: usize,
    /// The device memory that the runtime holds.
    pub reserved: usize,
    /// Whether the device, rather than the budget, had no more to give.
    pub device_full: bool,
    /// Held by guards of the thread that asked.
    pub guarded_here: usize,
    /// Held by guards of other threads.
    pub guarded_elsewhere: usize,
    /// Held by pins and graphs.
    pub pinned: usize,
    /// Charged for resources.
    pub resources: usize,
    /// Held by live arrays that are not in use.
    pub idle: usize,
    /// Freed by collections.
    pub collected: usize,
    /// Moved by compaction.
    pub moved: usize,
    /// Evicted to the host.
    pub evicted: usize,
    /// What the device has in use that is not the runtime's, where that is known.
    pub foreign: Option<usize>,
    /// The few largest arrays.
    pub largest: Vec<ArrayInfo>,
    /// Why idle arrays were not evicted, if any remain.
    pub eviction_stopped: Option<String>,
    /// The threads that were asked to collect a heap and reached no safe point.
    pub silent_threads: Vec<String>,
    /// The request would not fit even with every idle array gone.
    pub(crate) held_too_much: bool,
    pub(crate) eviction_is_on: bool,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (requested, budget) = (Bytes(self.requested), Bytes(self.budget));
        write!(f, "out of device memory: asked for {requested}")?;
        if self.requested > self.budget {
            return write!(
                f,
                ", which is more than the whole budget of {budget}. Raise the budget, or split the \
                 array. One that eviction has room for can also be used through views"
            );
        }
        write!(f, " with {} reserved of a budget of {budget}", Bytes(self.reserved))?;
        if self.device_full {
            f.write_str(", and the device has no more to give")?;
            self.foreign
                .iter()
                .try_for_each(|&bytes| write!(f, " (others use {})", Bytes(bytes)))?;
        }
        write!(
            f,
            ". Guards borrow {} on this thread and {} on others, pins and graphs {}, idle arrays {}. \
             Collection freed {}, compaction moved {}, eviction took {}",
            Bytes(self.guarded_here),
            Bytes(self.guarded_elsewhere),
            Bytes(self.pinned),
            Bytes(self.idle),
            Bytes(self.collected),
            Bytes(self.moved),
            Bytes(self.evicted),
        )?;
        if let Some(cause) = &self.eviction_stopped {
            write!(f, " ({cause})")?;
        }
        if self.resources > 0 {
            write!(f, ". Resources take {} of the budget", Bytes(self.resources))?;
        }
        if !self.silent_threads.is_empty() {
            write!(f, ". These threads reached no safe point: {:?}", self.silent_threads)?;
        }
        for (rank, array) in self.largest.iter().enumerate() {
            write!(f, "{} {array}", if rank == 0 { ". The largest arrays:" } else { ";" })?;
        }
        write!(f, ". Try {}", self.remedy())
    }
}

impl OutOfMemory {
    /// Aims at whatever holds the most.
    fn remedy(&self) -> &'static str {
        let idle = match (self.silent_threads.is_empty(), self.eviction_is_on) {
            (true, true) => "raising the spill limit, or dropping arrays that are not needed",
            (true, false) => "turning eviction on, or dropping arrays that are not needed",
            (false, true) => "calling `safepoint` on those threads, or raising the spill limit",
            (false, false) => "calling `safepoint` on those threads, or turning eviction on",
        };
        // Idle arrays are in the way only if the request would fit without them.
        let held = self.guarded_here + self.guarded_elsewhere + self.pinned + self.resources;
        let in_the_way = !self.held_too_much && held.saturating_add(self.requested) <= self.budget;
        let remedies = [
            (0, "a larger budget"),
            (self.guarded_here, "holding fewer guards at once, or a larger budget"),
            (self.guarded_elsewhere, "ending other threads' guards sooner, or more patience"),
            (self.pinned, "dropping pins and graphs, smaller pages, or a larger budget"),
            (self.resources, "destroying resources, or a larger budget"),
            (if in_the_way { self.idle } else { 0 }, idle),
            (
                if self.device_full { self.foreign.unwrap_or(0) } else { 0 },
                "freeing what libraries or other processes hold on the device",
            ),
        ];
        remedies.into_iter().rev().max_by_key(|&(bytes, _)| bytes).map_or("", |(_, remedy)| remedy)
    }
}

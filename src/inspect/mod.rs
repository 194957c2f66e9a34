//! Where the memory went. None of this changes any array, except that a leak check collects.

mod leaks;
mod page;
mod pickle;
mod report;
mod retainers;
mod snapshot;
mod timeline;

pub use self::leaks::Leaks;
pub use self::report::{Cause, CauseKind, Report};
pub use self::retainers::{Root, Why};
pub use crate::info::{Block, BlockState, Segment, Snapshot};
pub use crate::trace::Timeline;

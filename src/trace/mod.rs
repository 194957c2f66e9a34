//! What a runtime records of itself, when asked to.

mod allocation_log;
mod launch_timer;
mod timeline;

pub(crate) use self::allocation_log::{AllocationLog, numbered};
pub(crate) use self::launch_timer::{LaunchTimer, Mark};
pub use self::timeline::Timeline;
pub(crate) use self::timeline::{
    Bucket, Holding, Levels, Name, Peak, Piece, Series, TimelineRecorder,
};

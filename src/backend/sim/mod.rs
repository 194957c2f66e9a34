//! A simulated device that checks how it is used.
//!
//! It judges only from the calls that it sees, and keeps two accounts of them:
//!
//! - What *may* have happened. Every stream has a vector clock ([`clock`]), and every byte its
//!   last accesses ([`shadow`]). Work is checked against both as it is enqueued, so a race is
//!   reported under every seed, whether or not it would have done harm.
//! - What *has* happened. Work waits in a [`queue`] and runs on real bytes as late as it can, in a
//!   seeded order. This decides what queries answer, and what the host reads.
//!
//! The two meet when a query succeeds or a synchronisation returns: the host has then learned that
//! some work is over, which orders it before all that the host does later.
//!
//! Only work that passed the checks is queued, and a violation empties the queue. That is why
//! running the work is sound even when the caller is wrong.

mod builder;
mod call;
mod clock;
mod device;
mod gpu;
mod memory;
mod peers;
mod queue;
mod shadow;
mod simulator;
mod stream;
mod streams;
#[cfg(test)]
mod tests;
mod work;

pub use builder::SimulatorBuilder;
pub use call::Call;
pub(crate) use device::SimDevice;
pub use simulator::{Simulator, Usage};
pub use stream::SimStream;

use crate::error::Error;

/// Why a simulated call did not succeed.
enum Stop {
    /// The caller broke a rule, which faults the device.
    Violation(String),
    /// A kernel panicked, which faults the device but is no violation.
    Panic(String),
    /// The call failed, and the device is as it was.
    Failed(Error),
}

type Checked<T> = Result<T, Stop>;

/// Returns a violation with a formatted message.
macro_rules! violation {
    ($($message:tt)*) => {
        return Err($crate::backend::sim::Stop::Violation(format!($($message)*)))
    };
}
use violation;

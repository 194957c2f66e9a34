//! Copies to, from and between arrays.

mod copy;
mod staging;
mod ticket;

pub use self::staging::Staging;
pub use self::ticket::Ticket;

//! Copies to, from and between arrays.

mod bands;
mod between;
mod copy;
mod rectangle;
mod resize;
mod staging;
mod ticket;

pub use self::rectangle::Rectangle;
pub use self::staging::Staging;
pub use self::ticket::Ticket;

//! Why the command stops, and with which exit status.

use std::fmt::Display;

use cudarc::driver::DriverError;
use gpugc::Error;

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: u8,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) const FAILED: u8 = 1;
    pub(crate) const BAD_INPUT: u8 = 2;

    /// The input was good, and the run did not succeed.
    pub(crate) fn failed(message: impl Display) -> Self {
        Self { status: Self::FAILED, message: message.to_string() }
    }

    pub(crate) fn bad_input(message: impl Display) -> Self {
        Self { status: Self::BAD_INPUT, message: message.to_string() }
    }

    /// Says where it happened.
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::BadSetting { .. } | Error::Unavailable(_) => Self::bad_input(error),
            _ => Self::failed(error),
        }
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Self::failed(format_args!("a CUDA call failed: {error}"))
    }
}

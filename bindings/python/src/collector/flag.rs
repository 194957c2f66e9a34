//! Thread-local flags that are set for the length of a scope.

use std::cell::Cell;
use std::thread::LocalKey;

/// Sets a flag of this thread, and restores its earlier value when dropped.
pub(super) struct Raised(&'static LocalKey<Cell<bool>>, bool);

impl Raised {
    pub(super) fn new(flag: &'static LocalKey<Cell<bool>>) -> Self {
        Self(flag, flag.replace(true))
    }
}

impl Drop for Raised {
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

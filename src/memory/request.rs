//! How arrays ask for a block, without knowing the policy that finds one.

use std::time::Instant;

use super::Memory;
use super::admission::Turn;
use crate::error::Result;
use crate::order::Lane;
use crate::space::{Fenced, Fit, Owner};
use crate::thread::Commitment;

pub(crate) trait Supply: Send + Sync {
    /// Finds a block that the lane's nursery did not have. It may run collections, so the caller
    /// holds no lock.
    fn obtain(&self, request: &mut Request) -> Result<Fenced>;
}

pub(crate) struct Request<'a, 'm> {
    pub(crate) len: usize,
    pub(crate) lane: Lane,
    pub(crate) owner: Owner,
    pub(crate) fit: Fit,
    /// The block will be held, out of other threads' reach.
    pub(crate) for_guard: bool,
    pub(crate) patience: &'a mut Patience<'m>,
    /// Ends the guards that the same call has taken so far, so that it does not wait holding them.
    pub(crate) let_go: &'a mut dyn FnMut(),
}

/// How long one public call has waited, and its place in the queue.
pub(crate) struct Patience<'m> {
    memory: &'m Memory,
    pub(crate) turn: Option<Turn<'m>>,
    pub(crate) waiting_since: Option<Instant>,
}

impl<'m> Patience<'m> {
    #[inline]
    pub(crate) fn new(memory: &'m Memory) -> Self {
        Self { memory, turn: None, waiting_since: None }
    }

    /// Waits for a turn, unless this thread holds something that those ahead may be waiting for.
    pub(crate) fn queue(&mut self) {
        if !Commitment::any() {
            self.turn = self.memory.turnstile.enter(|| self.memory.is_busy());
        }
    }
}

//! A guard without its element type.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Stream;
use super::borrow::{Borrow, BorrowRequest};
use super::borrow_set::open_set;
use super::state::ThreadStream;
use crate::backend::Address;
use crate::error::{Error, Result};
use crate::memory::{ArrayHeader, Effort, Turn, WaitState};
use crate::thread::ThreadHold;

/// A guard of no particular type. The borrow is the first field, so that it ends before the turn
/// does and while the stream is open.
pub(crate) struct RawGuard<'s> {
    pub(crate) borrow: Borrow,
    _turn: Option<Box<Turn<'s>>>,
    _hold: ThreadHold,
    pub(crate) stream_state: ThreadStream<'s>,
    pub(crate) stream: &'s Stream,
}

pub(crate) type RawGuards<'s> = SmallVec<[RawGuard<'s>; 4]>;

impl<'s> RawGuard<'s> {
    /// Opens one guard, if nothing has to be loaded, ordered, waited for or committed.
    #[inline(always)]
    pub(crate) fn try_fast(want: &BorrowRequest, stream: &'s Stream) -> Option<Self> {
        let stream_state = stream.shared_state()?;
        let (borrow, stream_state) =
            (Borrow::try_fast(want, stream_state)?, ThreadStream::Borrowed(stream_state));
        Some(Self { borrow, _turn: None, _hold: ThreadHold::new(), stream_state, stream })
    }

    /// A guard whose elements are in page-locked host memory, and not in the array's block.
    ///
    /// # Safety
    ///
    /// The address is zero if the guard is to have no elements. Otherwise they are the guard's alone,
    /// and stay valid until the work that the stream has when it drops has finished.
    pub(super) unsafe fn on_host(
        header: &Arc<ArrayHeader>,
        address: Address,
        stream_state: &ThreadStream<'s>,
        stream: &'s Stream,
    ) -> Self {
        let (borrow, stream_state) = (Borrow::unrecorded(header, address), stream_state.clone());
        Self { borrow, _turn: None, _hold: ThreadHold::new(), stream_state, stream }
    }

    /// Opens one guard, and leaves committing it to the caller.
    pub(crate) fn one(want: &BorrowRequest, stream: &'s Stream) -> Result<Self> {
        let stream_state = stream.state(&want.header.memory)?;
        let mut wait = admit(stream);
        let mut open = || Borrow::open(want, &stream_state, &mut wait, Effort::Full, None);
        let wants = std::slice::from_ref(want);
        let borrow = stream_state.with_uses_noted(wants, || {
            stream.with_recomputed(wants, || stream_state.with_capture(wants, &mut open))
        })?;
        Ok(Self {
            borrow,
            _turn: wait.turn.map(Box::new),
            _hold: ThreadHold::new(),
            stream_state,
            stream,
        })
    }

    /// Opens all the guards or none, and leaves committing them to the caller.
    pub(crate) fn all(wants: &[BorrowRequest], stream: &'s Stream) -> Result<RawGuards<'s>> {
        let stream_state = stream.state(stream.memory())?;
        if wants.iter().any(|want| !Arc::ptr_eq(&want.header.memory, stream.memory())) {
            return Err(Error::Foreign("stream"));
        }
        let mut wait = admit(stream);
        let mut open = || open_set(wants, &stream_state, &mut wait);
        let borrows = stream_state.with_uses_noted(wants, || {
            stream.with_recomputed(wants, || stream_state.with_capture(wants, &mut open))
        })?;
        let mut turn = wait.turn.map(Box::new);
        let guard = |(borrow, _hold)| Self {
            borrow,
            _turn: turn.take(),
            _hold,
            stream_state: stream_state.clone(),
            stream,
        };
        Ok(borrows.into_iter().flatten().map(guard).collect())
    }
}

#[inline]
fn admit(stream: &Stream) -> WaitState<'_> {
    let mut wait = WaitState::new(stream.memory());
    if stream.memory().admission.is_contended() {
        wait.queue();
    }
    wait
}

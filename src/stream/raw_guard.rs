//! A guard without its element type.

use smallvec::SmallVec;

use super::Stream;
use super::borrow::{Borrow, BorrowRequest};
use super::state::ThreadStream;
use crate::error::{Error, Result};
use crate::memory::{Turn, WaitState};
use crate::thread::ThreadHold;

/// A guard of no particular type. The borrow is the first field, so that it ends before the turn
/// does and while the stream is open.
pub(crate) struct RawGuard<'s> {
    pub(crate) borrow: Borrow,
    turn: Option<Box<Turn<'s>>>,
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
        Some(Self { borrow, turn: None, _hold: ThreadHold::new(), stream_state, stream })
    }

    /// Opens one guard, and leaves committing it to the caller.
    pub(crate) fn one(want: &BorrowRequest, stream: &'s Stream) -> Result<Self> {
        let stream_state = stream.state(&want.header.memory)?;
        let mut wait = admit(stream);
        let borrow = Borrow::open(want, &stream_state, &mut wait, &mut || ())?;
        Ok(Self {
            borrow,
            turn: wait.turn.map(Box::new),
            _hold: ThreadHold::new(),
            stream_state,
            stream,
        })
    }

    /// Opens all the guards or none, in the order given, and leaves committing them to the caller.
    pub(crate) fn all(wants: &[BorrowRequest], stream: &'s Stream) -> Result<RawGuards<'s>> {
        let stream_state = stream.state(stream.memory())?;
        if wants.iter().any(|want| !std::sync::Arc::ptr_eq(&want.header.memory, stream.memory())) {
            return Err(Error::Foreign("stream"));
        }
        let mut wait = admit(stream);
        let mut slots: SmallVec<[Option<Self>; 4]> = wants.iter().map(|_| None).collect();
        // A request that waits for memory releases the guards taken so far, so this may take
        // several passes.
        while slots.iter().any(Option::is_none) {
            for (position, want) in wants.iter().enumerate() {
                if slots[position].is_none() {
                    let borrow = Borrow::open(want, &stream_state, &mut wait, &mut || {
                        slots.fill_with(|| None)
                    })?;
                    let (_hold, stream_state) = (ThreadHold::new(), stream_state.clone());
                    slots[position] =
                        Some(Self { borrow, turn: None, _hold, stream_state, stream });
                }
            }
        }
        let mut opened: RawGuards = slots.into_iter().flatten().collect();
        if let Some(first) = opened.first_mut() {
            first.turn = wait.turn.map(Box::new);
        }
        Ok(opened)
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

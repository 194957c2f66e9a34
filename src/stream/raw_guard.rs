//! A guard without its element type.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Stream;
use super::borrow::{Borrow, BorrowRequest};
use super::borrow_set::open_set;
use super::partial::WindowUse;
use super::state::ThreadStream;
use crate::backend::Address;
use crate::error::{Error, Result};
use crate::memory::{ArrayHeader, Effort, Turn, WaitState};
use crate::thread::ThreadHold;

/// A guard of no particular type. The borrow is the first field, so that it ends before the rest
/// and while the stream is open.
pub(crate) struct RawGuard<'s> {
    pub(crate) borrow: Borrow,
    extras: Option<Box<Extras<'s>>>,
    _hold: ThreadHold,
    pub(crate) stream_state: ThreadStream<'s>,
    pub(crate) stream: &'s Stream,
}

/// What only a few guards have.
struct Extras<'s> {
    window: Option<WindowUse>,
    _turn: Option<Turn<'s>>,
}

impl<'s> Extras<'s> {
    #[inline]
    fn new(window: Option<WindowUse>, turn: Option<Turn<'s>>) -> Option<Box<Self>> {
        (window.is_some() || turn.is_some()).then(|| Box::new(Self { window, _turn: turn }))
    }
}

pub(crate) type RawGuards<'s> = SmallVec<[RawGuard<'s>; 4]>;

impl<'s> RawGuard<'s> {
    /// Opens one guard, if nothing has to be loaded, ordered, waited for or committed.
    #[inline(always)]
    pub(crate) fn try_fast(want: &BorrowRequest, stream: &'s Stream) -> Option<Self> {
        let stream_state = stream.shared_state()?;
        let (borrow, stream_state) =
            (Borrow::try_fast(want, stream_state)?, ThreadStream::Borrowed(stream_state));
        Some(Self { borrow, extras: None, _hold: ThreadHold::new(), stream_state, stream })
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
        Self { borrow, extras: None, _hold: ThreadHold::new(), stream_state, stream }
    }

    /// Opens one guard, and leaves committing it to the caller.
    pub(crate) fn one(want: &BorrowRequest, stream: &'s Stream) -> Result<Self> {
        stream.state(&want.header.memory)?;
        stream.with_waiting(std::slice::from_ref(want), || Self::try_one(want, stream))
    }

    /// As [`one`](Self::one), without waiting for conflicting guards.
    pub(crate) fn try_one(want: &BorrowRequest, stream: &'s Stream) -> Result<Self> {
        let stream_state = stream.state(&want.header.memory)?;
        let mut wait = admit(stream);
        let (borrow, mut windows) =
            stream_state.with_windows(std::slice::from_ref(want), &mut wait, |wants, wait| {
                let mut open = || Borrow::open(&wants[0], &stream_state, wait, Effort::Full, None);
                stream_state.with_uses_noted(wants, || {
                    stream.with_recomputed(wants, || stream_state.with_capture(wants, &mut open))
                })
            })?;
        let extras = Extras::new(windows.pop().flatten(), wait.turn);
        Ok(Self { borrow, extras, _hold: ThreadHold::new(), stream_state, stream })
    }

    /// Opens all the guards or none, and leaves committing them to the caller.
    pub(crate) fn all(wants: &[BorrowRequest], stream: &'s Stream) -> Result<RawGuards<'s>> {
        stream.state(stream.memory())?;
        if wants.iter().any(|want| !Arc::ptr_eq(&want.header.memory, stream.memory())) {
            return Err(Error::Foreign("stream"));
        }
        stream.with_waiting(wants, || Self::try_all(wants, stream))
    }

    /// As [`all`](Self::all), for arrays of the stream's runtime, without waiting for conflicting
    /// guards.
    pub(crate) fn try_all(wants: &[BorrowRequest], stream: &'s Stream) -> Result<RawGuards<'s>> {
        let stream_state = stream.state(stream.memory())?;
        let mut wait = admit(stream);
        let (borrows, windows) = stream_state.with_windows(wants, &mut wait, |wants, wait| {
            let mut open = || open_set(wants, &stream_state, wait);
            stream_state.with_uses_noted(wants, || {
                stream.with_recomputed(wants, || stream_state.with_capture(wants, &mut open))
            })
        })?;
        let mut windows = windows.into_iter();
        let guard = |(borrow, _hold)| Self {
            borrow,
            extras: Extras::new(windows.next().flatten(), wait.turn.take()),
            _hold,
            stream_state: stream_state.clone(),
            stream,
        };
        Ok(borrows.into_iter().flatten().map(guard).collect())
    }

    /// Makes a write take effect: the array's other copies of the range are released.
    #[inline]
    pub(crate) fn commit(&mut self) {
        if let Some(window) = self.extras.as_mut().and_then(|extras| extras.window.as_mut()) {
            window.commit();
        }
        self.borrow.commit();
    }

    /// Commits a write whose work was queued, or may have been in part. After a failure a loaded block
    /// differs from its backing, while one that was not loaded leaves the old contents whole there.
    pub(crate) fn commit_after(&mut self, queued: Result<()>) -> Result<()> {
        if queued.is_ok() || !self.borrow.header.lock().residency.is_unloaded() {
            self.commit();
        }
        queued
    }
}

#[inline]
fn admit(stream: &Stream) -> WaitState<'_> {
    let mut wait = stream.wait_state();
    if stream.memory().admission.is_contended() {
        wait.queue();
    }
    wait
}

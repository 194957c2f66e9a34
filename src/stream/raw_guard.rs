//! A guard without its element type.

use smallvec::SmallVec;

use super::Stream;
use super::borrow::{Hold, Want};
use super::state::ThreadLane;
use crate::error::{Error, Result};
use crate::memory::{Patience, Turn};
use crate::thread::Commitment;

/// A guard of no particular type. The fields drop in this order.
pub(crate) struct Open<'s> {
    pub(crate) hold: Hold,
    turn: Option<Box<Turn<'s>>>,
    _commitment: Commitment,
    pub(crate) lane: ThreadLane<'s>,
    pub(crate) stream: &'s Stream,
}

pub(crate) type Opened<'s> = SmallVec<[Open<'s>; 4]>;

impl<'s> Open<'s> {
    /// Opens one guard, if nothing has to be loaded, ordered, waited for or committed.
    #[inline(always)]
    pub(crate) fn at_once(want: &Want, stream: &'s Stream) -> Option<Self> {
        let lane = stream.one_lane()?;
        let (hold, lane) = (Hold::at_once(want, lane)?, ThreadLane::Borrowed(lane));
        Some(Self { hold, turn: None, _commitment: Commitment::new(), lane, stream })
    }

    /// Opens one guard, and leaves committing it to the caller.
    pub(crate) fn one(want: &Want, stream: &'s Stream) -> Result<Self> {
        let lane = stream.lane(&want.storage.memory)?;
        let mut patience = patience(stream);
        let hold = Hold::open(want, &lane, &mut patience, &mut || ())?;
        Ok(Self {
            hold,
            turn: patience.turn.map(Box::new),
            _commitment: Commitment::new(),
            lane,
            stream,
        })
    }

    /// Opens all the guards or none, in the order given, and leaves committing them to the caller.
    pub(crate) fn all(wants: &[Want], stream: &'s Stream) -> Result<Opened<'s>> {
        let lane = stream.lane(stream.memory())?;
        if wants.iter().any(|want| !std::sync::Arc::ptr_eq(&want.storage.memory, stream.memory())) {
            return Err(Error::Foreign("stream"));
        }
        let mut patience = patience(stream);
        let mut slots: SmallVec<[Option<Self>; 4]> = wants.iter().map(|_| None).collect();
        // Having to wait empties the slots, so go round until all are full at once.
        while slots.iter().any(Option::is_none) {
            for (position, want) in wants.iter().enumerate() {
                if slots[position].is_none() {
                    let hold =
                        Hold::open(want, &lane, &mut patience, &mut || slots.fill_with(|| None))?;
                    let (_commitment, lane) = (Commitment::new(), lane.clone());
                    slots[position] = Some(Self { hold, turn: None, _commitment, lane, stream });
                }
            }
        }
        let mut opened: Opened = slots.into_iter().flatten().collect();
        if let Some(first) = opened.first_mut() {
            first.turn = patience.turn.map(Box::new);
        }
        Ok(opened)
    }
}

#[inline]
fn patience(stream: &Stream) -> Patience<'_> {
    let mut patience = Patience::new(stream.memory());
    if stream.memory().turnstile.is_contended() {
        patience.queue();
    }
    patience
}

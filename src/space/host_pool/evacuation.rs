//! Empties the sparsest slabs into the others, so that they can be given back.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::HostPool;
use crate::backend::Address;
use crate::order::Order;
use crate::space::{Fenced, SpanId};

/// Slabs that are being emptied.
#[derive(Default)]
pub(crate) struct Evacuation {
    /// The start and end of each.
    slabs: BTreeMap<Address, Address>,
    /// The blocks that keep anything new from being put in them.
    pub(crate) held: Vec<Fenced>,
}

impl Evacuation {
    pub(crate) fn is_empty(&self) -> bool {
        self.slabs.is_empty()
    }

    pub(crate) fn contains(&self, address: Address) -> bool {
        self.slabs.range(..=address).next_back().is_some_and(|(_, &end)| address < end)
    }
}

impl HostPool {
    /// Chooses the slabs whose blocks would all fit in the fuller ones, and takes their free spans
    /// so that nothing new is put there. Giving those spans back ends the evacuation.
    pub(crate) fn begin_evacuation(&self, order: &Order) -> Evacuation {
        let mut ledger = self.ledger.lock();
        while ledger.release(0, order) {}
        let mut free_spans = BTreeMap::<Address, (usize, Vec<SpanId>)>::new();
        for (span, range) in ledger.space.free_spans() {
            let (free, spans) = free_spans.entry(ledger.slab(span).start).or_default();
            *free += range.len();
            spans.push(span);
        }
        let slab_len = |base: &Address| ledger.space.regions[base].len;
        let mut slabs: Vec<_> = free_spans
            .into_iter()
            .map(|(base, (free, spans))| (base..base + slab_len(&base), free, spans))
            .collect();
        slabs.sort_by_key(|(slab, free, _)| Reverse(*free as u128 * 1024 / slab.len() as u128));
        let (mut evacuation, mut room) = (Evacuation::default(), ledger.space.free_bytes);
        for (slab, _, spans) in slabs {
            // The other slabs lose this one's free bytes, and must take in its used ones.
            let Some(left) = room.checked_sub(slab.len()) else { continue };
            room = left;
            evacuation.slabs.insert(slab.start, slab.end);
            for span in spans {
                let len = ledger.space.span(span).len;
                evacuation.held.push(ledger.space.take(span, len, 0));
            }
        }
        evacuation
    }

    /// Free blocks that add up to `len`, without growing. `None` if others have taken the room.
    pub(crate) fn take_free_pieces(&self, len: usize) -> Option<Vec<Fenced>> {
        let mut ledger = self.ledger.lock();
        let (mut pieces, mut left) = (Vec::new(), len);
        while left > 0 && ledger.space.free_bytes >= left {
            let piece = ledger.take(left).or_else(|| ledger.take_longest(left))?;
            left -= piece.block.len;
            pieces.push(piece);
        }
        (left == 0).then_some(pieces)
    }
}

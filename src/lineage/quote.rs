//! What it would cost to make a value again, and whether it could be made at all.
//!
//! A quote walks back from the value through its missing inputs. It adds the time of each recipe on
//! the way, and of loading the inputs that are on the host. This is the cost of Dynamic Tensor
//! Rematerialization (Kirisame et al., 2021). The walk is bounded, and so is every recomputation.

use smallvec::{SmallVec, smallvec};

use super::graph::{Graph, Place, ValueId};
use crate::tuning::{MOST_RECOMPUTED_STEPS, RECOMPUTED_STEP_SHARE};

pub(super) struct Quote {
    pub(super) seconds: f64,
    /// These include the steps of the recomputations that are waiting for the value.
    steps: u32,
    inputs: SmallVec<[ValueId; 16]>,
}

impl Graph {
    /// `None` if it would take longer than `most_seconds`, too many steps or too much of the budget,
    /// or if it needs a value that is lost.
    pub(super) fn quote(&mut self, id: ValueId, most_seconds: f64) -> Option<Quote> {
        self.clock += 1;
        let (visit, largest) = (self.clock, self.budget / RECOMPUTED_STEP_SHARE);
        let mut quote = Quote { seconds: 0.0, steps: self[id].steps_after, inputs: smallvec![] };
        let mut missing: SmallVec<[ValueId; 16]> = smallvec![id];
        while let Some(id) = missing.pop() {
            let (slot, _) = self[id].recipe?;
            let node = &mut self.recipes[slot as usize];
            if std::mem::replace(&mut node.visit, visit) == visit {
                continue;
            }
            let operands = node.recipe.operands.len();
            quote.steps = quote.steps.saturating_add(node.recipe.steps());
            quote.seconds += self.costs.of_recipe(&node.recipe);
            if quote.steps > MOST_RECOMPUTED_STEPS || node.recipe.bytes > largest {
                return None;
            }
            for position in 0..operands {
                let operand = self.recipes[slot as usize].recipe.operands[position];
                let Some(input) = operand.input.filter(|&it| self[it].visit != visit) else {
                    continue;
                };
                self[input].visit = visit;
                quote.inputs.push(input);
                match self[input].place {
                    _ if self[input].is_being_replaced => return None,
                    Place::Device => {}
                    Place::Host => quote.seconds += self.costs.of_copy(self[input].len),
                    Place::Missing => missing.push(input),
                }
            }
            if quote.seconds > most_seconds {
                return None;
            }
        }
        Some(quote)
    }

    /// Tells the quote's inputs how many steps will be waiting for them. Otherwise a chain that
    /// loses its bytes from the last value to the first would pass every quote.
    pub(super) fn accept(&mut self, quote: &Quote) {
        for &input in &quote.inputs {
            self[input].steps_after = self[input].steps_after.max(quote.steps);
        }
    }
}

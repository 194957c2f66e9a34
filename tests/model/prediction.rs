//! Operations that make the policy predict, rightly or wrongly. Neither may change a result.

use std::iter;
use std::rc::Rc;

use crate::op::{Mode, Part};
use crate::world::{Queue, World};

impl World<'_> {
    /// Each bit of `writes` says whether an array is written, rather than read.
    pub(crate) fn sweep(
        &mut self,
        passes: usize,
        writes: u8,
        announce: bool,
        queue: &Rc<Queue>,
    ) -> Option<()> {
        let (count, start) = (self.arrays.len(), self.now << 8);
        for (position, view) in self.arrays.iter().enumerate().filter(|_| announce) {
            view.array.announce((0..passes).map(|pass| (start + pass * count + position) as u64));
        }
        for position in (0..count).cycle().take(passes * count) {
            let mode = if writes >> (position % 8) & 1 == 1 { Mode::Write } else { Mode::Read };
            self.kernel(Part(position as u8, None), mode, queue);
            self.observe();
        }
        (count > 0).then_some(())
    }

    pub(crate) fn announce(
        &mut self,
        array: u8,
        first: u64,
        stride: u64,
        count: usize,
    ) -> Option<()> {
        let steps = iter::successors(Some(first), |step| Some(step.wrapping_add(stride)));
        self.view(Part(array, None))?.array.announce(steps.take(count));
        self.totals.false_announcements += 1;
        Some(())
    }
}

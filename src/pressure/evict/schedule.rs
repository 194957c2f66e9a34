//! Follows the program through the steps that it has announced, and turns those into times.
//!
//! The program never says which step it is at. A fresh announcement's first use gives that exactly.
//! Otherwise a launch is taken to be at the next step of its arrays. That is wrong if the use was
//! never announced, so a long jump is believed only when the next launch jumps too.

use super::history::Forecast;
use crate::memory::{Announcement, Uses};
use crate::tuning::{LONGEST_FORECAST, LONGEST_TRUSTED_JUMP, PACE_LAUNCHES};

#[derive(Default)]
pub(super) struct Schedule {
    /// The latest step that was reached, and when. `None` until an announced array is used.
    reached: Option<(u64, u64)>,
    /// A step that was too far ahead to believe.
    doubted: Option<u64>,
    furthest: u64,
    /// How many launches the latest steps took, and how many steps those were.
    pace: (u64, u64),
}

impl Schedule {
    pub(super) fn has_begun(&self) -> bool {
        self.reached.is_some()
    }

    pub(super) fn note_launch(&mut self, uses: &Uses, now: u64) {
        let announced = || uses.iter().filter_map(|used| used.announcement.as_ref());
        let exact =
            announced().filter(|it| it.is_fresh).filter_map(|it| it.steps.first().copied()).min();
        let Some(step) = exact.or_else(|| announced().filter_map(|it| self.next_step(it)).max())
        else {
            return;
        };
        let Some((last_step, last_time)) = self.reached else {
            return self.reached = Some((step, now));
        };
        let (steps, launches) = (step.saturating_sub(last_step), now - last_time);
        if steps > 0 && self.launches_for(steps) <= 2 * launches + LONGEST_TRUSTED_JUMP {
            let halve = u32::from(self.pace.0 > PACE_LAUNCHES);
            self.pace =
                ((self.pace.0 >> halve) + launches, (self.pace.1 >> halve).saturating_add(steps));
            (self.reached, self.doubted) = (Some((step, now)), None);
        } else if let Some(other) = exact.or(self.doubted) {
            (self.reached, self.doubted) = (Some((step.min(other), now)), None);
        } else {
            self.doubted = Some(step);
        }
    }

    /// Corrects a forecast by an announcement, unless that is out of date.
    pub(super) fn correct(
        &mut self,
        forecast: &mut Forecast,
        announcement: &Announcement,
        now: u64,
    ) {
        let Some((reached, _)) = self.reached else { return };
        let last = announcement.steps.last().copied();
        self.furthest = self.furthest.max(last.unwrap_or(0));
        match self.next_step(announcement) {
            Some(step) => {
                let time = now + self.launches_for(step - reached);
                let link_time = forecast.link_time.filter(|_| time == forecast.time);
                *forecast = Forecast { time, link_time, may_prefetch: true, ..*forecast };
            }
            // Whatever comes after the last step is further away than all that was announced.
            None if last.is_none_or(|last| last == reached) => {
                let horizon = self.launches_for(self.furthest.saturating_sub(reached));
                *forecast = Forecast { time: now - horizon - 1, ..Forecast::default() };
            }
            None => {}
        }
    }

    fn next_step(&self, Announcement { steps, .. }: &Announcement) -> Option<u64> {
        let passed =
            self.reached.map_or(0, |(reached, _)| steps.partition_point(|&step| step <= reached));
        steps.get(passed).copied()
    }

    fn launches_for(&self, steps: u64) -> u64 {
        (steps.saturating_mul(self.pace.0 + 1) / self.pace.1.saturating_add(1))
            .min(LONGEST_FORECAST)
    }
}

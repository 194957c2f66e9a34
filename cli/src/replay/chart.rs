//! Records a replay for the page of `--html`.

use std::time::Duration;

use gpugc::{Bytes, Runtime, Timeline};

use super::player::Player;
use super::script::{Op, Step};
use super::tape::{Numbers, Tape};
use crate::failure::Failure;
use crate::log::{Action, Entry, Totals};

/// What the page needs and a step lacks: each row's time, and each allocation's own stream or,
/// in a snapshot, its site.
#[derive(Default)]
pub(super) struct Notes {
    tape: Tape,
    latest: Duration,
}

impl Notes {
    pub(super) fn push(&mut self, entry: &Entry) -> Result<(), Failure> {
        let (at, origin) = match entry {
            Entry::Block(event) if event.action == Action::Allocate => {
                (event.at, event.site.map_or(event.stream, |site| site as u64))
            }
            Entry::Block(event) => (event.at, 0),
            Entry::Launch(launch) => (launch.at, 0),
        };
        // Threads log slightly out of order, and the page's time must not run backwards.
        let pause = at.saturating_sub(self.latest);
        self.latest += pause;
        self.tape.push(&[pause.as_nanos() as u64, origin])
    }
}

pub(super) struct Chart<'a> {
    timeline: Timeline,
    rt: &'a Runtime,
    notes: &'a Notes,
    unread: Numbers<'a>,
    totals: &'a Totals,
    now: Duration,
}

impl<'a> Chart<'a> {
    pub(super) fn new(rt: &'a Runtime, notes: &'a Notes, totals: &'a Totals) -> Self {
        let mut timeline = Timeline::new();
        timeline.sample(rt, Duration::ZERO);
        Self { timeline, rt, notes, unread: notes.tape.numbers(), totals, now: Duration::ZERO }
    }

    /// Forgets the passes so far.
    pub(super) fn restart(&mut self) {
        *self = Self::new(self.rt, self.notes, self.totals);
    }

    /// Plays the steps one at a time, so that labels and samples stay out of the player's timing.
    pub(super) fn play(&mut self, player: &mut Player, steps: &[Step]) -> Result<(), Failure> {
        for step in steps {
            if let Op::Use { .. } = step.op {
                // Nothing happens until its launch, so it has no notes and needs no sample.
                player.play(&[*step])?;
                continue;
            }
            let [pause, origin] = [(); 2].map(|()| self.unread.next().unwrap_or(0));
            self.now += if self.totals.has_times() {
                Duration::from_nanos(pause)
            } else {
                Duration::from_micros(1)
            };
            let played = player.play(&[*step]);
            if let Op::Allocate { slot, bytes } = step.op
                && let Some(array) = player.array(slot)
            {
                array.set_label(&match &self.totals.snapshot {
                    Some(snapshot) => snapshot.sites[origin as usize].source.to_string(),
                    None => format!("{} on stream {origin:#x}", Bytes(bytes)),
                });
            }
            // A step that fails may have moved or evicted arrays first.
            self.timeline.sample(self.rt, self.now);
            played?;
        }
        Ok(())
    }

    /// `figures` join the list at the top of the page.
    pub(super) fn to_html(&self, title: &str, figures: &[(&str, Bytes)]) -> String {
        let scale =
            if self.totals.has_times() { "" } else { " (no usable times: a row counts as 1 µs)" };
        let items: String = (figures.iter())
            .map(|(name, value)| format!("<div><dt>{name}</dt><dd>{value}</dd></div>\n"))
            .collect();
        // The page escapes all text, so this can only match the end of that list.
        self.timeline.to_html(&format!("{title}{scale}")).replacen("</dl>", &(items + "</dl>"), 1)
    }
}

//! Records a replay for the page of `--html`.

use std::time::Duration;

use gpugc::{Bytes, Runtime, Timeline};

use super::player::Player;
use super::script::Step;
use super::tape::{Numbers, Tape};
use crate::failure::Failure;
use crate::log::{Action, Event, Totals};

/// What the page needs and a step lacks: each row's time, and each allocation's own stream.
#[derive(Default)]
pub(super) struct Notes {
    tape: Tape,
    latest: Duration,
}

impl Notes {
    pub(super) fn push(&mut self, event: Event) -> Result<(), Failure> {
        // Threads log slightly out of order, and the page's time must not run backwards.
        let pause = event.at.saturating_sub(self.latest);
        self.latest += pause;
        let stream = if event.action == Action::Allocate { event.stream } else { 0 };
        self.tape.push(&[pause.as_nanos() as u64, stream])
    }
}

pub(super) struct Chart<'a> {
    timeline: Timeline,
    rt: &'a Runtime,
    notes: Numbers<'a>,
    timed: bool,
    now: Duration,
}

impl<'a> Chart<'a> {
    pub(super) fn new(rt: &'a Runtime, notes: &'a Notes, totals: &Totals) -> Self {
        let (notes, timed) = (notes.tape.numbers(), totals.has_times());
        let mut timeline = Timeline::new();
        timeline.sample(rt, Duration::ZERO);
        Self { timeline, rt, notes, timed, now: Duration::ZERO }
    }

    /// Plays the steps one at a time, so that labels and samples stay out of the player's timing.
    pub(super) fn play(&mut self, player: &mut Player, steps: &[Step]) -> Result<(), Failure> {
        for step in steps {
            let [pause, stream] = [(); 2].map(|()| self.notes.next().unwrap_or(0));
            self.now +=
                if self.timed { Duration::from_nanos(pause) } else { Duration::from_micros(1) };
            let played = player.play(&[*step]);
            if let (Some(bytes), Some(array)) = (step.bytes, player.array(step.slot)) {
                array.set_label(&format!("{} on stream {stream:#x}", Bytes(bytes)));
            }
            // A step that fails may have moved or evicted arrays first.
            self.timeline.sample(self.rt, self.now);
            played?;
        }
        Ok(())
    }

    pub(super) fn to_html(&self, title: &str) -> String {
        let scale = if self.timed { "" } else { " (no usable times: a row counts as 1 µs)" };
        self.timeline.to_html(&format!("{title}{scale}"))
    }
}

//! Events, through which streams and the host learn of each other's work.

use super::{Point, Streams};
use crate::backend::sim::{Checked, violation};
use crate::backend::{RawEvent, RawGraph, RawStream};

#[derive(Clone)]
pub(super) enum Event {
    Unrecorded,
    At(Point),
    /// Recorded inside the capture that is to become this graph.
    Captured(RawGraph),
}

impl Streams {
    pub(in crate::backend::sim) fn create_event(&mut self) -> RawEvent {
        let event = RawEvent(self.new_handle());
        self.events.insert(event, Event::Unrecorded);
        event
    }

    pub(in crate::backend::sim) fn destroy_event(&mut self, event: RawEvent) -> Checked<()> {
        self.events.remove(&event).map_or_else(|| self.unknown("event", event.0), |_| Ok(()))
    }

    fn event(&self, event: RawEvent) -> Checked<&Event> {
        self.events.get(&event).map_or_else(|| self.unknown("event", event.0), Ok)
    }

    pub(in crate::backend::sim) fn record(
        &mut self,
        event: RawEvent,
        stream: RawStream,
    ) -> Checked<()> {
        self.event(event)?;
        let id = self.enqueue_on(stream)?;
        let state = match self.captures.get(&id) {
            Some((graph, _)) => Event::Captured(*graph),
            None => Event::At(self.point(id).0.clone()),
        };
        self.events.insert(event, state);
        Ok(())
    }

    pub(in crate::backend::sim) fn wait(
        &mut self,
        stream: RawStream,
        event: RawEvent,
    ) -> Checked<()> {
        let state = self.event(event)?.clone();
        let id = self.enqueue_on(stream)?;
        match (state, self.captures.get(&id)) {
            (Event::Unrecorded, _) => {}
            (Event::At(point), None) => self.follow(id, &point),
            (Event::At(_), Some(_)) => violation!(
                "{id} is capturing, and event {:#x} was recorded outside the capture",
                event.0
            ),
            (Event::Captured(graph), Some((own, _))) if graph == *own => {}
            (Event::Captured(_), _) => {
                violation!("event {:#x} was recorded inside a capture that {id} is not in", event.0)
            }
        }
        Ok(())
    }

    pub(in crate::backend::sim) fn is_complete(
        &mut self,
        event: RawEvent,
        paused: bool,
    ) -> Checked<bool> {
        match self.events.get_mut(&event) {
            Some(Event::At(point)) => point.poll(&mut self.components, &mut self.queue, paused),
            Some(Event::Unrecorded) => Ok(true),
            Some(Event::Captured(_)) => {
                violation!("event {:#x} was recorded inside a capture", event.0)
            }
            None => self.unknown("event", event.0),
        }
    }

    /// Runs the work before an event, without the host learning of it.
    pub(in crate::backend::sim) fn run_up_to(&mut self, event: RawEvent) -> Checked<()> {
        match self.events.get(&event) {
            Some(Event::At(point)) => self.queue.finish(point.job),
            _ => Ok(()),
        }
    }

    /// Whether the host knows that the work before an event has finished.
    pub(in crate::backend::sim) fn is_known(&self, event: RawEvent) -> bool {
        !matches!(self.events.get(&event), Some(Event::At(it)) if !self.components.knows_all(&it.clock))
    }

    pub(in crate::backend::sim) fn synchronize(&mut self, event: RawEvent) -> Checked<()> {
        self.run_up_to(event)?;
        self.is_complete(event, true).map(drop)
    }
}

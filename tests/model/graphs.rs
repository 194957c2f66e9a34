//! Graph capture and launch.
//!
//! The operations that follow a `Capture` run inside it, whatever they are. Work on the capturing
//! stream goes into a script, which each launch applies to the model; all else happens as usual.

use std::rc::Rc;
use std::slice::Iter;

use gpugc::{Backend, Error, Graph};

use crate::handles::View;
use crate::model::{Access, Effect, Span};
use crate::op::{Op, Part, Source};
use crate::verdict::{Forecast, Refusal};
use crate::world::{Queue, World, pick, push};

const MOST_GRAPHS: usize = 2;

#[derive(Default)]
pub(crate) struct Script {
    work: Vec<(Span, Effect)>,
    /// What a launch guards: for each array, one range that covers all the capture's guards.
    pub(crate) footprint: Vec<Access>,
}

impl Script {
    pub(crate) fn cover(&mut self, new: Access) {
        let Some(old) = self.footprint.iter_mut().find(|old| old.span.store == new.span.store)
        else {
            return self.footprint.push(new);
        };
        let start = old.span.start.min(new.span.start);
        let len = old.span.cells().end.max(new.span.cells().end) - start;
        *old = Access { span: Span { start, len, ..new.span }, writes: old.writes || new.writes };
    }
}

pub(crate) struct Recording {
    pub(crate) queue: Rc<Queue>,
    pub(crate) script: Script,
    abandoned: bool,
}

pub(crate) struct Captured {
    graph: Graph,
    pub(crate) script: Script,
}

/// Why a capture gave no graph.
enum Stop {
    Abandoned,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl World<'_> {
    pub(crate) fn is_capturing(&self, queue: &Queue) -> bool {
        self.recording.as_ref().is_some_and(|recording| recording.queue.id == queue.id)
    }

    fn recording_of(&mut self, queue: &Queue) -> Option<&mut Recording> {
        self.recording.as_mut().filter(|recording| recording.queue.id == queue.id)
    }

    pub(crate) fn script_of(&mut self, queue: &Queue) -> Option<&mut Script> {
        self.recording_of(queue).map(|recording| &mut recording.script)
    }

    /// After a call that may have failed with some of its guards taken. The capture keeps their
    /// arrays, and the model cannot tell which, so it gives the capture up as `?` would.
    pub(crate) fn abandon_capture(&mut self, queue: &Queue) {
        if let Some(recording) = self.recording_of(queue) {
            recording.abandoned = true;
        }
    }

    pub(crate) fn is_abandoning(&self) -> bool {
        self.recording.as_ref().is_some_and(|recording| recording.abandoned)
    }

    /// Notes work that a stream has been given.
    pub(crate) fn queued(&mut self, to: Span, effect: Effect, queue: &Queue) {
        match self.script_of(queue) {
            Some(script) => script.work.push((to, effect)),
            None => self.model.apply(to, effect),
        }
    }

    /// As `queued`, for a call that took its own guards. In a capture their blocks stay held, so
    /// another guard finds out where.
    pub(crate) fn queued_unseen(
        &mut self,
        to: &View,
        from: Option<&View>,
        effect: Effect,
        on: &Queue,
    ) {
        for (view, writes) in from.map(|from| (from, false)).into_iter().chain([(to, true)]) {
            if self.is_capturing(on) {
                self.locate(&[(view.span, view.array.read(&on.stream).unwrap().address())]);
            }
            self.granted(Access { span: view.span, writes }, on);
        }
        self.queued(to.span, effect, on);
    }

    pub(crate) fn capture(
        &mut self,
        count: usize,
        ops: &mut Iter<Op>,
        on: &Rc<Queue>,
    ) -> Option<()> {
        if self.recording.is_some() {
            return None;
        }
        let guarded =
            self.guards.iter().any(|held| held.queue.id == on.id && held.access.span.len > 0);
        let refusal = if on.adopted || guarded {
            Some(Refusal::Capture)
        } else {
            (self.rig.rt.backend() == Backend::Host).then_some(Refusal::Unsupported)
        };
        let captured = on.stream.capture(|| {
            assert_eq!(refusal, None, "the capture began");
            let (queue, script) = (Rc::clone(on), Script::default());
            self.recording = Some(Recording { queue, script, abandoned: false });
            for _ in 0..count {
                self.step(ops);
                if self.is_abandoning() {
                    return Err(Stop::Abandoned);
                }
            }
            Ok(())
        });
        let script = self.recording.take().map(|recording| recording.script).unwrap_or_default();
        match captured {
            Ok(graph) => push(&mut self.graphs, Captured { graph, script }, MOST_GRAPHS),
            Err(Stop::Failed(error)) => _ = self.judge::<()>(Err(error), Forecast::only(refusal)),
            Err(Stop::Abandoned) => {}
        }
        Some(())
    }

    /// Makes a few temporaries in turn, and mixes each into an array before it is dropped.
    pub(crate) fn temporaries(&mut self, cells: usize, to: Part, on: &Rc<Queue>) -> Option<()> {
        for cells in [cells, cells / 2 + 1, cells] {
            let last = self.model.stores.len();
            self.new_array(Source::Filled, cells, on);
            let position = self.arrays.iter().position(|view| view.span.store == last)?;
            if self.is_abandoning() {
                break;
            }
            self.observe();
            self.mix(to, Part(position as u8, None), on);
            self.arrays.remove(position);
            self.observe();
            if self.is_abandoning() {
                break;
            }
        }
        Some(())
    }

    /// A graph runs even if its arrays have been freed since, for it still holds their blocks.
    pub(crate) fn launch(&mut self, graph: u8, queue: &Queue) -> Option<()> {
        let Captured { graph, script } = &self.graphs[pick(&self.graphs, graph)?];
        let (work, footprint) = (script.work.clone(), script.footprint.clone());
        let clashes =
            |&new: &Access| self.guards.iter().any(|held| held.access.conflicts_with(new));
        let refusal = if self.is_capturing(queue) {
            Some(Refusal::Capture)
        } else {
            footprint.iter().any(clashes).then_some(Refusal::Conflict)
        };
        if self.judge(graph.launch(&queue.stream), Forecast::only(refusal)).is_some() {
            self.totals.graph_launches += u64::from(!work.is_empty());
            footprint.into_iter().for_each(|access| self.disturb_pins(access.span, queue));
            work.into_iter().for_each(|(to, effect)| self.model.apply(to, effect));
        }
        Some(())
    }
}

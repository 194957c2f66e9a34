//! Graph capture. A capturing stream collects its work in a list and stays at the point where the
//! capture began; the list becomes the graph.

use std::sync::Arc;

use super::{StreamId, Streams};
use crate::backend::sim::work::Work;
use crate::backend::sim::{Checked, Stop, violation};
use crate::backend::{RawGraph, RawStream};
use crate::error::Error;

/// An error that the real driver returns without harm to any capture.
fn declined<T>(error: Error) -> Checked<T> {
    Err(Stop::Failed(error))
}

impl Streams {
    pub(super) fn legacy_is_barred(&self, id: StreamId) -> bool {
        id == StreamId::Legacy && self.captures.keys().any(|id| matches!(id, StreamId::Thread(_)))
    }

    pub(in crate::backend::sim) fn forbid_capture(&self, id: StreamId) -> Checked<()> {
        if self.captures.contains_key(&id) {
            violation!("{id} is capturing");
        }
        if self.legacy_is_barred(id) {
            violation!("the legacy stream depends on a per-thread stream that is capturing");
        }
        Ok(())
    }

    pub(in crate::backend::sim) fn is_capturing(&self, stream: RawStream) -> Checked<bool> {
        let id = self.identify(stream)?;
        if self.legacy_is_barred(id) {
            return declined(Error::Capture(
                "the legacy stream cannot be used while a blocking stream captures",
            ));
        }
        Ok(self.captures.contains_key(&id))
    }

    pub(in crate::backend::sim) fn begin_capture(&mut self, stream: RawStream) -> Checked<()> {
        let id = self.identify(stream)?;
        if id == StreamId::Legacy {
            let cause = "the legacy stream cannot be captured".into();
            return declined(Error::Driver { call: "begin_capture", cause });
        }
        self.forbid_capture(id)?;
        let graph = RawGraph(self.new_handle());
        self.captures.insert(id, (graph, Vec::new()));
        Ok(())
    }

    /// The work captured so far, if the stream is capturing.
    pub(in crate::backend::sim) fn captured(&mut self, id: StreamId) -> Option<&mut Vec<Work>> {
        self.captures.get_mut(&id).map(|(_, work)| work)
    }

    pub(in crate::backend::sim) fn end_capture(&mut self, stream: RawStream) -> Checked<RawGraph> {
        let id = self.identify(stream)?;
        let Some((graph, work)) = self.captures.remove(&id) else {
            violation!("{id} is not capturing")
        };
        self.graphs.insert(graph, work.into());
        Ok(graph)
    }

    pub(in crate::backend::sim) fn abandon_capture(&mut self, stream: RawStream) {
        self.captures.remove(&StreamId::of(stream));
    }

    pub(in crate::backend::sim) fn graph(&self, graph: RawGraph) -> Checked<Arc<[Work]>> {
        self.graphs.get(&graph).cloned().map_or_else(|| self.unknown("graph", graph.0), Ok)
    }

    pub(in crate::backend::sim) fn destroy_graph(&mut self, graph: RawGraph) -> Checked<()> {
        self.graphs.remove(&graph).map_or_else(|| self.unknown("graph", graph.0), |_| Ok(()))
    }
}

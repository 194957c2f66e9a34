//! Who keeps an array alive, from the object graphs of this thread's heaps.
//!
//! One breadth-first search from all the roots gives each object its shortest path, and its owner:
//! nobody, one root, or several. An owner only moves along that list, so an object is visited at
//! most twice however many roots there are. The paths to what different roots own share no object,
//! so together they are linear too.
//!
//! A traced `Array` reports two addresses as leaves. Its header's names the array, even in a heap
//! that serves several runtimes. Its own tells whether the handle passed to `why` is in a heap.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::{fmt, iter, ptr};

use gpugc_collector::GraphNode;
use rustc_hash::FxHashMap;

use crate::array::Array;
use crate::memory::Holder;
use crate::runtime::Runtime;

/// The objects shown at each end of a long path.
const PATH_END: usize = 6;

/// What keeps an array alive. Made by [`Runtime::why`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Why {
    /// The shortest path from a root, such as `Env.parent -> Env.weights -> array`, if any reaches
    /// it. A long one is elided in the middle.
    pub path: Option<String>,
    /// Objects hold it, but only unreachable ones, which a full collection would free.
    pub dead_cycle: bool,
    /// Handles that this thread's attached heaps do not show, apart from the one asked about: in
    /// Rust variables, untraced fields, mutably borrowed cells or other heaps.
    pub outside_handles: usize,
    /// The guards that are open on it.
    pub guards: usize,
    /// The pins on it.
    pub pins: usize,
    /// The holds that captured graphs have on it.
    pub graphs: usize,
    /// Attached heaps that were collecting, or barred from it. Their handles count as outside.
    pub unread_heaps: usize,
}

/// An object with a handle outside its heap, and the memory that only it keeps alive.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Root {
    /// The object's type, without module paths.
    pub type_name: String,
    /// The device bytes of the resident arrays that have no handle outside the heaps, and that no
    /// other root reaches.
    pub retained_bytes: usize,
    /// The number of those arrays.
    pub arrays: usize,
    /// The path to the largest of them, as in [`Why::path`].
    pub path: String,
    /// The host memory of the arrays that only it reaches: their original data, and their spills.
    pub retained_host_bytes: usize,
}

#[derive(Default)]
pub(super) struct Survey {
    /// Largest first.
    pub(super) roots: Vec<Root>,
    pub(super) garbage_bytes: usize,
    pub(super) garbage_arrays: usize,
    pub(super) garbage_host_bytes: usize,
    pub(super) unread_heaps: usize,
}

impl Runtime {
    /// Says what keeps `array` alive, counting its clones, views and casts. It reads the heaps that
    /// this thread has attached, in linear time, and frees nothing.
    ///
    /// ```
    /// # let rt = gpugc::Runtime::builder().build()?;
    /// #[derive(gpugc::Trace)]
    /// struct Model {
    ///     weights: gpugc::Array<f32>,
    /// }
    ///
    /// let heap = gpugc::Heap::new();
    /// let _attached = rt.attach(&heap);
    /// let model = heap.alloc(Model { weights: rt.array(vec![0.5; 8])? });
    /// assert_eq!(rt.why(&model.weights).to_string(), "held by a root: Model.weights -> array");
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    pub fn why<T>(&self, array: &Array<T>) -> Why {
        let (objects, header) = (Objects::of(self), array.header());
        let held = objects.holdings().remove(&id(Arc::as_ptr(header))).unwrap_or_default();
        let mut leaves = objects.nodes.iter().flat_map(|node| &node.leaves);
        let asked_from_outside = !leaves.any(|leaf| leaf.1 == id(ptr::from_ref(array)));
        // After a fork, the lock may belong to a thread that no longer exists.
        let state = (!header.memory.driver().forked()).then(|| header.lock());
        let borrows = |wanted: fn(Holder) -> bool| {
            let borrows = state.iter().flat_map(|state| state.borrows.iter());
            borrows.filter(|record| wanted(record.holder)).count()
        };
        let explained = held.handles + usize::from(asked_from_outside);
        Why {
            path: held.nearest.map(|place| objects.path(place)),
            dead_cycle: held.handles > 0 && held.owner == Owner::Nobody,
            outside_handles: header.handles().saturating_sub(explained),
            guards: borrows(Holder::is_guard),
            pins: borrows(|holder| holder == Holder::Pin),
            graphs: borrows(|holder| holder == Holder::Graph),
            unread_heaps: objects.unread_heaps,
        }
    }
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines =
            Vec::from_iter(self.path.iter().map(|path| format!("held by a root: {path}")));
        if self.dead_cycle {
            lines.push("no root reaches it: a dead cycle holds it until a collection".into());
        }
        for (count, verb, noun, place) in [
            (self.outside_handles, "held by", "other handle", " outside this thread's heaps"),
            (self.guards, "held by", "open guard", ""),
            (self.pins, "held by", "pin", ""),
            (self.graphs, "held by", "graph", ""),
            (self.unread_heaps, "could not read", "heap", " that cannot collect now"),
        ] {
            if count > 0 {
                let plural = if count == 1 { "" } else { "s" };
                lines.push(format!("{verb} {count} {noun}{plural}{place}"));
            }
        }
        if lines.is_empty() {
            lines.push("held only by this handle".into());
        }
        f.write_str(&lines.join("\n"))
    }
}

/// Shares the arrays out among the roots and the garbage. It takes each array's lock.
pub(super) fn survey(rt: &Runtime) -> Survey {
    let (objects, mut survey) = (Objects::of(rt), Survey::default());
    survey.unread_heaps = objects.unread_heaps;
    let holdings = objects.holdings();
    if holdings.is_empty() || rt.memory().driver().forked() {
        return survey;
    }
    let mut retained = FxHashMap::<usize, Vec<(usize, usize, Place)>>::default();
    for header in rt.memory().table.iter() {
        let Some(held) = holdings.get(&id(Arc::as_ptr(&header))) else { continue };
        let state = header.lock();
        let (bytes, host_bytes) = state.footprint();
        match (held.owner, held.nearest) {
            _ if bytes + host_bytes == 0 => {}
            _ if held.handles < header.handles() || state.is_pinned() => {}
            (Owner::Root(root), Some(place)) => {
                retained.entry(root).or_default().push((bytes, host_bytes, place))
            }
            (Owner::Nobody, _) if state.borrows.is_empty() => {
                survey.garbage_bytes += bytes;
                survey.garbage_arrays += usize::from(bytes > 0);
                survey.garbage_host_bytes += host_bytes;
            }
            _ => {}
        }
    }
    survey.roots.extend(retained.into_iter().filter_map(|(root, arrays)| {
        Some(Root {
            type_name: strip_modules(objects.nodes[root].type_name),
            retained_bytes: arrays.iter().map(|array| array.0).sum(),
            retained_host_bytes: arrays.iter().map(|array| array.1).sum(),
            arrays: arrays.iter().filter(|array| array.0 > 0).count(),
            path: objects.path(arrays.iter().max_by_key(|array| (array.0, array.1))?.2),
        })
    }));
    survey.roots.sort_by_key(|root| Reverse((root.retained_bytes, root.retained_host_bytes)));
    survey
}

fn id<T>(pointer: *const T) -> u64 {
    pointer.addr() as u64
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Owner {
    #[default]
    Nobody,
    Root(usize),
    Several,
}

impl Owner {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nobody, only) | (only, Self::Nobody) => only,
            _ if self == other => self,
            _ => Self::Several,
        }
    }
}

/// An object, and a position among its edges or its leaves.
type Place = (usize, usize);

/// The handles to one array that lie in objects.
#[derive(Default)]
struct Holding {
    handles: usize,
    owner: Owner,
    /// The leaf that is fewest steps from a root.
    nearest: Option<Place>,
}

/// All of this thread's heaps as one graph, searched.
struct Objects {
    nodes: Vec<GraphNode>,
    owners: Vec<Owner>,
    /// The edge by which each object was first reached.
    parents: Vec<Option<Place>>,
    depths: Vec<usize>,
    unread_heaps: usize,
}

impl Objects {
    fn of(rt: &Runtime) -> Self {
        let (mut nodes, mut unread_heaps) = (Vec::<GraphNode>::new(), 0);
        let heaps = rt.heaps_here();
        for (position, heap) in heaps.iter().enumerate() {
            // A heap may be attached more than once.
            if heaps[..position].iter().any(|earlier| earlier.ptr_eq(heap)) {
                continue;
            }
            let graph = heap.graph();
            unread_heaps += usize::from(graph.is_none());
            let base = nodes.len();
            nodes.extend(graph.into_iter().flatten());
            let edges = nodes[base..].iter_mut().flat_map(|node| &mut node.edges);
            edges.for_each(|edge| edge.1 += base);
        }

        let len = nodes.len();
        let (mut owners, mut parents, mut depths) =
            (vec![Owner::Nobody; len], vec![None; len], vec![0; len]);
        let mut queue = VecDeque::from_iter((0..len).filter(|&node| nodes[node].is_root));
        queue.iter().for_each(|&root| owners[root] = Owner::Root(root));
        while let Some(node) = queue.pop_front() {
            for (edge, &(_, target)) in nodes[node].edges.iter().enumerate() {
                let before = owners[target];
                if before == Owner::Nobody {
                    (parents[target], depths[target]) = (Some((node, edge)), depths[node] + 1);
                }
                owners[target] = before.and(owners[node]);
                if owners[target] != before {
                    queue.push_back(target);
                }
            }
        }
        Self { nodes, owners, parents, depths, unread_heaps }
    }

    fn holdings(&self) -> FxHashMap<u64, Holding> {
        let mut holdings = FxHashMap::<u64, Holding>::default();
        for (node, &owner) in self.owners.iter().enumerate() {
            for (leaf, &(_, id)) in self.nodes[node].leaves.iter().enumerate() {
                let held = holdings.entry(id).or_default();
                held.handles += 1;
                held.owner = held.owner.and(owner);
                let nearer = |(best, _): Place| self.depths[node] < self.depths[best];
                if owner != Owner::Nobody && held.nearest.is_none_or(nearer) {
                    held.nearest = Some((node, leaf));
                }
            }
        }
        holdings
    }

    fn path(&self, (holder, leaf): Place) -> String {
        let last = (holder, &*self.nodes[holder].leaves[leaf].0);
        let mut steps = Vec::from_iter(iter::successors(Some(last), |&(node, _)| {
            self.parents[node].map(|(parent, edge)| (parent, &*self.nodes[parent].edges[edge].0))
        }));
        steps.reverse();
        let hidden = steps.len().saturating_sub(2 * PATH_END);
        if hidden > 1 {
            steps.drain(PATH_END..PATH_END + hidden);
        }
        let mut parts = Vec::from_iter(steps.into_iter().map(|(node, field)| {
            let dot = if field.is_empty() { "" } else { "." };
            strip_modules(self.nodes[node].type_name) + dot + field
        }));
        if hidden > 1 {
            parts.insert(PATH_END, format!("({hidden} more)"));
        }
        parts.join(" -> ") + " -> array"
    }
}

/// Turns `a::B<c::D>` into `B<D>`.
fn strip_modules(name: &str) -> String {
    let in_path = |c: char| c.is_alphanumeric() || "_:{}".contains(c);
    let pieces = name.split_inclusive(|c| !in_path(c));
    pieces.map(|piece| piece.rsplit_once("::").map_or(piece, |(_, last)| last)).collect()
}

//! The parts of a snapshot that are used, in every layout that PyTorch has written.
//!
//! | PyTorch | Differences |
//! |---|---|
//! | any | `torch.cuda.memory_snapshot()` is a bare list of segments. |
//! | to 2.0 | A block has no `address`, and its `history` has its stack and requested size. |
//! | older | Entries have no `time_us`. |

use deser::{Deserialize, ErrorKind};
use deser_pickle::{Deserializer, DeserializerConfig};
use memchr::memmem;

use super::HOW_TO_RECORD;
use super::expansion::Expansion;
use super::screen::Pickle;
use super::stack::Stack;

const MANY_VALUES: usize = 1_000_000;

#[derive(Deserialize)]
pub(super) struct Dump<'a> {
    pub(super) segments: Vec<Segment<'a>>,
    /// A history for each device, in the order of their numbers.
    #[deser(default)]
    pub(super) device_traces: Vec<Vec<TraceEntry<'a>>>,
}

#[derive(Deserialize)]
pub(super) struct Segment<'a> {
    #[deser(default)]
    pub(super) device: usize,
    pub(super) address: u64,
    pub(super) total_size: u64,
    #[deser(default)]
    pub(super) stream: u64,
    /// They tile the segment in order.
    pub(super) blocks: Vec<Block<'a>>,
}

#[derive(Deserialize)]
pub(super) struct Block<'a> {
    pub(super) address: Option<u64>,
    pub(super) size: u64,
    requested_size: Option<u64>,
    pub(super) state: State,
    frames: Option<Stack<'a>>,
    #[deser(default)]
    history: Vec<Occupant<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[deser(rename_all = "snake_case")]
pub(super) enum State {
    ActiveAllocated,
    /// Freed, but another stream may still use it. The alias is the name in PyTorch's manual.
    #[deser(alias = "active_awaiting_free")]
    ActivePendingFree,
    Inactive,
}

#[derive(Deserialize)]
struct Occupant<'a> {
    real_size: u64,
    frames: Option<Stack<'a>>,
}

impl<'a> Block<'a> {
    /// The size before rounding, as in the history, if the snapshot has it.
    pub(super) fn requested(&self) -> u64 {
        let recorded = self.history.first().map(|occupant| occupant.real_size);
        self.requested_size.filter(|&size| size > 0).or(recorded).unwrap_or(self.size)
    }

    pub(super) fn stack(&self) -> Option<&Stack<'a>> {
        self.frames.as_ref().or_else(|| self.history.first()?.frames.as_ref())
    }
}

#[derive(Deserialize)]
pub(super) struct TraceEntry<'a> {
    pub(super) action: TraceAction,
    /// A request that failed has none.
    #[deser(default)]
    pub(super) addr: u64,
    #[deser(default)]
    pub(super) size: u64,
    #[deser(default)]
    pub(super) stream: u64,
    pub(super) time_us: Option<i64>,
    pub(super) frames: Option<Stack<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[deser(rename_all = "snake_case")]
pub(super) enum TraceAction {
    Alloc,
    FreeRequested,
    #[deser(alias = "free")]
    FreeCompleted,
    Oom,
    /// Entries about segments and snapshots change no block.
    #[deser(other)]
    Other,
}

pub(super) fn parse(pickle: &Pickle) -> Result<Dump<'_>, String> {
    let not_a_snapshot =
        |cause: &str| format!("this pickle is not a memory snapshot ({cause}); {HOW_TO_RECORD}");
    // Some other large pickle would take gigabytes to build, only to be refused.
    let has = |key: &str| memmem::find(&pickle.bytes, key.as_bytes()).is_some();
    if pickle.values > MANY_VALUES && !has("segments") && !has("total_size") {
        return Err(not_a_snapshot("it has no segments"));
    }
    // `Expansion` takes the place of the crate's own limit, which real snapshots pass.
    let config = DeserializerConfig::builder().max_shared_events(usize::MAX).build();
    let mut from = Deserializer::from_slice_with_config(&pickle.bytes, config);
    let limits = Expansion::of(pickle);
    let parsed = if pickle.is_list {
        let segments = from.deserialize_with(|driver| driver.push_layer(limits));
        segments.map(|segments| Dump { segments, device_traces: Vec::new() })
    } else {
        from.deserialize_with(|driver| driver.push_layer(limits))
    };
    parsed.map_err(|error| {
        let cause: String = error.message().chars().take(200).collect();
        let place = error.offset().map(|at| format!(" at byte {at}")).unwrap_or_default();
        match error.kind() {
            ErrorKind::LimitExceeded => cause,
            ErrorKind::Syntax | ErrorKind::EndOfFile => {
                format!("the pickle is damaged{place} ({cause})")
            }
            _ => not_a_snapshot(&(cause + &place)),
        }
    })
}

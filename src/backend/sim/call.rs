//! The kinds of call: counting them, and making a chosen one fail.

macro_rules! calls {
    ($($(#[$doc:meta])* $variant:ident $name:literal,)*) => {
        /// A kind of call that a runtime makes on a simulated device.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Call {
            $($(#[$doc])* $variant,)*
        }

        impl Call {
            /// Every kind, ending with [`Any`](Self::Any).
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub(super) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

calls! {
    /// Making the device's context current, which comes before other calls.
    Enter "enter",
    /// Asking how much device memory is free.
    FreeMemory "free_memory",
    /// Reserving addresses. It can be refused.
    Reserve "reserve",
    /// Giving addresses back.
    Unreserve "unreserve",
    /// Mapping a page. It can be refused.
    Map "map",
    /// Unmapping a page.
    Unmap "unmap",
    /// Allocating a slab of device memory. It can be refused.
    Allocate "allocate",
    /// Freeing a slab.
    Free "free",
    /// Allocating page-locked host memory. It can be refused.
    AllocatePinned "allocate_pinned",
    /// Freeing page-locked host memory.
    FreePinned "free_pinned",
    /// Announcing that the host will touch device or page-locked memory.
    HostAccess "host_access",
    /// Creating a stream.
    CreateStream "create_stream",
    /// Destroying a stream.
    DestroyStream "destroy_stream",
    /// Asking whether a stream is capturing a graph.
    IsCapturing "is_capturing",
    /// Creating an event.
    CreateEvent "create_event",
    /// Destroying an event.
    DestroyEvent "destroy_event",
    /// Recording an event on a stream.
    Record "record",
    /// Making a stream wait for an event.
    Wait "wait",
    /// Asking whether an event is complete.
    IsComplete "is_complete",
    /// Making the host wait for an event.
    Synchronize "synchronize",
    /// Enqueuing a copy in any direction.
    Copy "copy",
    /// Enqueuing a fill with zeroes.
    Zero "zero",
    /// Beginning to capture a graph.
    BeginCapture "begin_capture",
    /// Ending a capture. The capture ends even if the call fails.
    EndCapture "end_capture",
    /// Launching a graph.
    LaunchGraph "launch_graph",
    /// Destroying a graph.
    DestroyGraph "destroy_graph",
    /// Launching a kernel.
    Launch "launch",
    /// A call of any kind.
    Any "any",
}

impl Call {
    fn obtains_memory(self) -> bool {
        matches!(self, Self::Reserve | Self::Map | Self::Allocate | Self::AllocatePinned)
    }

    /// Without these calls, nothing could be given back after a fault.
    pub(super) fn survives_fault(self) -> bool {
        matches!(
            self,
            Self::Enter
                | Self::Unreserve
                | Self::Unmap
                | Self::Free
                | Self::FreePinned
                | Self::DestroyStream
                | Self::DestroyEvent
                | Self::DestroyGraph
        )
    }
}

/// What is to become of a call. Where two plans meet, the later variant wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fate {
    Proceed,
    Refuse,
    Fail,
}

struct Plan {
    kind: Call,
    calls_left: u64,
    fate: Fate,
}

#[derive(Default)]
pub(super) struct Script {
    counts: [u64; Call::ALL.len()],
    plans: Vec<Plan>,
}

impl Script {
    pub(super) fn plan(&mut self, kind: Call, nth: u64, fate: Fate) {
        if nth > 0 {
            self.plans.push(Plan { kind, calls_left: nth, fate });
        }
    }

    pub(super) fn clear(&mut self) {
        self.plans.clear();
    }

    pub(super) fn count(&self, kind: Call) -> u64 {
        self.counts[kind as usize]
    }

    /// Counts a call, and uses up the plans that it fulfils.
    pub(super) fn next(&mut self, call: Call) -> Fate {
        self.counts[call as usize] += 1;
        self.counts[Call::Any as usize] += 1;
        let mut fate = Fate::Proceed;
        self.plans.retain_mut(|plan| {
            let possible = plan.fate == Fate::Fail || call.obtains_memory();
            if possible && (plan.kind == call || plan.kind == Call::Any) {
                plan.calls_left -= 1;
            }
            if plan.calls_left == 0 {
                fate = fate.max(plan.fate);
            }
            plan.calls_left > 0
        });
        fate
    }
}

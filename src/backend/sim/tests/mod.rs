//! Tests that drive the `Device` trait directly. Each violation has a twin that does the same
//! thing correctly, to show that the report is about the mistake.

mod batches;
mod capture;
mod failures;
mod handles;
mod memory;
mod model;
mod order;
mod running;
mod scale;

use std::ops::Deref;

use super::{Call, SimDevice, Simulator, SimulatorBuilder, Usage};
use crate::backend::{
    Address, Device, Direction, Previous, RawEvent, RawGraph, RawStream, Transfer, os,
};
use crate::error::{Error, Result};

const PAGE: usize = 2 << 20;
const LEN: usize = 1024;

/// A device with its context current, two streams, a slab and a page-locked buffer.
///
/// Its safe wrappers let tests break the trait's rules, which the simulator survives by design.
struct Rig {
    device: SimDevice,
    previous: Previous,
    a: RawStream,
    b: RawStream,
    slab: Address,
    pinned: Address,
}

impl Deref for Rig {
    type Target = SimDevice;

    fn deref(&self) -> &SimDevice {
        &self.device
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.leave(self.previous);
    }
}

impl Rig {
    fn new() -> Self {
        Self::with(Simulator::builder())
    }

    fn with(settings: SimulatorBuilder) -> Self {
        Self::on(&settings.build().unwrap(), 0)
    }

    fn on(sim: &Simulator, ordinal: usize) -> Self {
        let device = sim.open(ordinal).unwrap();
        Self {
            previous: device.enter().unwrap(),
            a: device.create_stream().unwrap(),
            b: device.create_stream().unwrap(),
            slab: device.allocate(PAGE).unwrap().unwrap(),
            pinned: device.allocate_page_locked(PAGE).unwrap().unwrap(),
            device,
        }
    }

    fn mark(&self, stream: RawStream) -> Result<RawEvent> {
        let event = self.create_event()?;
        self.record(event, stream).map(|()| event)
    }

    fn order(&self, first: RawStream, then: RawStream) -> Result<()> {
        let event = self.mark(first)?;
        self.wait(then, event)?;
        self.destroy_event(event)
    }

    fn is_idle(&self, stream: RawStream) -> Result<bool> {
        let event = self.mark(stream)?;
        let complete = self.is_complete(event)?;
        self.destroy_event(event).map(|()| complete)
    }

    fn drain(&self, stream: RawStream) -> Result<()> {
        let event = self.mark(stream)?;
        self.synchronize(event)?;
        self.destroy_event(event)
    }

    fn read(&self, at: Address, len: usize, stream: RawStream) -> Result<()> {
        self.kernel(stream, &[(at, len)], &[], |_, _| {})
    }

    fn fill(&self, at: Address, len: usize, byte: u8, stream: RawStream) -> Result<()> {
        self.kernel(stream, &[], &[(at, len)], move |_, outputs| outputs[0].fill(byte))
    }

    fn graph(&self, stream: RawStream, work: impl FnOnce() -> Result<()>) -> Result<RawGraph> {
        self.begin_capture(stream)?;
        work()?;
        self.end_capture(stream)
    }

    /// Looks at backed memory without telling the simulator.
    fn peek(&self, at: Address) -> u8 {
        // SAFETY: tests name live memory, and work runs only inside their own calls.
        unsafe { os::pointer(at).read() }
    }

    /// Runs `body` on a new thread that has the context current.
    fn elsewhere<T: Send>(&self, body: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        std::thread::scope(|scope| {
            scope.spawn(|| self.enter().and_then(|_| body())).join().unwrap()
        })
    }
}

macro_rules! safe_wrappers {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $out:ty = $method:ident $passed:tt;)*) => {
        impl Rig {
            $(fn $name(&self, $($arg: $type),*) -> Result<$out> {
                // SAFETY: the simulator checks every rule itself, and halts before it does harm.
                unsafe { self.device.$method $passed }
            })*
        }
    };
}

type Ranges<'a> = &'a [(Address, usize)];

safe_wrappers! {
    fn write(at: Address, len: usize, on: RawStream) -> () = zero(at, len, on);
    fn transfer(direction: Direction, to: Address, from: Address, len: usize, on: RawStream) -> ()
        = copy(Transfer { direction, to, from, len }, on);
    fn batch(copies: &[Transfer], on: RawStream) -> () = copy_many(copies, on);
    fn kernel(
        on: RawStream,
        inputs: Ranges,
        outputs: Ranges,
        body: impl Fn(&[&[u8]], &mut [&mut [u8]]) + Copy + Send + Sync + 'static
    ) -> () = launch(on, inputs, outputs, body);
    fn replay(graph: RawGraph, on: RawStream) -> () = launch_graph(graph, on);
    fn map(at: Address, len: usize) -> bool = map(at, len);
    fn unmap(at: Address, len: usize) -> () = unmap(at, len);
    fn unreserve(at: Address, len: usize) -> () = unreserve(at, len);
    fn free(at: Address, len: usize) -> () = free(at, len);
    fn free_page_locked(at: Address, len: usize) -> () = free_page_locked(at, len);
}

/// Runs a scenario done right and done wrong, backed and unbacked, under several seeds.
/// Only the wrong one must be reported, with `words` in the message.
#[track_caller]
fn twins(words: &str, scenario: impl Fn(&Rig, bool) -> Result<()>) {
    for seed in 0..8 {
        let settings = Simulator::builder().seed(seed).backed(seed % 2 == 0);
        let rig = Rig::with(settings.clone());
        scenario(&rig, true).unwrap();
        assert_eq!(rig.simulator().violation(), None);

        let rig = Rig::with(settings);
        let result = scenario(&rig, false);
        let Err(Error::Fault(fault)) = result else { panic!("{words:?} was missed: {result:?}") };
        assert!(fault.contains(words), "{words:?} is not in {fault:?}");
        assert_eq!(rig.simulator().violation().as_deref(), Some(&*fault));
        assert!(matches!(rig.free_memory(), Err(Error::Fault(again)) if again == fault));
    }
}

/// The step that only the correct twin takes.
fn when(right: bool, step: impl FnOnce() -> Result<()>) -> Result<()> {
    if right { step() } else { Ok(()) }
}

//! What stands in for a logged kernel, on each back end.

use cudarc::driver::{CudaFunction, LaunchConfig};
use cudarc::nvrtc::Ptx;
use gpugc::sim::SimLaunch;
use gpugc::{Backend, Runtime, Stream};

use super::launch::Guards;
use crate::failure::Failure;

const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

/// The simulator compares every pair of a kernel's arguments, so a wider launch is split.
const MOST_SIMULATED_ARGUMENTS: usize = 64;

pub(super) enum Kernel {
    /// Does nothing.
    Host,
    /// Does nothing, but has the simulator check that its accesses are ordered.
    Sim,
    /// Spins for the recorded time, and touches no memory.
    Cuda(CudaFunction),
}

impl Kernel {
    pub(super) fn new(rt: &Runtime) -> Result<Self, Failure> {
        Ok(match rt.backend() {
            Backend::Host => Self::Host,
            Backend::Sim => Self::Sim,
            _ => {
                let module = rt.cuda()?.load_module(Ptx::from_src(include_str!("spin.ptx")))?;
                Self::Cuda(module.load_function("spin")?)
            }
        })
    }

    /// Queues the kernel, and does not wait for it.
    pub(super) fn run(
        &self,
        guards: &mut Guards,
        nanoseconds: u64,
        on: &Stream,
    ) -> gpugc::Result<()> {
        match self {
            Self::Host => Ok(()),
            Self::Sim => simulate(guards, on),
            // SAFETY: the argument is the kernel's only parameter, and it touches no memory.
            Self::Cuda(spin) => unsafe { on.launch(spin).arg(&nanoseconds).run(ONE_THREAD) },
        }
    }
}

fn simulate((reads, writes): &mut Guards, on: &Stream) -> gpugc::Result<()> {
    let (mut reads, mut writes) = (reads.iter(), writes.iter_mut());
    while reads.len() + writes.len() > 0 {
        let launch =
            reads.by_ref().take(MOST_SIMULATED_ARGUMENTS).fold(on.simulate(), SimLaunch::input);
        let launch = writes.by_ref().take(MOST_SIMULATED_ARGUMENTS).fold(launch, SimLaunch::output);
        launch.run(|_, _| ())?;
    }
    Ok(())
}

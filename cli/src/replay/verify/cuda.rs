//! Launches the kernels in `verify.cu`.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, DevicePtr, DriverError, LaunchConfig};
use cudarc::nvrtc::Ptx;
use gpugc::{ReadGuard, Stream, WriteGuard};

use super::CLEAN;

const THREADS: u32 = 256;
const BYTES_PER_BLOCK: u64 = THREADS as u64 * 32;
const MOST_BLOCKS: u64 = 8192;

pub(in crate::replay) struct Kernels {
    fill: CudaFunction,
    check: CudaFunction,
    /// Not one of the runtime's arrays, so it takes none of the budget and cannot share its faults.
    tally: CudaSlice<u64>,
    tally_address: u64,
}

impl Kernels {
    pub(super) fn load(context: &Arc<CudaContext>) -> Result<Self, DriverError> {
        let module = context.load_module(Ptx::from_src(include_str!("verify.ptx")))?;
        let (fill, check) = (module.load_function("fill")?, module.load_function("check")?);
        let stream = context.default_stream();
        let tally = stream.clone_htod(&CLEAN[..])?;
        let tally_address = tally.device_ptr(&stream).0;
        // The runtime's streams do not wait for this one.
        stream.synchronize()?;
        Ok(Self { fill, check, tally, tally_address })
    }

    pub(super) fn fill(
        &self,
        to: &mut WriteGuard<u8>,
        seed: u64,
        on: &Stream,
    ) -> gpugc::Result<()> {
        let len = to.len() as u64;
        // SAFETY: the arguments are the kernel's, and it writes the `len` bytes of a whole array,
        // which is aligned for words.
        unsafe { on.launch(&self.fill).arg(to).arg(&len).arg(&seed).run(grid(len)) }
    }

    pub(super) fn check(
        &self,
        from: &ReadGuard<u8>,
        seed: u64,
        line: u64,
        on: &Stream,
    ) -> gpugc::Result<()> {
        let len = from.len() as u64;
        let mut launch = on.launch(&self.check);
        launch.arg(from).arg(&len).arg(&seed).arg(&line).arg(&self.tally_address);
        // SAFETY: as in `fill`, but it only reads the array. It updates the tally's two words
        // atomically, and dropping `self` waits for it.
        unsafe { launch.run(grid(len)) }
    }

    pub(super) fn read_tally(&self) -> Result<[u64; 2], DriverError> {
        let (stream, mut tally) = (self.tally.stream(), CLEAN);
        stream.memcpy_dtoh(&self.tally, &mut tally[..])?;
        stream.synchronize().map(|()| tally)
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // After a failed replay, kernels may still be queued. A fault has ended them already.
        _ = self.tally.context().synchronize();
    }
}

fn grid(len: u64) -> LaunchConfig {
    let blocks = len.div_ceil(BYTES_PER_BLOCK).clamp(1, MOST_BLOCKS) as u32;
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes: 0 }
}

//! Guards as other libraries take them: cudarc, cuFFT and the simulator.

mod cuda;
#[cfg(feature = "cufft")]
pub mod fft;
mod simulate;
mod slices;

pub use self::cuda::{CudaRead, CudaWrite, Launch};
pub use self::simulate::SimLaunch;

//! The three stages on managed arrays: blur, sharpen, edge detection.
//!
//! A stage takes a read guard and a write guard together, and queues a kernel or runs a loop over
//! their slices. Only those two arrays have to be resident, so a budget of two frames is enough.

pub(crate) mod host;
mod shape;

use std::error::Error;

use gpugc::cudarc::driver::{CudaFunction, LaunchConfig};
use gpugc::cudarc::nvrtc::Ptx;
use gpugc::{Array, Runtime, Stream};

pub(crate) use self::shape::Shape;

const THREADS_PER_BLOCK: u32 = 256;

#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Blur,
    Sharpen,
    Edges,
}

pub(crate) struct Stages {
    rt: Runtime,
    /// On CUDA, each stage's kernels for 8 and 16 bits.
    kernels: Option<Vec<[CudaFunction; 2]>>,
}

impl Stages {
    pub(crate) fn load(rt: &Runtime) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let Ok(context) = rt.cuda() else { return Ok(Self { rt: rt.clone(), kernels: None }) };
        let module = context.load_module(Ptx::from_src(include_str!("../kernels.ptx")))?;
        let mut kernels = Vec::new();
        for name in ["blur", "sharpen", "edges"] {
            let load = |bits| module.load_function(&format!("{name}_{bits}"));
            kernels.push([load(8)?, load(16)?]);
        }
        Ok(Self { rt: rt.clone(), kernels: Some(kernels) })
    }

    /// Queues all three stages. `input` and `output` may be the same array.
    pub(crate) fn run(
        &self,
        shape: Shape,
        input: &Array<u8>,
        output: &Array<u8>,
        stream: &Stream,
    ) -> gpugc::Result<()> {
        let blurred = self.rt.alloc(shape.bytes(), stream)?;
        self.apply(Stage::Blur, shape, input, &blurred, stream)?;

        let sharpened = self.rt.alloc(shape.bytes(), stream)?;
        self.apply(Stage::Sharpen, shape, &blurred, &sharpened, stream)?;
        // The kernel may not have started yet: whoever gets the block next is ordered behind it.
        blurred.unsafe_free();

        self.apply(Stage::Edges, shape, &sharpened, output, stream)?;
        sharpened.unsafe_free();
        Ok(())
    }

    fn apply(
        &self,
        stage: Stage,
        shape: Shape,
        from: &Array<u8>,
        to: &Array<u8>,
        stream: &Stream,
    ) -> gpugc::Result<()> {
        assert_eq!([from.len(), to.len()], [shape.bytes(); 2]);
        let (from, mut to) = stream.guards((from.reading(), to.overwriting()))?;
        let Some(kernels) = &self.kernels else {
            host::apply(stage, shape, from.host()?, to.host()?);
            return Ok(());
        };
        let (width, height, channels) = (shape.width(), shape.height(), shape.channels() as u32);
        let config = LaunchConfig {
            grid_dim: ((width * height).div_ceil(THREADS_PER_BLOCK), 1, 1),
            block_dim: (THREADS_PER_BLOCK, 1, 1),
            shared_mem_bytes: 0,
        };
        let mut launch = stream.launch(&kernels[stage as usize][usize::from(shape.is_16_bit())]);
        launch.arg(&from).arg(&mut to).arg(&width).arg(&height).arg(&channels);
        // SAFETY: the arguments are the kernel's, a `Shape` is small enough for its indices, and it
        // touches `shape.bytes()` of each array and writes only to the second.
        unsafe { launch.run(config) }
    }
}

//! Kernels for the simulator.

use std::fmt;

use crate::array::{ReadGuard, WriteGuard};
use crate::backend::Address;
use crate::backend::sim::SimDevice;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// A kernel launch on the simulator. Made by [`Stream::simulate`].
pub struct SimLaunch<'a> {
    stream: &'a Stream,
    inputs: Vec<(Address, usize)>,
    outputs: Vec<(Address, usize)>,
    wrong_stream: bool,
}

impl Stream {
    /// Starts a launch on the simulator. The kernel runs late, as a GPU's would, and the simulator
    /// checks its accesses.
    ///
    /// ```
    /// # use gpugc::{Backend, Runtime};
    /// let rt = Runtime::builder().backend(Backend::Sim).build()?;
    /// let stream = rt.stream()?;
    /// let (a, b) = (rt.array(vec![1u8, 2])?, rt.alloc::<u8>(2, &stream)?);
    /// stream.simulate().input(&a.read(&stream)?).output(&mut b.write(&stream)?).run(
    ///     |inputs, outputs| outputs[0].copy_from_slice(inputs[0]),
    /// )?;
    /// assert_eq!(b.to_vec(&stream)?, [1, 2]);
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    pub fn simulate(&self) -> SimLaunch<'_> {
        SimLaunch { stream: self, inputs: Vec::new(), outputs: Vec::new(), wrong_stream: false }
    }
}

impl<'a> SimLaunch<'a> {
    /// Adds a range that the kernel reads.
    pub fn input<T: bytemuck::Pod>(mut self, guard: &'a ReadGuard<T>) -> Self {
        let range = self.range(guard);
        self.inputs.push(range);
        self
    }

    /// Adds a range that the kernel may read and write.
    pub fn output<T: bytemuck::Pod>(mut self, guard: &'a mut WriteGuard<T>) -> Self {
        let range = self.range(guard);
        self.outputs.push(range);
        self
    }

    /// Adds bytes that the kernel may read and write, by their address.
    ///
    /// # Safety
    ///
    /// The range lies in a [`Pin`](crate::Pin) that names this stream, and no slice of it is in use
    /// until the kernel has run.
    pub unsafe fn raw_output(mut self, address: u64, bytes: usize) -> Self {
        self.outputs.push((address as Address, bytes));
        self
    }

    /// Queues the kernel, which gets the bytes of its inputs and outputs in the order given. Like
    /// a real kernel it can own only plain values and must not call the runtime, and if it panics
    /// the device faults.
    pub fn run(
        self,
        kernel: impl Fn(&[&[u8]], &mut [&mut [u8]]) + Copy + Send + Sync + 'static,
    ) -> Result<()> {
        if self.wrong_stream {
            return Err(Error::WrongStream);
        }
        let stream_state = self.stream.state(self.stream.memory())?;
        let driver = stream_state.memory.driver();
        let device = driver.device::<SimDevice>();
        let device =
            device.ok_or(Error::Unsupported("only the simulator runs simulated kernels"))?;
        // SAFETY: guards of this stream, or the caller's pins, keep the ranges valid and ordered.
        driver.call(|_| unsafe {
            device.launch(stream_state.raw(), &self.inputs, &self.outputs, kernel)
        })
    }

    fn range<T: bytemuck::Pod>(&mut self, guard: &ReadGuard<T>) -> (Address, usize) {
        self.wrong_stream |= !guard.raw.stream.is(self.stream);
        (guard.raw.borrow.address, guard.len() * size_of::<T>())
    }
}

impl fmt::Debug for SimLaunch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimLaunch")
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish()
    }
}

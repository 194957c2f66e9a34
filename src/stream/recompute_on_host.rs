//! The last resort for a step whose arrays do not fit on the device.
//!
//! An array is dropped only if its steps fit, but guards, pins or a lower budget may since have
//! taken their room. Spilling the array would not have needed that room, so failing would break the
//! promise. The step runs on page-locked host memory instead, which kernels reach over the link.
//! That is slow, and takes no device memory.

use super::Stream;
use super::download::read_contents;
use super::raw_guard::RawGuard;
use super::recipe::WorkRef;
use super::recompute::{Argument, Stop, request, still_has};
use crate::error::Error;
use crate::log::event;
use crate::memory::{Access, DeviceState, HostBuffer};

impl Stream {
    /// Gives `no_room` back if host memory cannot be page-locked either.
    pub(super) fn run_on_host(
        &self,
        work: &WorkRef,
        arguments: &[Argument],
        no_room: Error,
    ) -> Result<(), Stop> {
        let memory = &**self.memory();
        let mut buffers = Vec::<HostBuffer<&DeviceState>>::new();
        for (argument, parameter) in arguments.iter().zip(&work.parameters) {
            let range = match parameter.access {
                Access::Read => parameter.range.clone(),
                _ if parameter.range.is_empty() => 0..0,
                _ => 0..parameter.capacity,
            };
            // The buffer starts where the array does, so that a view keeps its alignment.
            let buffer = HostBuffer::new(memory, range.end)?;
            if !buffer.is_page_locked() {
                return Err(Stop::NoRoom(no_room));
            }
            let mut bytes = buffer.elements::<u8>(range.end, true)?;
            if parameter.access != Access::Overwrite {
                let (array, value) = match &argument.original {
                    Some((original, value)) => (original, Some(*value)),
                    None => (&argument.array, argument.value),
                };
                // SAFETY: the buffer is this function's alone.
                let to = unsafe { &mut bytes.as_mut()[range.clone()] };
                read_contents(&request(array, range, Access::Read), to, self)?;
                still_has(array, value)?;
            }
            buffers.push(buffer);
        }
        let stream_state = self.state(self.memory())?;
        let guards = (arguments.iter().zip(&work.parameters).zip(&buffers))
            .map(|((argument, parameter), buffer)| {
                let range = &parameter.range;
                let address = if range.is_empty() { 0 } else { buffer.address() + range.start };
                // SAFETY: the range lies in a buffer that has no other user. The guard ends in the
                // closure, and the buffer is stamped below.
                unsafe { RawGuard::on_host(&argument.array, address, &stream_state, self) }
            })
            .collect();
        event!(DEBUG, "recompute/host", bytes = work.bytes);
        let ran = work.run(guards, self);
        if !memory.driver().forked() {
            let stamp = memory.order.stamp_eagerly(stream_state.id());
            buffers.iter_mut().for_each(|buffer| buffer.note_work(stamp));
        }
        ran.map_err(Stop::Failed)?;
        for ((argument, parameter), buffer) in arguments.iter().zip(&work.parameters).zip(&buffers)
        {
            if parameter.access != Access::Read && !parameter.range.is_empty() {
                // SAFETY: the buffer is this function's alone, and its work has finished.
                let bytes = unsafe { buffer.elements::<u8>(parameter.capacity, false)?.as_ref() };
                argument.array.replace_with_host_data(bytes)?;
            }
        }
        Ok(())
    }
}

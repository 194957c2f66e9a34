//! Launches the kernel in `gather.cu`, for many small copies to or from page-locked memory.
//!
//! A copy costs the host over two microseconds, however short it is. The kernel reaches the host's
//! memory directly, and gets its list as an argument, so nothing has to outlive the call.

use cudarc::driver::sys;

use super::kernel::{Kernel, THREADS};
use crate::backend::Transfer;
use crate::error::{Error, Result};

const MOST_COPIES: usize = 200;
const ROW: usize = 256;
const ROWS_PER_BLOCK: u32 = THREADS / 16;
/// These keep 256 KiB on its way, which fills the link and leaves the device to other kernels.
const MOST_BLOCKS: u32 = 64;

#[repr(C)]
struct Batch {
    to: [u64; MOST_COPIES],
    from: [u64; MOST_COPIES],
    /// The first row of each copy, and then the number of rows.
    starts: [u32; MOST_COPIES + 1],
    count: u32,
}

const _: () = assert!(size_of::<Batch>() <= 4096, "a kernel's arguments are at most 4 KiB");

pub(super) struct Gather(Kernel);

impl Gather {
    pub(super) fn load() -> Result<Self> {
        Kernel::load(include_str!("gather.ptx"), c"gather").map(Self)
    }

    /// # Safety
    ///
    /// As for [`Device::copy_many`](crate::backend::Device::copy_many), and the device reaches
    /// page-locked memory at the host's addresses.
    pub(super) unsafe fn launch(&self, copies: &[Transfer], stream: sys::CUstream) -> Result<()> {
        for copies in copies.chunks(MOST_COPIES) {
            let mut batch = Batch {
                to: [0; MOST_COPIES],
                from: [0; MOST_COPIES],
                starts: [0; MOST_COPIES + 1],
                count: copies.len() as u32,
            };
            let mut rows = 0;
            for (index, copy) in copies.iter().enumerate() {
                debug_assert!((copy.to | copy.from | copy.len).is_multiple_of(ROW));
                rows = u32::try_from(rows as usize + copy.len / ROW)
                    .map_err(|_| Error::Unsupported("a batch of copies is under 1 TiB"))?;
                (batch.to[index], batch.from[index]) = (copy.to as u64, copy.from as u64);
                batch.starts[index + 1] = rows;
            }
            let blocks = rows.div_ceil(ROWS_PER_BLOCK).min(MOST_BLOCKS);
            // SAFETY: the kernel takes one `Batch`, and touches only the caller's ranges.
            unsafe { self.0.launch(blocks, [&batch], stream) }?;
        }
        Ok(())
    }
}

#[cfg(all(test, not(gpugc_loom)))]
mod tests {
    use std::slice;

    use super::*;
    use crate::backend::cuda::CudaDevice;
    use crate::backend::{Device, Direction, os};

    #[test]
    #[ignore = "needs a GPU"]
    fn scattered_copies_go_up_and_come_back() -> Result<()> {
        let device = CudaDevice::open(0)?;
        device.enter()?;
        assert!(device.kernels.gather.is_some());
        let (stream, event) = (device.create_stream()?, device.create_event()?);
        // The smallest buffers are the driver's, and the others are registered.
        for (count, slot) in [(2, 1024), (200, 1024), (201, 1024), (777, 8192), (3, 5 << 20)] {
            let len = count * slot;
            let slab = device.allocate(len)?.unwrap();
            let [source, target] =
                [(); 2].map(|()| device.allocate_page_locked(len).unwrap().unwrap());
            let len_of = |index| slot - index % 4 * ROW;
            let list = |direction, host: usize| {
                Vec::from_iter((0..count).map(|index| {
                    let reversed = slab + (count - 1 - index) * slot;
                    Transfer::with_host(direction, host + index * slot, reversed, len_of(index))
                }))
            };
            let byte = |at| (at % 251) as u8 + 1;
            // SAFETY: the ranges lie in the buffers, which the host touches only while they are idle.
            unsafe {
                (0..len).for_each(|at| os::pointer(source + at).write(byte(at)));
                os::pointer(target).write_bytes(0, len);
                device.copy_many(&list(Direction::Up, source), stream)?;
                device.copy_many(&list(Direction::Down, target), stream)?;
                device.record(event, stream).and_then(|()| device.synchronize(event))?;
                for (at, &found) in
                    slice::from_raw_parts(os::pointer(target), len).iter().enumerate()
                {
                    assert_eq!(found, if at % slot < len_of(at / slot) { byte(at) } else { 0 });
                }
                device.free(slab, len)?;
                device.free_page_locked(source, len).and(device.free_page_locked(target, len))?;
            }
        }
        device.destroy_event(event)
    }
}

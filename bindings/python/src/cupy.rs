//! The blocks and streams behind `gpugc._cupy`.

use gpugc::Stream;
use pyo3::prelude::*;

use crate::block::Block;
use crate::collector::from_python;
use crate::cuda::RawStream;
use crate::error::Result;
use crate::open;

/// The adoption of a stream that lives as long as a Python object.
#[pyclass(frozen, weakref, module = "gpugc._native")]
pub(crate) struct CupyStream(Stream);

#[pymethods]
impl CupyStream {
    #[new]
    fn new(py: Python<'_>, handle: usize, device: i32, owner: Py<PyAny>) -> Result<Self> {
        from_python(py, || {
            let (process, raw) = (open::on_device(device)?, RawStream::new(handle));
            // SAFETY: the package passes only a CuPy stream that owns the handle, and destroys it
            // in its finalizer, which cannot run while the runtime holds it. The manual passes on
            // the rule about captures.
            unsafe {
                process.refuse_capture(raw)?;
                Ok(Self(process.rt.adopt_raw_stream(raw.handle().cast(), owner)?))
            }
        })
    }
}

/// Device memory, which is freed with this object.
#[pyclass(frozen, module = "gpugc._native")]
pub(crate) struct CupyBlock {
    block: Block,
    /// So that the stream's next allocation finds the same adoption.
    _stream: Option<Py<CupyStream>>,
}

#[pymethods]
impl CupyBlock {
    /// `handle` is the current stream, and `stream` its adoption if CuPy owns it.
    #[new]
    fn new(
        py: Python<'_>,
        bytes: usize,
        device: i32,
        handle: usize,
        stream: Option<Py<CupyStream>>,
    ) -> Result<Self> {
        let block = from_python(py, || {
            let (process, raw) = (open::on_device(device)?, RawStream::new(handle));
            // SAFETY: nothing is vouched for, and the current stream is alive: CuPy is about to use it.
            unsafe {
                let permanent = process.permanent_stream(raw, || false)?;
                let adopted = permanent.or(stream.as_ref().map(|stream| &stream.get().0));
                Block::allocate(process, bytes, raw, adopted)
            }
        })?;
        Ok(Self { block, _stream: stream })
    }

    #[getter]
    fn address(&self) -> usize {
        self.block.address()
    }
}

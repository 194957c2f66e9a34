//! What the program has asked for before the runtime opens.

use gpugc::{Backend, Builder, Bytes, Runtime};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyString};

use crate::error::{Error, Result};

/// PyTorch's and CuPy's blocks cannot move, and waste least on the smallest pages.
const DEFAULT_PAGE: usize = 2 << 20;

pub(crate) struct Settings {
    pub(crate) builder: Option<Builder>,
    pub(crate) backend: Backend,
    pub(crate) device: Option<usize>,
    /// PyTorch or CuPy allocates here, and would mistake host memory for device memory.
    needs_cuda: bool,
}

impl Settings {
    pub(crate) const DEFAULT: Self =
        Self { builder: None, backend: Backend::Auto, device: None, needs_cuda: false };

    pub(crate) fn builder(&self) -> Builder {
        self.builder.clone().unwrap_or_else(|| Runtime::builder().page_size(DEFAULT_PAGE))
    }

    /// Makes [`Self::open`] fail on any back end but CUDA. Fails now if another has been chosen.
    pub(crate) fn require_cuda(&mut self) -> Result<()> {
        let overridden = std::env::var("GPUGC_BACKEND").ok().filter(|name| !name.trim().is_empty());
        match overridden.map_or(Ok(self.backend), |name| name.parse())? {
            Backend::Auto | Backend::Cuda => self.needs_cuda = true,
            other => return Err(chosen_instead(other)),
        }
        Ok(())
    }

    pub(crate) fn open(&self, device: usize) -> Result<Runtime> {
        let rt = self.builder().backend(self.backend).device(device).build()?;
        if self.needs_cuda {
            check_is_cuda(&rt)?;
        }
        Ok(rt)
    }
}

pub(crate) fn check_is_cuda(rt: &Runtime) -> Result<()> {
    match (rt.backend(), rt.fallback_reason()) {
        (Backend::Cuda, _) => Ok(()),
        (_, Some(reason)) => Err(Error::NotCuda(reason.into())),
        (other, None) => Err(chosen_instead(other)),
    }
}

fn chosen_instead(backend: Backend) -> Error {
    Error::NotCuda(format!("the {backend} back end was chosen"))
}

/// A number of bytes, given as an integer or as a text such as `2GiB`.
pub(crate) struct Size(pub(crate) usize);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(text) = value.cast::<PyString>() {
            return Ok(Self(text.to_str()?.parse::<Bytes>().map_err(Error::from)?.0));
        }
        let problem = format!("{:?} is not a size such as 4096 or \"2GiB\"", &*value);
        if value.is_instance_of::<PyBool>() || !value.hasattr("__index__")? {
            return Err(PyTypeError::new_err(problem));
        }
        value.extract().map(Self).map_err(|_: PyErr| PyValueError::new_err(problem))
    }
}

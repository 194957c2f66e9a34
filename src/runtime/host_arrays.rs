//! Arrays that start on the host or in a file.

use std::fs::File;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::Runtime;
use crate::array::{Array, byte_len};
use crate::error::{Error, Result};
use crate::spill::Stored;

struct AsBytes<D, T>(D, PhantomData<fn() -> T>);

impl<D: AsRef<[T]>, T: Pod> AsRef<[u8]> for AsBytes<D, T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self.0.as_ref())
    }
}

impl Runtime {
    /// An array of host data, uploaded at its first use: Accelerate's `use`.
    #[track_caller]
    pub fn array<T: Pod + Send>(&self, data: Vec<T>) -> Result<Array<T>> {
        self.shared_array(data)
    }

    /// As [`array`](Self::array), for data that others may share, such as an `Arc<[T]>` or a mapping.
    /// It is never copied on the host or written to: evicting it just drops the device's copy, and
    /// writes go to the array alone. It is dropped, on any thread, once the array does not need it.
    ///
    /// ```
    /// # let rt = gpugc::Runtime::builder().build()?;
    /// # let stream = rt.stream()?;
    /// let pixels: std::sync::Arc<[u8]> = [1, 2, 3].into();
    /// let array = rt.shared_array(pixels.clone())?;
    /// array.slice(..1)?.fill_zero(&stream)?;
    /// assert_eq!((array.to_vec(&stream)?[0], pixels[0]), (0, 1));
    /// # Ok::<(), gpugc::Error>(())
    /// ```
    #[track_caller]
    pub fn shared_array<T: Pod>(&self, data: impl AsRef<[T]> + Send + 'static) -> Result<Array<T>> {
        let len = data.as_ref().len();
        let bytes = bytes::Bytes::from_owner(AsBytes(data, PhantomData));
        // The slice is asked for twice, and nothing makes the caller's type give the same one.
        let len = bytes.len().checked_div(size_of::<T>()).unwrap_or(len);
        self.stored_array(Stored::Memory(bytes), len)
    }

    /// An array of the `len` elements that a file has from the byte `offset` on, in the host's byte
    /// order. Each part is read when a guard or a copy needs it, and again after an eviction, so the
    /// file must not change. It is never written to. If it cannot be read, that call gives
    /// [`Error::Io`].
    ///
    /// Many arrays can share one `Arc<File>`.
    #[track_caller]
    pub fn file_array<T: Pod>(
        &self,
        file: impl Into<Arc<File>>,
        offset: u64,
        len: usize,
    ) -> Result<Array<T>> {
        let (file, end) = (file.into(), offset.saturating_add(byte_len::<T>(len)? as u64));
        let action = format!("opening bytes {offset}..{end} of a file as an array");
        match file.metadata().map_err(|error| Error::io(&action, error))? {
            about if !about.is_file() => Err(Error::io(action, "it is not a regular file")),
            about if about.len() < end => {
                Err(Error::io(action, format_args!("it has only {} bytes", about.len())))
            }
            _ => self.stored_array(Stored::File(file, offset..end), len),
        }
    }

    #[track_caller]
    fn stored_array<T: Pod>(&self, data: Stored, len: usize) -> Result<Array<T>> {
        self.memory().driver().check()?;
        self.ladder.safepoint(data.host_bytes());
        self.memory().sample();
        byte_len::<T>(len)?;
        Ok(Array::on_host(self.memory(), data, len))
    }
}

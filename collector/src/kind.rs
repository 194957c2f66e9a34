//! How to trace and drop a value whose type has been forgotten.
//!
//! The header holds this table, not the handle, so a `Gc<dyn Shape>` is traced as the type that
//! was allocated and `Shape` need not extend `Trace`.

use std::alloc::Layout;
use std::any::type_name;
use std::ptr::NonNull;

use crate::object::Object;
use crate::{Trace, Tracer};

/// `trace` and `drop` need an object of this kind whose value is initialised.
pub(crate) struct Kind {
    pub(crate) name: fn() -> &'static str,
    pub(crate) trace: unsafe fn(Object, &mut Tracer),
    pub(crate) drop: unsafe fn(Object),
}

impl Kind {
    #[inline]
    pub(crate) fn sized<T: Trace + 'static>() -> &'static Self {
        &const {
            Self {
                name: type_name::<T>,
                // SAFETY: the value is an initialised `T`.
                trace: |object, tracer| unsafe { T::trace(object.value().as_ref(), tracer) },
                // SAFETY: likewise, and the release queue drops it only once.
                drop: |object| unsafe { object.value::<T>().drop_in_place() },
            }
        }
    }

    /// Text has nothing to trace or drop, so only its handles need its length.
    pub(crate) fn text() -> &'static Self {
        &Self { name: type_name::<str>, trace: |_, _| (), drop: |_| () }
    }

    pub(crate) fn slice<T: Trace + 'static>() -> &'static Self {
        &const {
            Self {
                name: type_name::<[T]>,
                // SAFETY: the value is an initialised `[T]` with its length stored.
                trace: |object, tracer| unsafe { slice::<T>(object).as_ref().trace(tracer) },
                // SAFETY: likewise, and the release queue drops it only once.
                drop: |object| unsafe { slice::<T>(object).drop_in_place() },
            }
        }
    }
}

/// Room for `elements` and then their number, which would waste a word in every other header.
pub(crate) fn slice_layout<T>(elements: &[T]) -> Layout {
    let with_length = Layout::for_value(elements).extend(Layout::new::<usize>());
    with_length.expect("a slice that exists has a size").0
}

/// The last word of an object's slot.
pub(crate) fn slice_length(object: Object) -> NonNull<usize> {
    // SAFETY: the slot starts at the header and is `slot_bytes` long.
    unsafe {
        let end = object.header().byte_add(object.page().slot_bytes.get());
        end.cast::<usize>().sub(1)
    }
}

/// # Safety
///
/// The object was laid out by `slice_layout`, and its length has been stored.
pub(crate) unsafe fn slice<T>(object: Object) -> NonNull<[T]> {
    // SAFETY: the caller's promise.
    NonNull::slice_from_raw_parts(object.value(), unsafe { slice_length(object).read() })
}

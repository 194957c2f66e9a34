//! The contract between a value and the collector.

use crate::Tracer;

/// A type that can report the [`Gc`](crate::Gc) handles that it owns. Derive it:
///
/// ```
/// use gpugc_collector::{Gc, GcCell, Trace};
///
/// #[derive(Trace)]
/// enum Value {
///     Number(f64),
///     List(Gc<GcCell<Vec<Value>>>),
///     File(#[trace(skip)] std::process::ChildStdout),
/// }
/// ```
///
/// # Safety
///
/// A handle that is reported stops being a root, so `trace` must keep these rules:
///
/// 1. It reports only handles that `self` alone owns, and that can be borrowed only through `self`.
///    Nothing traces through `Rc`, `Arc` or a reference.
/// 2. It reports each handle at most once.
/// 3. Two calls with no other code between them report the same handles in the same order.
/// 4. It does nothing else. It does not make, clone, move or drop a handle, use a heap, or call code
///    that might, such as a type parameter's `Deref`, `Hash` or `Ord`. It does not panic.
/// 5. `self` keeps no reference or pointer into an object whose handle it reports. That object may
///    be dropped first.
///
/// To leave a handle out is always safe: its object stays alive for as long as the handle does.
/// A type with no handles needs only an empty method:
///
/// ```
/// use gpugc_collector::{Trace, Tracer};
///
/// struct Descriptor(i32);
///
/// // SAFETY: it reports nothing.
/// unsafe impl Trace for Descriptor {
///     fn trace(&self, _: &mut Tracer) {}
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be traced",
    label = "the collector cannot look inside this",
    note = "if the type is yours, add `#[derive(Trace)]` to it",
    note = "otherwise mark the field `#[trace(skip)]`: that is safe, but a cycle through it leaks",
    note = "to share something that holds `Gc` handles, use `Gc`, not `Rc` or `Arc`"
)]
pub unsafe trait Trace {
    /// Calls `trace` on each part of `self` that may own a handle.
    fn trace(&self, tracer: &mut Tracer);
}

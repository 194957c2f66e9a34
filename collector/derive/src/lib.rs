//! `#[derive(Trace)]`. Use it through `gpugc` or `gpugc-collector`, which export it beside the trait.
//!
//! The derive is safe because it reports each field once, to that field's own `Trace`, and runs
//! nothing else. A macro cannot tell which crate its user depends on, so there is one for each.

mod attributes;
mod bounds;
mod expand;

use proc_macro::TokenStream;
use syn::{DeriveInput, Path, parse_macro_input, parse_quote};

/// Implements `Trace` for a struct or an enum by tracing each of its fields.
///
/// - `#[trace(skip)]` on a field leaves it out. Handles in that field count as roots, so a cycle
///   through it leaks.
/// - `#[trace(crate = path)]` on the type names `gpugc_collector` where it has been renamed.
///
/// A type parameter must be `Trace` if a traced field uses it.
#[proc_macro_derive(Trace, attributes(trace))]
pub fn derive_trace(input: TokenStream) -> TokenStream {
    derive(input, parse_quote!(::gpugc_collector))
}

/// Implements `Trace` for a struct or an enum by tracing each of its fields.
///
/// - `#[trace(skip)]` on a field leaves it out. Handles in that field count as roots, so a cycle
///   through it leaks.
/// - `#[trace(crate = path)]` on the type names `gpugc` where it has been renamed.
///
/// A type parameter must be `Trace` if a traced field uses it.
#[proc_macro_derive(RuntimeTrace, attributes(trace))]
pub fn derive_runtime_trace(input: TokenStream) -> TokenStream {
    derive(input, parse_quote!(::gpugc))
}

fn derive(input: TokenStream, default_crate: Path) -> TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    expand::trace_impl(&input, default_crate).unwrap_or_else(syn::Error::into_compile_error).into()
}

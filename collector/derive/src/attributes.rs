//! Parses `#[trace(..)]`. A misplaced option is an error, because ignoring it would hide a leak.

use syn::{Attribute, Error, Path, Result};

fn ours(attributes: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attributes.iter().filter(|a| a.path().is_ident("trace"))
}

/// The path in a type's `#[trace(crate = path)]`.
pub(crate) fn crate_path(attributes: &[Attribute]) -> Result<Option<Path>> {
    let mut path = None;
    for attribute in ours(attributes) {
        attribute.parse_nested_meta(|option| {
            if !option.path.is_ident("crate") {
                return Err(option.error("a type takes only `#[trace(crate = path)]`"));
            }
            path = Some(option.value()?.call(Path::parse_mod_style)?);
            Ok(())
        })?;
    }
    Ok(path)
}

/// Whether a field has `#[trace(skip)]`.
pub(crate) fn is_skipped(attributes: &[Attribute]) -> Result<bool> {
    let mut skipped = false;
    for attribute in ours(attributes) {
        attribute.parse_nested_meta(|option| {
            if !option.path.is_ident("skip") {
                return Err(option.error("a field takes only `#[trace(skip)]`"));
            }
            skipped = true;
            Ok(())
        })?;
    }
    Ok(skipped)
}

pub(crate) fn reject_on_variant(attributes: &[Attribute]) -> Result<()> {
    match ours(attributes).next() {
        Some(attribute) => Err(Error::new_spanned(
            attribute,
            "a variant takes no `#[trace]` option: put `#[trace(skip)]` on its fields",
        )),
        None => Ok(()),
    }
}

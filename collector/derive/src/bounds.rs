//! Finds the generic types that must be `Trace`: each `T` and `T::Item` inside a traced field.
//!
//! Bounding whole field types would be more exact, but sends the compiler round in circles on a
//! recursive type such as `Option<Box<Self>>`.

use quote::ToTokens;
use syn::visit::{self, Visit};
use syn::{Generics, Type, TypeBareFn, TypePath, TypeTraitObject};

pub(crate) fn generic_types<'a>(
    generics: &'a Generics,
    fields: impl Iterator<Item = &'a Type>,
) -> Vec<&'a TypePath> {
    let mut search = Search { generics, found: Vec::new() };
    fields.for_each(|field| search.visit_type(field));
    let mut found = search.found;
    found.sort_by_cached_key(|ty| ty.to_token_stream().to_string());
    found.dedup_by_key(|ty| ty.to_token_stream().to_string());
    found
}

struct Search<'a> {
    generics: &'a Generics,
    found: Vec<&'a TypePath>,
}

impl Search<'_> {
    fn starts_with_parameter(&self, ty: &TypePath) -> bool {
        match &ty.qself {
            Some(qself) => matches!(&*qself.ty, Type::Path(ty) if self.starts_with_parameter(ty)),
            None => {
                let first = &ty.path.segments[0].ident;
                ty.path.leading_colon.is_none()
                    && self.generics.type_params().any(|p| p.ident == *first)
            }
        }
    }
}

impl<'a> Visit<'a> for Search<'a> {
    fn visit_type_path(&mut self, ty: &'a TypePath) {
        let name = ty.path.segments.last().map(|segment| &segment.ident);
        if self.starts_with_parameter(ty) {
            self.found.push(ty);
        } else if name.is_none_or(|name| name != "PhantomData") {
            visit::visit_type_path(self, ty);
        }
    }

    // A type in a signature is not a value that the field owns.
    fn visit_type_bare_fn(&mut self, _: &'a TypeBareFn) {}
    fn visit_type_trait_object(&mut self, _: &'a TypeTraitObject) {}
}

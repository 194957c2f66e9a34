//! Writes the impl: one `match` with an arm for each variant. A struct is a single variant.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Fields, Ident, Member, Path, Result, Type, parse_quote};

use crate::{attributes, bounds};

struct Variant<'a> {
    path: TokenStream,
    traced: Vec<(Member, &'a Type)>,
}

pub(crate) fn trace_impl(input: &DeriveInput, default_crate: Path) -> Result<TokenStream> {
    let krate = attributes::crate_path(&input.attrs)?.unwrap_or(default_crate);
    let variants = variants(input)?;

    let mut generics = input.generics.clone();
    let field_types = variants.iter().flat_map(|v| &v.traced).map(|field| field.1);
    for ty in bounds::generic_types(&input.generics, field_types) {
        let predicates = &mut generics.make_where_clause().predicates;
        predicates.push(parse_quote!(#ty: #krate::Trace));
    }
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();

    let name = &input.ident;
    let tracer = Ident::new("__tracer", Span::mixed_site());
    let arms = variants.iter().map(|variant| variant.arm(&tracer));
    Ok(quote! {
        #[automatically_derived]
        unsafe impl #impl_generics #krate::Trace for #name #type_generics #where_clause {
            #[inline]
            fn trace(&self, #tracer: &mut #krate::Tracer) {
                match *self { #(#arms)* }
            }
        }
    })
}

fn variants(input: &DeriveInput) -> Result<Vec<Variant<'_>>> {
    match &input.data {
        Data::Struct(data) => Ok(vec![Variant::new(quote!(Self), &data.fields)?]),
        Data::Enum(data) => (data.variants.iter())
            .map(|variant| {
                attributes::reject_on_variant(&variant.attrs)?;
                let name = &variant.ident;
                Variant::new(quote!(Self::#name), &variant.fields)
            })
            .collect(),
        Data::Union(data) => Err(Error::new_spanned(
            data.union_token,
            "`Trace` cannot be derived for a union: nothing says which field is in use",
        )),
    }
}

impl<'a> Variant<'a> {
    fn new(path: TokenStream, fields: &'a Fields) -> Result<Self> {
        let mut traced = Vec::new();
        for (member, field) in fields.members().zip(fields) {
            if !attributes::is_skipped(&field.attrs)? {
                traced.push((member, &field.ty));
            }
        }
        Ok(Self { path, traced })
    }

    fn arm(&self, tracer: &Ident) -> TokenStream {
        let (mut patterns, mut calls) = (Vec::new(), Vec::new());
        for (index, (member, ty)) in self.traced.iter().enumerate() {
            // The type's span makes the error for an untraceable field point at that field.
            let binding = format_ident!("__field{index}", span = ty.span());
            let name = match member {
                Member::Named(name) => name.unraw().to_string(),
                Member::Unnamed(index) => index.to_token_stream().to_string(),
            };
            patterns.push(quote!(#member: ref #binding));
            // A generic argument is never coerced, so a field's `Deref` cannot stand in for it.
            // A method call always finds the inherent method, where a path through `crate = ..`
            // could lead to the user's own and hand it the tracer.
            calls.push(quote!(#tracer.field(#name, #binding);));
        }
        let path = &self.path;
        quote!(#path { #(#patterns,)* .. } => { #(#calls)* })
    }
}

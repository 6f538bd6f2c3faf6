//! Generating the `Tree` impl.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;

use crate::bounds::with_bounds;
use crate::model::{Container, Variant};

pub fn tree(container: &Container) -> TokenStream {
    let Container { name, crate_path, .. } = container;
    let generics = with_bounds(container);
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let body = |mutable| {
        let arms = container.variants.iter().map(|variant| arm(variant, mutable));
        // The compiler does not treat a reference to an empty enum as uninhabited, so that case matches on `*self`.
        if container.variants.is_empty() { quote!(match *self {}) } else { quote!(match self { #(#arms)* }) }
    };
    let (visit, visit_mut) = (body(false), body(true));
    quote! {
        const _: () = {
            use #crate_path::__private as _axtree;

            #[automatically_derived]
            #[diagnostic::do_not_recommend]
            impl #parameters _axtree::Tree for #name #arguments #bounds {
                fn visit<'__t>(&'__t self, __visitor: &mut _axtree::Visitor<'__t, '_>) -> _axtree::Result<()> {
                    #visit
                }

                fn visit_mut<'__t>(&'__t mut self, __visitor: &mut _axtree::VisitorMut<'__t, '_>) -> _axtree::Result<()> {
                    #visit_mut
                }
            }
        };
    }
}

/// The match arm that visits the fields of one variant. Only `visit` reports the variant's name and its static fields.
fn arm(variant: &Variant, mutable: bool) -> TokenStream {
    let as_dyn_tree = if mutable { quote!(__child_mut) } else { quote!(__child) };
    let (mut bindings, mut calls) = (Vec::new(), Vec::new());
    if let (Some(name), false) = (variant.name, mutable) {
        let name = name.unraw().to_string();
        calls.push(quote!(__visitor.variant(#name)?;));
    }
    for (position, field) in variant.fields.iter().enumerate().filter(|(_, field)| !(mutable && field.is_static)) {
        let (member, segment, ty) = (&field.member, &field.segment, field.ty);
        let binding = format_ident!("__field{position}");
        let child = quote!(<#ty as _axtree::Tree>::#as_dyn_tree(#binding));
        bindings.push(quote!(#member: #binding));
        calls.push(match (field.is_static, field.positional) {
            (true, _) => quote!(__visitor.static_field::<#ty>(#segment, #binding)?;),
            (false, true) => quote!(__visitor.index(#position, #child)?;),
            (false, false) => quote!(__visitor.field(#segment, #child)?;),
        });
    }
    let path = variant.name.map_or(quote!(Self), |name| quote!(Self::#name));
    quote! {
        #path { #(#bindings,)* .. } => {
            #(#calls)*
            ::core::result::Result::Ok(())
        }
    }
}

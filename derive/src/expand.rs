//! The generated impl.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use crate::bounds::with_bounds;
use crate::model::{Container, Variant};

pub fn tree(container: &Container) -> TokenStream {
    let name = container.name;
    let generics = with_bounds(container);
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let body = |mutable| {
        let arms = container.variants.iter().map(|variant| arm(variant, mutable));
        // A reference to an enum of no variants is not known to be empty.
        if container.variants.is_empty() { quote!(match *self {}) } else { quote!(match self { #(#arms)* }) }
    };
    let (visit, visit_mut) = (body(false), body(true));
    quote! {
        const _: () = {
            use ::axtree::__private as _axtree;

            #[automatically_derived]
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

fn arm(variant: &Variant, mutable: bool) -> TokenStream {
    let visitor = syn::Ident::new("__visitor", Span::call_site());
    let (mut bindings, mut calls) = (Vec::new(), Vec::new());
    if let (Some(name), false) = (variant.name, mutable) {
        let name = name.unraw().to_string();
        calls.push(quote!(#visitor.variant(#name)?;));
    }
    for (position, field) in variant.fields.iter().enumerate().filter(|(_, field)| !(mutable && field.is_static)) {
        // With the span of the field's type, an unmet bound points at it.
        let (member, segment, span) = (&field.member, &field.segment, field.ty.span());
        let binding = format_ident!("__field{position}", span = Span::call_site().located_at(span));
        bindings.push(quote!(#member: #binding));
        calls.push(match (field.is_static, field.positional) {
            (true, _) => quote_spanned!(span=> #visitor.static_field(#segment, #binding)?;),
            (false, true) => quote_spanned!(span=> #visitor.index(#position, #binding)?;),
            (false, false) => quote_spanned!(span=> #visitor.field(#segment, #binding)?;),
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

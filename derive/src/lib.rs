//! The `Tree` derive of the `axtree` crate, which documents and re-exports it.
//!
//! It is a pipeline: `model` reads and checks the input, `bounds` works out the `where` clause,
//! and `expand` writes the impl.

mod attributes;
mod bounds;
mod expand;
mod model;

use proc_macro::TokenStream;

#[proc_macro_derive(Tree, attributes(tree))]
pub fn derive_tree(input: TokenStream) -> TokenStream {
    let input = syn::parse_macro_input!(input as syn::DeriveInput);
    match model::Container::read(&input) {
        Ok(container) => expand::tree(&container).into(),
        Err(errors) => errors.into_compile_error().into(),
    }
}

/// Collects errors, so that all of them are shown at once.
#[derive(Default)]
struct Errors(Option<syn::Error>);

impl Errors {
    fn push(&mut self, error: syn::Error) {
        match &mut self.0 {
            Some(first) => first.combine(error),
            none => *none = Some(error),
        }
    }

    fn at(&mut self, tokens: impl quote::ToTokens, message: impl std::fmt::Display) {
        self.push(syn::Error::new_spanned(tokens, message));
    }
}

//! The `Tree` derive of the `axtree` crate, which documents and re-exports it.
//!
//! It runs in three stages: `model` parses and checks the input, `bounds` infers the `where` clause, and `expand`
//! generates the impl.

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

/// Collects errors, so that the user sees all of them in one compilation.
#[derive(Default)]
struct Errors(Option<syn::Error>);

impl Errors {
    fn push(&mut self, error: syn::Error) {
        match &mut self.0 {
            Some(first) => first.combine(error),
            none => *none = Some(error),
        }
    }

    /// Adds an error that points at `tokens`.
    fn at(&mut self, tokens: impl quote::ToTokens, message: impl std::fmt::Display) {
        self.push(syn::Error::new_spanned(tokens, message));
    }
}

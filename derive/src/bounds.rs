//! Inferring the `where` clause for a generic type's impl.

use syn::visit::Visit;
use syn::{Generics, Ident, Type, parse_quote};

use crate::model::Container;

/// Returns the type's generics with the bounds that the impl needs.
///
/// The bounds go on the types of the fields, not on the type parameters, because a parameter may be a tree in one type
/// and a static setting in another. An explicit `bound` option replaces the inferred bounds of all fields under it.
pub fn with_bounds(container: &Container) -> Generics {
    let mut generics = container.generics.clone();
    let parameters: Vec<&Ident> = container.generics.type_params().map(|parameter| &parameter.ident).collect();
    let predicates = &mut generics.make_where_clause().predicates;
    if !parameters.is_empty() {
        predicates
            .push(parse_quote!(Self: ::core::clone::Clone + ::core::marker::Send + ::core::marker::Sync + 'static));
    }
    predicates.extend(container.bound.iter().flatten().cloned());
    for variant in &container.variants {
        predicates.extend(variant.bound.iter().flatten().cloned());
        for field in &variant.fields {
            predicates.extend(field.bound.iter().flatten().cloned());
            let ty = field.ty;
            let has_explicit_bound = container.bound.is_some() || variant.bound.is_some() || field.bound.is_some();
            // The compiler could never prove a bound on a field that contains the type itself.
            let is_recursive = mentions(ty, &|name| name == container.name || name == "Self");
            if has_explicit_bound || is_recursive || !mentions(ty, &|name| parameters.contains(&name)) {
                continue;
            }
            predicates.push(match field.is_static {
                true => parse_quote!(#ty: _axtree::Static),
                false => parse_quote!(#ty: _axtree::Tree),
            });
        }
    }
    generics
}

/// Whether any path in `ty` starts with a name for which `is_wanted` returns true.
fn mentions(ty: &Type, is_wanted: &dyn Fn(&Ident) -> bool) -> bool {
    struct Search<'a> {
        is_wanted: &'a dyn Fn(&Ident) -> bool,
        found: bool,
    }
    impl Visit<'_> for Search<'_> {
        fn visit_path(&mut self, path: &syn::Path) {
            self.found |= path.segments.first().is_some_and(|first| (self.is_wanted)(&first.ident));
            syn::visit::visit_path(self, path);
        }
    }
    let mut search = Search { is_wanted, found: false };
    search.visit_type(ty);
    search.found
}

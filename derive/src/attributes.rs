//! Parsing the `#[tree(...)]` attributes.

use syn::meta::ParseNestedMeta;
use syn::punctuated::Punctuated;
use syn::{Attribute, LitStr, Path, Token, WherePredicate};

use crate::Errors;

/// The predicates of a `bound = "..."` option, which replace the ones that the derive would infer.
pub type Bound = Punctuated<WherePredicate, Token![,]>;

#[derive(Default)]
pub struct ContainerOptions {
    /// The path of the `axtree` crate.
    pub crate_path: Option<Path>,
    pub bound: Option<Bound>,
}

#[derive(Default)]
pub struct VariantOptions {
    pub bound: Option<Bound>,
}

#[derive(Default)]
pub struct FieldOptions {
    pub is_static: bool,
    pub rename: Option<LitStr>,
    pub bound: Option<Bound>,
}

impl ContainerOptions {
    pub fn read(attributes: &[Attribute], errors: &mut Errors) -> Self {
        let mut options = Self::default();
        read_each(attributes, errors, |meta| {
            if meta.path.is_ident("crate") {
                let text = parse_string(meta, "crate", "path::to::axtree")?;
                let path = text.parse_with(Path::parse_mod_style);
                let path = path.map_err(|_| {
                    syn::Error::new_spanned(&text, "expected the path of the axtree crate, as in \"my_lib::axtree\"")
                })?;
                Ok(options.crate_path.replace(path).is_some())
            } else if meta.path.is_ident("bound") {
                Ok(options.bound.replace(parse_bound(meta)?).is_some())
            } else {
                Err(meta.error("unknown option; a type takes `crate = \"path\"` and `bound = \"predicates\"`"))
            }
        });
        options
    }
}

impl VariantOptions {
    pub fn read(attributes: &[Attribute], errors: &mut Errors) -> Self {
        let mut options = Self::default();
        read_each(attributes, errors, |meta| match meta.path.is_ident("bound") {
            true => Ok(options.bound.replace(parse_bound(meta)?).is_some()),
            false => Err(meta.error("unknown option; a variant takes only `bound = \"predicates\"`")),
        });
        options
    }
}

impl FieldOptions {
    pub fn read(attributes: &[Attribute], errors: &mut Errors) -> Self {
        let mut options = Self::default();
        read_each(attributes, errors, |meta| {
            if meta.path.is_ident("static") {
                if !meta.input.is_empty() && !meta.input.peek(Token![,]) {
                    return Err(meta.error("`static` takes no value: write `#[tree(static)]`"));
                }
                Ok(std::mem::replace(&mut options.is_static, true))
            } else if meta.path.is_ident("rename") {
                let name = parse_string(meta, "rename", "name")?;
                if name.value().split('.').any(str::is_empty) {
                    return Err(syn::Error::new_spanned(&name, "a path segment cannot be empty"));
                }
                Ok(options.rename.replace(name).is_some())
            } else if meta.path.is_ident("bound") {
                Ok(options.bound.replace(parse_bound(meta)?).is_some())
            } else {
                Err(meta
                    .error("unknown option; a field takes `static`, `rename = \"name\"` and `bound = \"predicates\"`"))
            }
        });
        options
    }
}

/// Calls `parse_option` for each option in a `#[tree(...)]` attribute. It returns whether the option was already set.
fn read_each(
    attributes: &[Attribute],
    errors: &mut Errors,
    mut parse_option: impl FnMut(&ParseNestedMeta) -> syn::Result<bool>,
) {
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("tree")) {
        let parsed = attribute.parse_nested_meta(|meta| {
            if parse_option(&meta)? {
                errors.at(&meta.path, "this option is given twice; remove one");
            }
            Ok(())
        });
        if let Err(error) = parsed {
            errors.push(error);
        }
    }
}

/// Parses the string value of `option`. `example` is a valid value, for the error message.
fn parse_string(meta: &ParseNestedMeta, option: &str, example: &str) -> syn::Result<LitStr> {
    let text = meta.value().and_then(|value| value.parse());
    text.map_err(|_| meta.error(format!("`{option}` takes a string: write `#[tree({option} = \"{example}\")]`")))
}

fn parse_bound(meta: &ParseNestedMeta) -> syn::Result<Bound> {
    let text = parse_string(meta, "bound", "T: Tree + Clone")?;
    text.parse_with(Bound::parse_terminated).map_err(|_| {
        syn::Error::new_spanned(&text, "expected the predicates of a `where` clause, as in \"T: Tree + Clone\"")
    })
}

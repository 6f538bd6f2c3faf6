//! The `#[tree(...)]` attributes.

use syn::{Attribute, LitStr};

use crate::Errors;

#[derive(Default)]
pub struct FieldOptions {
    pub is_static: bool,
    pub rename: Option<LitStr>,
}

fn ours(attributes: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("tree"))
}

impl FieldOptions {
    pub fn read(attributes: &[Attribute], errors: &mut Errors) -> Self {
        let mut options = Self::default();
        for attribute in ours(attributes) {
            let parsed = attribute.parse_nested_meta(|meta| {
                let repeated = if meta.path.is_ident("static") {
                    if !meta.input.is_empty() && !meta.input.peek(syn::Token![,]) {
                        return Err(meta.error("`static` takes no value: write `#[tree(static)]`"));
                    }
                    std::mem::replace(&mut options.is_static, true)
                } else if meta.path.is_ident("rename") {
                    let name = meta.value().and_then(|value| value.parse::<LitStr>());
                    let name =
                        name.map_err(|_| meta.error("`rename` takes a string: write `#[tree(rename = \"name\")]`"))?;
                    if name.value().split('.').any(str::is_empty) {
                        errors.at(&name, "a path segment cannot be empty");
                    }
                    options.rename.replace(name).is_some()
                } else {
                    return Err(meta.error("unknown option; a field takes `static` and `rename = \"name\"`"));
                };
                if repeated {
                    errors.at(&meta.path, "this option is given twice");
                }
                Ok(())
            });
            if let Err(error) = parsed {
                errors.push(error);
            }
        }
        options
    }
}

/// Refuses our attributes on `place`, which is not a field.
pub fn forbid(attributes: &[Attribute], place: &str, errors: &mut Errors) {
    for attribute in ours(attributes) {
        errors.at(attribute, format!("`#[tree(...)]` goes on fields, not on {place}"));
    }
}

//! Parsing and checking the input, and reducing it to what the derive needs.

use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Fields, Generics, Ident, Member, Path, Type, parse_quote};

use crate::Errors;
use crate::attributes::{Bound, ContainerOptions, FieldOptions, VariantOptions};

/// The struct or enum that the derive is applied to.
pub struct Container<'a> {
    pub name: &'a Ident,
    pub generics: &'a Generics,
    /// The path of the `axtree` crate.
    pub crate_path: Path,
    pub bound: Option<Bound>,
    /// A struct is treated as a single variant without a name.
    pub variants: Vec<Variant<'a>>,
}

pub struct Variant<'a> {
    pub name: Option<&'a Ident>,
    pub bound: Option<Bound>,
    pub fields: Vec<Field<'a>>,
}

pub struct Field<'a> {
    pub member: Member,
    pub ty: &'a Type,
    /// The field's segment in tree paths.
    pub segment: String,
    /// Whether this is a tuple field without a `rename`, whose segment is its position.
    pub positional: bool,
    pub is_static: bool,
    pub bound: Option<Bound>,
}

impl<'a> Container<'a> {
    pub fn read(input: &'a DeriveInput) -> syn::Result<Self> {
        let mut errors = Errors::default();
        let ContainerOptions { crate_path, bound } = ContainerOptions::read(&input.attrs, &mut errors);
        let crate_path = crate_path.unwrap_or_else(|| parse_quote!(::axtree));
        for lifetime in input.generics.lifetimes() {
            errors.at(
                lifetime,
                "a `Tree` cannot have a lifetime parameter; own the arrays instead, since cloning one copies no data",
            );
        }
        let variants = match &input.data {
            Data::Struct(data) => vec![Variant { name: None, bound: None, fields: fields(&data.fields, &mut errors) }],
            Data::Enum(data) => {
                let read = |variant: &'a syn::Variant| {
                    let VariantOptions { bound } = VariantOptions::read(&variant.attrs, &mut errors);
                    Variant { name: Some(&variant.ident), bound, fields: fields(&variant.fields, &mut errors) }
                };
                data.variants.iter().map(read).collect()
            }
            Data::Union(data) => {
                errors.at(
                    data.union_token,
                    "a union cannot be a `Tree`, because its active field is unknown; use an enum",
                );
                Vec::new()
            }
        };
        errors.0.map_or(Ok(Self { name: &input.ident, generics: &input.generics, crate_path, bound, variants }), Err)
    }
}

/// Reads the fields of one variant, and checks that their path segments are distinct.
fn fields<'a>(syntax: &'a Fields, errors: &mut Errors) -> Vec<Field<'a>> {
    let mut fields: Vec<Field> = Vec::new();
    for (field, member) in syntax.iter().zip(syntax.members()) {
        let FieldOptions { is_static, rename, bound } = FieldOptions::read(&field.attrs, errors);
        let segment = match (&rename, &member) {
            (Some(name), _) => name.value(),
            (None, Member::Named(name)) => name.unraw().to_string(),
            (None, Member::Unnamed(position)) => position.index.to_string(),
        };
        if fields.iter().any(|earlier| earlier.segment == segment) {
            let message = format!("two fields have the path segment `{segment}`; rename one of them");
            match &rename {
                Some(name) => errors.at(name, message),
                None => errors.at(field, message),
            }
        }
        let positional = rename.is_none() && field.ident.is_none();
        fields.push(Field { member, ty: &field.ty, segment, positional, is_static, bound });
    }
    fields
}

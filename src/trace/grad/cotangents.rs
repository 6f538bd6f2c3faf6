//! Helpers for lists of cotangents or tangents, shared by reverse and forward mode.

use crate::axis::{NameList, Type};
use crate::error::Result;
use crate::ir::{Binary, Graph, Primitive, Reduction};
use crate::trace::value::NamedArray;

/// An optional cotangent or tangent for each of several values. `None` is a symbolic zero.
pub(super) type Cotangents = Vec<Option<NamedArray>>;

/// The type of [`pull_back`](super::pull_back).
pub(super) type PullBack = fn(&Graph, &[NamedArray], &[bool], Cotangents) -> Result<(Vec<NamedArray>, Cotangents)>;

/// Whether derivatives flow through a result of `primitive` that has the type `ty`.
pub(super) fn carries_gradient(primitive: &Primitive, ty: &Type) -> bool {
    ty.dtype().is_float() && *primitive != Primitive::StopGradient
}

/// Instantiates a symbolic zero with the type of `like`.
pub(super) fn or_zeros(cotangent: Option<NamedArray>, like: &NamedArray) -> Result<NamedArray> {
    cotangent.map_or_else(|| NamedArray::cleared(&like.ty), Ok)
}

/// Adds `term` to `sum`, which is the cotangent of a primal of type `ty`.
pub(super) fn accumulate(sum: &mut Option<NamedArray>, term: &NamedArray, ty: &Type) -> Result<()> {
    // Broadcasts and transposes are undone here, so that the individual rules can ignore them.
    let extra: NameList = term.ty.names().filter(|&name| !ty.has(name)).collect();
    let term = term.reduce(Reduction::Sum, &extra)?.expanded(ty.axes())?;
    *sum = Some(sum.take().map_or(Ok(term.clone()), |sum| sum.binary(Binary::Add, &term))?);
    Ok(())
}

/// Keeps only the marked `cotangents`, and instantiates symbolic zeros with the types of the primals `values`.
pub(super) fn pack(
    cotangents: &[Option<NamedArray>],
    values: &[NamedArray],
    marks: &[bool],
) -> Result<Vec<NamedArray>> {
    let marked = cotangents.iter().zip(values).zip(marks).filter(|(_, marked)| **marked);
    marked.map(|((cotangent, value), _)| or_zeros(cotangent.clone(), value)).collect()
}

/// The inverse of [`pack`]: unmarked positions become `None`.
pub(super) fn unpack(packed: impl IntoIterator<Item = NamedArray>, marks: &[bool]) -> Cotangents {
    let mut packed = packed.into_iter();
    marks.iter().map(|&marked| if marked { packed.next() } else { None }).collect()
}

/// Marks the cotangents that are not symbolic zeros.
pub(super) fn present(cotangents: &[Option<NamedArray>]) -> Vec<bool> {
    cotangents.iter().map(Option::is_some).collect()
}

//! What both modes need to handle lists of cotangents or tangents.

use crate::axis::{NameList, Type};
use crate::error::Result;
use crate::ir::{Binary, Graph, Primitive, Reduction};
use crate::trace::value::NamedArray;

/// A cotangent, or a tangent, for each of some values; `None` is zero.
pub(super) type Cotangents = Vec<Option<NamedArray>>;

/// The type of [`pull_back`](super::pull_back).
pub(super) type PullBack = fn(&Graph, &[NamedArray], &[bool], Cotangents) -> Result<(Vec<NamedArray>, Cotangents)>;

pub(super) fn carries_gradient(primitive: &Primitive, ty: &Type) -> bool {
    ty.dtype().is_float() && *primitive != Primitive::StopGradient
}

pub(super) fn or_zeros(cotangent: Option<NamedArray>, like: &NamedArray) -> Result<NamedArray> {
    cotangent.map_or_else(|| NamedArray::cleared(&like.ty), Ok)
}

/// Adds `term` to `sum`, which belongs to a value of type `ty`.
pub(super) fn accumulate(sum: &mut Option<NamedArray>, term: &NamedArray, ty: &Type) -> Result<()> {
    // Undoing broadcasts and reorderings here means that no rule has to.
    let extra: NameList = term.ty.names().filter(|&name| !ty.has(name)).collect();
    let term = term.reduce(Reduction::Sum, &extra)?.expanded(ty.axes())?;
    *sum = Some(sum.take().map_or(Ok(term.clone()), |sum| sum.binary(Binary::Add, &term))?);
    Ok(())
}

/// The marked ones among `cotangents`, with zeros like `values` where there is none.
pub(super) fn pack(
    cotangents: &[Option<NamedArray>],
    values: &[NamedArray],
    marks: &[bool],
) -> Result<Vec<NamedArray>> {
    let marked = cotangents.iter().zip(values).zip(marks).filter(|(_, marked)| **marked);
    marked.map(|((cotangent, value), _)| or_zeros(cotangent.clone(), value)).collect()
}

/// The opposite of [`pack`].
pub(super) fn unpack(packed: impl IntoIterator<Item = NamedArray>, marks: &[bool]) -> Cotangents {
    let mut packed = packed.into_iter();
    marks.iter().map(|&marked| if marked { packed.next() } else { None }).collect()
}

pub(super) fn present(cotangents: &[Option<NamedArray>]) -> Vec<bool> {
    cotangents.iter().map(Option::is_some).collect()
}

//! The VJP rules of product reductions, cumulative maxima and scatters, where one element's cotangent depends on the
//! other elements.

use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Binary::{And, Div, Max, Mul};
use crate::ir::{Compare, Margin, ScatterMode};
use crate::trace::build::{barrier, concatenate, iota};
use crate::trace::value::NamedArray;

/// The derivative for each factor is the product of the other factors. Dividing the full product by the factor would
/// fail at zero.
pub(super) fn product(x: &NamedArray, names: &[Name], ct: &NamedArray) -> Result<NamedArray> {
    let axes = names.iter().map(|name| x.ty.axis(name.as_str())).collect::<Result<AxisList>>()?;
    let flat = names[0].sized(axes.iter().map(Axis::size).product());
    let wide = x.ty.dtype().accumulator();
    let others = product_of_others(&x.convert(wide)?.reshaped(names, &[flat])?, flat)?;
    others.reshaped(&[flat.name], &axes)?.binary(Mul, &ct.convert(wide)?)?.convert(x.ty.dtype())
}

/// For each element, the product of all others along `axis`. The elements are paired up, and each one's result is its
/// partner times the product of all other pairs, which is computed recursively.
fn product_of_others(x: &NamedArray, axis: Axis) -> Result<NamedArray> {
    if axis.size <= 1 {
        return x.constant(1)?.expanded(x.ty.axes());
    }
    let half = axis.name.sized(axis.size.div_ceil(2));
    let even = x.padded(&[Margin { axis: axis.name, before: 0, after: axis.size % 2, spacing: 1 }], 1)?;
    let (left, right) = (even.sliced(half, 0)?, even.sliced(half, half.size)?);
    let others = product_of_others(&left.binary(Mul, &right)?, half)?;
    concatenate(axis.name, &[&others.binary(Mul, &right)?, &others.binary(Mul, &left)?])?.sliced(axis, 0)
}

/// The cotangent of each running maximum goes to the entry that first reached that maximum.
pub(super) fn cumulative_max(x: &NamedArray, name: Name, ct: &NamedArray) -> Result<NamedArray> {
    let axis = x.ty.axis(name.as_str())?;
    // The maxima are materialized and compared with each other, because XLA may compute `x` twice with different
    // rounding.
    let maxima = barrier(&[&x.detached()?.cumulative_max(name)?.materialized()?])?.remove(0);
    let earlier = maxima.padded(&[Margin { axis: name, before: 1, after: 0, spacing: 1 }], 0)?.sliced(axis, 0)?;
    let positions = iota(axis, if i32::try_from(axis.size).is_ok() { DType::I32 } else { DType::I64 })?;
    let records = maxima.compare(Compare::Gt, &earlier)?.select(&positions, &positions.constant(0)?)?;
    NamedArray::cleared(&x.ty)?.scatter(name, ScatterMode::Add, &records.cumulative_max(name)?, ct)
}

/// Gathers `x` at `positions`, with zero for out-of-range positions, because a scatter drops those updates.
pub(super) fn gather_inside(x: &NamedArray, name: Name, positions: &NamedArray) -> Result<NamedArray> {
    let bound = |op, bound| positions.compare(op, &positions.constant(bound)?);
    let inside = bound(Compare::Ge, 0)?.binary(And, &bound(Compare::Lt, x.ty.axis(name.as_str())?.size)?)?;
    inside.select(&x.gather(name, positions)?, &x.constant(0)?)
}

/// The VJP of a min or max scatter. The original entry and the updates that equal the result share its cotangent
/// equally, as in JAX.
pub(super) fn scatter_extreme(
    name: Name,
    mode: ScatterMode,
    args: &[NamedArray],
    index: usize,
    ct: &NamedArray,
) -> Result<NamedArray> {
    let (positions, dtype) = (&args[1], ct.ty.dtype());
    // XLA may compute an operand twice with different rounding, unless it is materialized first.
    let materialized = barrier(&[&args[0].detached()?.materialized()?, &args[2].detached()?.materialized()?])?;
    let (x, updates, wide) = (&materialized[0], &materialized[1], dtype.accumulator());
    let result = x.scatter(name, mode, positions, updates)?;
    let kept = x.compare(Compare::Eq, &result)?;
    let won = updates.compare(Compare::Eq, &result.gather(name, positions)?)?;
    let winners = kept.convert(wide)?.scatter(name, ScatterMode::Add, positions, &won.convert(wide)?)?;
    let share = ct.convert(wide)?.binary(Div, &winners.with(Max, 1)?)?.convert(dtype)?;
    match index {
        0 => kept.select(&share, &ct.constant(0)?),
        _ => won.select(&gather_inside(&share, name, positions)?, &ct.constant(0)?),
    }
}

//! The VJP rule of each primitive that has no subgraphs.
//!
//! In these rules, `x` is the operand that is differentiated, `y` is the result, and `ct` is the result's cotangent.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::{selecting, windows};
use crate::axis::{AxisList, Name, NameList};
use crate::error::Result;
use crate::ir::Binary::{Add, And, Div, Max, Min, Mul, Pow, Rem, Sub};
use crate::ir::{Binary, Compare, Primitive, Product, Reduction, ScatterMode, Unary};
use crate::trace::build::concatenate;
use crate::trace::value::NamedArray;

/// Computes the cotangent of operand number `index` from the `cotangents` of the `results`.
///
/// It may have more or fewer axes than the operand. It must be linear in `cotangents`, because forward mode transposes
/// it.
pub(super) fn cotangent(
    primitive: &Primitive,
    args: &[NamedArray],
    index: usize,
    results: &[NamedArray],
    cotangents: &[NamedArray],
) -> Result<Option<NamedArray>> {
    let (x, y, ct) = (&args[index], &results[0], &cotangents[0]);
    let zero = || ct.constant(0);
    let axes_of = |array: &NamedArray, names: &[Name]| {
        names.iter().map(|name| array.ty.axis(name.as_str())).collect::<Result<AxisList>>()
    };
    let starts = |first: usize| args[first..].iter().collect::<Vec<_>>();
    Ok(Some(match primitive {
        Primitive::Unary(op) => return unary(*op, x, y, ct),
        Primitive::Binary(op) => return binary(*op, &args[0], &args[1], index == 0, y, ct),
        Primitive::Select if index == 1 => args[0].select(ct, &zero()?)?,
        Primitive::Select => args[0].select(&zero()?, ct)?,
        Primitive::Convert(_) => ct.convert(x.ty.dtype())?,
        Primitive::Broadcast(_) | Primitive::Reduce(Reduction::Sum, _) | Primitive::Materialize => ct.clone(),
        Primitive::Barrier => cotangents[index].clone(),
        Primitive::Rename(pairs) => ct.renamed(&pairs.iter().map(|&(old, new)| (new, old)).collect::<Vec<_>>())?,
        Primitive::Reshape { from, to } => {
            ct.reshaped(&to.iter().map(|axis| axis.name).collect::<NameList>(), &axes_of(x, from)?)?
        }
        Primitive::Reduce(Reduction::Product, names) => selecting::product(x, names, ct)?,
        // Elements that tie for the maximum or minimum share the cotangent equally.
        Primitive::Reduce(op, names) => {
            let wide = x.ty.dtype().accumulator();
            let hits = x.is_extreme(*op, names)?.convert(wide)?;
            let share = ct.convert(wide)?.binary(Div, &hits.reduce(Reduction::Sum, names)?)?;
            hits.binary(Mul, &share)?.convert(x.ty.dtype())?
        }
        Primitive::Dot(product) => dot_cotangent(product, x, &args[1 - index], ct)?,
        Primitive::Convolution(conv) => windows::convolution(conv, args, index, ct)?,
        Primitive::Pool(op, windows) => return windows::pool(*op, windows, args, index, ct),
        Primitive::Pad(margins, _) => windows::pad(margins, x, ct)?,
        Primitive::Slice { axis, start, step: step @ 2.. } => {
            ct.padded(&[windows::margin_within(&x.ty, &ct.ty, axis.name, *start, *step)?], 0)?
        }
        Primitive::Slice { axis, start, .. } => {
            let margin = |size| NamedArray::cleared(&x.ty.resized(axis.name.sized(size))?);
            let after = x.ty.axis(axis.name())?.size - start - axis.size;
            concatenate(axis.name, &[&margin(*start)?, ct, &margin(after)?])?
        }
        Primitive::Concatenate(name) => {
            let before = args[..index].iter().map(|part| Ok(part.ty.axis(name.as_str())?.size));
            ct.sliced(x.ty.axis(name.as_str())?, before.sum::<Result<usize>>()?)?
        }
        Primitive::Shard(constraint) => ct.constrained(constraint.clone())?,
        Primitive::Reverse(name) => ct.reversed(*name)?,
        Primitive::CumulativeSum { axis, reverse } => ct.cumulative_sum(*axis, !reverse)?,
        Primitive::CumulativeMax(name) => selecting::cumulative_max(x, *name, ct)?,
        Primitive::Gather(name) => NamedArray::cleared(&x.ty)?.scatter(*name, ScatterMode::Add, &args[1], ct)?,
        Primitive::Scatter(name, _) if ct.ty.axis(name.as_str())?.size == 0 => return Ok(None),
        Primitive::Scatter(name, mode @ (ScatterMode::Min | ScatterMode::Max)) => {
            selecting::scatter_extreme(*name, *mode, args, index, ct)?
        }
        Primitive::Scatter(_, ScatterMode::Add) if index == 0 => ct.clone(),
        Primitive::Scatter(name, mode) if index == 0 => ct.scatter(*name, *mode, &args[1], &zero()?)?,
        Primitive::Scatter(name, _) => selecting::gather_inside(ct, *name, &args[1])?,
        Primitive::DynamicSlice(axes) => {
            let names: NameList = axes.iter().map(|axis| axis.name).collect();
            NamedArray::cleared(&x.ty)?.with_window(&names, ct, &starts(1))?
        }
        Primitive::DynamicUpdate(names) if index == 0 => {
            ct.with_window(names, &NamedArray::cleared(&args[1].ty)?, &starts(2))?
        }
        Primitive::DynamicUpdate(names) => ct.window(&axes_of(x, names)?, &starts(2))?,
        // These have no gradient, or are handled by the caller.
        Primitive::Constant(..)
        | Primitive::Iota(..)
        | Primitive::Compare(_)
        | Primitive::Bitcast(_)
        | Primitive::ArgExtreme { .. }
        | Primitive::Argsort(_)
        | Primitive::TopK(_)
        | Primitive::StopGradient
        | Primitive::Effect(_)
        | Primitive::Linalg(..)
        | Primitive::Control(_) => return Ok(None),
    }))
}

/// The cotangent of the operand `x` of a dot product, computed with that product's dtype and precision.
fn dot_cotangent(product: &Product, x: &NamedArray, other: &NamedArray, ct: &NamedArray) -> Result<NamedArray> {
    let other = &other.convert(product.dtype)?;
    let summed = other.ty.names().filter(|&name| !x.ty.has(name)).collect();
    // The factor that has the leading free axis of `x` goes on the left, which avoids a transpose.
    let leading = x.ty.names().find(|&name| ct.ty.has(name) != other.ty.has(name));
    let (left, right) = if leading.is_some_and(|name| other.ty.has(name)) { (other, ct) } else { (ct, other) };
    left.product(right, Product { summed, ..*product })?.convert(x.ty.dtype())
}

fn unary(op: Unary, x: &NamedArray, y: &NamedArray, ct: &NamedArray) -> Result<Option<NamedArray>> {
    let one_minus = |y: &NamedArray| y.constant(1)?.binary(Sub, y);
    let derivative = match op {
        Unary::Neg => return ct.unary(Unary::Neg).map(Some),
        Unary::Log => return ct.binary(Div, x).map(Some),
        Unary::Log1p => return ct.binary(Div, &x.with(Add, 1)?).map(Some),
        Unary::Abs => x.compare(Compare::Ge, &x.constant(0)?)?.select(&x.constant(1)?, &x.constant(-1)?)?,
        Unary::Exp => y.clone(),
        Unary::Expm1 => y.with(Add, 1)?,
        Unary::Sqrt => y.constant(0.5)?.binary(Div, y)?,
        Unary::Rsqrt => y.binary(Div, x)?.with(Mul, -0.5)?,
        Unary::Tanh => one_minus(y)?.binary(Mul, &y.with(Add, 1)?)?,
        Unary::Sin => x.unary(Unary::Cos)?,
        Unary::Cos => x.unary(Unary::Sin)?.unary(Unary::Neg)?,
        Unary::Tan => y.binary(Mul, y)?.with(Add, 1)?,
        Unary::Sigmoid => y.binary(Mul, &one_minus(y)?)?,
        Unary::Erf => x.binary(Mul, x)?.unary(Unary::Neg)?.unary(Unary::Exp)?.with(Mul, FRAC_2_SQRT_PI)?,
        Unary::ErfInv => y.binary(Mul, y)?.unary(Unary::Exp)?.with(Mul, 1.0 / FRAC_2_SQRT_PI)?,
        Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Not => return Ok(None),
    };
    ct.binary(Mul, &derivative).map(Some)
}

fn binary(
    op: Binary,
    a: &NamedArray,
    b: &NamedArray,
    is_left: bool,
    y: &NamedArray,
    ct: &NamedArray,
) -> Result<Option<NamedArray>> {
    let (operand, other) = if is_left { (a, b) } else { (b, a) };
    // Avoids 0 * infinity in the derivative of a power at zero.
    let one_where_zero =
        |test: &NamedArray, x: &NamedArray| test.compare(Compare::Eq, &x.constant(0)?)?.select(&x.constant(1)?, x);
    let derivative = match (op, is_left) {
        (Add, _) | (Sub | Rem, true) => return Ok(Some(ct.clone())),
        // Summing first leaves fewer elements to negate, as when a norm subtracts the mean.
        (Sub, false) if b.axes().len() < ct.axes().len() => {
            let broadcast_axes: NameList = ct.ty.names().filter(|&name| !b.ty.has(name)).collect();
            return ct.constant(0)?.binary(Sub, &ct.reduce(Reduction::Sum, &broadcast_axes)?).map(Some);
        }
        (Sub, false) => return ct.unary(Unary::Neg).map(Some),
        (Div, true) => return ct.binary(Div, b).map(Some),
        (Mul, _) => other.clone(),
        (Div, false) => y.binary(Div, b)?.unary(Unary::Neg)?,
        (Rem, false) => y.binary(Sub, a)?.binary(Div, b)?.unary(Unary::Round)?,
        (Pow, true) => a.binary(Pow, &one_where_zero(b, b)?.with(Sub, 1)?)?.binary(Mul, b)?,
        (Pow, false) => y.binary(Mul, &one_where_zero(a, a)?.unary(Unary::Log)?)?,
        (Binary::Atan2, _) => {
            // The squares of 16-bit floats overflow easily, so they are computed in a wider dtype.
            let wide = a.ty.dtype().accumulator();
            let (a, b) = (a.convert(wide)?, b.convert(wide)?);
            let squares = a.binary(Mul, &a)?.binary(Add, &b.binary(Mul, &b)?)?;
            if is_left { b } else { a.unary(Unary::Neg)? }.binary(Div, &squares)?.convert(ct.ty.dtype())?
        }
        // Compare the operands with each other, not with `y`: XLA may have rounded them differently when it computed
        // `y`.
        (Max | Min, _) => {
            let wins = operand.compare(if op == Max { Compare::Gt } else { Compare::Lt }, other)?;
            let share_of_tie = operand.compare(Compare::Eq, other)?.select(&y.constant(0.5)?, &y.constant(0)?)?;
            wins.select(&y.constant(1)?, &share_of_tie)?
        }
        (And | Binary::Or | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight, _) => return Ok(None),
    };
    ct.binary(Mul, &derivative).map(Some)
}

//! Internal constructors, roughly one for each primitive, like `jax.lax`.
//!
//! They broadcast freely and apply only the IR's shape rules. The stricter rules and friendlier errors of the public
//! operations are in `array`.

use smallvec::SmallVec;

use super::innermost::is_tracing;
use super::precision::current_precision;
use super::stack::apply;
use super::value::NamedArray;
use crate::axis::{Axis, AxisList, Name, Type};
use crate::dtype::{DType, Number};
use crate::error::{Result, ensure};
use crate::ir::{
    Binary, Compare, Convolution, Margin, PoolWindow, Pooling, Primitive, Product, Reduction, ScatterMode, Unary,
};

/// Applies a primitive that has a single result.
fn apply_one(primitive: Primitive, args: &[&NamedArray]) -> Result<NamedArray> {
    Ok(apply(primitive, args)?.swap_remove(0))
}

/// A scalar that is embedded in the program. Use it only for values that are the same in every call.
pub(crate) fn constant(dtype: DType, value: impl Into<Number>) -> Result<NamedArray> {
    let bits = value.into().bits(dtype)?;
    if is_tracing() { apply_one(Primitive::Constant(dtype, bits), &[]) } else { Ok(NamedArray::from_bits(dtype, bits)) }
}

pub(crate) fn iota(axis: Axis, dtype: DType) -> Result<NamedArray> {
    apply_one(Primitive::Iota(axis, dtype), &[])
}

/// Concatenates `parts`, which must not be empty, along `axis`.
pub(crate) fn concatenate(axis: Name, parts: &[&NamedArray]) -> Result<NamedArray> {
    apply_one(Primitive::Concatenate(axis), parts)
}

impl NamedArray {
    /// A constant of this array's dtype.
    pub(crate) fn constant(&self, value: impl Into<Number>) -> Result<Self> {
        constant(self.ty.dtype(), value)
    }

    /// An array of type `ty` whose bits are all zero. Unlike a numeric zero, this also works for keys.
    pub(crate) fn cleared(ty: &Type) -> Result<Self> {
        let zero = match is_tracing() {
            true => apply_one(Primitive::Constant(ty.dtype(), 0), &[])?,
            false => Self::from_bits(ty.dtype(), 0),
        };
        zero.expanded(ty.axes())
    }

    pub(crate) fn unary(&self, op: Unary) -> Result<Self> {
        apply_one(Primitive::Unary(op), &[self])
    }

    pub(crate) fn binary(&self, op: Binary, other: &Self) -> Result<Self> {
        apply_one(Primitive::Binary(op), &[self, other])
    }

    /// Like [`Self::binary`], with a constant as the right operand.
    pub(crate) fn with(&self, op: Binary, value: impl Into<Number>) -> Result<Self> {
        self.binary(op, &self.constant(value)?)
    }

    pub(crate) fn compare(&self, op: Compare, other: &Self) -> Result<Self> {
        apply_one(Primitive::Compare(op), &[self, other])
    }

    pub(crate) fn select(&self, if_true: &Self, if_false: &Self) -> Result<Self> {
        apply_one(Primitive::Select, &[self, if_true, if_false])
    }

    pub(crate) fn convert(&self, dtype: DType) -> Result<Self> {
        if dtype == self.ty.dtype() { Ok(self.clone()) } else { apply_one(Primitive::Convert(dtype), &[self]) }
    }

    pub(crate) fn bitcast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.ty.dtype() { Ok(self.clone()) } else { apply_one(Primitive::Bitcast(dtype), &[self]) }
    }

    /// Broadcasts and transposes this array to exactly `axes`, which must include all its current axes.
    pub(crate) fn expanded(&self, axes: &[Axis]) -> Result<Self> {
        if axes == self.ty.axes() { Ok(self.clone()) } else { apply_one(Primitive::Broadcast(axes.into()), &[self]) }
    }

    /// Moves `axis` to the front, or broadcasts along it if this array does not have it.
    pub(crate) fn led_by(&self, axis: Axis) -> Result<Self> {
        let axes: SmallVec<[Axis; 4]> = [axis].into_iter().chain(self.ty.without(&[axis.name])).collect();
        self.expanded(&axes)
    }

    pub(crate) fn renamed(&self, pairs: &[(Name, Name)]) -> Result<Self> {
        apply_one(Primitive::Rename(pairs.into()), &[self])
    }

    pub(crate) fn reshaped(&self, from: &[Name], to: &[Axis]) -> Result<Self> {
        apply_one(Primitive::Reshape { from: from.into(), to: to.into() }, &[self])
    }

    pub(crate) fn reduce(&self, op: Reduction, axes: &[Name]) -> Result<Self> {
        if axes.is_empty() { Ok(self.clone()) } else { apply_one(Primitive::Reduce(op, axes.into()), &[self]) }
    }

    /// A mask of the elements that equal the maximum or minimum along `axes`.
    ///
    /// XLA may compute a value once for the reduction and again for the comparison, with different rounding, and then
    /// no element is equal. So the operand is materialized, and both read the same buffer.
    pub(crate) fn is_extreme(&self, op: Reduction, axes: &[Name]) -> Result<Self> {
        let stored = barrier(&[&self.detached()?.materialized()?])?.remove(0);
        stored.compare(Compare::Eq, &stored.reduce(op, axes)?)
    }

    pub(crate) fn arg_extreme(&self, axis: Name, greatest: bool) -> Result<Self> {
        apply_one(Primitive::ArgExtreme { axis, greatest }, &[self])
    }

    /// Contracts over `axes` in the operands' dtype, at the precision that `with_precision` has set.
    pub(crate) fn contract(&self, other: &Self, axes: &[Name]) -> Result<Self> {
        self.product(other, Product { summed: axes.into(), dtype: self.ty.dtype(), precision: current_precision() })
    }

    pub(crate) fn product(&self, other: &Self, product: Product) -> Result<Self> {
        apply_one(Primitive::Dot(product), &[self, other])
    }

    /// Takes `axis.size` consecutive entries, beginning at `start`.
    pub(crate) fn sliced(&self, axis: Axis, start: usize) -> Result<Self> {
        self.strided(axis, start, 1)
    }

    /// Takes `axis.size` entries, beginning at `start`, with a stride of `step`.
    pub(crate) fn strided(&self, axis: Axis, start: usize, step: usize) -> Result<Self> {
        let step = if axis.size > 1 { step } else { 1 };
        if (start, step) == (0, 1) && self.ty.axes().contains(&axis) {
            return Ok(self.clone());
        }
        apply_one(Primitive::Slice { axis, start, step }, &[self])
    }

    pub(crate) fn padded(&self, margins: &[Margin], value: impl Into<Number>) -> Result<Self> {
        if margins.iter().all(|margin| (margin.before, margin.after, margin.spacing) == (0, 0, 1)) {
            return Ok(self.clone());
        }
        apply_one(Primitive::Pad(margins.into(), value.into().bits(self.ty.dtype())?), &[self])
    }

    pub(crate) fn convolved(&self, kernel: &Self, conv: Convolution) -> Result<Self> {
        apply_one(Primitive::Convolution(conv), &[self, kernel])
    }

    pub(crate) fn pooled(&self, op: Pooling, windows: &[PoolWindow], values: Option<&Self>) -> Result<Self> {
        apply_one(Primitive::Pool(op, windows.into()), &[&[self], values.as_slice()].concat())
    }

    pub(crate) fn reversed(&self, axis: Name) -> Result<Self> {
        apply_one(Primitive::Reverse(axis), &[self])
    }

    pub(crate) fn cumulative_sum(&self, axis: Name, reverse: bool) -> Result<Self> {
        apply_one(Primitive::CumulativeSum { axis, reverse }, &[self])
    }

    pub(crate) fn cumulative_max(&self, axis: Name) -> Result<Self> {
        apply_one(Primitive::CumulativeMax(axis), &[self])
    }

    /// The indices of the `top.size` largest entries.
    pub(crate) fn top_positions(&self, top: Axis) -> Result<Self> {
        apply_one(Primitive::TopK(top), &[self])
    }

    /// The indices that sort this array along `axis`.
    pub(crate) fn sorting_order(&self, axis: Name) -> Result<Self> {
        apply_one(Primitive::Argsort(axis), &[self])
    }

    pub(crate) fn gather(&self, axis: Name, index: &Self) -> Result<Self> {
        apply_one(Primitive::Gather(axis), &[self, index])
    }

    pub(crate) fn scatter(&self, axis: Name, mode: ScatterMode, index: &Self, updates: &Self) -> Result<Self> {
        apply_one(Primitive::Scatter(axis, mode), &[self, index, updates])
    }

    /// A dynamic slice with the sizes of `axes`. A start that is not a scalar gives each of its entries a separate
    /// slice, and any of its axes that this array lacks go first in the result.
    pub(crate) fn window(&self, axes: &[Axis], starts: &[&Self]) -> Result<Self> {
        let (fixed, varying): (Vec<_>, Vec<_>) =
            axes.iter().zip(starts).partition(|(_, start)| start.ty.axes().is_empty());
        let (parts, args): (AxisList, Vec<&Self>) = fixed.into_iter().map(|(part, start)| (*part, *start)).unzip();
        let window = apply_one(Primitive::DynamicSlice(parts), &[&[self], &args[..]].concat())?;
        varying.into_iter().try_fold(window, |x, (&part, start)| x.window_of_rows(part, start))
    }

    /// A dynamic slice along one axis whose start differs from row to row, written as a gather.
    fn window_of_rows(&self, part: Axis, start: &Self) -> Result<Self> {
        let whole = self.ty.axis(part.name())?;
        ensure!(
            part.size <= whole.size,
            Axis,
            "a window of {part} does not fit into {whole}; use a window no larger than the axis"
        );
        let mut axes: AxisList = start.ty.axes().iter().copied().filter(|axis| !self.ty.has(axis.name)).collect();
        axes.extend_from_slice(self.ty.resized(part)?.axes());
        if part.size == 0 {
            return self.sliced(part, 0)?.expanded(&axes);
        }
        let start = start.with(Binary::Max, 0)?.with(Binary::Min, whole.size - part.size)?;
        self.gather(part.name, &start.binary(Binary::Add, &iota(part, start.ty.dtype())?)?)?.expanded(&axes)
    }

    /// A dynamic update: this array with `update` written at `starts` along `axes`.
    pub(crate) fn with_window(&self, axes: &[Name], update: &Self, starts: &[&Self]) -> Result<Self> {
        apply_one(Primitive::DynamicUpdate(axes.into()), &[&[self, update], starts].concat())
    }

    /// Forces XLA to write this array to a buffer, instead of fusing it into its consumers.
    pub(crate) fn materialized(&self) -> Result<Self> {
        apply_one(Primitive::Materialize, &[self])
    }

    /// Stops the gradient.
    pub(crate) fn detached(&self) -> Result<Self> {
        apply_one(Primitive::StopGradient, &[self])
    }
}

/// Passes the arrays through an optimization barrier.
pub(crate) fn barrier(arrays: &[&NamedArray]) -> Result<Vec<NamedArray>> {
    Ok(apply(Primitive::Barrier, arrays)?.into_vec())
}

//! One function for each primitive. They broadcast freely and take names on trust: the rules and
//! messages that users meet are in `array`.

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

fn apply_one(primitive: Primitive, args: &[&NamedArray]) -> Result<NamedArray> {
    Ok(apply(primitive, args)?.swap_remove(0))
}

/// A scalar that is part of the program, for values that do not change from call to call.
pub(crate) fn constant(dtype: DType, value: impl Into<Number>) -> Result<NamedArray> {
    let bits = value.into().bits(dtype)?;
    if is_tracing() { apply_one(Primitive::Constant(dtype, bits), &[]) } else { Ok(NamedArray::from_bits(dtype, bits)) }
}

pub(crate) fn iota(axis: Axis, dtype: DType) -> Result<NamedArray> {
    apply_one(Primitive::Iota(axis, dtype), &[])
}

/// `parts` must not be empty.
pub(crate) fn concatenate(axis: Name, parts: &[&NamedArray]) -> Result<NamedArray> {
    apply_one(Primitive::Concatenate(axis), parts)
}

impl NamedArray {
    /// A constant of this array's dtype.
    pub(crate) fn constant(&self, value: impl Into<Number>) -> Result<Self> {
        constant(self.ty.dtype(), value)
    }

    /// An array of `ty` with every bit clear.
    pub(crate) fn cleared(ty: &Type) -> Result<Self> {
        match is_tracing() {
            true => apply_one(Primitive::Constant(ty.dtype(), 0), &[]),
            false => Ok(Self::from_bits(ty.dtype(), 0)),
        }?
        .expanded(ty.axes())
    }

    pub(crate) fn unary(&self, op: Unary) -> Result<Self> {
        apply_one(Primitive::Unary(op), &[self])
    }

    pub(crate) fn binary(&self, op: Binary, other: &Self) -> Result<Self> {
        apply_one(Primitive::Binary(op), &[self, other])
    }

    /// [`Self::binary`] with a constant on the right.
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

    /// This array with exactly `axes`, which include its own.
    pub(crate) fn expanded(&self, axes: &[Axis]) -> Result<Self> {
        if axes == self.ty.axes() { Ok(self.clone()) } else { apply_one(Primitive::Broadcast(axes.into()), &[self]) }
    }

    /// This array with `axis` in front: moved there, or added.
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

    /// Where the elements equal their maximum or minimum along `axes`.
    ///
    /// XLA may compute a value once for the reduction and again for the comparison, with different
    /// rounding, and then nothing is equal. So both read it from memory.
    pub(crate) fn is_extreme(&self, op: Reduction, axes: &[Name]) -> Result<Self> {
        let stored = barrier(&[&self.detached()?.materialized()?])?.remove(0);
        stored.compare(Compare::Eq, &stored.reduce(op, axes)?)
    }

    pub(crate) fn arg_extreme(&self, axis: Name, greatest: bool) -> Result<Self> {
        apply_one(Primitive::ArgExtreme { axis, greatest }, &[self])
    }

    /// A product in the operands' dtype, at the precision that the user has chosen.
    pub(crate) fn contract(&self, other: &Self, axes: &[Name]) -> Result<Self> {
        self.product(other, Product { summed: axes.into(), dtype: self.ty.dtype(), precision: current_precision() })
    }

    pub(crate) fn product(&self, other: &Self, product: Product) -> Result<Self> {
        apply_one(Primitive::Dot(product), &[self, other])
    }

    /// `axis.size` entries from `start`.
    pub(crate) fn sliced(&self, axis: Axis, start: usize) -> Result<Self> {
        self.strided(axis, start, 1)
    }

    /// `axis.size` entries from `start`, `step` apart.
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

    pub(crate) fn top_positions(&self, top: Axis) -> Result<Self> {
        apply_one(Primitive::TopK(top), &[self])
    }

    pub(crate) fn sorting_order(&self, axis: Name) -> Result<Self> {
        apply_one(Primitive::Argsort(axis), &[self])
    }

    pub(crate) fn gather(&self, axis: Name, index: &Self) -> Result<Self> {
        apply_one(Primitive::Gather(axis), &[self, index])
    }

    pub(crate) fn scatter(&self, axis: Name, mode: ScatterMode, index: &Self, updates: &Self) -> Result<Self> {
        apply_one(Primitive::Scatter(axis, mode), &[self, index, updates])
    }

    /// A start that has axes gives each of their entries its own window. Those that are new go first.
    pub(crate) fn window(&self, axes: &[Axis], starts: &[&Self]) -> Result<Self> {
        let (fixed, varying): (Vec<_>, Vec<_>) =
            axes.iter().zip(starts).partition(|(_, start)| start.ty.axes().is_empty());
        let (parts, args): (AxisList, Vec<&Self>) = fixed.into_iter().map(|(part, start)| (*part, *start)).unzip();
        let window = apply_one(Primitive::DynamicSlice(parts), &[&[self], &args[..]].concat())?;
        varying.into_iter().try_fold(window, |x, (&part, start)| x.window_of_rows(part, start))
    }

    fn window_of_rows(&self, part: Axis, start: &Self) -> Result<Self> {
        let whole = self.ty.axis(part.name())?;
        ensure!(part.size <= whole.size, Axis, "a window of {part} does not fit into {whole}");
        let mut axes: AxisList = start.ty.axes().iter().copied().filter(|axis| !self.ty.has(axis.name)).collect();
        axes.extend_from_slice(self.ty.resized(part)?.axes());
        if part.size == 0 {
            return self.sliced(part, 0)?.expanded(&axes);
        }
        let start = start.with(Binary::Max, 0)?.with(Binary::Min, whole.size - part.size)?;
        self.gather(part.name, &start.binary(Binary::Add, &iota(part, start.ty.dtype())?)?)?.expanded(&axes)
    }

    pub(crate) fn with_window(&self, axes: &[Name], update: &Self, starts: &[&Self]) -> Result<Self> {
        apply_one(Primitive::DynamicUpdate(axes.into()), &[&[self, update], starts].concat())
    }

    pub(crate) fn materialized(&self) -> Result<Self> {
        apply_one(Primitive::Materialize, &[self])
    }

    pub(crate) fn detached(&self) -> Result<Self> {
        apply_one(Primitive::StopGradient, &[self])
    }
}

/// The same arrays, behind a wall that XLA does not optimize across.
pub(crate) fn barrier(arrays: &[&NamedArray]) -> Result<Vec<NamedArray>> {
    Ok(apply(Primitive::Barrier, arrays)?.into_vec())
}

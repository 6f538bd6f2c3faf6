//! Convolution, pooling and padding: their parameters and shape rules.

use strum::{IntoStaticStr, VariantNames};

use super::product::Precision;
use crate::axis::{Axis, AxisList, Name, NameList, Type};
use crate::error::{Result, ensure};

/// A convolution: a `Dot` of `(x, kernel)` at each position of a sliding window.
///
/// Apart from the spatial and summed axes, the axes that only `x` has are the batch, those that only the kernel has are
/// the output channels, and those that both have are groups. With this definition, both gradients are again
/// convolutions, in which the axes have exchanged roles.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub slides: Vec<Slide>,
    pub summed: NameList,
    pub precision: Precision,
    /// Whether the kernel is reversed along its spatial axes.
    pub flipped: bool,
    /// Whether the groups are lowered as XLA's `batch_group_count` instead of its `feature_group_count`. The result is
    /// the same, but only this form reaches cuDNN's kernels for the gradient of a grouped kernel.
    pub groups_in_batch: bool,
}

/// How a kernel moves along one spatial axis.
///
/// `y[i] = Σ x[(i * stride + k * dilation - before) / spacing] * kernel[k]`, summed over the `k` for which that entry
/// of `x` exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slide {
    /// The axis, with its size in the result.
    pub output: Axis,
    pub stride: usize,
    pub dilation: usize,
    /// The input dilation: the entries of `x` are placed this far apart, with zeros in between.
    pub spacing: usize,
    /// The padding before the first entry. Negative padding crops.
    pub before: i64,
}

/// The length covered by `count` entries that are `distance` apart. Saturates instead of overflowing.
pub(crate) fn extent(count: usize, distance: usize) -> usize {
    count.checked_sub(1).map_or(0, |gaps| gaps.saturating_mul(distance).saturating_add(1))
}

impl Slide {
    /// The padding after an input axis of `size` entries, for a kernel of `taps` entries. It may be negative.
    ///
    /// With a stride, several amounts give the same result. This picks the one closest to `before`, because cuDNN needs
    /// no padded copy when the padding is symmetric.
    pub fn after(&self, size: usize, taps: usize) -> i64 {
        let covered = extent(self.output.size, self.stride) + extent(taps, self.dilation) - 1;
        let least = covered as i64 - extent(size, self.spacing) as i64 - self.before;
        self.before.clamp(least, least + self.stride as i64 - 1)
    }

    /// The slide of the transposed convolution, which maps the result back to `input` with a flipped kernel of `taps`
    /// entries.
    pub fn transposed(self, input: Axis, taps: usize) -> Self {
        let before = extent(taps, self.dilation) as i64 - 1 - self.before;
        Self { output: input, stride: self.spacing, spacing: self.stride, before, ..self }
    }
}

impl Convolution {
    pub fn is_spatial(&self, name: Name) -> bool {
        self.slides.iter().any(|slide| slide.output.name == name)
    }

    /// The spatial axes with the sizes that they have in `axes`, in the order of the slides.
    pub fn spatial(&self, axes: &[Axis]) -> AxisList {
        let find = |slide: &Slide| axes.iter().copied().find(|axis| axis.name == slide.output.name);
        self.slides.iter().filter_map(find).collect()
    }

    /// The group axes: those that the input and the kernel share, and that are neither spatial nor summed.
    pub fn groups(&self, x: &[Axis], kernel: &[Axis]) -> AxisList {
        let is_group =
            |axis: &Axis| kernel.contains(axis) && !self.is_spatial(axis.name) && !self.summed.contains(&axis.name);
        x.iter().copied().filter(is_group).collect()
    }

    /// The entries of `axes` that `others` lacks. For an input and a kernel, these are never spatial or summed axes.
    pub fn only_in(axes: &[Axis], others: &[Axis]) -> AxisList {
        axes.iter().copied().filter(|axis| others.iter().all(|other| other.name != axis.name)).collect()
    }

    /// The output channels go where the first summed axis was, or last if no axis is summed.
    pub(super) fn result_type(&self, x: &Type, kernel: &Type) -> Result<Type> {
        for name in self.slides.iter().map(|slide| slide.output.name).chain(self.summed.iter().copied()) {
            x.axis(name.as_str()).and(kernel.axis(name.as_str()))?;
        }
        for axis in x.axes().iter().filter(|axis| kernel.has(axis.name) && !self.is_spatial(axis.name)) {
            let agrees = kernel.axes().contains(axis);
            ensure!(agrees, Axis, "{x} and the kernel {kernel} disagree about the size of `{}`", axis.name);
        }
        let mut axes: AxisList = x.without(&self.summed).collect();
        let channel_dim = x.names().position(|name| self.summed.contains(&name)).unwrap_or(axes.len());
        axes.insert_from_slice(channel_dim, &Self::only_in(kernel.axes(), x.axes()));
        let resized = |axis: Axis| self.slides.iter().map(|slide| slide.output).find(|output| output.name == axis.name);
        Type::new(axes.into_iter().map(|axis| resized(axis).unwrap_or(axis)), x.dtype())
    }
}

/// The operation that is applied to each window of `x`. There is no padding: every window is entirely inside `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Pooling {
    Sum,
    Max,
    /// Takes `(x, one value for each window)`, and adds each value at the position of its window's first maximum.
    ToMax,
    /// Takes `(x, values shaped like x)`, and reads the value at each window's first maximum. This is the transpose of
    /// `ToMax`.
    AtMax,
}

/// A pooling window along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PoolWindow {
    /// The axis, with the window's size.
    pub window: Axis,
    pub stride: usize,
}

impl Pooling {
    pub(super) fn result_type(self, windows: &[PoolWindow], args: &[&Type]) -> Result<Type> {
        let x = args[0];
        let pooled = windows.iter().try_fold(x.clone(), |ty, PoolWindow { window, stride }| {
            let whole = ty.axis(window.name())?;
            ensure!(
                window.size <= whole.size,
                Axis,
                "a window of {window} does not fit into {whole}; use a smaller window, or add padding"
            );
            ty.resized(window.name.sized((whole.size - window.size) / stride + 1))
        })?;
        let (values, result) = if self == Self::ToMax { (&pooled, x) } else { (x, &pooled) };
        if let Some(operand) = args.get(1) {
            ensure!(operand.same_axes(values), Axis, "expected values with the axes of {values}, found {operand}");
        }
        Ok(result.clone())
    }
}

/// The padding along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Margin {
    pub axis: Name,
    pub before: usize,
    pub after: usize,
    /// The distance between the original entries in the result. With 1, there is no interior padding.
    pub spacing: usize,
}

impl Margin {
    pub fn padded(&self, ty: &Type) -> Result<Type> {
        let inner = extent(ty.axis(self.axis.as_str())?.size, self.spacing);
        ty.resized(self.axis.sized(inner.saturating_add(self.before).saturating_add(self.after)))
    }
}

//! The primitives that slide a window over some axes, and the shapes that they give.

use strum::{IntoStaticStr, VariantNames};

use super::product::Precision;
use crate::axis::{Axis, AxisList, Name, NameList, Type};
use crate::error::{Result, ensure};

/// A `Dot` of `(x, kernel)` at each position of a window.
///
/// Apart from the spatial and summed axes, those of `x` alone are the batch, those of the kernel
/// alone are the output channels, and those of both are groups. So both gradients are convolutions
/// again, in which the axes have traded roles.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub slides: Vec<Slide>,
    pub summed: NameList,
    pub precision: Precision,
    /// Whether the kernel is read backwards.
    pub flipped: bool,
    /// Whether XLA should find the groups in the batch of `x`, and not in its channels. The result is
    /// the same; cuDNN's kernels for the gradient of a grouped kernel are reached only in this form.
    pub groups_in_batch: bool,
}

/// How a kernel moves along one axis: `y[i] = Σ x[(i * stride + k * dilation - before) / spacing] * kernel[k]`,
/// over the positions that `x` has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slide {
    /// The axis, with its size in the result.
    pub output: Axis,
    pub stride: usize,
    pub dilation: usize,
    /// The distance between the entries of `x`, with zeros in between.
    pub spacing: usize,
    pub before: i64,
}

/// The length that `count` entries cover if they lie `distance` apart. It saturates.
pub(crate) fn extent(count: usize, distance: usize) -> usize {
    count.checked_sub(1).map_or(0, |gaps| gaps.saturating_mul(distance).saturating_add(1))
}

impl Slide {
    /// The padding after an axis of `size` entries, which may be negative. A stride leaves a choice, and
    /// cuDNN needs no padded copy if both sides are equal.
    pub fn after(&self, size: usize, taps: usize) -> i64 {
        let covered = extent(self.output.size, self.stride) + extent(taps, self.dilation) - 1;
        let least = covered as i64 - extent(size, self.spacing) as i64 - self.before;
        self.before.clamp(least, least + self.stride as i64 - 1)
    }

    /// The slide that takes the result back to `input`, with a flipped kernel of `taps` entries.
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

    pub fn groups(&self, x: &[Axis], kernel: &[Axis]) -> AxisList {
        let is_group =
            |axis: &Axis| kernel.contains(axis) && !self.is_spatial(axis.name) && !self.summed.contains(&axis.name);
        x.iter().copied().filter(is_group).collect()
    }

    /// The axes of `own` that `other` lacks, which are neither spatial nor summed.
    pub fn only_in(own: &[Axis], other: &[Axis]) -> AxisList {
        own.iter().copied().filter(|axis| other.iter().all(|theirs| theirs.name != axis.name)).collect()
    }

    /// The output channels stand where the first summed axis was, or else last.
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

/// What is done with each window of `x`. The windows lie wholly inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantNames)]
pub(crate) enum Pooling {
    Sum,
    Max,
    /// `(x, one value for each window)`: adds each value where its window has its first maximum.
    ToMax,
    /// `(x, values like x)`: the value where each window has its first maximum. The transpose of `ToMax`.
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
            ensure!(window.size <= whole.size, Axis, "a window of {window} does not fit into {whole}");
            ty.resized(window.name.sized((whole.size - window.size) / stride + 1))
        })?;
        let (values, result) = if self == Self::ToMax { (&pooled, x) } else { (x, &pooled) };
        if let Some(operand) = args.get(1) {
            ensure!(operand.same_axes(values), Axis, "expected values like {values}, found {operand}");
        }
        Ok(result.clone())
    }
}

/// The entries that padding adds along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Margin {
    pub axis: Name,
    pub before: usize,
    pub after: usize,
    /// The distance between the old entries: 1 adds none in between.
    pub spacing: usize,
}

impl Margin {
    pub fn padded(&self, ty: &Type) -> Result<Type> {
        let inner = extent(ty.axis(self.axis.as_str())?.size, self.spacing);
        ty.resized(self.axis.sized(inner.saturating_add(self.before).saturating_add(self.after)))
    }
}

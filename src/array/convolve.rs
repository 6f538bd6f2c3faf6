//! Convolution and pooling.

use super::operation;
use super::window::{Geometry, WindowOptions};
use crate::axis::{Axes, Axis, Name, NameList, Names};
use crate::dtype::{DType, Number};
use crate::error::{Result, bail, ensure, list};
use crate::ir::{Binary, Convolution, Margin, PoolWindow, Pooling, Reduction, Slide};
use crate::trace::{NamedArray, current_precision, iota};

impl NamedArray {
    /// Convolves this array with `kernel` along one to three `spatial` axes, and sums over the input `channels`. As in
    /// other deep learning libraries, the kernel is not flipped.
    ///
    /// The kernel has the spatial axes and the input channels, under the same names as this array. The axes that only
    /// the kernel has are the output channels, and take the place of the input channels in the result. The axes that
    /// only this array has are batch axes. As in [`dot`](Self::dot), any other axis that both have is matched entry by
    /// entry, so a depthwise convolution passes `[]` for `channels`.
    ///
    /// With [`groups`](WindowOptions::groups), the kernel has the input channels of one group and the output channels
    /// of all groups.
    ///
    /// ```
    /// # use axtree::{WindowOptions, prelude::*};
    /// let images = NamedArray::ones([("batch", 2), ("y", 8), ("x", 8), ("channel", 3)], DType::F32)?;
    /// let kernel = NamedArray::ones([("y", 3), ("x", 3), ("channel", 3), ("out", 16)], DType::F32)?;
    /// let halved = images.conv(&kernel, ["y", "x"], "channel", &WindowOptions::new().stride(2).padding(1, 1))?;
    /// assert_eq!(format!("{halved:?}"), "f32[batch=2, y=4, x=4, out=16]");
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if either operand lacks a named axis, the operands disagree about the size of
    ///   a channel or matched axis, there are not one to three spatial axes, the window does not fit, or the channels
    ///   cannot be divided into the groups.
    /// - [`DType`](crate::ErrorKind::DType) unless both operands are floats of the same dtype.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if an option is out of range, does not have one number
    ///   for each spatial axis, or is an output padding.
    #[track_caller]
    pub fn conv(
        &self,
        kernel: &Self,
        spatial: impl Names,
        channels: impl Names,
        options: &WindowOptions,
    ) -> Result<Self> {
        operation("conv", || self.convolve(kernel, &spatial, &channels, options, false))
    }

    /// The transposed convolution. With the same kernel and options, it maps an array shaped like the result of
    /// [`conv`](Self::conv) to one shaped like the input of `conv`. So `channels` names the output channels of that
    /// convolution, and a stride makes the result larger.
    ///
    /// ```
    /// # use axtree::{WindowOptions, prelude::*};
    /// let x = NamedArray::from_slice(&[1.0f32, 10.0], [("time", 2)])?;
    /// let kernel = NamedArray::from_slice(&[1.0f32, 2.0, 3.0], [("time", 3)])?;
    /// let longer = x.conv_transpose(&kernel, "time", [], &WindowOptions::new().stride(2))?;
    /// assert_eq!(longer.to_vec::<f32>()?, [1.0, 2.0, 13.0, 20.0, 30.0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// The same as for [`conv`](Self::conv), except that output padding is allowed. It is also an error if the padding
    /// would cut off the whole result.
    #[track_caller]
    pub fn conv_transpose(
        &self,
        kernel: &Self,
        spatial: impl Names,
        channels: impl Names,
        options: &WindowOptions,
    ) -> Result<Self> {
        operation("conv_transpose", || self.convolve(kernel, &spatial, &channels, options, true))
    }

    /// The shared implementation of `conv` and, if `transposed`, of `conv_transpose`.
    fn convolve(
        &self,
        kernel: &Self,
        spatial: &impl Names,
        channels: &impl Names,
        options: &WindowOptions,
        transposed: bool,
    ) -> Result<Self> {
        let (spatial, summed) = (self.ty().select(spatial)?, self.ty().select(channels)?);
        for &name in spatial.iter().chain(&summed) {
            ensure!(
                kernel.ty().has(name),
                Axis,
                "the kernel {kernel:?} has no axis `{name}`; it must have the input's spatial axes and channels, \
                 under the same names"
            );
        }
        if let Some(name) = spatial.iter().find(|name| summed.contains(name)) {
            bail!(
                Axis,
                "`{name}` is named both as a spatial axis and as a channel; an axis can only be one of the two"
            );
        }
        let with_kernel_size = |name: &Name| Ok((self.axis(name.as_str())?, kernel.axis(name.as_str())?.size));
        let windows = spatial.iter().map(with_kernel_size).collect::<Result<Vec<_>>>()?;
        let slide = |along: Geometry| {
            let Geometry { output, stride, dilation, .. } = along;
            let slide = Slide { output, stride, dilation, spacing: 1, before: along.before as i64 };
            if transposed { slide.transposed(along.input, along.window_size) } else { slide }
        };
        let slides = options.geometry(&windows, transposed)?.into_iter().map(slide).collect();
        let conv =
            Convolution { slides, summed, flipped: transposed, groups_in_batch: false, precision: current_precision() };
        match options.groups {
            1 => self.convolved(kernel, conv),
            groups => self.convolve_groups(kernel, conv, groups),
        }
    }

    /// Splits a group axis off the channels of both operands. The convolution matches it like any other shared axis.
    fn convolve_groups(&self, kernel: &Self, conv: Convolution, groups: usize) -> Result<Self> {
        let outputs = Convolution::only_in(kernel.axes(), self.axes());
        let (&[input], &[output]) = (&conv.summed[..], &outputs[..]) else {
            bail!(
                Axis,
                "a grouped convolution needs one axis of input channels and one of output channels, but found [{}] \
                 and [{}]; merge several with `flatten_axes`",
                list(&conv.summed),
                list(&outputs)
            );
        };
        let group = Name::fresh(|name| self.ty().has(name) || kernel.ty().has(name)).sized(groups);
        let split = |array: &Self, name: Name| {
            let axis = array.axis(name.as_str())?;
            let divides = groups > 0 && axis.size.is_multiple_of(groups);
            ensure!(divides, Axis, "{axis} of {array:?} cannot be split evenly into {groups} groups");
            array.reshaped(&[name], &[group, name.sized(axis.size / groups)])
        };
        let grouped_input = split(self, input)?;
        let grouped_kernel = split(kernel, if conv.flipped { input } else { output.name })?;
        // The kernel of a transposed convolution has the input channels of all groups.
        let expected = if conv.flipped { self } else { &grouped_input }.axis(input.as_str())?;
        let kernel_channels = kernel.axis(input.as_str())?;
        ensure!(
            expected == kernel_channels,
            Axis,
            "for {self:?} in {groups} groups the kernel needs {expected}, but it is {kernel:?}"
        );
        let result = grouped_input.convolved(&grouped_kernel, conv)?;
        let merged = output.name.sized(groups * result.axis(output.name())?.size);
        result.reshaped(&[group.name, output.name], &[merged])
    }

    /// The maximum of each window, or NaN if the window contains a NaN. `window` names one to three axes of this array,
    /// each with the size of the window along it. If several elements tie, the first gets the gradient.
    ///
    /// ```
    /// # use axtree::{WindowOptions, prelude::*};
    /// let x = NamedArray::from_slice(&[1, 5, 2, 4, 3], [("time", 5)])?;
    /// let options = WindowOptions::new().stride(2).padding(0, 1);
    /// assert_eq!(x.max_pool([("time", 2)], &options)?.to_vec::<i32>()?, [5, 4, 3]);
    /// assert_eq!(x.mean_pool([("time", 2)], &options)?.to_vec::<f32>()?, [3.0, 3.0, 3.0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Axis`](crate::ErrorKind::Axis) if `window` does not name one to three distinct axes of this array, or the
    ///   window does not fit.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if an option is out of range, the padding is not
    ///   smaller than the window, or the options set groups, a dilation or an output padding.
    /// - [`DType`](crate::ErrorKind::DType) if the array holds random keys.
    #[track_caller]
    pub fn max_pool(&self, window: impl Axes, options: &WindowOptions) -> Result<Self> {
        operation("max_pool", || {
            ensure!(self.dtype() != DType::Key, DType, "expected numbers or booleans, found {self:?}");
            self.pool(Pooling::Max, &self.pooling_geometry(window, options)?, Reduction::Max.identity(self.dtype()))
        })
    }

    /// The mean of each window. The mean of integers or booleans is an f32. Padding is left out of the mean; to count
    /// it as zeros, [`pad`](Self::pad) the array first.
    ///
    /// See [`max_pool`](Self::max_pool) for the arguments, an example and the errors.
    #[track_caller]
    pub fn mean_pool(&self, window: impl Axes, options: &WindowOptions) -> Result<Self> {
        operation("mean_pool", || {
            let geometry = self.pooling_geometry(window, options)?;
            let dtype = if self.dtype().is_float() { self.dtype() } else { DType::F32 };
            let sums = self.convert(dtype.accumulator())?.pool(Pooling::Sum, &geometry, Number::Integer(0))?;
            let counts = geometry.iter().try_fold(sums.constant(1)?, |count, along| {
                count.binary(Binary::Mul, &entries_inside(along)?.convert(sums.dtype())?)
            })?;
            sums.binary(Binary::Div, &counts)?.convert(dtype)
        })
    }

    /// The geometry along each axis of `window`, after checking that the options are valid for pooling.
    fn pooling_geometry(&self, window: impl Axes, options: &WindowOptions) -> Result<Vec<Geometry>> {
        let window = window.into_list();
        let names: NameList = self.ty().select(&&window.iter().map(Axis::name).collect::<Vec<_>>()[..])?;
        let with_window_size = |(name, window_axis): (&Name, &Axis)| Ok((self.axis(name.as_str())?, window_axis.size));
        let windows = names.iter().zip(&window).map(with_window_size).collect::<Result<Vec<_>>>()?;
        let geometry = options.geometry(&windows, false)?;
        let is_plain = options.groups == 1 && geometry.iter().all(|along| along.dilation == 1);
        ensure!(is_plain, InvalidArgument, "pooling does not support groups or dilation; leave those options out");
        for Geometry { input, window_size, before, after, .. } in &geometry {
            ensure!(
                before.max(after) < window_size,
                InvalidArgument,
                "with a padding of {before} and {after}, a window of {window_size} could fall entirely outside \
                 {input}; pad by less than {window_size}"
            );
        }
        Ok(geometry)
    }

    /// Pads the array with the value `padding`, and reduces each window with `op`.
    fn pool(&self, op: Pooling, geometry: &[Geometry], padding: Number) -> Result<Self> {
        let margin =
            |along: &Geometry| Margin { axis: along.input.name, before: along.before, after: along.after, spacing: 1 };
        let span =
            |along: &Geometry| PoolWindow { window: along.input.name.sized(along.window_size), stride: along.stride };
        let padded = self.padded(&geometry.iter().map(margin).collect::<Vec<_>>(), padding)?;
        padded.pooled(op, &geometry.iter().map(span).collect::<Vec<_>>(), None)
    }
}

/// For each window along one axis, the number of its entries that are not padding.
fn entries_inside(along: &Geometry) -> Result<NamedArray> {
    let start = iota(along.output, DType::I64)?.with(Binary::Mul, along.stride)?.with(Binary::Sub, along.before)?;
    let end = start.with(Binary::Add, along.window_size)?.with(Binary::Min, along.input.size)?;
    end.binary(Binary::Sub, &start.with(Binary::Max, 0)?)
}

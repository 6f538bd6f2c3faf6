//! Pooling layers.

use crate::Tree;
use crate::array::{WindowOptions, operation};
use crate::axis::{Axes, Axis, AxisList, Name};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::{Binary, Compare, Reduction};
use crate::trace::{NamedArray, iota};

/// A pooling layer, which takes the maximum or the mean of each window. It has no parameters.
///
/// ```
/// # use axtree::{WindowOptions, nn::Pool, prelude::*};
/// let x = NamedArray::from_slice(&[1.0f32, 5.0, 3.0, 4.0, 2.0], [("time", 5)])?;
/// let stride = WindowOptions::new().stride(2);
/// assert_eq!(Pool::max([("time", 2)], &stride).forward(&x)?.to_vec::<f32>()?, [5.0, 4.0]);
/// assert_eq!(Pool::mean([("time", 2)], &stride).forward(&x)?.to_vec::<f32>()?, [3.0, 3.5]);
///
/// // From 5 entries to 3, the windows are [1, 5], [5, 3, 4] and [4, 2].
/// assert_eq!(Pool::adaptive_max([("time", 3)]).forward(&x)?.to_vec::<f32>()?, [5.0, 5.0, 4.0]);
/// assert_eq!(Pool::adaptive_mean([("time", 3)]).forward(&x)?.round()?.to_vec::<f32>()?, [3.0, 4.0, 3.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct Pool {
    #[tree(static)]
    is_mean: bool,
    #[tree(static)]
    windows: PoolWindows,
}

/// How a [`Pool`] chooses its windows.
#[derive(Clone, Debug, PartialEq)]
enum PoolWindows {
    /// A window of this shape slides over the input.
    Sliding(AxisList, Box<WindowOptions>),
    /// The windows are chosen so that the result has these axes.
    Adaptive(AxisList),
}

impl Pool {
    /// A layer that calls [`max_pool`](NamedArray::max_pool) with these arguments. The stride is 1 unless `options` set
    /// it, whereas PyTorch defaults to the size of the window. See the example of [`Pool`].
    pub fn max(window: impl Axes, options: &WindowOptions) -> Self {
        Self { is_mean: false, windows: PoolWindows::Sliding(window.into_list(), Box::new(options.clone())) }
    }

    /// A layer that calls [`mean_pool`](NamedArray::mean_pool) with these arguments. See the example of [`Pool`].
    pub fn mean(window: impl Axes, options: &WindowOptions) -> Self {
        Self { is_mean: true, ..Self::max(window, options) }
    }

    /// Adaptive max pooling: the result has the sizes in `output`, whatever the sizes of the input. From `n` entries to
    /// `m`, window `i` starts at `floor(i * n / m)` and ends before `ceil((i + 1) * n / m)`, as in PyTorch. See the
    /// example of [`Pool`].
    pub fn adaptive_max(output: impl Axes) -> Self {
        Self { is_mean: false, windows: PoolWindows::Adaptive(output.into_list()) }
    }

    /// Adaptive mean pooling, over the same windows as [`adaptive_max`](Self::adaptive_max). See the example of
    /// [`Pool`].
    pub fn adaptive_mean(output: impl Axes) -> Self {
        Self { is_mean: true, ..Self::adaptive_max(output) }
    }

    /// Applies the layer. The result keeps the axis order of `x`. The mean of integers or booleans is f32. See the
    /// example of [`Pool`].
    ///
    /// # Errors
    ///
    /// Fails if `x` lacks a pooled axis, if the options do not fit the window, or if adaptive pooling has an input or
    /// output axis of size 0.
    #[track_caller]
    pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("Pool", || match &self.windows {
            PoolWindows::Sliding(window, options) if self.is_mean => x.mean_pool(&window[..], options),
            PoolWindows::Sliding(window, options) => x.max_pool(&window[..], options),
            PoolWindows::Adaptive(output) => {
                // Check that `x` has each axis, and that none is listed twice.
                x.ty().select(&&output.iter().map(Axis::name).collect::<Vec<_>>()[..])?;
                let dtype = if self.is_mean && !x.dtype().is_float() { DType::F32 } else { x.dtype() };
                let wide = x.cast(if self.is_mean { dtype.accumulator() } else { dtype })?;
                // Pool the last axis first. If maxima tie, the gradient then goes to the first in row-major order.
                output.iter().rev().try_fold(wide, |x, &axis| self.pool_adaptively(&x, axis))?.cast(dtype)
            }
        })
    }

    /// Pools one axis of `x` to the size of `output`.
    fn pool_adaptively(&self, x: &NamedArray, output: Axis) -> Result<NamedArray> {
        let input = x.axis(output.name())?;
        ensure!(
            input.size > 0 && output.size > 0,
            Axis,
            "cannot pool {input} to {output}; adaptive pooling needs both sizes to be at least 1"
        );
        let divides = input.size.is_multiple_of(output.size);
        let max_window_size = input.size.div_ceil(output.size) + usize::from(!divides);
        let window = Name::fresh(|name| x.ty().has(name)).sized(max_window_size);
        if divides && self.is_mean {
            return x.reshaped(&[input.name], &[output, window])?.mean(window.name());
        }
        let scaled = iota(output, DType::I64)?.with(Binary::Mul, input.size)?;
        let first = scaled.with(Binary::Div, output.size)?;
        let last = scaled.with(Binary::Add, input.size - 1)?.with(Binary::Div, output.size)?;
        let positions = first.binary(Binary::Add, &iota(window, DType::I64)?)?;
        // Windows differ in length, so a shorter one is padded by repeating its last entry.
        let windows = x.gather(input.name, &positions.binary(Binary::Min, &last)?)?;
        let pooled = if self.is_mean {
            let summands = positions.compare(Compare::Le, &last)?.select(&windows, &x.constant(0)?)?;
            (summands.reduce(Reduction::Sum, &[window.name])? / ((last - first)? + 1)?.cast(x.dtype()))?
        } else {
            windows.gather(window.name, &windows.argmax(window.name())?)?
        };
        pooled.expanded(x.ty().resized(output)?.axes())
    }
}

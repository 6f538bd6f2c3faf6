//! The options of convolution and pooling, and the sizes and padding that they imply.

use smallvec::{SmallVec, smallvec};

use crate::axis::Axis;
use crate::error::{Result, bail, ensure};
use crate::ir::extent;

/// A value of a [`WindowOptions`] setting: one number for all spatial axes, or an array or slice with one number for
/// each, in the order in which the operation names the axes.
pub trait PerAxis: Sealed {}
impl<T: Sealed> PerAxis for T {}

pub trait Sealed {
    fn numbers(self) -> PerAxisValues;
}

/// A [`PerAxis`] value as it is stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PerAxisValues {
    All(usize),
    Each(SmallVec<[usize; 3]>),
}

impl Sealed for usize {
    fn numbers(self) -> PerAxisValues {
        PerAxisValues::All(self)
    }
}

impl Sealed for &[usize] {
    fn numbers(self) -> PerAxisValues {
        PerAxisValues::Each(self.into())
    }
}

impl<const N: usize> Sealed for [usize; N] {
    fn numbers(self) -> PerAxisValues {
        self[..].numbers()
    }
}

impl PerAxisValues {
    /// One number for each of `count` axes, checked to be at least `min`. `option` names the setting in errors.
    fn expand(&self, option: &str, count: usize, min: usize) -> Result<SmallVec<[usize; 3]>> {
        let numbers = match self {
            Self::All(number) => smallvec![*number; count],
            Self::Each(numbers) if numbers.len() == count => numbers.clone(),
            Self::Each(numbers) => bail!(
                InvalidArgument,
                "the {option} {numbers:?} does not match the number of spatial axes, {count}; give one number for \
                 each, or one for all"
            ),
        };
        if let Some(number) = numbers.iter().find(|number| !(min..=MAX_EXTENT).contains(number)) {
            bail!(InvalidArgument, "the {option} must be from {min} to {MAX_EXTENT}, but is {number}");
        }
        Ok(numbers)
    }
}

/// cuDNN counts the positions along an axis in 32 bits.
const MAX_EXTENT: usize = i32::MAX as usize;

/// The stride, padding, dilation and groups of [`conv`], [`conv_transpose`], [`max_pool`] and [`mean_pool`]. By default
/// the window moves one entry at a time, and there is no padding. The options are checked by the operation that uses
/// them.
///
/// ```
/// # use axtree::{WindowOptions, prelude::*};
/// let x = NamedArray::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [("time", 4)])?;
/// let kernel = NamedArray::from_slice(&[1.0f32, 1.0], [("time", 2)])?;
/// let sums = |options: WindowOptions| x.conv(&kernel, "time", [], &options)?.to_vec::<f32>();
/// assert_eq!(sums(WindowOptions::new().stride(2))?, [3.0, 7.0]);
/// assert_eq!(sums(WindowOptions::new().same_padding())?, [3.0, 5.0, 7.0, 4.0]);
/// // A causal convolution that looks two steps back.
/// assert_eq!(sums(WindowOptions::new().dilation(2).padding(2, 0))?, [1.0, 2.0, 4.0, 6.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// [`conv`]: crate::NamedArray::conv
/// [`conv_transpose`]: crate::NamedArray::conv_transpose
/// [`max_pool`]: crate::NamedArray::max_pool
/// [`mean_pool`]: crate::NamedArray::mean_pool
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct WindowOptions {
    stride: PerAxisValues,
    dilation: PerAxisValues,
    /// The padding before and after each axis, or `None` for "same" padding.
    padding: Option<[PerAxisValues; 2]>,
    output_padding: PerAxisValues,
    pub(crate) groups: usize,
}

impl Default for WindowOptions {
    fn default() -> Self {
        let [zero, one] = [0, 1].map(PerAxisValues::All);
        let padding = Some([zero.clone(), zero.clone()]);
        Self { stride: one.clone(), dilation: one, padding, output_padding: zero, groups: 1 }
    }
}

impl WindowOptions {
    /// A stride and dilation of 1, no padding, and one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how far the window moves from one output to the next. The default is 1, for pooling too. See the example of
    /// [`WindowOptions`].
    pub fn stride(self, stride: impl PerAxis) -> Self {
        Self { stride: stride.numbers(), ..self }
    }

    /// Sets the spacing between the input entries that a kernel reads. Pooling does not support dilation. See the
    /// example of [`WindowOptions`].
    pub fn dilation(self, dilation: impl PerAxis) -> Self {
        Self { dilation: dilation.numbers(), ..self }
    }

    /// Sets the padding before the start and after the end of each spatial axis. A convolution reads zeros there, and
    /// pooling ignores the padding. A transposed convolution instead cuts that many entries off its result. See the
    /// example of [`WindowOptions`].
    pub fn padding(self, before: impl PerAxis, after: impl PerAxis) -> Self {
        Self { padding: Some([before.numbers(), after.numbers()]), ..self }
    }

    /// Uses JAX's `"SAME"` padding: an axis of `n` entries gives `n / stride` outputs, rounded up. If the total padding
    /// is odd, the extra entry goes at the end. A transposed convolution gives `n * stride` outputs. See the example of
    /// [`WindowOptions`].
    pub fn same_padding(self) -> Self {
        Self { padding: None, ..self }
    }

    /// Adds `extra` entries to the end of a transposed convolution's result. A strided convolution maps several input
    /// sizes to the same output size, and this option chooses which of them the transpose returns.
    ///
    /// ```
    /// # use axtree::{WindowOptions, prelude::*};
    /// let x = NamedArray::from_slice(&[3.0f32, 5.0], [("time", 2), ("channel", 1)])?;
    /// let kernel = NamedArray::ones([("time", 2), ("channel", 1), ("out", 1)], DType::F32)?;
    /// let options = WindowOptions::new().stride(2).output_padding(1);
    /// let y = x.conv_transpose(&kernel, "time", "channel", &options)?;
    /// assert_eq!(y.to_vec::<f32>()?, [3.0, 3.0, 5.0, 5.0, 0.0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    pub fn output_padding(self, extra: impl PerAxis) -> Self {
        Self { output_padding: extra.numbers(), ..self }
    }

    /// Divides the input and output channels of a convolution into this many groups. Each group of outputs is computed
    /// from the corresponding group of inputs only.
    ///
    /// ```
    /// # use axtree::{WindowOptions, prelude::*};
    /// let x = NamedArray::from_slice(&[1.0f32, 10.0], [("time", 1), ("channel", 2)])?;
    /// // The kernel has the one input channel of a group, and the output channels of both groups.
    /// let kernel = NamedArray::from_slice(&[2.0f32, 3.0], [("time", 1), ("channel", 1), ("out", 2)])?;
    /// let y = x.conv(&kernel, "time", "channel", &WindowOptions::new().groups(2))?;
    /// assert_eq!(y.to_vec::<f32>()?, [2.0, 30.0]);
    /// # Ok::<(), axtree::Error>(())
    /// ```
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Checks these options against `window` before any input is known, as the constructor of a layer must.
    pub(crate) fn check(&self, window: &[Axis], transposed: bool) -> Result<()> {
        // With "same" padding any window fits an input of size 1, so only the options themselves can fail.
        let unit_inputs: Vec<_> = window.iter().map(|axis| (axis.name.sized(1), axis.size)).collect();
        self.clone().same_padding().geometry(&unit_inputs, transposed)?;
        self.padding.iter().flatten().try_for_each(|side| side.expand("padding", window.len(), 0).map(drop))
    }

    /// The geometry along each of `axes`, which pairs each spatial axis with the size of the window along it. If
    /// `transposed`, the axes are the outputs of the forward convolution, and its input sizes are computed.
    pub(super) fn geometry(&self, axes: &[(Axis, usize)], transposed: bool) -> Result<Vec<Geometry>> {
        let count = axes.len();
        ensure!((1..=3).contains(&count), Axis, "expected 1 to 3 spatial axes, found {count}");
        let (strides, dilations) =
            (self.stride.expand("stride", count, 1)?, self.dilation.expand("dilation", count, 1)?);
        let output_paddings = self.output_padding.expand("output padding", count, 0)?;
        let is_output_padding_valid = transposed || output_paddings.iter().all(|&extra| extra == 0);
        ensure!(
            is_output_padding_valid,
            InvalidArgument,
            "only `conv_transpose` has output padding; use `padding` here"
        );
        let padding = match &self.padding {
            Some([before, after]) => Some((before.expand("padding", count, 0)?, after.expand("padding", count, 0)?)),
            None => None,
        };
        let along = |(index, &(axis, window_size)): (usize, &(Axis, usize))| {
            let (stride, dilation) = (strides[index], dilations[index]);
            ensure!(window_size > 0, Axis, "the window is empty along `{}`; its size must be at least 1", axis.name);
            ensure!(axis.size > 0, Axis, "axis `{}` is empty, so no window fits", axis.name);
            let window_span = extent(window_size, dilation);
            let longest = window_span.max(extent(axis.size, if transposed { stride } else { 1 }));
            ensure!(
                longest <= MAX_EXTENT,
                Axis,
                "the window spans over {MAX_EXTENT} positions along `{}`, which is the limit; use a smaller window, \
                 dilation or stride",
                axis.name
            );
            let axis_padding = padding.as_ref().map(|(before, after)| (before[index], after[index]));
            let mut geometry =
                Geometry { input: axis, output: axis, window_size, stride, dilation, before: 0, after: 0 };
            match transposed {
                true => geometry.find_input(axis_padding, output_paddings[index])?,
                false => geometry.find_output(axis_padding)?,
            }
            Ok(geometry)
        };
        axes.iter().enumerate().map(along).collect()
    }
}

/// How a sliding window maps `input` to `output` along one spatial axis. `before` and `after` are the padding.
pub(super) struct Geometry {
    pub input: Axis,
    pub output: Axis,
    pub window_size: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub after: usize,
}

impl Geometry {
    /// The number of entries from the start of the first window to the end of the last, padding included.
    fn covered(&self) -> usize {
        extent(self.output.size, self.stride) + extent(self.window_size, self.dilation) - 1
    }

    /// Sets "same" padding: just enough for all windows, with any odd entry at the end.
    fn pad_evenly(&mut self) {
        let total = self.covered().saturating_sub(self.input.size);
        (self.before, self.after) = (total / 2, total.div_ceil(2));
    }

    /// Computes the output size from the input size. A `padding` of `None` means "same" padding.
    fn find_output(&mut self, padding: Option<(usize, usize)>) -> Result<()> {
        let Some((before, after)) = padding else {
            self.output.size = self.input.size.div_ceil(self.stride);
            self.pad_evenly();
            return Ok(());
        };
        let (window_span, padded) = (extent(self.window_size, self.dilation), before + self.input.size + after);
        ensure!(
            window_span <= padded,
            Axis,
            "a window that spans {window_span} entries does not fit into {} with a padding of {before} and {after}; \
             pad more, or use a smaller window",
            self.input
        );
        (self.before, self.after, self.output.size) = (before, after, (padded - window_span) / self.stride + 1);
        Ok(())
    }

    /// Computes the input size from the output size, for a transposed convolution with an output padding of `extra`.
    fn find_input(&mut self, padding: Option<(usize, usize)>, extra: usize) -> Result<()> {
        let Some((before, after)) = padding else {
            self.input.size = self.output.size * self.stride;
            self.pad_evenly();
            self.input.size += extra;
            return Ok(());
        };
        let padded_size = self.covered() + extra;
        ensure!(
            before + after < padded_size,
            Axis,
            "a padding of {before} and {after} leaves nothing of the {padded_size} entries along `{}`; pad less",
            self.output.name
        );
        (self.before, self.after, self.input.size) = (before, after, padded_size - before - after);
        Ok(())
    }
}

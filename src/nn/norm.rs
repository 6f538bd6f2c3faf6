//! Layer, RMS and group normalization. All statistics are computed in at least f32.

use crate::Tree;
use crate::array::operation;
use crate::axis::{Axis, Name, NameList, Names};
use crate::dtype::DType;
use crate::error::{Result, ensure, err};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// Runs `work` on `x` cast to a float dtype of at least 32 bits. The result is cast back to the dtype of `x`, or to f32
/// if `x` is not a float array.
pub(super) fn in_wide_floats(
    x: &NamedArray,
    work: impl FnOnce(&NamedArray) -> Result<NamedArray>,
) -> Result<NamedArray> {
    let dtype = if x.dtype().is_float() { x.dtype() } else { DType::F32 };
    work(&x.cast(dtype.accumulator())?)?.cast(dtype)
}

/// Checks a layer's `eps`, and returns its initial scale: ones along `axis`.
pub(super) fn ones_along(axis: Axis, eps: f64) -> Result<NamedArray> {
    ensure!(eps.is_finite() && eps >= 0.0, InvalidArgument, "eps must be finite and at least 0, not {eps}");
    NamedArray::ones([axis], DType::F32)
}

/// Checks that `values`, an array of a layer, has one entry for each `channel` of `x`, and casts it to the dtype of
/// `x`.
pub(super) fn per_channel(values: &NamedArray, channel: Name, x: &NamedArray) -> Result<NamedArray> {
    let channel = x.axis(channel.as_str())?;
    ensure!(
        values.axes() == [channel],
        Axis,
        "the input has {channel}, but the layer was made for {}; the channels must match",
        values.ty()
    );
    values.cast(x.dtype())
}

/// Computes `(x - mean) / sqrt(variance + eps)` along `axis`. A float array keeps its dtype, and integers and booleans
/// give f32. See the example of [`LayerNorm`].
#[track_caller]
pub fn standardize(x: &NamedArray, axis: &str, eps: f64) -> Result<NamedArray> {
    operation("standardize", || in_wide_floats(x, |x| rms_normalize(&(x - x.mean(axis))?, axis, eps)))
}

/// Computes `x / sqrt(mean(x²) + eps)` along `axis`. A float array keeps its dtype, and integers and booleans give f32.
/// See the example of [`LayerNorm`].
#[track_caller]
pub fn rms_normalize(x: &NamedArray, axis: &str, eps: f64) -> Result<NamedArray> {
    operation("rms_normalize", || in_wide_floats(x, |x| x * (x.square()?.mean(axis)? + eps)?.rsqrt()))
}

/// Layer normalization: [`standardize`], followed by a learned scale and bias.
///
/// ```
/// # use axtree::{nn::{self, LayerNorm, RmsNorm}, prelude::*};
/// let x = NamedArray::from_slice(&[1.0f32, 7.0], [("embed", 2)])?;
/// let tenths = |y: NamedArray| (y * 10.0)?.round()?.to_vec::<f32>();
///
/// // The mean is 4, and the standard deviation is 3.
/// assert_eq!(tenths(nn::standardize(&x, "embed", 0.0)?)?, [-10.0, 10.0]);
/// assert_eq!(tenths(LayerNorm::init(("embed", 2), 0.0)?.forward(&x)?)?, [-10.0, 10.0]);
///
/// // The root mean square is 5.
/// assert_eq!(tenths(nn::rms_normalize(&x, "embed", 0.0)?)?, [2.0, 14.0]);
/// assert_eq!(tenths(RmsNorm::init(("embed", 2), 0.0)?.forward(&x)?)?, [2.0, 14.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct LayerNorm {
    /// The scale, which multiplies the normalized input.
    pub weight: NamedArray,
    /// The bias, which is added after scaling.
    pub bias: Option<NamedArray>,
    #[tree(static)]
    axis: Name,
    #[tree(static)]
    eps: f64,
}

impl LayerNorm {
    /// Creates an f32 layer that normalizes along `axis`, with a scale of one and a bias of zero. `eps` is added to the
    /// variance, and must be finite and at least 0.
    #[track_caller]
    pub fn init(axis: impl Into<Axis>, eps: f64) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let RmsNorm { weight, axis, eps } =
            RmsNorm::init(axis, eps).map_err(|error| error.during("LayerNorm::init"))?;
        Ok(Self { bias: Some(weight.zeros_like()?), weight, axis, eps })
    }

    /// Removes the bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Applies the layer. The result has the axes of `x`. See the example of [`LayerNorm`].
    ///
    /// # Errors
    ///
    /// Fails if `x` lacks the layer's axis or has it with another size, or if its float dtype is not that of the scale.
    #[track_caller]
    pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("LayerNorm", || {
            let scaled = (standardize(x, self.axis.as_str(), self.eps)? * &self.weight)?;
            self.bias.iter().try_fold(scaled, |scaled, bias| scaled + bias)
        })
    }
}

/// Root mean square normalization: [`rms_normalize`], followed by a learned scale. See the example of [`LayerNorm`].
#[derive(Clone, Debug, Tree)]
pub struct RmsNorm {
    /// The scale, which multiplies the normalized input.
    pub weight: NamedArray,
    #[tree(static)]
    axis: Name,
    #[tree(static)]
    eps: f64,
}

impl RmsNorm {
    /// Creates an f32 layer that normalizes along `axis`, with a scale of one. `eps` is added to the mean square, and
    /// must be finite and at least 0.
    #[track_caller]
    pub fn init(axis: impl Into<Axis>, eps: f64) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let axis = axis.into();
        let weight = operation("RmsNorm::init", || ones_along(axis, eps))?;
        Ok(Self { weight, axis: axis.name, eps })
    }

    /// Applies the layer. The result has the axes of `x`. See the example of [`LayerNorm`].
    ///
    /// # Errors
    ///
    /// Fails if `x` lacks the layer's axis or has it with another size, or if its float dtype is not that of the scale.
    #[track_caller]
    pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("RmsNorm", || rms_normalize(x, self.axis.as_str(), self.eps)? * &self.weight)
    }
}

/// Group normalization. It splits the channels into groups, standardizes each group over its channels and the spatial
/// axes, and then applies a learned scale and bias to each channel. With one group for each channel, this is instance
/// normalization.
///
/// ```
/// # use axtree::{nn::GroupNorm, prelude::*};
/// let x = NamedArray::from_slice(&[1.0f32, 90.0, 5.0, 10.0], [("time", 2), ("channel", 2)])?;
/// let norm = GroupNorm::init(("channel", 2), 2, "time", 0.0)?;
/// assert_eq!(norm.forward(&x)?.round()?.to_vec::<f32>()?, [-1.0, 1.0, 1.0, -1.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct GroupNorm {
    /// The scale, which multiplies the normalized input.
    pub weight: NamedArray,
    /// The bias, which is added after scaling.
    pub bias: Option<NamedArray>,
    #[tree(static)]
    channel: Name,
    #[tree(static)]
    groups: usize,
    #[tree(static)]
    spatial: NameList,
    #[tree(static)]
    eps: f64,
}

impl GroupNorm {
    /// Creates an f32 layer with a scale of one and a bias of zero. `spatial` names the axes, besides the channels,
    /// that the statistics are taken over. It may be `[]`. See the example of [`GroupNorm`].
    ///
    /// # Errors
    ///
    /// Fails if `groups` does not divide the number of channels, if `spatial` is `..`, repeats a name or includes the
    /// channel axis, or if `eps` is negative or not finite.
    #[track_caller]
    pub fn init(channel: impl Into<Axis>, groups: usize, spatial: impl Names, eps: f64) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let (channel, mut spatial_names) = (channel.into(), NameList::new());
        let weight = operation("GroupNorm::init", || {
            let listed = spatial.listed().ok_or_else(|| {
                err!(Axis, "name the spatial axes explicitly; `..` would also normalize over the batch")
            });
            for name in listed?.iter().map(|name| Name::new(name)) {
                ensure!(
                    name != channel.name && !spatial_names.contains(&name),
                    Axis,
                    "axis `{name}` is named twice; the channel axis and the spatial axes must all differ"
                );
                spatial_names.push(name);
            }
            one_group(channel, groups)?;
            ones_along(channel, eps)
        })?;
        Ok(Self {
            bias: Some(weight.zeros_like()?),
            weight,
            channel: channel.name,
            groups,
            spatial: spatial_names,
            eps,
        })
    }

    /// Removes the bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Applies the layer, computing in at least f32. The result has the axes of `x`, and its dtype if that is a float.
    /// See the example of [`GroupNorm`].
    ///
    /// # Errors
    ///
    /// Fails if `x` lacks the channel axis or a spatial axis, if it has another number of channels than the layer, or
    /// if a resize has left a number of channels that the groups do not divide.
    #[track_caller]
    pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        let normalize = |x: &NamedArray| {
            let (scale, channel) = (per_channel(&self.weight, self.channel, x)?, x.axis(self.channel.as_str())?);
            let reduced: Vec<&str> = self.spatial.iter().map(|name| name.as_str()).chain([channel.name()]).collect();
            // Report a missing spatial axis now, while the error can show the shape that the caller passed.
            x.ty().select(&&reduced[..])?;
            let group = Name::fresh(|name| x.ty().has(name)).sized(self.groups);
            let grouped = x.reshaped(&[channel.name], &[group, one_group(channel, self.groups)?])?;
            let centered = (&grouped - grouped.mean(&reduced[..]))?;
            let standardized = (&centered * (centered.square()?.mean(&reduced[..])? + self.eps)?.rsqrt())?;
            let scaled = (standardized.reshaped(&[group.name, channel.name], &[channel])? * scale)?;
            self.bias.iter().try_fold(scaled, |y, bias| y + per_channel(bias, self.channel, x))
        };
        operation("GroupNorm", || in_wide_floats(x, normalize))
    }
}

/// Returns `axis` with the size of one of `groups` equal groups.
pub(super) fn one_group(axis: Axis, groups: usize) -> Result<Axis> {
    let divides = groups > 0 && axis.size.is_multiple_of(groups);
    ensure!(
        divides,
        Axis,
        "{axis} cannot be split evenly into {groups} groups; the number of groups must divide the number of \
         channels"
    );
    Ok(axis.name.sized(axis.size / groups))
}

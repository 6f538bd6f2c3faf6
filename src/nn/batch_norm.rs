//! Normalization of each channel over a batch.

use super::norm::{in_wide_floats, ones_along, per_channel};
use crate::Tree;
use crate::array::operation;
use crate::axis::{Axis, Name};
use crate::error::{Error, Result, ensure};
use crate::origin::Origin;
use crate::trace::{NamedArray, fused};
use crate::tree::{Path, update};

/// Normalizes each channel over all other axes, and then scales and shifts it, as in PyTorch.
///
/// [`train`](Self::train) normalizes by the batch's statistics, and updates the running statistics.
/// [`forward`](Self::forward) normalizes by the running statistics. Both compute in at least f32 and return the
/// input's dtype, so the layer can stay in f32 in a bf16 or f16 model.
///
/// ```
/// # use axtree::{nn::BatchNorm, prelude::*};
/// let mut norm = BatchNorm::init(("channel", 1), 0.0, 0.5)?;
/// let x = NamedArray::from_slice(&[1.0f32, 5.0], [("batch", 2), ("channel", 1)])?;
/// assert_eq!(norm.train(&x)?.round()?.to_vec::<f32>()?, [-1.0, 1.0]);
/// assert_eq!((norm.running_mean.to_vec::<f32>()?, norm.running_var.to_vec::<f32>()?), (vec![1.5], vec![4.5]));
///
/// // By the running statistics, the values are -0.5 / √4.5 and 3.5 / √4.5.
/// assert_eq!(norm.forward(&x)?.round()?.to_vec::<f32>()?, [0.0, 2.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct BatchNorm {
    /// The scale.
    pub weight: NamedArray,
    /// The shift.
    pub bias: Option<NamedArray>,
    /// The moving average of the batches' means. It gets no gradient.
    pub running_mean: NamedArray,
    /// The moving average of their unbiased variances. It gets no gradient.
    pub running_var: NamedArray,
    #[tree(static)]
    channel: Name,
    #[tree(static)]
    eps: f64,
    #[tree(static)]
    momentum: f64,
}

impl BatchNorm {
    /// An f32 layer that starts as the identity. `momentum` is the weight of each new batch in the running statistics.
    /// PyTorch's defaults are an `eps` of 1e-5 and a `momentum` of 0.1. See the example of [`BatchNorm`].
    ///
    /// # Errors
    ///
    /// Fails if `momentum` is not between 0 and 1, or if `eps` is negative or not finite.
    #[track_caller]
    pub fn init(channel: impl Into<Axis>, eps: f64, momentum: f64) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let channel = channel.into();
        let ones = || {
            operation("BatchNorm::init", || {
                ensure!(
                    (0.0..=1.0).contains(&momentum),
                    InvalidArgument,
                    "momentum must be from 0 to 1, not {momentum}"
                );
                ones_along(channel, eps)
            })
        };
        let (weight, running_var) = (ones()?, ones()?);
        let (bias, running_mean) = (Some(weight.zeros_like()?), weight.zeros_like()?);
        Ok(Self { weight, bias, running_mean, running_var, channel: channel.name, eps, momentum })
    }

    /// The same layer with no shift.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Whether a leaf of a model is a running statistic. Pass it to [`partition`](crate::partition) to keep the
    /// statistics away from the optimizer, as `examples/models/resnet.rs` does.
    pub fn is_statistic(path: &Path) -> bool {
        path.ends_with("running_mean") || path.ends_with("running_var")
    }

    /// Normalizes `x` by the running statistics. See the example of [`BatchNorm`].
    ///
    /// # Errors
    ///
    /// Fails if `x` lacks the channel axis or has another size along it.
    #[track_caller]
    pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("BatchNorm", || {
            in_wide_floats(x, |x| {
                let [mean, variance] = self.running(x)?;
                ((x - mean)? * self.scale(&variance, x))? + self.shift(x)
            })
        })
    }

    /// Normalizes `x` by its own statistics, and updates the running ones. See the example of [`BatchNorm`].
    ///
    /// The statistics are those of the whole array, however it is sharded. Inside a gradient or a loop, clone the
    /// layer, call this on the clone, and return the clone as an output.
    ///
    /// # Errors
    ///
    /// Fails if `x` lacks the channel axis, has another size along it, or has fewer than 2 values for each channel.
    #[track_caller]
    pub fn train(&mut self, x: &NamedArray) -> Result<NamedArray> {
        let _origin = Origin::enter_operation("BatchNorm::train");
        let mut train = || {
            let [y, mean, variance] = fused(|| self.normalize_batch(x))?;
            update(self, |layer| {
                (layer.running_mean, layer.running_var) = (mean, variance);
                Ok(())
            })?;
            Ok(y)
        };
        train().map_err(|error: Error| error.during("BatchNorm::train"))
    }

    /// Returns the normalized array, and the new running mean and variance.
    fn normalize_batch(&self, x: &NamedArray) -> Result<[NamedArray; 3]> {
        let (mut new_mean, mut new_variance) = (self.running_mean.clone(), self.running_var.clone());
        let y = in_wide_floats(x, |x| {
            let [old_mean, old_variance] = self.running(x)?;
            let reduced: Vec<Axis> = x.ty().without(&[self.channel]).collect();
            let count: usize = reduced.iter().map(Axis::size).product();
            ensure!(count > 1, Axis, "a variance needs at least 2 values for each channel, but {} has {count}", x.ty());
            let reduced: Vec<&str> = reduced.iter().map(Axis::name).collect();
            let mean = x.mean(&reduced[..])?;
            // The mean's gradient flows through `offset`, which is zero. That path is per channel, and so saves the
            // backward pass from writing and summing another array as large as `x`.
            let fixed_mean = mean.stop_gradient()?;
            let (centered, offset) = ((x - &fixed_mean)?, (&mean - fixed_mean)?);
            let variance = (centered.square()?.mean(&reduced[..])? - offset.square())?;
            let moving_average = |old: NamedArray, new: &NamedArray| {
                (old * (1.0 - self.momentum))? + new.stop_gradient()? * self.momentum
            };
            let unbiased = (&variance * (count as f64 / (count - 1) as f64))?;
            new_mean = moving_average(old_mean, &mean)?.cast(self.running_mean.dtype())?;
            new_variance = moving_average(old_variance, &unbiased)?.cast(self.running_var.dtype())?;
            let scale = self.scale(&variance, x)?;
            (centered * &scale)? + (self.shift(x)? - offset * scale)
        })?;
        Ok([y, new_mean, new_variance])
    }

    fn running(&self, x: &NamedArray) -> Result<[NamedArray; 2]> {
        let constant = |statistic| per_channel(statistic, self.channel, x)?.stop_gradient();
        Ok([constant(&self.running_mean)?, constant(&self.running_var)?])
    }

    fn scale(&self, variance: &NamedArray, x: &NamedArray) -> Result<NamedArray> {
        per_channel(&self.weight, self.channel, x)? * (variance + self.eps)?.rsqrt()
    }

    fn shift(&self, x: &NamedArray) -> Result<NamedArray> {
        match &self.bias {
            Some(bias) => per_channel(bias, self.channel, x),
            None => NamedArray::zeros((), x.dtype()),
        }
    }
}

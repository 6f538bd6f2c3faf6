//! Normalization along an axis, computed in at least f32.

use crate::Tree;
use crate::array::operation;
use crate::axis::{Axis, Name};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::trace::NamedArray;

/// Runs `work` on `x` as floats of at least 32 bits. A float array keeps its dtype, and any other gives f32.
fn in_wide_floats(x: &NamedArray, work: impl FnOnce(&NamedArray) -> Result<NamedArray>) -> Result<NamedArray> {
    let dtype = if x.dtype().is_float() { x.dtype() } else { DType::F32 };
    work(&x.cast(dtype.accumulator())?)?.cast(dtype)
}

/// `(x - mean) / sqrt(variance + eps)` along `axis`. Integers and booleans give f32.
#[track_caller]
pub fn standardize(x: &NamedArray, axis: &str, eps: f64) -> Result<NamedArray> {
    operation("standardize", || in_wide_floats(x, |x| rms_normalize(&(x - x.mean(axis))?, axis, eps)))
}

/// `x / sqrt(mean(x²) + eps)` along `axis`. Integers and booleans give f32.
#[track_caller]
pub fn rms_normalize(x: &NamedArray, axis: &str, eps: f64) -> Result<NamedArray> {
    operation("rms_normalize", || in_wide_floats(x, |x| x * (x.square()?.mean(axis)? + eps)?.rsqrt()))
}

/// [`standardize`], then a learned scale and shift.
///
/// ```
/// # use axtree::{nn::LayerNorm, prelude::*};
/// let x = NamedArray::from_slice(&[1.0f32, 5.0], [("embed", 2)])?;
/// assert_eq!(LayerNorm::init(("embed", 2), 0.0)?.forward(&x)?.round()?.to_vec::<f32>()?, [-1.0, 1.0]);
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct LayerNorm {
    /// The scale.
    pub weight: NamedArray,
    /// The shift.
    pub bias: Option<NamedArray>,
    #[tree(static)]
    axis: Name,
    #[tree(static)]
    eps: f64,
}

impl LayerNorm {
    /// An f32 layer along `axis`, with a scale of one and a shift of zero.
    #[track_caller]
    pub fn init(axis: impl Into<Axis>, eps: f64) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let RmsNorm { weight, axis, eps } =
            RmsNorm::init(axis, eps).map_err(|error| error.during("LayerNorm::init"))?;
        Ok(Self { bias: Some(weight.zeros_like()?), weight, axis, eps })
    }

    /// The same layer with no shift.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Normalizes `x`, and keeps its axes.
    #[track_caller]
    pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("LayerNorm", || {
            let scaled = (standardize(x, self.axis.as_str(), self.eps)? * &self.weight)?;
            self.bias.iter().try_fold(scaled, |scaled, bias| scaled + bias)
        })
    }
}

/// [`rms_normalize`], then a learned scale.
#[derive(Clone, Debug, Tree)]
pub struct RmsNorm {
    /// The scale.
    pub weight: NamedArray,
    #[tree(static)]
    axis: Name,
    #[tree(static)]
    eps: f64,
}

impl RmsNorm {
    /// An f32 layer along `axis`, with a scale of one.
    #[track_caller]
    pub fn init(axis: impl Into<Axis>, eps: f64) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let axis = axis.into();
        let weight = operation("RmsNorm::init", || {
            ensure!(eps.is_finite() && eps >= 0.0, InvalidArgument, "eps must be finite and at least 0, not {eps}");
            NamedArray::ones([axis], DType::F32)
        })?;
        Ok(Self { weight, axis: axis.name, eps })
    }

    /// Normalizes `x`, and keeps its axes.
    #[track_caller]
    pub fn forward(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("RmsNorm", || rms_normalize(x, self.axis.as_str(), self.eps)? * &self.weight)
    }
}

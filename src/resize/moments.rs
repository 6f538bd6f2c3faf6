//! The statistics that fills are made from.

use crate::axis::Axis;
use crate::error::{Result, ensure};
use crate::ir::NamedArray;
use crate::random::{self, Key};

/// The mean and variance of an array along one axis, in at least f32.
pub(crate) struct Moments {
    pub mean: NamedArray,
    pub variance: NamedArray,
}

impl Moments {
    pub fn of(x: &NamedArray, axis: &str) -> Result<Self> {
        ensure!(
            x.dtype().is_float(),
            DType,
            "{} has no mean to fill with; choose `Fill::zeros` or `Fill::constant` for it with `Fill::by_path`",
            x.ty()
        );
        ensure!(x.axis(axis)?.size > 0, Axis, "axis `{axis}` of {} is empty, so it has no mean to fill with", x.ty());
        let wide = x.cast(x.dtype().accumulator())?;
        Ok(Self { mean: wide.mean(axis)?, variance: wide.var(axis, 0)? })
    }

    /// New entries with `axes`: the mean or, with a key, noise of this mean and spread, cut off at
    /// two standard deviations.
    pub fn sample(&self, axes: &[Axis], key: Option<&Key>) -> Result<NamedArray> {
        let Some(key) = key else { return self.mean.expanded(axes) };
        let noise = random::truncated_normal(key, axes, self.mean.dtype(), -2.0..2.0)?;
        (noise * self.variance.sqrt())? + &self.mean
    }
}

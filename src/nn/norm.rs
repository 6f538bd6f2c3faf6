//! Normalization along an axis, computed in at least f32.

use crate::array::operation;
use crate::error::Result;
use crate::ir::NamedArray;

/// `(x - mean) / sqrt(variance + eps)` along `axis`.
pub fn standardize(x: &NamedArray, axis: &str, eps: f64) -> Result<NamedArray> {
    operation("standardize", || {
        let wide = x.cast(x.dtype().accumulator())?;
        rms_normalize(&(&wide - wide.mean(axis))?, axis, eps)?.cast(x.dtype())
    })
}

/// `x / sqrt(mean(x²) + eps)` along `axis`.
pub fn rms_normalize(x: &NamedArray, axis: &str, eps: f64) -> Result<NamedArray> {
    operation("rms_normalize", || {
        let wide = x.cast(x.dtype().accumulator())?;
        (&wide * (wide.square()?.mean(axis)? + eps)?.rsqrt())?.cast(x.dtype())
    })
}

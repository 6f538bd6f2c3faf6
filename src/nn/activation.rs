//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::array::operation;
use crate::error::Result;
use crate::trace::NamedArray;

/// `max(x, 0)`, whose slope at zero is zero.
#[track_caller]
pub fn relu(x: &NamedArray) -> Result<NamedArray> {
    operation("relu", || x.le(0)?.where_(0, x))
}

/// `x * sigmoid(x)`.
#[track_caller]
pub fn silu(x: &NamedArray) -> Result<NamedArray> {
    operation("silu", || x * x.sigmoid())
}

/// `x * Φ(x)`, with the exact normal distribution function.
#[track_caller]
pub fn gelu(x: &NamedArray) -> Result<NamedArray> {
    operation("gelu", || (x * 0.5)? * ((x * FRAC_1_SQRT_2)?.erf()? + 1.0))
}

/// The approximation of [`gelu`] by `tanh` that GPT-2 uses.
#[track_caller]
pub fn gelu_tanh(x: &NamedArray) -> Result<NamedArray> {
    operation("gelu_tanh", || {
        let inner = ((x + (x.square() * x)? * 0.044715)? * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2))?;
        (x * 0.5)? * (inner.tanh()? + 1.0)
    })
}

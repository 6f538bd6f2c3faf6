//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::array::operation;
use crate::error::Result;
use crate::trace::NamedArray;

/// The rectified linear unit, `max(x, 0)`. Its gradient at zero is zero.
///
/// ```
/// # use axtree::{Tolerance, assert_close, nn, prelude::*};
/// let vector = |values: [f32; 2]| NamedArray::from_slice(&values, [("embed", 2)]);
/// let (x, close) = (vector([-1.0, 1.0])?, Tolerance::new(1e-3, 1e-3));
/// assert_eq!(nn::relu(&x)?.to_vec::<f32>()?, [0.0, 1.0]);
/// assert_close(&nn::silu(&x)?, &vector([-0.2689, 0.7311])?, close); // sigmoid(1) = 0.7311
/// assert_close(&nn::gelu(&x)?, &vector([-0.1587, 0.8413])?, close); // Φ(1) = 0.8413
/// assert_close(&nn::gelu_tanh(&x)?, &nn::gelu(&x)?, close);
/// # Ok::<(), axtree::Error>(())
/// ```
#[track_caller]
pub fn relu(x: &NamedArray) -> Result<NamedArray> {
    operation("relu", || x.le(0)?.where_(0, x))
}

/// `x * sigmoid(x)`, also called swish. See the example of [`relu`].
#[track_caller]
pub fn silu(x: &NamedArray) -> Result<NamedArray> {
    operation("silu", || x * x.sigmoid())
}

/// The exact GELU, `x * Φ(x)`, where `Φ` is the standard normal distribution function. This is `jax.nn.gelu` with
/// `approximate=False`. See the example of [`relu`].
#[track_caller]
pub fn gelu(x: &NamedArray) -> Result<NamedArray> {
    operation("gelu", || (x * 0.5)? * ((x * FRAC_1_SQRT_2)?.erf()? + 1.0))
}

/// The `tanh` approximation of [`gelu`], which GPT-2 uses and which is the default of `jax.nn.gelu`. See the example of
/// [`relu`].
#[track_caller]
pub fn gelu_tanh(x: &NamedArray) -> Result<NamedArray> {
    operation("gelu_tanh", || {
        let inner = ((x + (x.square() * x)? * 0.044715)? * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2))?;
        (x * 0.5)? * (inner.tanh()? + 1.0)
    })
}

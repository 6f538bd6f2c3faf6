//! Dropout.

use crate::array::operation;
use crate::axis::AxisList;
use crate::error::{Result, ensure};
use crate::random::{self, Key};
use crate::trace::NamedArray;

/// Sets each element to zero with probability `rate`, and divides the others by `1 - rate` to keep the expected value.
///
/// Pass `None` as the key to evaluate a model: `x` is then returned unchanged.
///
/// ```
/// # use axtree::{nn, prelude::*};
/// let x = NamedArray::ones([("embed", 8)], DType::F32)?;
/// assert!(nn::dropout(&x, 0.5, Some(&Key::new(0)))?.to_vec::<f32>()?.iter().all(|&x| x == 0.0 || x == 2.0));
/// assert!(nn::dropout(&x, 0.5, None)?.shares_memory(&x));
/// # Ok::<(), axtree::Error>(())
/// ```
///
/// # Errors
///
/// Fails if `rate` is not between 0 and 1, if `x` is not a float array, or if `key` is an array of keys with an axis
/// that `x` does not have.
#[track_caller]
pub fn dropout(x: &NamedArray, rate: f64, key: Option<&Key>) -> Result<NamedArray> {
    operation("dropout", || {
        ensure!(
            (0.0..=1.0).contains(&rate),
            InvalidArgument,
            "the dropout rate is a probability and must be from 0 to 1, not {rate}"
        );
        ensure!(x.dtype().is_float(), DType, "the input must be floats, not {x:?}; `cast` it first");
        let Some(key) = key.filter(|_| rate > 0.0) else { return Ok(x.clone()) };
        ensure!(
            x.ty().includes(key.0.ty()),
            Axis,
            "the random keys {:?} have an axis that the input {x:?} lacks; pass one key, or keys along axes of \
             the input",
            key.0
        );
        let mask_axes: AxisList = x.axes().iter().copied().filter(|axis| !key.axes().contains(axis)).collect();
        let is_kept = random::bernoulli(key, &mask_axes[..], 1.0 - rate)?.expanded(x.axes())?;
        let scale = if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 };
        is_kept.where_(x * scale, 0)
    })
}

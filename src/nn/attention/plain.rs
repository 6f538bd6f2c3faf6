//! The plain form of attention, which materializes all the scores.

use super::visibility::{KeyLimits, visible};
use crate::axis::{Axis, AxisList, Name};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::ir::Product;
use crate::trace::{NamedArray, current_precision, iota};

/// The arrays and settings of one attention call, after their axes have been checked.
pub(super) struct AttentionInputs<'a> {
    pub query: &'a NamedArray,
    pub key: &'a NamedArray,
    pub value: &'a NamedArray,
    /// The position axis of the keys and values.
    pub keys: Axis,
    pub features: Axis,
    pub scale: f64,
    pub limits: KeyLimits,
}

impl AttentionInputs<'_> {
    /// Computes the attention from the full array of scores. The axes of the result are in no particular order.
    pub(super) fn plain(
        &self,
        bias: Option<&NamedArray>,
        dropout: impl Fn(&NamedArray) -> Result<NamedArray>,
    ) -> Result<NamedArray> {
        let Self { query, key, value, keys, .. } = *self;
        let dtype = query.dtype().accumulator();
        let mut scores =
            (batched_product(query, key, &[self.features.name], query.dtype())?.cast(dtype)? * self.scale)?;
        if let Some(bias) = bias {
            ensure!(
                bias.dtype().is_float(),
                DType,
                "the bias must be floats, not {bias:?}; pass booleans to `mask` instead"
            );
            ensure!(
                scores.ty().includes(bias.ty()),
                Axis,
                "the bias {bias:?} does not fit the scores {scores:?}; it may have only their axes, with the same \
                 sizes"
            );
            scores = (scores + bias.cast(dtype))?;
        }
        let visible = visible(&self.limits.as_arrays()?, &iota(keys, DType::I32)?)?;
        if let Some(visible) = &visible {
            scores = visible.expanded(scores.axes())?.where_(&scores, MASKED_SCORE)?;
        }
        let weights = dropout(&scores.softmax(keys.name())?)?;
        let attended = batched_product(&weights.cast(query.dtype())?, value, &[keys.name], query.dtype())?;
        let Some(visible) = visible else { return Ok(attended) };
        let sees_any_key = if visible.ty().has(keys.name) { visible.any(keys.name())? } else { visible };
        sees_any_key.expanded(attended.axes())?.where_(&attended, 0)
    }
}

/// The score of a masked key. It is finite, so that a fully masked row has no NaN in its gradient. f64 uses the same
/// value, because on a TPU f64 has only the range of f32.
pub(super) const MASKED_SCORE: f64 = f32::MIN as f64;

/// Contracts `a` and `b` along `contracted`, and puts the batch axes (those that both have) first in the result. XLA
/// computes the product in that order, and any other order would cost the softmax two transposes of the scores.
pub(super) fn batched_product(a: &NamedArray, b: &NamedArray, contracted: &[Name], dtype: DType) -> Result<NamedArray> {
    let product = a.product(b, Product { summed: contracted.into(), dtype, precision: current_precision() })?;
    let mut axes = AxisList::from_slice(product.axes());
    axes.sort_by_key(|axis| !(a.ty().has(axis.name) && b.ty().has(axis.name)));
    product.expanded(&axes)
}

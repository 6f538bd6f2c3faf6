//! The fused form of attention: one primitive with a custom VJP, which a platform may lower to a kernel.

use super::blocked;
use super::plain::AttentionInputs;
use crate::axis::{Axis, AxisList, Name, NameList, Type};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Attend;
use crate::trace::{NamedArray, attention};
use crate::transform::custom_vjp;

/// With fewer queries for each key than this, or fewer keys than [`MIN_FUSED_KEYS`], the scores are small and the plain
/// form is just as fast.
const MIN_FUSED_ROWS: usize = 32;
const MIN_FUSED_KEYS: usize = 128;

impl AttentionInputs<'_> {
    /// The axes that the queries have and the keys lack. Their entries are the queries that share a key.
    fn row_axes(&self) -> impl Iterator<Item = Axis> {
        self.query.axes().iter().copied().filter(|axis| !self.key.ty().has(axis.name))
    }

    /// Whether the primitive supports these inputs, and is expected to beat the plain form on them.
    pub(super) fn is_worth_fusing(&self, scores: &Type) -> bool {
        let Self { query, key, value, keys, .. } = *self;
        let is_supported = [query, key, value].iter().all(|x| x.dtype() == query.dtype() && x.size() > 0)
            && value.axes().iter().all(|axis| !scores.has(axis.name) || key.axes().contains(axis))
            && i32::try_from(keys.size).is_ok();
        let is_long =
            self.row_axes().map(|axis| axis.size).product::<usize>() >= MIN_FUSED_ROWS && keys.size >= MIN_FUSED_KEYS;
        // GPUs have a kernel for 16-bit floats, which is worth using at any length.
        is_supported && !query.dtype().is_float8() && (is_long || matches!(query.dtype(), DType::BF16 | DType::F16))
    }

    /// Computes the attention with the fused primitive. The axes of the result are in no particular order.
    pub(super) fn fused(&self, scores: &Type) -> Result<NamedArray> {
        let Self { query, key, value, keys, features, ref limits, .. } = *self;
        // The primitive needs values with the same axes as the keys. Flatten the axes that only the values have into
        // one feature axis, and pad all features with zeros to a common width.
        let value_axes: AxisList = value.axes().iter().copied().filter(|axis| !scores.has(axis.name)).collect();
        let value_features = features.name.sized(value_axes.iter().map(Axis::size).product());
        let width = features.size.max(value_features.size);
        let pad_features = |x: &NamedArray| match width - x.axis(features.name())?.size {
            0 => Ok(x.clone()),
            padding => x.pad(features.name(), 0, padding, 0),
        };
        let key = pad_features(key)?;
        let value = pad_features(
            &value.reshaped(&value_axes.iter().map(|axis| axis.name).collect::<NameList>(), &[value_features])?,
        )?;
        let value = value.expanded(key.axes())?;
        // It also needs queries with a position axis, and with every batch axis of the keys. If no setting names the
        // position axis, prefer one that the limits vary along, and then the longest. If there is none, add one.
        let has_limits = |axis: &Axis| {
            [&limits.first, &limits.end, &limits.mask].into_iter().flatten().any(|limit| limit.ty().has(axis.name))
        };
        let query_positions =
            limits.queries.or_else(|| self.row_axes().max_by_key(|axis| (has_limits(axis), axis.size)));
        let queries = query_positions
            .unwrap_or_else(|| Name::fresh(|name| scores.has(name) || self.value.ty().has(name)).sized(1));
        let missing_axes = key
            .ty()
            .without(&[keys.name, features.name])
            .chain([queries])
            .filter(|axis| !query.ty().has(axis.name))
            .collect::<Vec<_>>();
        let query = pad_features(query)?.broadcast(missing_axes)?;

        let limit_arrays = [&limits.first, &limits.end, &limits.mask];
        let attend = Attend {
            queries: queries.name,
            keys: keys.name,
            features: features.name,
            scale: self.scale.to_bits(),
            is_causal: limits.is_causal,
            window: limits.window,
            limits: limit_arrays.map(Option::is_some),
            is_backward: false,
        };
        let run_primitive = |attend: Attend, floats: &[NamedArray]| {
            let operands: Vec<NamedArray> = floats.iter().chain(limit_arrays.into_iter().flatten()).cloned().collect();
            attention(attend, &operands, |operands| blocked::tiled_attention(&attend, &operands))
        };
        let forward = |inputs: &Vec<NamedArray>| {
            let results = run_primitive(attend, inputs)?;
            Ok((results[0].clone(), [&inputs[..], &results].concat()))
        };
        let backward = |residuals: &Vec<NamedArray>, cotangent: &NamedArray| {
            run_primitive(
                Attend { is_backward: true, ..attend },
                &[&residuals[..], std::slice::from_ref(cotangent)].concat(),
            )
        };
        let attended = custom_vjp(&vec![query, key, value], forward, backward)?.sliced(value_features, 0)?;
        let attended = if query_positions.is_some() { attended } else { attended.reshaped(&[queries.name], &[])? };
        attended.reshaped(&[features.name], &value_axes)
    }
}

//! Attention as one primitive with a gradient of its own, for which a platform may have a kernel.

use super::blocked;
use super::plain::Problem;
use crate::axis::{Axis, AxisList, Name, NameList, Type};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Attend;
use crate::trace::{NamedArray, attention};
use crate::transform::custom_vjp;

/// With fewer queries for each key, or fewer keys, the scores are small, and the plain form is as fast.
const FEWEST_ROWS: usize = 32;
const FEWEST_KEYS: usize = 128;

impl Problem<'_> {
    /// The axes of the queries that the keys lack.
    fn row_axes(&self) -> impl Iterator<Item = Axis> {
        self.query.axes().iter().copied().filter(|axis| !self.key.ty().has(axis.name))
    }

    pub(super) fn is_worth_fusing(&self, scores: &Type) -> bool {
        let Self { query, key, value, keys, .. } = *self;
        let is_sound = [query, key, value].iter().all(|x| x.dtype() == query.dtype() && x.size() > 0)
            && value.axes().iter().all(|axis| !scores.has(axis.name) || key.axes().contains(axis))
            && i32::try_from(keys.size).is_ok();
        let is_long =
            self.row_axes().map(|axis| axis.size).product::<usize>() >= FEWEST_ROWS && keys.size >= FEWEST_KEYS;
        // A GPU has a kernel for 16-bit floats, which pays at any length.
        is_sound && !query.dtype().is_float8() && (is_long || matches!(query.dtype(), DType::BF16 | DType::F16))
    }

    /// The attended values, with their axes in any order.
    pub(super) fn fused(&self, scores: &Type) -> Result<NamedArray> {
        let Self { query, key, value, keys, features, ref limits, .. } = *self;
        // The primitive takes values like the keys, and queries that have all the keys' other axes, and positions.
        let value_axes: AxisList = value.axes().iter().copied().filter(|axis| !scores.has(axis.name)).collect();
        let value_features = features.name.sized(value_axes.iter().map(Axis::size).product());
        let width = features.size.max(value_features.size);
        let widened = |x: &NamedArray| match width - x.axis(features.name())?.size {
            0 => Ok(x.clone()),
            more => x.pad(features.name(), 0, more, 0),
        };
        let key = widened(key)?;
        let value = widened(
            &value.reshaped(&value_axes.iter().map(|axis| axis.name).collect::<NameList>(), &[value_features])?,
        )?;
        let value = value.expanded(key.axes())?;
        let varies = |axis: &Axis| {
            [&limits.first, &limits.end, &limits.mask].into_iter().flatten().any(|limit| limit.ty().has(axis.name))
        };
        let known = limits.queries.or_else(|| self.row_axes().max_by_key(|axis| (varies(axis), axis.size)));
        let queries =
            known.unwrap_or_else(|| Name::fresh(|name| scores.has(name) || self.value.ty().has(name)).sized(1));
        let lacking = key
            .ty()
            .without(&[keys.name, features.name])
            .chain([queries])
            .filter(|axis| !query.ty().has(axis.name))
            .collect::<Vec<_>>();
        let query = widened(query)?.broadcast(lacking)?;

        let given = [&limits.first, &limits.end, &limits.mask];
        let attend = Attend {
            queries: queries.name,
            keys: keys.name,
            features: features.name,
            scale: self.scale.to_bits(),
            is_causal: limits.is_causal,
            window: limits.window,
            limits: given.map(Option::is_some),
            is_backward: false,
        };
        let pass = |attend: Attend, floats: &[NamedArray]| {
            let operands: Vec<NamedArray> = floats.iter().chain(given.into_iter().flatten()).cloned().collect();
            attention(attend, &operands, |operands| blocked::pass(&attend, &operands))
        };
        let forward = |inputs: &Vec<NamedArray>| {
            let results = pass(attend, inputs)?;
            Ok((results[0].clone(), [&inputs[..], &results].concat()))
        };
        let backward = |saved: &Vec<NamedArray>, cotangent: &NamedArray| {
            pass(Attend { is_backward: true, ..attend }, &[&saved[..], std::slice::from_ref(cotangent)].concat())
        };
        let attended = custom_vjp(&vec![query, key, value], forward, backward)?.sliced(value_features, 0)?;
        let attended = if known.is_some() { attended } else { attended.reshaped(&[queries.name], &[])? };
        attended.reshaped(&[features.name], &value_axes)
    }
}

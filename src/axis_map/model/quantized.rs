//! Which axes the tensors of a quantized model have, since their shapes do not say.

use super::{Model, Naming};
use crate::axis_map::axis_rule::Role;
use crate::axis_map::tensor_rule::TensorRule;
use crate::folder::packing::{is_emptied, is_packed, quantized_weight};
use crate::store::header::{TensorHeader, array_type};

impl Model {
    /// Learned values that are not plain floats are codes, which mean nothing without their scales. A tensor that
    /// was emptied has no shape to go by either.
    pub(super) fn is_quantized(&self, rule: &TensorRule, entry: &TensorHeader) -> bool {
        let is_plain = array_type(entry.dtype).is_some_and(|dtype| dtype.is_float() || rule.buffer.is_some());
        !is_plain || is_emptied(entry) || is_packed(&self.weights, entry)
    }

    /// Whether a tensor that the map does not know may have `axis`, where quantization settles that whatever
    /// its shape. `size` is the axis's, and `is_in_layer` says that the tensor's name has a number.
    pub(super) fn quantized_may_have(
        &self,
        entry: &TensorHeader,
        is_in_layer: bool,
        axis: &str,
        size: usize,
    ) -> Option<bool> {
        let is_packed = is_packed(&self.weights, entry);
        let weight = quantized_weight(&entry.name).or_else(|| is_packed.then(|| entry.name.clone()))?;
        match self.map.find(&weight) {
            Some((rule, _)) if !rule.has(axis) => Some(false),
            // With no map the axis is the vocabulary, which is not repeated layer by layer.
            None if is_in_layer && matches!(self.naming, Naming::Sizes) => Some(false),
            // It may be an output head, with two values in each byte.
            None if is_packed && !is_in_layer && self.map.role(axis) != Some(Role::Position) => {
                (2 * entry.bytes()?).is_multiple_of(size as u64).then_some(true)
            }
            _ => None,
        }
    }
}

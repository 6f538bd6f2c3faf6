//! Works out which axes quantized tensors have, since their packed shapes do not show that.

use super::{Model, Naming};
use crate::axis_map::axis_rule::Role;
use crate::axis_map::tensor_rule::TensorRule;
use crate::folder::packing::{is_emptied, is_packed, quantized_weight};
use crate::store::header::{TensorHeader, array_type};

impl Model {
    /// Whether a tensor must be treated as quantized. Learned weights that are not plain floats are codes, which mean
    /// nothing without their scales. An emptied tensor counts too, since its shape is equally useless.
    pub(super) fn is_quantized(&self, rule: &TensorRule, entry: &TensorHeader) -> bool {
        let is_plain = array_type(entry.dtype).is_some_and(|dtype| dtype.is_float() || rule.buffer.is_some());
        !is_plain || is_emptied(entry) || is_packed(&self.weights, entry)
    }

    /// For a quantized tensor that the map does not describe, decides whether it may have `axis`, which has this
    /// `size`. Returns `None` if the tensor is not quantized, or if the caller should decide by its shape.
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
            // Without a map, the only axis is the vocabulary, and tensors inside layers do not have it.
            None if is_in_layer && matches!(self.naming, Naming::Sizes) => Some(false),
            // It may be a 4-bit output head, with two values in each byte.
            None if is_packed && !is_in_layer && self.map.role(axis) != Some(Role::Position) => {
                (2 * entry.bytes()?).is_multiple_of(size as u64).then_some(true)
            }
            _ => None,
        }
    }
}

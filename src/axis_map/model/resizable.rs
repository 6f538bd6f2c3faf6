//! Checks that an axis is safe to resize: every tensor that may have it must be one that we know how to resize.

use std::collections::HashSet;

use super::tensor::{Encoding, Tensor};
use super::unmapped::described;
use super::{Model, Naming};
use crate::axis_map::axis_rule::Role;
use crate::axis_map::dimension::SizedFactor;
use crate::axis_map::pattern::is_in_layer;
use crate::error::{Remedy, Result, ensure, err};
use crate::store::header::TensorHeader;
use crate::store::text::{quoted, some};

/// The name of the `weight` in the same module as the tensor `name`.
fn weight_beside(name: &str) -> String {
    format!("{}.weight", name.rsplit_once('.').map_or("", |(module, _)| module))
}

impl Model {
    /// Fails if a quantized tensor has `axis`, or if a tensor that no rule describes may have it. `module_tensors` are
    /// the tensors of sentence-transformers modules, which are only copied.
    pub fn check_resizable(&self, axis: &str, size: usize, module_tensors: &[TensorHeader]) -> Result<()> {
        self.check_not_quantized(axis)?;
        self.check_unknown(axis, size)?;
        let reaches_modules = matches!(self.map.role(axis), Some(Role::Embed | Role::Vocab));
        let fixed =
            some(module_tensors.iter().filter(|entry| reaches_modules && entry.shape.contains(&size)).map(described));
        ensure!(
            fixed.is_empty(),
            Checkpoint,
            "cannot resize {}: it may also be an axis of {fixed}, which is in a module that runs after the model and \
             cannot be resized with it",
            quoted(axis)
        );
        Ok(())
    }

    fn has_axis(&self, tensor: &str, axis: &str) -> bool {
        self.map.find(tensor).is_some_and(|(rule, _)| rule.has(axis))
    }

    fn check_not_quantized(&self, axis: &str) -> Result<()> {
        let packed =
            self.tensors.iter().filter(|tensor| tensor.is_quantized() && tensor.rule.has(axis)).map(Tensor::name);
        // GPTQ and AWQ store tensors such as `qweight` and `scales` instead of a module's `weight`.
        let replaced = self.unknown.iter().map(|stored| stored.entry.name.as_str()).filter(|name| {
            let weight = weight_beside(name);
            self.weights.get(&weight).is_none() && self.has_axis(&weight, axis)
        });
        let quantized = some(packed.chain(replaced).map(quoted));
        ensure!(
            quantized.is_empty(),
            Checkpoint,
            "{} is an axis of quantized tensors, which can be copied but not resized: {quantized}. Resize the \
             unquantized model, and then quantize the result",
            quoted(axis)
        );
        Ok(())
    }

    /// The sizes of all dimensions that contain `axis`, including fused ones.
    fn sizes_with(&self, axis: &str) -> Result<HashSet<usize>> {
        let mut sizes = HashSet::new();
        for tensor in &self.tensors {
            let (Some(declared), Encoding::Dense(measured)) = (&tensor.rule.dims, &tensor.values) else { continue };
            let dimensions = declared.iter().zip(measured);
            for (_, extents) in dimensions.filter(|(factors, _)| factors.iter().any(|factor| factor.has_axis(axis))) {
                ensure!(
                    extents.iter().flat_map(SizedFactor::axes).any(|named| named.name() == axis),
                    Checkpoint,
                    "cannot resize {}: in {} it is fused with other axes whose sizes are not known; give those axes a \
                     `config` key in the axis map",
                    quoted(axis),
                    quoted(tensor.name())
                );
                sizes.insert(SizedFactor::product(extents));
            }
        }
        Ok(sizes)
    }

    /// Fails if a tensor that no rule describes may have `axis`, judging by its shape and name.
    pub(super) fn check_unknown(&self, axis: &str, size: usize) -> Result<()> {
        let mut sizes = self.sizes_with(axis)?;
        sizes.extend((1..=3).map(|parts| size.saturating_mul(parts)));
        let (is_stack, is_position) = (self.is_stack(axis), self.map.role(axis) == Some(Role::Position));
        let may_hold = |entry: &&TensorHeader| {
            if let Some(may_have) = self.quantized_may_have(entry, is_in_layer(&entry.name), axis, size) {
                return may_have;
            }
            // A padded or offset table is slightly off the size, and a table of relative distances has 2n - 1 rows.
            let similar = |&dim: &usize| {
                sizes.contains(&dim) || dim.abs_diff(size) <= size / 100 || (is_position && dim + 1 == 2 * size)
            };
            let beside_weight =
                || self.has_axis(&weight_beside(&entry.name), axis) && entry.shape.iter().any(|&dim| dim > 1);
            entry.shape.iter().any(similar) || (is_stack && is_in_layer(&entry.name)) || beside_weight()
        };
        let unknown = self.unknown.iter().map(|stored| &stored.entry).filter(|entry| !self.map.is_copied(&entry.name));
        let suspects = some(unknown.filter(may_hold).map(described));
        if suspects.is_empty() {
            return Ok(());
        }
        let (cause, hint) = match self.naming {
            Naming::Map { .. } => (format!("the axis map ({}) does not describe", self.map.name), String::new()),
            Naming::Sizes => ("there is no axis map to describe".into(), self.nearest_hint()),
            Naming::Saved(_) => ("the checkpoint's metadata does not describe".into(), String::new()),
        };
        let error = err!(
            Checkpoint,
            "{cause} {suspects}, which may have the axis {} and would keep its old size{hint}",
            quoted(axis)
        );
        Err(error.with_remedy(Remedy::AxisMap))
    }
}

//! Names the dimensions of a checkpoint that `checkpoint::save` wrote, from its metadata.

use std::collections::HashMap;
use std::sync::Arc;

use super::tensor::{Encoding, Tensor};
use super::{Model, Naming};
use crate::axis::Axis;
use crate::axis_map::dimension::{Factor, SizedFactor};
use crate::axis_map::pattern::{Pattern, all_layers};
use crate::axis_map::tensor_rule::TensorRule;
use crate::error::{Result, ensure, err};
use crate::store::header::MAX_TENSORS;
use crate::store::native::TreeMetadata;
use crate::store::text::{quoted, shown};

impl Model {
    /// Names the tensors from the tree's `description`. A user's map can only add fills and the like.
    pub(super) fn name_as_saved(&mut self, description: TreeMetadata) -> Result<()> {
        let mut named = self.described(&description).map_err(|error| {
            error.context(format_args!("the metadata of {} disagrees with its tensors", shown(&self.weights.path)))
        })?;
        for stored in std::mem::take(&mut self.unknown) {
            match named.remove(&stored.entry.name) {
                Some(tensor) => self.tensors.push(tensor),
                None => self.unknown.push(stored),
            }
        }
        if let Some(rule) = self.map.tensors().find(|rule| !description.axes.contains_key(&rule.name)) {
            return Err(err!(
                Checkpoint,
                "the axis map lists {}, which the checkpoint does not have",
                quoted(&rule.name)
            ));
        }
        self.naming = Naming::Saved(description);
        Ok(())
    }

    /// Builds each tensor that `description` lists, keyed by its stored name.
    fn described(&self, description: &TreeMetadata) -> Result<HashMap<String, Tensor>> {
        let mut named = HashMap::new();
        for (path, names) in &description.axes {
            let pattern = Pattern::parse(path)?;
            let stack = |(depth, name): (usize, &str)| {
                let recorded = description.sizes.get(&pattern.stack_at(depth).to_string());
                match recorded {
                    Some((axis, size)) if axis == name => Ok(Axis::new(name, *size)),
                    _ => Err(err!(Checkpoint, "the number of layers of {} is not recorded", quoted(path))),
                }
            };
            let stacks: Vec<Axis> = pattern.stack_axes().enumerate().map(stack).collect::<Result<_>>()?;
            let sizes: Vec<usize> = stacks.iter().map(Axis::size).collect();
            let count = sizes.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
            ensure!(
                count.is_some_and(|count| count <= MAX_TENSORS),
                Checkpoint,
                "{} has too many layers; the limit is {MAX_TENSORS} tensors",
                quoted(path)
            );

            let mut rule =
                TensorRule::plain(pattern, names.iter().map(|name| vec![Factor::Axis(name.clone())]).collect());
            if let Some(from_map) = self.map.rule(path) {
                if let Some(axis) = from_map.fills.keys().find(|axis| !rule.has(axis)) {
                    return Err(err!(
                        Checkpoint,
                        "the axis map has a fill for {} in {}, but that tensor has no such axis",
                        quoted(axis),
                        quoted(path)
                    ));
                }
                rule = TensorRule { dims: rule.dims, ..TensorRule::clone(from_map) };
            }
            let rule = Arc::new(rule);
            for layers in all_layers(&sizes) {
                let name = rule.pattern.name(&layers);
                let stored = self.weights.get(&name).ok_or_else(|| err!(Checkpoint, "{} is missing", quoted(&name)))?;
                let shape = &stored.entry.shape;
                ensure!(
                    shape.len() == names.len(),
                    Checkpoint,
                    "{} has shape {shape:?}, but {} axis names are recorded for it",
                    quoted(&name),
                    names.len()
                );
                let dimension = |(name, &size): (&String, &usize)| vec![SizedFactor::Axis(Axis::new(name, size))];
                let values = Encoding::Dense(names.iter().zip(shape).map(dimension).collect());
                named.insert(
                    name,
                    Tensor { stored: stored.clone(), rule: rule.clone(), stacks: stacks.clone(), layers, values },
                );
            }
        }
        Ok(named)
    }
}

//! Matching the leaves of a tree with stored tensors by name, and reporting all mismatches in one error.

use std::collections::{HashMap, HashSet};

use crate::axis::Axis;
use crate::axis_map::pattern::all_layers;
use crate::error::{Result, ensure, list};
use crate::store::header::{MAX_TENSORS, StoredTensor};
use crate::store::text::{quoted, shown, some};
use crate::store::weights::Weights;
use crate::tree::Path;

/// A kind of mismatch between a tree and a checkpoint. The error lists the kinds in this order.
#[derive(Clone, Copy)]
pub(super) enum Mismatch {
    Missing,
    Unused,
    /// The dtype, the shape or the axis names differ.
    Mismatched,
    /// Several leaves would be written to the same elements of a tensor.
    Shared,
}

const MISMATCH_LABELS: [&str; 4] = ["missing", "unused", "mismatched", "written by several leaves"];

/// One layer of a leaf, and the tensors that hold it.
pub(super) struct Layer<'w> {
    /// The leaf's path with the layer numbers filled in, such as `blocks.3.weight`.
    pub name: String,
    /// The layer's index in each enclosing stack.
    pub indices: Vec<usize>,
    pub tensors: Vec<&'w StoredTensor>,
}

/// The layers of a leaf for which every tensor was found.
pub(super) struct MatchedLayers<'w> {
    pub layers: Vec<Layer<'w>>,
    /// Whether every layer of the leaf was found.
    pub is_complete: bool,
}

/// Looks up tensors for leaves, and collects the mismatches.
pub(super) struct TensorMatcher<'w> {
    weights: &'w Weights,
    /// Alternative names of tensors. A tensor that is actually stored under a name takes priority.
    aliases: HashMap<String, &'w StoredTensor>,
    used: HashSet<&'w str>,
    mismatches: [Vec<String>; 4],
    /// The path, in its first layer, of the first leaf for which no tensor was found.
    first_missing: Option<String>,
}

impl<'w> TensorMatcher<'w> {
    pub fn new(weights: &'w Weights, aliases: HashMap<String, &'w StoredTensor>) -> Self {
        Self { weights, aliases, used: HashSet::new(), mismatches: Default::default(), first_missing: None }
    }

    /// Finds the tensors of each layer of the leaf at `path`, and records those that are missing. `stored_names` maps a
    /// layer's path to the names of its tensors. If the leaf is `optional`, it is not a mismatch for all of its tensors
    /// to be missing.
    pub fn find(
        &mut self,
        path: &Path,
        stacks: &[Axis],
        optional: bool,
        stored_names: impl Fn(&str) -> Vec<String>,
    ) -> Result<MatchedLayers<'w>> {
        let sizes: Vec<usize> = stacks.iter().map(Axis::size).collect();
        let count = sizes.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        ensure!(
            count.is_some_and(|count| count <= MAX_TENSORS),
            Checkpoint,
            "the stacks {} have too many layers; the limit is {MAX_TENSORS} tensors",
            list(stacks)
        );
        let (mut layers, mut missing, mut has_any) = (Vec::new(), Vec::new(), false);
        for indices in all_layers(&sizes) {
            let (name, missing_before, mut tensors) = (path.with_layers(&indices), missing.len(), Vec::new());
            for stored_name in stored_names(&name) {
                match self.weights.get(&stored_name).or_else(|| self.aliases.get(&stored_name).copied()) {
                    Some(tensor) => tensors.push(tensor),
                    None if stored_name == name => missing.push(quoted(&name)),
                    None => missing.push(format!("{} (for {})", quoted(stored_name), quoted(&name))),
                }
            }
            has_any |= !tensors.is_empty();
            self.used.extend(tensors.iter().map(|tensor| tensor.entry.name.as_str()));
            if missing.len() == missing_before {
                layers.push(Layer { name, indices, tensors });
            }
        }
        let is_complete = missing.is_empty();
        if has_any || !optional {
            if !has_any && !is_complete {
                self.first_missing.get_or_insert_with(|| path.with_layers(&vec![0; sizes.len()]));
            }
            self.note(Mismatch::Missing, missing);
        }
        Ok(MatchedLayers { layers, is_complete })
    }

    /// Whether some leaf has asked for `tensor`.
    pub fn is_used(&self, tensor: &StoredTensor) -> bool {
        self.used.contains(tensor.entry.name.as_str())
    }

    /// Records a mismatch for some tensors. Each string is the text that the error will show for one tensor.
    pub fn note(&mut self, kind: Mismatch, tensors: impl IntoIterator<Item = String>) {
        self.mismatches[kind as usize].extend(tensors);
    }

    /// Fails with one error that lists every recorded mismatch. The message refers to the tree as `tree_name`.
    pub fn check(&self, tree_name: &str) -> Result<()> {
        let mismatches = MISMATCH_LABELS.iter().zip(&self.mismatches).filter(|(_, tensors)| !tensors.is_empty());
        let mut mismatches: Vec<String> =
            mismatches.map(|(kind, tensors)| format!("{kind}: {}", some(tensors.iter().cloned()))).collect();
        // A model that was saved as one field of a larger tree has that field's name before all its paths.
        if let Some(suffix) = self.first_missing.as_ref().map(|name| format!(".{name}"))
            && let Some(tensor) = self.weights.tensors().find(|t| t.entry.name.ends_with(&suffix) && !self.is_used(t))
        {
            let name = quoted(&tensor.entry.name);
            mismatches.push(format!("the file has {name}, with a prefix that the {tree_name}'s paths lack"));
        }
        let path = shown(&self.weights.path);
        ensure!(mismatches.is_empty(), Checkpoint, "{path} does not fit the {tree_name}; {}", mismatches.join("; "));
        Ok(())
    }
}

//! Matching the leaves of a tree with stored tensors by name, and one error for all that does not fit.

use std::collections::{HashMap, HashSet};

use crate::axis::Axis;
use crate::axis_map::pattern::all_layers;
use crate::error::{Result, ensure, list};
use crate::store::header::{MAX_TENSORS, StoredTensor};
use crate::store::text::{quoted, shown, some};
use crate::store::weights::Weights;
use crate::tree::Path;

/// A way in which a tree and a checkpoint do not fit. The error lists them in this order.
#[derive(Clone, Copy)]
pub(super) enum MatchFault {
    Missing,
    Unused,
    Mismatched,
    Shared,
}

const FAULT_NAMES: [&str; 4] = ["missing", "unused", "mismatched", "written by several leaves"];

/// One layer of a leaf, and the tensors that hold it.
pub(super) struct Layer<'w> {
    /// Its path, with the numbers of its layers in it.
    pub name: String,
    /// Its place in each stack.
    pub indices: Vec<usize>,
    pub tensors: Vec<&'w StoredTensor>,
}

/// The layers of a leaf whose tensors are all there.
pub(super) struct MatchedLayers<'w> {
    pub layers: Vec<Layer<'w>>,
    /// Whether these are all of its layers.
    pub is_complete: bool,
}

pub(super) struct TensorMatcher<'w> {
    weights: &'w Weights,
    /// Other names of tensors. A stored name wins over them.
    aliases: HashMap<String, &'w StoredTensor>,
    used: HashSet<&'w str>,
    faults: [Vec<String>; 4],
}

impl<'w> TensorMatcher<'w> {
    pub fn new(weights: &'w Weights, aliases: HashMap<String, &'w StoredTensor>) -> Self {
        Self { weights, aliases, used: HashSet::new(), faults: Default::default() }
    }

    /// Finds each layer of the leaf at `path` under the names that `stored_names` gives for the layer's own,
    /// and notes those that are missing. A leaf that is `optional` may have no tensors at all.
    pub fn find(
        &mut self,
        path: &Path,
        stacks: &[Axis],
        optional: bool,
        stored_names: impl Fn(&str) -> Vec<String>,
    ) -> Result<MatchedLayers<'w>> {
        let sizes: Vec<usize> = stacks.iter().map(Axis::size).collect();
        let count = sizes.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        ensure!(count.is_some_and(|count| count <= MAX_TENSORS), Checkpoint, "{} are too many layers", list(stacks));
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
            self.note(MatchFault::Missing, missing);
        }
        Ok(MatchedLayers { layers, is_complete })
    }

    /// Whether some leaf has asked for `tensor`.
    pub fn is_used(&self, tensor: &StoredTensor) -> bool {
        self.used.contains(tensor.entry.name.as_str())
    }

    /// Notes a fault of some tensors, each described as the error will show it.
    pub fn note(&mut self, fault: MatchFault, tensors: impl IntoIterator<Item = String>) {
        self.faults[fault as usize].extend(tensors);
    }

    /// Fails with all the faults that were noted. The message calls the tree `what`.
    pub fn check(&self, what: &str) -> Result<()> {
        let faults = FAULT_NAMES.iter().zip(&self.faults).filter(|(_, tensors)| !tensors.is_empty());
        let faults: Vec<String> =
            faults.map(|(fault, tensors)| format!("{fault}: {}", some(tensors.iter().cloned()))).collect();
        let path = shown(&self.weights.path);
        ensure!(faults.is_empty(), Checkpoint, "{path} does not fit the {what}; {}", faults.join("; "));
        Ok(())
    }
}

//! Replacing, adding and renaming tensors of open weights. A later rewrite treats them as the source's tensors.

use serde_json::Value;

use super::header::{StoredTensor, TensorHeader};
use super::json::whole;
use super::weights::Weights;
use crate::error::Result;

impl Weights {
    /// Replaces the tensor of the same name, or appends `tensor` to the last shard. The index's totals are updated.
    pub fn set_tensor(&mut self, tensor: StoredTensor) {
        let totals = |entry: &TensorHeader| [entry.bytes().unwrap_or(0), entry.shape.iter().product::<usize>() as u64];
        let old_totals = self.get(&tensor.entry.name).map_or([0; 2], |old| totals(&old.entry));
        let new_totals = totals(&tensor.entry);
        if let Some((_, index)) = self.index.as_mut().filter(|_| old_totals != new_totals) {
            for (number, key) in ["total_size", "total_parameters"].into_iter().enumerate() {
                let Some(stated) = index.get::<Value>(&["metadata", key]).as_ref().and_then(whole) else { continue };
                let updated = (stated as u64).saturating_add(new_totals[number]).saturating_sub(old_totals[number]);
                index.set(&["metadata", key], &updated.into());
            }
        }
        let last_shard = self.shards.len() - 1;
        match self.places.get(&tensor.entry.name) {
            Some(&(shard, position)) => self.shards[shard].header.tensors[position] = tensor,
            None => {
                self.places
                    .insert(tensor.entry.name.clone(), (last_shard, self.shards[last_shard].header.tensors.len()));
                self.shards[last_shard].header.tensors.push(tensor);
            }
        }
    }

    /// Renames each tensor for which `new_name` returns a name.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) -> Result<()> {
        for tensor in self.shards.iter_mut().flat_map(|shard| &mut shard.header.tensors) {
            if let Some(name) = new_name(&tensor.entry.name) {
                tensor.entry.name = name;
            }
        }
        self.places.clear();
        self.find_places(&[])
    }

    /// Records that some tensors are computed from `other`, so that its files are also checked for changes.
    pub fn depend_on(&mut self, other: &Self) {
        self.other_sources.extend(other.watched());
    }
}

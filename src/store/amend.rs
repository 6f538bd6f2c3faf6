//! Giving open weights other tensors, which a rewrite then takes for the source's own.

use serde_json::Value;

use super::header::{StoredTensor, TensorHeader};
use super::json::whole;
use super::weights::Weights;
use crate::error::Result;

impl Weights {
    /// Puts `tensor` in place of the one with its name or, if there is none, into the last shard.
    pub fn set_tensor(&mut self, tensor: StoredTensor) {
        let totals = |entry: &TensorHeader| [entry.bytes().unwrap_or(0), entry.shape.iter().product::<usize>() as u64];
        let (old, new) = (self.get(&tensor.entry.name).map_or([0; 2], |old| totals(&old.entry)), totals(&tensor.entry));
        if let Some((_, index)) = self.index.as_mut().filter(|_| old != new) {
            for (at, key) in ["total_size", "total_parameters"].into_iter().enumerate() {
                let Some(stated) = index.get::<Value>(&["metadata", key]).as_ref().and_then(whole) else { continue };
                index.set(&["metadata", key], &(stated as u64).saturating_add(new[at]).saturating_sub(old[at]).into());
            }
        }
        let last = self.shards.len() - 1;
        match self.places.get(&tensor.entry.name) {
            Some(&(shard, position)) => self.shards[shard].header.tensors[position] = tensor,
            None => {
                self.places.insert(tensor.entry.name.clone(), (last, self.shards[last].header.tensors.len()));
                self.shards[last].header.tensors.push(tensor);
            }
        }
    }

    /// Gives each tensor the name that `new_name` has for it, if any.
    pub fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) -> Result<()> {
        for tensor in self.shards.iter_mut().flat_map(|shard| &mut shard.header.tensors) {
            if let Some(name) = new_name(&tensor.entry.name) {
                tensor.entry.name = name;
            }
        }
        self.places.clear();
        self.find_places(&[])
    }

    /// Notes that some tensors are computed from `other`, which must then not change either.
    pub fn depend_on(&mut self, other: &Self) {
        self.other_sources.extend(other.watched());
    }
}

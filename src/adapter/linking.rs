//! Finding the base's tensor for a name in an adapter.
//!
//! An adapter has the names of the classes that it was trained on. A checkpoint has those of the classes that saved it,
//! which may wrap the same body otherwise, or be of another version of transformers.

use std::collections::HashMap;

use crate::store::weights::Weights;

/// What classes with a head call their body, where that is not their model type.
const BODIES: [&str; 5] = ["model", "transformer", "bert", "roberta", "deberta"];
const OLD_ENDINGS: [(&str, &str); 2] = [("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")];
/// The stored names of Mixtral's router and of ViT's family, and those that transformers 5 uses in memory.
const RENAMED: [(&str, &str); 8] = [
    ("block_sparse_moe.gate.", "mlp.gate."),
    ("encoder.layer.", "layers."),
    ("attention.attention.query.", "attention.q_proj."),
    ("attention.attention.key.", "attention.k_proj."),
    ("attention.attention.value.", "attention.v_proj."),
    ("attention.output.dense.", "attention.o_proj."),
    ("intermediate.dense.", "mlp.fc1."),
    ("output.dense.", "mlp.fc2."),
];
/// Each way to compare names ignores more than the one before.
const WAYS: usize = 4;

pub(crate) struct AdapterLinker {
    model_type: String,
    /// For each way, the base's names by what is left of them.
    names: [HashMap<String, Vec<String>>; WAYS],
}

impl AdapterLinker {
    pub fn new(base: &Weights, model_type: &str) -> Self {
        let mut linker = Self { model_type: model_type.replace('-', "_"), names: Default::default() };
        for name in base.tensors().map(|stored| &stored.entry.name) {
            for (way, key) in linker.keys(name).into_iter().enumerate() {
                linker.names[way].entry(key).or_default().push(name.clone());
            }
        }
        linker
    }

    fn keys(&self, name: &str) -> [String; WAYS] {
        let replace = |name: String, (old, new): &(&str, &str)| name.replace(old, new);
        let usual = OLD_ENDINGS.iter().fold(name.replace("vision_tower.vision_model.", "vision_tower."), replace);
        let segments = usual.split('.').filter(|segment| !BODIES.contains(segment) && *segment != self.model_type);
        let bare = segments.collect::<Vec<_>>().join(".");
        let in_language_model = bare.strip_prefix("language_model.").unwrap_or(&bare).to_owned();
        let renamed = RENAMED.iter().fold(in_language_model.clone(), replace);
        [name.into(), bare, in_language_model, renamed]
    }

    /// The base's name for a tensor, if it has just one that fits.
    pub fn find(&self, name: &str) -> Option<&str> {
        let found = self.keys(name).iter().zip(&self.names).find_map(|(key, names)| names.get(key))?;
        if let [only] = &found[..] { Some(only) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_router_of_mixtral_is_found_by_its_name_in_memory() {
        let stored = "model.layers.0.block_sparse_moe.gate.weight";
        let mut linker = AdapterLinker { model_type: "mixtral".into(), names: Default::default() };
        for (way, key) in linker.keys(stored).into_iter().enumerate() {
            linker.names[way].insert(key, vec![stored.into()]);
        }
        assert_eq!(linker.find("model.layers.0.mlp.gate.weight"), Some(stored));
        assert_eq!(linker.find("model.layers.0.mlp.gate_proj.weight"), None);
    }
}

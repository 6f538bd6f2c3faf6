//! Finds the base model's tensor that an adapter's tensor name refers to.
//!
//! An adapter uses the names of the model class that it was trained on. A checkpoint uses those of the class that saved
//! it, which may wrap the same backbone under another prefix, or come from another version of transformers.

use std::collections::HashMap;

use crate::store::weights::Weights;

/// The prefixes that task classes give their backbone, other than the model type itself.
const BODIES: [&str; 5] = ["model", "transformer", "bert", "roberta", "deberta"];
const OLD_ENDINGS: [(&str, &str); 2] = [("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")];
/// Pairs of a name in checkpoints and the name that transformers 5 uses in memory, for Mixtral's router and ViT-like
/// models.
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
/// Names are compared at this many levels, from exact to loose. Each level ignores more than the one before.
const MATCH_LEVELS: usize = 4;

/// An index of the base model's tensor names.
pub(crate) struct AdapterLinker {
    model_type: String,
    /// For each level, the base model's names, keyed by their normalized form.
    names: [HashMap<String, Vec<String>>; MATCH_LEVELS],
}

impl AdapterLinker {
    pub fn new(base: &Weights, model_type: &str) -> Self {
        let mut linker = Self { model_type: model_type.replace('-', "_"), names: Default::default() };
        for name in base.tensors().map(|stored| &stored.entry.name) {
            for (level, key) in linker.keys(name).into_iter().enumerate() {
                linker.names[level].entry(key).or_default().push(name.clone());
            }
        }
        linker
    }

    /// The normalized form of `name` at each level: exact, without backbone prefixes, without `language_model.`, and
    /// renamed.
    fn keys(&self, name: &str) -> [String; MATCH_LEVELS] {
        let replace = |name: String, (old, new): &(&str, &str)| name.replace(old, new);
        let usual = OLD_ENDINGS.iter().fold(name.replace("vision_tower.vision_model.", "vision_tower."), replace);
        let segments = usual.split('.').filter(|segment| !BODIES.contains(segment) && *segment != self.model_type);
        let bare = segments.collect::<Vec<_>>().join(".");
        let in_language_model = bare.strip_prefix("language_model.").unwrap_or(&bare).to_owned();
        let renamed = RENAMED.iter().fold(in_language_model.clone(), replace);
        [name.into(), bare, in_language_model, renamed]
    }

    /// The base model's name for the adapter's tensor `name`. Returns `None` if there is no match, or more than one.
    pub fn find(&self, name: &str) -> Option<&str> {
        let candidates = self.keys(name).iter().zip(&self.names).find_map(|(key, names)| names.get(key))?;
        if let [only] = &candidates[..] { Some(only) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_router_of_mixtral_is_found_by_its_name_in_memory() {
        let stored = "model.layers.0.block_sparse_moe.gate.weight";
        let mut linker = AdapterLinker { model_type: "mixtral".into(), names: Default::default() };
        for (level, key) in linker.keys(stored).into_iter().enumerate() {
            linker.names[level].insert(key, vec![stored.into()]);
        }
        assert_eq!(linker.find("model.layers.0.mlp.gate.weight"), Some(stored));
        assert_eq!(linker.find("model.layers.0.mlp.gate_proj.weight"), None);
    }
}

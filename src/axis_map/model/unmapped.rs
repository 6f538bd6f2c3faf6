//! Handles a checkpoint that has no axis map. Only its vocabulary axis is named, and only where that is unambiguous.

use std::sync::Arc;

use serde_json::Value;

use super::Model;
use super::tensor::{Encoding, Tensor};
use crate::axis::Axis;
use crate::axis_map::axis_rule::{AxisRule, Role};
use crate::axis_map::dimension::{Factor, SizedFactor};
use crate::axis_map::map::AxisMap;
use crate::axis_map::nearest::nearest;
use crate::axis_map::pattern::{Pattern, is_in_layer};
use crate::axis_map::rules::Mount;
use crate::axis_map::tensor_rule::{TensorRule, Tie};
use crate::error::{Error, Remedy, err};
use crate::folder::config::ConfigScope;
use crate::store::header::{TensorHeader, array_type};
use crate::store::text::{quoted, some};

const VOCAB_KEY: &str = "vocab_size";

/// A tensor's name and shape, for an error message.
pub(super) fn described(entry: &TensorHeader) -> String {
    format!("{} {:?}", quoted(&entry.name), entry.shape)
}

impl Model {
    /// The dotted config key that holds the language model's vocabulary size, and that size.
    fn stated_vocabulary(&self) -> Option<(String, usize)> {
        let keys =
            self.settings.values().into_iter().map(|(key, _)| key).filter(|key| ConfigScope::of(key).1 == VOCAB_KEY);
        let mut stated: Vec<_> = keys.filter_map(|key| self.settings.size(&key).map(|size| (key, size))).collect();
        // Prefer the text config: transformers reads that one, and a top-level value next to it is a leftover.
        stated.sort_by_key(|(key, _)| (!ConfigScope::of(key).0.is_text(), key.len()));
        let is_clear = |key: &str| stated.len() == 1 || key == VOCAB_KEY || ConfigScope::of(key).0.is_text();
        stated.first().filter(|(key, _)| is_clear(key)).cloned()
    }

    /// Names each dimension that equals the config's vocabulary size `vocab`, unless that size is ambiguous.
    pub(super) fn name_by_size(&mut self) {
        let Some((key, size)) = self.stated_vocabulary() else { return };
        let (vocab, is_ambiguous) = (Axis::new(Role::Vocab.name(), size), !self.same_size_keys(&key, size).is_empty());
        self.map.main_scope = ConfigScope::of(&key).0;
        let rule = AxisRule { role: Some(Role::Vocab), config: vec![key], keeps_outputs: true, ..AxisRule::default() };
        self.map.axes.push((vocab.name().into(), rule));
        self.sizes.insert(vocab.name().into(), size);
        if is_ambiguous {
            return;
        }
        let mut rules = Vec::new();
        for stored in std::mem::take(&mut self.unknown) {
            let TensorHeader { name, dtype, shape } = &stored.entry;
            // Tensors inside layers do not have the vocabulary axis, so a match there is a coincidence.
            let is_clear = shape.iter().filter(|&&dim| dim == size).count() == 1 && !is_in_layer(name);
            if !is_clear || !array_type(*dtype).is_some_and(|dtype| dtype.is_float()) {
                self.unknown.push(stored);
                continue;
            }
            let dimension = |&dim: &usize| match dim == size {
                true => (vec![Factor::Axis(vocab.name().into())], vec![SizedFactor::Axis(vocab)]),
                false => (vec![Factor::Number(dim)], vec![SizedFactor::Unnamed(dim)]),
            };
            let (factors, extents) = shape.iter().map(dimension).unzip();
            let rule = Arc::new(TensorRule {
                tied: Some(Tie::Shape(shape.clone())),
                ..TensorRule::plain(Pattern::literal(name), factors)
            });
            rules.push(rule.clone());
            self.tensors.push(Tensor {
                stored,
                rule,
                stacks: Vec::new(),
                layers: Vec::new(),
                values: Encoding::Dense(extents),
            });
        }
        self.map.mounts.push(Mount { prefixes: vec![String::new()], rules, ..Mount::default() });
    }

    /// The other config keys that contain the vocabulary's `size`, not counting duplicates of its `key`.
    fn same_size_keys(&self, key: &str, size: usize) -> Vec<String> {
        fn holds(value: &Value, size: usize) -> bool {
            match value {
                Value::Array(items) => items.iter().any(|item| holds(item, size)),
                Value::Object(table) => table.values().any(|item| holds(item, size)),
                _ => value.as_u64() == Some(size as u64),
            }
        }
        let copies: Vec<String> =
            self.settings.text_scopes(&ConfigScope::of(key).0).iter().map(|scope| scope.key(VOCAB_KEY)).collect();
        let others =
            self.settings.values().into_iter().filter(|(key, value)| holds(value, size) && !copies.contains(key));
        others.map(|(key, _)| quoted(key)).collect()
    }

    /// The model type that lacks a map: that of the config itself, or of its language model.
    fn unmapped_type(&self) -> Option<&str> {
        let scopes = self.settings.text_scopes(&ConfigScope::default());
        let types = || scopes.iter().rev().filter_map(|scope| self.settings.model_type(scope));
        types().find(|name| matches!(AxisMap::named(name), Ok(None))).or_else(|| types().next())
    }

    /// The error that explains why `axis` cannot be resized in a checkpoint without a map.
    pub(super) fn why_unnamed(&self, axis: &str) -> Error {
        if self.folder().join("adapter_config.json").exists() && self.config.is_none() {
            let entries = self.unknown.iter().map(|stored| &stored.entry);
            let tensors = some(entries.filter(|entry| !is_in_layer(&entry.name)).map(described));
            let saved = if tensors.is_empty() { tensors } else { format!(", with {tensors}") };
            return err!(
                Checkpoint,
                "this is an adapter (`adapter_config.json`{saved}), and its sizes must match those of its base model; \
                 merge it into the base model and resize the result"
            );
        }
        let cause = match (&self.config, self.unmapped_type()) {
            _ if let Some(map_mismatch) = &self.map_mismatch => map_mismatch.clone(),
            (None, _) => "the checkpoint has no axis names of its own and no `config.json`".into(),
            (_, Some(name)) => format!("no axis map is built in for the model type {}", quoted(name)),
            (_, None) => "the config has no `model_type`, which is needed to choose an axis map".into(),
        };
        let detail = match self.stated_vocabulary().filter(|_| Role::named(axis) == Some(Role::Vocab)) {
            None => format!("so it is not known which dimensions are {}", quoted(axis)),
            Some((key, size)) => {
                let holders = self.unknown.iter().filter(|stored| stored.entry.shape.contains(&size));
                let (holders, others) =
                    (some(holders.map(|stored| described(&stored.entry))), some(self.same_size_keys(&key, size)));
                match (holders.is_empty(), others.is_empty(), quoted(key)) {
                    (true, _, key) => format!("and no tensor has a dimension that equals the config's {key}, {size}"),
                    (_, true, _) => format!("and it is unclear whether the size {size} is the vocabulary in {holders}"),
                    (.., key) => format!(
                        "and {size} is both {key} and {others} in the config, so it is unclear which one it is in \
                         {holders}"
                    ),
                }
            }
        };
        err!(Checkpoint, "{cause}, {detail}{}", self.nearest_hint()).with_remedy(Remedy::AxisMap)
    }

    /// A sentence that suggests the built-in map to start from. It is empty if no map matches any tensor.
    pub(super) fn nearest_hint(&self) -> String {
        let ranks = self.weights.tensors().map(|stored| (stored.entry.name.as_str(), stored.entry.shape.len()));
        nearest(ranks, &self.settings).map_or(String::new(), |nearest| format!(". {nearest}"))
    }
}

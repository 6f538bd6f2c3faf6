//! A model's config as JSON values, and its scopes: the nested objects, such as `text_config`, that describe
//! components.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::store::json::{JsonFile, whole};

/// The keys under which a multimodal config describes its language model.
const TEXT_SCOPES: [&str; 3] = ["text_config", "llm_config", "language_config"];

/// The table of a classifier's label names, whose length is the number of labels.
pub(crate) const LABEL_NAMES: &str = "id2label";

/// A nested object of a config, identified by the keys that lead to it. The default is the top level.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ConfigScope(Vec<String>);

impl ConfigScope {
    /// Splits a dotted key into the scope that holds it and its last segment.
    pub fn of(key: &str) -> (Self, &str) {
        key.rsplit_once('.').map_or((Self::default(), key), |(outer, last)| (Self::default().inner(outer), last))
    }

    /// The scope under `key` in this one. An empty key gives this scope itself.
    pub fn inner(&self, key: &str) -> Self {
        Self(self.0.iter().cloned().chain(key.split('.').filter(|part| !part.is_empty()).map(String::from)).collect())
    }

    /// The full dotted key, from the top level, of `key` in this scope.
    pub fn key(&self, key: &str) -> String {
        self.0.iter().map(String::as_str).chain([key]).collect::<Vec<_>>().join(".")
    }

    /// Removes this scope from the start of a full key, or returns `None` if the key is not in this scope.
    pub fn strip<'a>(&self, key: &'a str) -> Option<&'a str> {
        self.0.iter().try_fold(key, |rest, part| rest.strip_prefix(part.as_str())?.strip_prefix('.'))
    }

    /// This scope and its ancestors, from the innermost to the top level.
    pub fn outward(&self) -> impl Iterator<Item = Self> + '_ {
        (0..=self.0.len()).rev().map(|depth| Self(self.0[..depth].to_vec()))
    }

    /// Whether this scope has one of the names that configs use for their language model.
    pub fn is_text(&self) -> bool {
        self.0.last().is_some_and(|last| TEXT_SCOPES.contains(&last.as_str()))
    }
}

/// The values of a config. Keys are dotted paths, such as `text_config.vocab_size`.
#[derive(Clone, Debug, Default)]
pub(crate) struct ModelConfig(Map<String, Value>);

impl ModelConfig {
    pub fn of(file: &JsonFile) -> Self {
        Self(file.get(&[]).unwrap_or_else(|| {
            // One value that only Python can parse, such as 1e999, must not make the others unreadable.
            let keys = file.get::<BTreeMap<String, IgnoredAny>>(&[]).unwrap_or_default().into_keys();
            keys.filter_map(|key| file.get(&[&key]).map(|value| (key, value))).collect()
        }))
    }

    pub fn object(&self, scope: &ConfigScope) -> Option<&Map<String, Value>> {
        scope.0.iter().try_fold(&self.0, |object, key| object.get(key)?.as_object())
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        let (scope, last) = ConfigScope::of(key);
        self.object(&scope)?.get(last)
    }

    /// The value under `key`, unless it is null.
    pub fn stated(&self, key: &str) -> Option<&Value> {
        self.get(key).filter(|value| !value.is_null())
    }

    /// The size under `key`: a number, the length of a table, or the common value of a list whose items are all equal.
    pub fn size(&self, key: &str) -> Option<usize> {
        match self.get(key)? {
            Value::Object(table) => Some(table.len()),
            Value::Array(items) => {
                whole(items.first()?).filter(|&size| items.iter().all(|item| whole(item) == Some(size)))
            }
            value => whole(value),
        }
    }

    pub fn model_type(&self, scope: &ConfigScope) -> Option<&str> {
        self.object(scope)?.get("model_type")?.as_str().filter(|name| !name.is_empty())
    }

    /// Sets a value, and creates any missing parent objects.
    pub fn set(&mut self, key: &str, value: Value) {
        fn set_in(object: &mut Map<String, Value>, key: &str, value: Value) {
            let Some((first, rest)) = key.split_once('.') else { return drop(object.insert(key.into(), value)) };
            let mut inner = match object.get_mut(first).map(Value::take) {
                Some(Value::Object(inner)) => inner,
                _ => Map::new(),
            };
            set_in(&mut inner, rest, value);
            object.insert(first.into(), inner.into());
        }
        set_in(&mut self.0, key, value);
    }

    /// Every value that is not an object, at any depth, with its full key.
    pub fn values(&self) -> Vec<(String, &Value)> {
        fn collect<'a>(scope: &ConfigScope, object: &'a Map<String, Value>, values: &mut Vec<(String, &'a Value)>) {
            for (key, value) in object {
                match value {
                    Value::Object(inner) => collect(&scope.inner(key), inner, values),
                    _ => values.push((scope.key(key), value)),
                }
            }
        }
        let mut values = Vec::new();
        collect(&ConfigScope::default(), &self.0, &mut values);
        values
    }

    /// The scopes that may hold a setting of the language model whose scope is `main`. They are the children of `main`
    /// that are named like a language model, then `main` itself, then its ancestors.
    pub fn text_scopes(&self, main: &ConfigScope) -> Vec<ConfigScope> {
        let inner = TEXT_SCOPES.iter().map(|name| main.inner(name)).filter(|scope| self.object(scope).is_some());
        inner.chain(main.outward()).collect()
    }
}

//! A model's config as values, and its scopes: the nested objects that describe parts of the model.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::store::json::{JsonFile, whole};

/// The keys under which a config of several parts describes its language model.
const TEXT_SCOPES: [&str; 3] = ["text_config", "llm_config", "language_config"];

/// The table that names a classifier's labels, and so states their number.
pub(crate) const LABEL_NAMES: &str = "id2label";

/// An object of a config, by the keys that lead to it. The default is the top level.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ConfigScope(Vec<String>);

impl ConfigScope {
    /// The object that holds `key`, and the key's last part.
    pub fn of(key: &str) -> (Self, &str) {
        key.rsplit_once('.').map_or((Self::default(), key), |(outer, last)| (Self::default().inner(outer), last))
    }

    /// The object under `key` in this one. With an empty key it is this one.
    pub fn inner(&self, key: &str) -> Self {
        Self(self.0.iter().cloned().chain(key.split('.').filter(|part| !part.is_empty()).map(String::from)).collect())
    }

    /// The whole key, from the top level, of this object's `key`.
    pub fn key(&self, key: &str) -> String {
        self.0.iter().map(String::as_str).chain([key]).collect::<Vec<_>>().join(".")
    }

    /// What is left of a whole key that leads through this object.
    pub fn strip<'a>(&self, key: &'a str) -> Option<&'a str> {
        self.0.iter().try_fold(key, |rest, part| rest.strip_prefix(part.as_str())?.strip_prefix('.'))
    }

    /// This object and those around it, from the inside out.
    pub fn outward(&self) -> impl Iterator<Item = Self> + '_ {
        (0..=self.0.len()).rev().map(|depth| Self(self.0[..depth].to_vec()))
    }

    /// Whether it has a name under which configs describe their language model.
    pub fn is_text(&self) -> bool {
        self.0.last().is_some_and(|last| TEXT_SCOPES.contains(&last.as_str()))
    }
}

/// The values of a JSON object. In a key, dots lead into objects.
#[derive(Clone, Debug, Default)]
pub(crate) struct ModelConfig(Map<String, Value>);

impl ModelConfig {
    pub fn of(file: &JsonFile) -> Self {
        Self(file.get(&[]).unwrap_or_else(|| {
            // One value that only Python reads, such as 1e999, must not hide the others.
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

    /// The size under `key`: a number, the length of a table, or the number that all items of a list are.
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

    /// Sets a value, and makes the objects that lead to it.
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

    /// Every value that is no object, at any depth, with its whole key.
    pub fn values(&self) -> Vec<(String, &Value)> {
        fn collect<'a>(scope: &ConfigScope, object: &'a Map<String, Value>, found: &mut Vec<(String, &'a Value)>) {
            for (key, value) in object {
                match value {
                    Value::Object(inner) => collect(&scope.inner(key), inner, found),
                    _ => found.push((scope.key(key), value)),
                }
            }
        }
        let mut found = Vec::new();
        collect(&ConfigScope::default(), &self.0, &mut found);
        found
    }

    /// The objects that may each state a setting of the language model whose own scope is `main`: that one, those
    /// around it, and those inside it that are named for a language model. Inner ones come first.
    pub fn text_scopes(&self, main: &ConfigScope) -> Vec<ConfigScope> {
        let inner = TEXT_SCOPES.iter().map(|name| main.inner(name)).filter(|scope| self.object(scope).is_some());
        inner.chain(main.outward()).collect()
    }
}

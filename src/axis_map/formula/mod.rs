//! Formulas, which compute values from config fields and axis sizes: `4 * embed`, `i < first_k_dense_replace`.

pub(super) mod syntax;
mod value;

use std::fmt;

use serde::Deserialize;
use serde_json::Value;
pub(crate) use value::{is_equal, is_true, items};

use crate::folder::config::ConfigScope;
use crate::store::text::Plain;
use syntax::{Expression, Operator};

/// How the names in a map are qualified when the map is mounted as a component.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Namespace {
    /// The prefix of its axis names, such as `vision.`.
    pub qualifier: String,
    /// The config object that its keys are in.
    pub scope: ConfigScope,
}

impl Namespace {
    /// The qualified form of an axis name.
    pub fn axis(&self, name: &str) -> String {
        format!("{}{name}", self.qualifier)
    }
}

/// Gives values to the names in a formula.
pub(super) trait Bindings {
    fn value(&self, namespace: &Namespace, name: &str) -> Option<Value>;

    /// An item of a list that the config omits, computed from the map's default formula for that list.
    fn implied_item(&self, _key: &str, _index: usize) -> Option<Value> {
        None
    }
}

/// A parsed formula, with the namespace in which its names are looked up.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) struct Formula {
    text: String,
    expression: Expression,
    pub namespace: Namespace,
}

impl TryFrom<toml::Value> for Formula {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let (text, expression) = match value {
            toml::Value::String(text) => {
                let parsed =
                    Expression::parse(&text).map_err(|cause| format!("`{text}` is not a valid formula: {cause}"))?;
                (text, parsed)
            }
            other => {
                let literal = serde_json::to_value(&other).map_err(|cause| cause.to_string())?;
                (other.to_string(), Expression::Literal(literal))
            }
        };
        Ok(Self { text, expression, namespace: Namespace::default() })
    }
}

impl Formula {
    pub fn names(&self) -> Vec<&str> {
        self.expression.names()
    }

    /// Whether the formula uses the config field `key`.
    pub fn reads(&self, key: &str) -> bool {
        self.names().into_iter().any(|name| self.namespace.scope.key(name) == key)
    }

    /// The formula's value, or `None` if an input is unknown or has the wrong type.
    pub(super) fn evaluate(&self, names: &impl Bindings) -> Option<Value> {
        self.value_of(&self.expression, names)
    }

    fn value_of(&self, expression: &Expression, names: &impl Bindings) -> Option<Value> {
        let value_of = |inner: &Expression| self.value_of(inner, names);
        match expression {
            Expression::Literal(value) => Some(value.clone()),
            Expression::Name(name) => names.value(&self.namespace, name),
            Expression::List(items) => items.iter().map(value_of).collect(),
            Expression::Not(inner) => Some((!is_true(&value_of(inner)?)).into()),
            Expression::Len(inner) => match value_of(inner)? {
                Value::Object(table) => Some(table.len().into()),
                other => Some(items(&other)?.len().into()),
            },
            Expression::If { condition, then, otherwise } => {
                value_of(if is_true(&value_of(condition)?) { then } else { otherwise })
            }
            Expression::Binary(operator, left, right) => {
                let first = value_of(left)?;
                match (operator, &**left) {
                    (Operator::Or, _) if is_true(&first) => Some(first),
                    (Operator::And, _) if !is_true(&first) => Some(first),
                    (Operator::Item, Expression::Name(list)) if !is_true(&first) => {
                        names.implied_item(&self.namespace.scope.key(list), value_of(right)?.as_u64()?.try_into().ok()?)
                    }
                    _ => value::apply(*operator, &first, &value_of(right)?),
                }
            }
        }
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Plain(&self.text).fmt(f)
    }
}

//! An axis map as it holds for one config: variants are chosen, components mounted, and all names are whole.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::axis_rule::{AxisRule, Role};
use super::formula::{Bindings, Formula, Namespace, is_true};
use super::setting_rule::{Invariant, SettingKind, SettingRule};
use super::tensor_rule::{Norm, TensorRule};
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::store::json::whole;

/// The stored size of each axis.
pub(crate) type AxisSizes = BTreeMap<String, usize>;

/// The tensors of the map itself, or of one component.
#[derive(Clone, Debug, Default)]
pub(super) struct Mount {
    /// What a stored name may have before a rule's, in the order to try. The empty text is among them if nothing need.
    pub prefixes: Vec<String>,
    /// Other endings of tensor names, each with the ending that the rules use.
    pub aliases: BTreeMap<String, String>,
    pub rules: Vec<Arc<TensorRule>>,
    /// The beginnings of the names of tensors that have none of the axes.
    pub copied: Vec<String>,
}

impl Mount {
    fn find(&self, stored: &str) -> Option<(&Arc<TensorRule>, Vec<usize>)> {
        let alias =
            |(other, usual): (&String, &String)| Some(format!("{}{usual}", stored.strip_suffix(other.as_str())?));
        let name = self.aliases.iter().find_map(alias).unwrap_or_else(|| stored.into());
        self.prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix.as_str())).find_map(|name| {
            let matches = self.rules.iter().filter_map(|rule| Some((rule, rule.pattern.matches(name)?)));
            // A name that is spelled out wins over a placeholder.
            matches.min_by_key(|(_, layers)| layers.len())
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Rules {
    /// The name of the map, for messages.
    pub name: String,
    /// What the model's class takes for keys that the config leaves out.
    pub defaults: ModelConfig,
    /// The scope of the component whose axes keep their plain names.
    pub main_scope: ConfigScope,
    pub axes: Vec<(String, AxisRule)>,
    pub norms: Vec<Norm>,
    pub settings: Vec<SettingRule>,
    pub invariants: Vec<Invariant>,
    /// Each map comes before its components.
    pub(super) mounts: Vec<Mount>,
}

impl Rules {
    pub fn axis(&self, name: &str) -> Option<&AxisRule> {
        self.axes.iter().find(|(declared, _)| declared == name).map(|(_, rule)| rule)
    }

    /// An axis that the map does not declare, as in a saved tree, goes by its name.
    pub fn role(&self, axis: &str) -> Option<Role> {
        self.axis(axis).map_or_else(|| Role::named(axis), |rule| rule.role)
    }

    /// The name of the language model's axis with this role: the one that the tokenizer and side files go with.
    pub fn main_axis(&self, role: Role) -> &str {
        let is_main =
            |rule: &AxisRule| rule.role == Some(role) && rule.namespace.qualifier.is_empty() && rule.same_as.is_none();
        match self.axis(role.name()).filter(|rule| is_main(rule)) {
            Some(_) => role.name(),
            None => self.axes.iter().find(|(_, rule)| is_main(rule)).map_or(role.name(), |(name, _)| name),
        }
    }

    /// The width and the heads, if `axis` is a head's size that the config can only take to be the one over the other.
    pub fn fills_width(&self, axis: &str) -> Option<(String, String)> {
        let default = self.axis(axis).filter(|rule| rule.config.is_empty())?.default.as_ref()?;
        let names: Vec<String> = default.names().into_iter().map(|name| default.namespace.axis(name)).collect();
        let [width, head] = <[String; 2]>::try_from(names).ok()?;
        (self.role(&width) == Some(Role::Embed) && self.role(&head) == Some(Role::Head)).then_some((width, head))
    }

    /// Whether `key` states the size of an axis.
    pub fn is_size_key(&self, key: &str) -> bool {
        self.axes.iter().flat_map(|(_, rule)| rule.config.iter().chain(&rule.also)).any(|claimed| claimed == key)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Arc<TensorRule>> {
        self.mounts.iter().flat_map(|mount| &mount.rules)
    }

    /// The rule that the map lists under `name`, placeholders and all.
    pub fn rule(&self, name: &str) -> Option<&Arc<TensorRule>> {
        self.tensors().find(|rule| rule.name == name)
    }

    /// What tensor names may begin with, beyond the rules' own.
    pub fn prefixes(&self) -> impl Iterator<Item = &String> {
        self.mounts.iter().flat_map(|mount| &mount.prefixes).filter(|prefix| !prefix.is_empty())
    }

    /// The rule for a stored tensor, and the numbers of its layers.
    pub fn find(&self, stored: &str) -> Option<(&Arc<TensorRule>, Vec<usize>)> {
        self.mounts.iter().find_map(|mount| mount.find(stored))
    }

    /// Whether the map says that a tensor with no rule has none of its axes.
    pub fn is_copied(&self, stored: &str) -> bool {
        self.mounts.iter().any(|mount| {
            let mut bare = mount.prefixes.iter().filter_map(|prefix| stored.strip_prefix(prefix.as_str()));
            bare.any(|name| mount.copied.iter().any(|start| name.starts_with(start)))
        })
    }
}

/// A config and the sizes of the axes, before or after a resize: all that the map's formulas read.
#[derive(Clone, Copy)]
pub(crate) struct FormulaInputs<'a> {
    pub rules: &'a Rules,
    pub config: &'a ModelConfig,
    pub sizes: &'a AxisSizes,
}

impl<'a> FormulaInputs<'a> {
    /// The value under a whole key, or else the class's default.
    pub fn setting(&self, key: &str) -> Option<&'a Value> {
        self.config.get(key).or_else(|| self.rules.defaults.get(key))
    }

    pub fn value(&self, formula: &Formula) -> Option<Value> {
        formula.evaluate(&Lookup { facts: *self, index: None, depth: 0 })
    }

    /// The value for the entry number `index`, which the formula calls `i`.
    pub fn value_at(&self, formula: &Formula, index: usize) -> Option<Value> {
        formula.evaluate(&Lookup { facts: *self, index: Some(index), depth: 0 })
    }

    pub fn size(&self, formula: &Formula) -> Option<usize> {
        whole(&self.value(formula)?)
    }

    pub fn holds(&self, condition: &Formula) -> bool {
        self.value(condition).is_some_and(|value| is_true(&value))
    }
}

struct Lookup<'a> {
    facts: FormulaInputs<'a>,
    index: Option<usize>,
    /// How many defaults of lists are being evaluated, one inside the other.
    depth: usize,
}

impl Bindings for Lookup<'_> {
    fn value(&self, namespace: &Namespace, name: &str) -> Option<Value> {
        if let (Some(index), "i") = (self.index, name) {
            return Some(index.into());
        }
        let axis = namespace.axis(name);
        if self.facts.rules.axis(&axis).is_some() {
            return self.facts.sizes.get(&axis).map(|&size| size.into());
        }
        Some(self.facts.setting(&namespace.scope.key(name)).cloned().unwrap_or_default())
    }

    fn implied_item(&self, key: &str, index: usize) -> Option<Value> {
        const MAX_DEPTH: usize = 3;
        let setting = self.facts.rules.settings.iter().find(|setting| setting.key == key && self.depth < MAX_DEPTH)?;
        let SettingKind::Per { default: Some(default), .. } = &setting.kind else { return None };
        default.evaluate(&Self { facts: self.facts, index: Some(index), depth: self.depth + 1 })
    }
}

//! An axis map resolved for one config: its variants are chosen, its components mounted, and all names fully qualified.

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

/// The tensor rules of the top-level map, or of one component.
#[derive(Clone, Debug, Default)]
pub(super) struct Mount {
    /// The prefixes that a stored name may have before a rule's name, in the order to try them. An empty one means that
    /// no prefix is required.
    pub prefixes: Vec<String>,
    /// Alternative suffixes of tensor names, each with the suffix that the rules use instead.
    pub aliases: BTreeMap<String, String>,
    pub rules: Vec<Arc<TensorRule>>,
    /// The name prefixes of tensors that have none of the axes, and so are safe to copy.
    pub copied: Vec<String>,
}

impl Mount {
    fn find(&self, stored: &str) -> Option<(&Arc<TensorRule>, Vec<usize>)> {
        let alias =
            |(other, usual): (&String, &String)| Some(format!("{}{usual}", stored.strip_suffix(other.as_str())?));
        let name = self.aliases.iter().find_map(alias).unwrap_or_else(|| stored.into());
        self.prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix.as_str())).find_map(|name| {
            let matches = self.rules.iter().filter_map(|rule| Some((rule, rule.pattern.matches(name)?)));
            // A literal number in a rule takes precedence over a placeholder.
            matches.min_by_key(|(_, layers)| layers.len())
        })
    }
}

/// Everything that a map says about one model.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rules {
    /// The name of the map, for messages.
    pub name: String,
    /// The config class's defaults, for keys that the config omits.
    pub defaults: ModelConfig,
    /// The config object of the main component, whose axis names are not qualified.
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

    /// The role of an axis. For one that the map does not declare, as in a saved tree, the name decides.
    pub fn role(&self, axis: &str) -> Option<Role> {
        self.axis(axis).map_or_else(|| Role::named(axis), |rule| rule.role)
    }

    /// The name of the language model's axis with this role. The tokenizer and the side files refer to this axis.
    pub fn main_axis(&self, role: Role) -> &str {
        let is_main =
            |rule: &AxisRule| rule.role == Some(role) && rule.namespace.qualifier.is_empty() && rule.same_as.is_none();
        match self.axis(role.name()).filter(|rule| is_main(rule)) {
            Some(_) => role.name(),
            None => self.axes.iter().find(|(_, rule)| is_main(rule)).map_or(role.name(), |(name, _)| name),
        }
    }

    /// If `axis` is a head size that is always computed as width / heads, returns the names of those two axes.
    pub fn fills_width(&self, axis: &str) -> Option<(String, String)> {
        let default = self.axis(axis).filter(|rule| rule.config.is_empty())?.default.as_ref()?;
        let names: Vec<String> = default.names().into_iter().map(|name| default.namespace.axis(name)).collect();
        let [width, head] = <[String; 2]>::try_from(names).ok()?;
        (self.role(&width) == Some(Role::Embed) && self.role(&head) == Some(Role::Head)).then_some((width, head))
    }

    /// Whether the config field `key` holds the size of an axis.
    pub fn is_size_key(&self, key: &str) -> bool {
        self.axes.iter().flat_map(|(_, rule)| rule.config.iter().chain(&rule.also)).any(|claimed| claimed == key)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Arc<TensorRule>> {
        self.mounts.iter().flat_map(|mount| &mount.rules)
    }

    /// The rule whose name is exactly `name`, including its placeholders.
    pub fn rule(&self, name: &str) -> Option<&Arc<TensorRule>> {
        self.tensors().find(|rule| rule.name == name)
    }

    /// The non-empty prefixes that stored names may have before a rule's name.
    pub fn prefixes(&self) -> impl Iterator<Item = &String> {
        self.mounts.iter().flat_map(|mount| &mount.prefixes).filter(|prefix| !prefix.is_empty())
    }

    /// The rule that matches a stored tensor name, and the layer numbers in that name.
    pub fn find(&self, stored: &str) -> Option<(&Arc<TensorRule>, Vec<usize>)> {
        self.mounts.iter().find_map(|mount| mount.find(stored))
    }

    /// Whether a tensor is under one of the map's `copied` prefixes, and so has none of its axes.
    pub fn is_copied(&self, stored: &str) -> bool {
        self.mounts.iter().any(|mount| {
            let mut bare = mount.prefixes.iter().filter_map(|prefix| stored.strip_prefix(prefix.as_str()));
            bare.any(|name| mount.copied.iter().any(|start| name.starts_with(start)))
        })
    }
}

/// Everything that formulas can read: a config and the axis sizes, from either before or after a resize.
#[derive(Clone, Copy)]
pub(crate) struct FormulaInputs<'a> {
    pub rules: &'a Rules,
    pub config: &'a ModelConfig,
    pub sizes: &'a AxisSizes,
}

impl<'a> FormulaInputs<'a> {
    /// The value of a dotted config key, or else the config class's default for it.
    pub fn setting(&self, key: &str) -> Option<&'a Value> {
        self.config.get(key).or_else(|| self.rules.defaults.get(key))
    }

    pub fn value(&self, formula: &Formula) -> Option<Value> {
        formula.evaluate(&Lookup { formula_inputs: *self, index: None, depth: 0 })
    }

    /// Evaluates a formula with `i` set to `index`.
    pub fn value_at(&self, formula: &Formula, index: usize) -> Option<Value> {
        formula.evaluate(&Lookup { formula_inputs: *self, index: Some(index), depth: 0 })
    }

    pub fn size(&self, formula: &Formula) -> Option<usize> {
        whole(&self.value(formula)?)
    }

    pub fn holds(&self, condition: &Formula) -> bool {
        self.value(condition).is_some_and(|value| is_true(&value))
    }
}

/// Looks up a formula's names: `i` first, then the axes, and then the config keys.
struct Lookup<'a> {
    formula_inputs: FormulaInputs<'a>,
    index: Option<usize>,
    /// How many list defaults are being evaluated inside each other. A limit on this stops cycles.
    depth: usize,
}

impl Bindings for Lookup<'_> {
    fn value(&self, namespace: &Namespace, name: &str) -> Option<Value> {
        if let (Some(index), "i") = (self.index, name) {
            return Some(index.into());
        }
        let axis = namespace.axis(name);
        if self.formula_inputs.rules.axis(&axis).is_some() {
            return self.formula_inputs.sizes.get(&axis).map(|&size| size.into());
        }
        Some(self.formula_inputs.setting(&namespace.scope.key(name)).cloned().unwrap_or_default())
    }

    fn implied_item(&self, key: &str, index: usize) -> Option<Value> {
        const MAX_DEPTH: usize = 3;
        let setting =
            self.formula_inputs.rules.settings.iter().find(|setting| setting.key == key && self.depth < MAX_DEPTH)?;
        let SettingKind::Per { default: Some(default), .. } = &setting.kind else { return None };
        default.evaluate(&Self { formula_inputs: self.formula_inputs, index: Some(index), depth: self.depth + 1 })
    }
}
